#include "dispatch.h"
#include "drivers.h"
#include "runtime.h"

namespace gq {

void low_rank(const FloatRows& x, const LowRank& weights, float* y) {
  constexpr int64_t kBlockRows = 16, kStrip = 64;
  const Path& kernels = path();
  const int64_t rank = weights.rank, channels = weights.channels;
  thread_local Scratch<float> scratch;
  float* const narrow = scratch.reserve(x.count * rank);
  for_rows(x.count * rank, x.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      narrow[i] = kernels.dot_product(x.values + i / rank * x.stride,
                                      weights.down + i % rank * x.width, x.width);
    }
  });
  const int64_t strips = ceil_div(channels, kStrip), blocks = ceil_div(x.count, kBlockRows);
  const int64_t work = std::min(x.count, kBlockRows) * kStrip * rank;
  for_rows(blocks * strips, work, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task / strips * kBlockRows, first = task % strips * kStrip;
      const FloatRows rows{narrow + row * rank, std::min(kBlockRows, x.count - row), rank, rank};
      kernels.expand_low_rank(rows, weights.up + first * rank, std::min(kStrip, channels - first),
                              weights.factor, y + row * channels + first, channels);
    }
  });
}

}  // namespace gq
