// Runs a decoding program's last step, which scores the vocabulary, by way of a `HeadSketch`.
#pragma once

#include <optional>

#include "../drivers/head_sketch.h"
#include "program.h"

namespace gq {

// It makes the sketch once the head has had enough rows, and uses it wherever that has been faster.
class TwoStageHead {
 public:
  TwoStageHead();

  // Does what `run_step` does, but only the wanted tokens are sure to get their true scores.
  // `wanted` has an entry for each row, or is empty if every score matters.
  void run(const Step&, Frame&, const std::vector<BestTokens>& wanted);

  // Makes the next run check that the sketch is still the head's.
  void doubt_weights() { is_in_doubt_ = true; }

 private:
  enum class Use { never, where_faster, always };
  struct Call;
  // The usual seconds of each way, for one kind of step.
  struct Race {
    bool picks_sketch();
    void learn(bool by_sketch, double seconds);
    double seconds[2] = {};
    int64_t runs = 0;
  };

  void collect(const Call&, const Frame&);

  static constexpr int64_t kMostRows = 8;
  Use use_;
  std::vector<float> samples_;
  std::optional<HeadSketch> sketch_;
  uint64_t checksum_ = 0;
  bool is_in_doubt_ = false;
  // By whether a row wants more than its best token, and by the number of rows.
  Race races_[2][kMostRows];
};

}  // namespace gq
