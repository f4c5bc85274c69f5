// The passes over a whole vocabulary's scores.
#pragma once

#include "activations.h"

namespace gq {
namespace {

float highest_score(const float* scores, int64_t count) {
  constexpr int kChains = 4;
  Floats highest[kChains];
  Ints has_nan{};
  for (Floats& chain : highest) chain = splat(-__builtin_inff());
  int64_t at = 0;
  for (; at + kChains * kLanes <= count; at += kChains * kLanes) {
    GQ_UNROLL for (int i = 0; i < kChains; ++i) {
      const Floats v = load<Floats>(scores + at + i * kLanes);
      highest[i] = larger(v, highest[i]);
      has_nan |= v != v;
    }
  }
  float best = largest_lane(larger(larger(highest[0], highest[1]), larger(highest[2], highest[3])));
  for (; at < count; ++at) {
    best = larger(scores[at], best);
    has_nan[0] |= scores[at] != scores[at];
  }
  return lane_sum(has_nan & 1) ? __builtin_nanf("") : best;
}

float softmax_numerators(const float* scores, int64_t count, float highest, float* numerators) {
  return ordered_sum(count, [&](Lanes lanes) GQ_LAMBDA {
    const Floats numerator = exp_of_negative(lanes.read(scores) - highest);
    lanes.write(numerators, numerator);
    return numerator;
  });
}

}  // namespace
}  // namespace gq
