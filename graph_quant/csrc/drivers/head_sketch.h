// A 4-bit copy of a vocabulary's head, which proves that most tokens are not among the best.
// docs/numerics.md has the proof.
#pragma once

#include "drivers.h"
#include "runtime.h"
#include "sampling.h"

namespace gq {

class HeadSketch {
 public:
  // The head must be int8, with one scale for a channel and a multiple of 32 inputs.
  static bool takes(const Weight& head);
  static int64_t bytes_of_a_panel(const Weight& head);

  // Copies the panels from `first_panel` on. `samples` are some rows that the head has had, as
  // codes less their zero points. They decide how tight the bounds are, never whether they hold.
  HeadSketch(const Weight& head, int64_t first_panel, std::vector<float> samples);

  // Gives each row's best tokens the scores that `linear` would, and the others lower ones than
  // those. The input has codes, and finite scales. Returns how many panels it scored exactly.
  int64_t score(const LinearInput&, const Weight& head, const std::vector<BestTokens>& wanted,
                float* scores) const;

 private:
  void quantize(const Weight& head);
  void project_errors(const Weight& head);
  Weight as_weight(const float* bias) const;
  BoundTerms terms_of(const LinearInput&, int64_t row) const;
  // Returns, for each row and panel, the highest bound. A panel that has no copy gets infinity.
  std::vector<float> bound(const LinearInput&, const Weight& head, float* scores) const;

  const int64_t width_, first_channel_, channels_, panels_;
  // The directions are whole numbers, so that the integer kernels can multiply by them.
  std::vector<float> mean_, directions_;
  float mean_length_ = 0;
  Scratch<uint8_t> codes_;
  Scratch<int32_t> blocks_;
  Scratch<float> scale_, terms_;
};

}  // namespace gq
