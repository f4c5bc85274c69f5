// The one definition of (scale, zero point). docs/numerics.md gives the formulas.
#pragma once

#include <stdint.h>

namespace gq {
// Each file gets its own copy, compiled for its own instruction set.
namespace {

struct Target {
  int32_t quant_min, quant_max;
  bool symmetric;
};

constexpr Target kActivationTarget{0, 255, false};
// The smallest float whose reciprocal is finite.
constexpr double kFloatScaleFloor = 0x1.000008p-128;

// Before the floor and the cast. NaN if the range is not finite. Like what follows, it has no
// branch on the data, so that loops over it vectorize.
inline double exact_scale(double low, double high, Target target) {
  const double zero_or_nan = (low - low) + (high - high);
  // Halves, so that the span of two doubles cannot overflow.
  const double half_span = target.symmetric ? (high > -low ? high : -low) : high / 2 - low / 2;
  return half_span / ((double(target.quant_max) - target.quant_min) / 2) + zero_or_nan;
}

// Ties to even, for magnitudes under 2^51.
inline double round_even(double x) { return (x + 0x1.8p52) - 0x1.8p52; }

inline int32_t zero_point_for(double low, double scale, Target target) {
  if (target.symmetric) return int32_t((int64_t(target.quant_min) + target.quant_max + 1) >> 1);
  const double code = target.quant_min - round_even(low / scale);
  const double raised = code > target.quant_min ? code : target.quant_min;
  return int32_t(raised < target.quant_max ? raised : target.quant_max);
}

inline float activation_scale(float low, float high) {
  const double scale = exact_scale(low, high, kActivationTarget);
  return float(scale < kFloatScaleFloor ? kFloatScaleFloor : scale);
}

}  // namespace
}  // namespace gq
