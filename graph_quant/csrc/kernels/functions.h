// Elementary functions of float vectors, within a few units in the last place. Infinities and NaN
// give what the C library gives. The polynomials are Taylor's, or minimax fits for `erf`.
#pragma once

#include "activations.h"

namespace gq {
namespace {

constexpr float kInfinity = __builtin_inff();
// The first has few enough bits that its product with any exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// For |x| up to ln(2) / 2.
GQ_INLINE Floats expm1_near_zero(Floats x) {
  return fma(x * x, polynomial(x, {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f}),
             x);
}

GQ_INLINE Floats power_of_two(Ints exponent) { return Floats(Words(exponent + 127) << 23); }

GQ_INLINE Floats exp(Floats x) {
  // An underflow is slow to compute, and masks make many.
  const Ints vanishes = x < -104.0f;
  x = vanishes ? Floats{} : smaller(splat(89.0f), x);
  const Floats shifted = x * kLog2E + kRounder, whole = shifted - kRounder;
  const Floats rest = fma(whole, splat(-kLn2Low), fma(whole, splat(-kLn2High), x));
  // In two halves, since the whole power may not be a normal float.
  const Ints exponent = Ints(Words(shifted) - Words(splat(kRounder))), half = exponent >> 1;
  const Floats y =
      (expm1_near_zero(rest) + 1.0f) * power_of_two(half) * power_of_two(exponent - half);
  return vanishes ? Floats{} : y;
}

GQ_INLINE Floats expm1(Floats x) {
  return magnitude(x) < 0.34f ? expm1_near_zero(x) : exp(x) - 1.0f;
}

GQ_INLINE Floats log(Floats x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const Ints is_denormal = x < 0x1p-126f;
  const Words from_root = Words(is_denormal ? x * 0x1p24f : x) - kRootOfHalf;
  const Floats exponent = to_floats((Ints(from_root) >> 23) - (is_denormal & 24));
  const Floats mantissa = Floats((from_root & 0x7fffffu) + kRootOfHalf);
  // log(m) = 2 atanh((m - 1) / (m + 1))
  const Floats ratio = (mantissa - 1.0f) / (mantissa + 1.0f);
  const Floats series =
      polynomial(ratio * ratio, {2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f});
  const Floats y = fma(exponent, splat(kLn2High), fma(ratio, series, exponent * kLn2Low));
  const Floats at_the_ends = x == 0.0f  ? splat(-kInfinity)
                             : x < 0.0f ? splat(__builtin_nanf(""))
                                        : x;
  return (x > 0.0f) & (x < kInfinity) ? y : at_the_ends;
}

// The quotient undoes the rounding of 1 + x.
GQ_INLINE Floats log1p(Floats x) {
  const Floats sum = x + 1.0f;
  return (sum == 1.0f) | (sum == kInfinity) ? x : log(sum) * (x / (sum - 1.0f));
}

GQ_INLINE Floats erf(Floats x) {
  const Floats near_zero =
      x * polynomial(x * x, {-6.20319493e-04f, 5.03217094e-03f, -2.67914568e-02f, 1.12824552e-01f,
                             -3.76125505e-01f, 1.12837916f});
  const Floats log2_tail = polynomial(smaller(splat(4.0f), magnitude(x)) - 1.0f,
                                      {-1.84309178e-03f, 1.35477068e-02f, -5.96785454e-02f,
                                       -1.21634842f, -3.80723055f, -2.66841671f});
  const Floats far = 1.0f - exp2_in_range(log2_tail);
  return magnitude(x) >= 0.875f ? (x < 0.0f ? -far : far) : near_zero;
}

// The sine of x plus that many right angles.
template <int RightAngles>
GQ_INLINE Floats sine(Floats x) {
  const Floats shifted = x * 0.63661977f + kRounder, whole = shifted - kRounder;
  // The three add up to pi / 2.
  Floats rest = fma(whole, splat(-0x1.921fb6p0f), x);
  rest = fma(whole, splat(0x1.777a5cp-25f), rest);
  rest = fma(whole, splat(0x1.ee59dap-50f), rest);
  const Floats square = rest * rest;
  const Floats odd = rest * polynomial(square, {-1.0f / 39916800, 1.0f / 362880, -1.0f / 5040,
                                                1.0f / 120, -1.0f / 6, 1.0f});
  const Floats even =
      polynomial(square, {-1.0f / 3628800, 1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1.0f});
  const Words quadrant = Words(shifted) + uint32_t(RightAngles);
  Floats y = Floats(Words((quadrant & 1u) != 0u ? even : odd) ^ (quadrant & 2u) << 30);
  const Ints is_far = magnitude(x) > 1e5f;
  if (!lane_sum(is_far)) return y;
  for (int i = 0; i < kLanes; ++i) {
    if (is_far[i]) y[i] = RightAngles ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
  }
  return y;
}

}  // namespace
}  // namespace gq
