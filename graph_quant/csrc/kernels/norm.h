// LayerNorm and RMSNorm of one row.
#pragma once

#include "lanes.h"

namespace gq {
namespace {

void normalize(const float* x, int64_t count, const Norm& norm, float* y) {
  float mean = 0;
  if (norm.center) {
    mean = ordered_sum(count, [&](Lanes lanes) GQ_LAMBDA { return lanes.read(x); }) / count;
  }
  const float squares = ordered_sum(count, [&](Lanes lanes) GQ_LAMBDA {
    const Floats centered = lanes.read(x) - mean;
    return centered * centered;
  });
  const float gain = 1 / __builtin_sqrtf(squares / count + norm.eps);
  const float* const weight = norm.weight;
  const float* const bias = norm.bias;
  for_lanes(count, [&](Lanes lanes) GQ_LAMBDA {
    prefetch_ahead(x + lanes.at);
    Floats v = (lanes.read(x) - mean) * gain;
    if (weight) v *= lanes.read(weight);
    if (bias) v += lanes.read(bias);
    lanes.write(y, v);
  });
}

}  // namespace
}  // namespace gq
