// The patches of a float image as rows, made a few at a time.
#pragma once

#include <array>

#include "drivers.h"

namespace gq {

class Patches {
 public:
  static constexpr int kMostAxes = 3;
  static constexpr int64_t kSlack = 8;
  using Axes = std::array<Axis, kMostAxes>;
  using Steps = std::array<int64_t, kMostAxes>;

  // The steps are the image's strides, which reach `extent` values. A row runs over the channels,
  // and within each over the kernel, as a convolution's weight does.
  Patches(const float* values, int64_t extent, int64_t channels, const Axes&, int64_t sample_step,
          int64_t channel_step, const Steps&);

  // `rows` has room for `kSlack` more values.
  void gather(int64_t first, int64_t count, float* rows) const;

 private:
  void gather_at_edge(const float* sample, const Steps& corner, float* row) const;

  const float* const values_;
  const int64_t channels_, sample_step_, channel_step_;
  const Axes axes_;
  const Steps steps_;
  // From the patch's corner, to each stretch of `run_` values that lie side by side.
  std::vector<int64_t> offsets_;
  int64_t run_ = 1;
  // A patch whose corner is before this may be read past the end of each stretch.
  int64_t roomy_end_;
};

}  // namespace gq
