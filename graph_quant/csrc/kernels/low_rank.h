// The second half of a product with two thin matrices. A row's bits depend on no other row.
#pragma once

#include "lanes.h"

namespace gq {
namespace {

void expand_low_rank(const FloatRows& x, const float* up, int64_t channels, float factor, float* y,
                     int64_t stride) {
  const int64_t rank = x.width;
  for_lanes(channels, [&](Lanes own) GQ_LAMBDA {
    for_lanes(rank, [&](Lanes depth) GQ_LAMBDA {
      Floats weights[kLanes];
      GQ_UNROLL for (int i = 0; i < kLanes; ++i) {
        weights[i] = i < own.count ? depth.read(up + (own.at + i) * rank) : Floats{};
      }
      transpose(weights);
      const bool is_last = depth.at + depth.count == rank;
      for (int64_t r = 0; r < x.count; ++r) {
        const float* const values = x.values + r * x.stride + depth.at;
        Floats sum = depth.at ? own.read(y + r * stride) : Floats{};
        GQ_UNROLL for (int k = 0; k < kLanes; ++k) {
          if (k < depth.count) sum = fma(splat(values[k]), weights[k], sum);
        }
        own.write(y + r * stride, is_last ? sum * factor : sum);
      }
    });
  });
}

}  // namespace
}  // namespace gq
