// An activation function that no layer's output stage has taken.
#pragma once

#include "activations.h"

namespace gq {
namespace {

void activate(Activation activation, float slope, const float* x, int64_t count, float* y) {
  for_lanes(count, [&](Lanes lanes) GQ_LAMBDA {
    Floats values[] = {lanes.read(x)};
    activate_vectors(activation, slope, values);
    lanes.write(y, values[0]);
  });
}

}  // namespace
}  // namespace gq
