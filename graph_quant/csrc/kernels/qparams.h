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

// Before the floor and the cast. NaN if the range is not finite.
inline double exact_scale(double low, double high, Target target) {
  if (!(low - low == high - high)) return __builtin_nan("");
  const double steps = double(target.quant_max) - target.quant_min;
  if (target.symmetric) return (high > -low ? high : -low) / (steps / 2);
  // Halves, so that the span of two doubles cannot overflow.
  return (high / 2 - low / 2) / (steps / 2);
}

// Ties to even, for magnitudes under 2^51.
inline double round_even(double x) { return (x + 0x1.8p52) - 0x1.8p52; }

inline int32_t zero_point_for(double low, double scale, Target target) {
  if (target.symmetric) return int32_t((int64_t(target.quant_min) + target.quant_max + 1) >> 1);
  const double code = target.quant_min - round_even(low / scale);
  if (!(code > target.quant_min)) return target.quant_min;
  return code < target.quant_max ? int32_t(code) : target.quant_max;
}

inline float activation_scale(float low, float high) {
  const double scale = exact_scale(low, high, kActivationTarget);
  return float(scale < kFloatScaleFloor ? kFloatScaleFloor : scale);
}

}  // namespace
}  // namespace gq
