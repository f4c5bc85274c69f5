// Activation functions, within 1e-6 of the exact ones (relative above 1). NaN passes through.
// The polynomials are minimax fits.
#pragma once

#include "lanes.h"

namespace gq {
namespace {

constexpr float kLog2E = 1.44269504f;

GQ_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

GQ_INLINE Floats polynomial(Floats x, const float (&coefficients)[6]) {
  Floats y = splat(coefficients[0]);
  GQ_UNROLL for (int i = 1; i < 6; ++i) y = fma(y, x, splat(coefficients[i]));
  return y;
}

// For x in [-127, 127]; exactly zero at -127.
GQ_INLINE Floats exp2_in_range(Floats x) {
  const Floats shifted = x + (kRounder + 127);
  const Floats fraction = x - (shifted - (kRounder + 127));
  return Floats(Words(shifted) << 23) *
         polynomial(fraction,
                    {1.3264739e-3f, 9.6715167e-3f, 5.5507336e-2f, 0.24022242f, 0.69314700f, 1.0f});
}

// For a softmax. It is cut to zero well above the denormals, which are slow to multiply.
GQ_INLINE Floats exp_of_negative(Floats x) {
  const Floats power = x * kLog2E;
  return exp2_in_range(power < -80.0f ? splat(-127.0f) : power);
}

GQ_INLINE Floats relu(Floats x) { return larger(Floats{}, x); }

// 1 + 2^x, which sigmoids divide by.
GQ_INLINE Floats one_plus_exp2(Floats x) {
  return exp2_in_range(smaller(splat(127.0f), larger(splat(-64.0f), x))) + 1.0f;
}

GQ_INLINE Floats sigmoid(Floats x) {
  const Floats power = x * -kLog2E;
  return (power > 127.0f ? Floats{} : splat(1.0f)) / one_plus_exp2(power);
}

// x / (1 + 2^power); the cap on the power would leave a huge negative x a trace.
GQ_INLINE Floats self_gate(Floats x, Floats power) {
  return (power > 120.0f ? x * 0.0f : x) / one_plus_exp2(power);
}

GQ_INLINE Floats silu(Floats x) { return self_gate(x, x * -kLog2E); }

GQ_INLINE Floats tanh(Floats x) {
  const Floats near_zero = fma(x * x, x * (-1.0f / 3), x);
  return magnitude(x) < 0.04f ? near_zero : 2.0f / one_plus_exp2(x * (-2 * kLog2E)) - 1.0f;
}

GQ_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kSlope = -2 * kLog2E * 0.79788456f;
  return self_gate(x, x * fma(x * x, splat(kSlope * 0.044715f), splat(kSlope)));
}

// relu(x) - |x| * Phi(-|x|), with the logarithm of the normal tail as a polynomial.
GQ_INLINE Floats gelu(Floats x) {
  const Floats distance = smaller(splat(8.0f), magnitude(x));
  const Floats log2_tail = polynomial(
      distance, {-4.9161498e-4f, 7.2239055e-3f, -5.2209504e-2f, -0.45953175f, -1.1510228f, -1.0f});
  return fma(-distance, exp2_in_range(log2_tail), relu(x));
}

GQ_INLINE Floats relu6(Floats x) { return smaller(splat(6.0f), relu(x)); }

GQ_INLINE Floats hardsigmoid(Floats x) { return relu6(x + 3.0f) * (1.0f / 6); }

// Each vector goes through a step before any goes through the next, which hides the long chains.
template <int R>
GQ_INLINE void activate_vectors(Activation activation, float slope, Floats (&y)[R]) {
  const auto each = [&](auto function)
                        GQ_LAMBDA { GQ_UNROLL for (int r = 0; r < R; ++r) y[r] = function(y[r]); };
  switch (activation) {
    case Activation::none:
      return;
    case Activation::relu:
      return each([](Floats x) GQ_LAMBDA { return relu(x); });
    case Activation::gelu:
      return each([](Floats x) GQ_LAMBDA { return gelu(x); });
    case Activation::gelu_tanh:
      return each([](Floats x) GQ_LAMBDA { return gelu_tanh(x); });
    case Activation::silu:
      return each([](Floats x) GQ_LAMBDA { return silu(x); });
    case Activation::quick_gelu:
      return each([](Floats x) GQ_LAMBDA { return self_gate(x, x * (-1.702f * kLog2E)); });
    case Activation::relu6:
      return each([](Floats x) GQ_LAMBDA { return relu6(x); });
    case Activation::hardswish:
      return each([](Floats x) GQ_LAMBDA { return x * hardsigmoid(x); });
    case Activation::hardsigmoid:
      return each([](Floats x) GQ_LAMBDA { return hardsigmoid(x); });
    case Activation::leaky_relu:
      return each([&](Floats x) GQ_LAMBDA { return x > 0.0f ? x : x * slope; });
    case Activation::sigmoid:
      return each([](Floats x) GQ_LAMBDA { return sigmoid(x); });
    case Activation::tanh:
      return each([](Floats x) GQ_LAMBDA { return tanh(x); });
  }
}

}  // namespace
}  // namespace gq
