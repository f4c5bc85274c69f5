// The largest value or the mean of each channel in a window.
#pragma once

#include "lanes.h"

namespace gq {
namespace {

// Each row is reduced first, which keeps a large window's sum accurate.
template <class Combine>
GQ_INLINE Floats reduce_window(const PoolWindow& window, Lanes lanes, Combine combine) {
  Floats whole{};
  for (int64_t r = 0; r < window.rows; ++r) {
    const float* const row = window.corner + r * window.row_stride;
    Floats part = lanes.read(row);
    for (int64_t c = 1; c < window.columns; ++c) {
      part = combine(part, lanes.read(row + c * window.channels));
    }
    whole = r ? combine(whole, part) : part;
  }
  return whole;
}

void pool(const PoolWindow& window, float* result) {
  const auto add = [](Floats a, Floats b) GQ_LAMBDA { return a + b; };
  const auto largest_or_nan = [](Floats a, Floats b)
                                  GQ_LAMBDA { return a == a ? larger(a, b) : a; };
  for_lanes(window.channels, [&](Lanes lanes) GQ_LAMBDA {
    lanes.write(result, window.takes_largest ? reduce_window(window, lanes, largest_or_nan)
                                             : reduce_window(window, lanes, add) / window.divisor);
  });
}

float sum(const float* x, int64_t count) {
  return ordered_sum(count, [&](Lanes lanes) GQ_LAMBDA { return lanes.read(x); });
}

}  // namespace
}  // namespace gq
