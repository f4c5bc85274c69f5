// Element-wise functions on a tile of values. The compiler vectorizes the plain loops.
#pragma once

#include "functions.h"

namespace gq {
namespace {

void activate(Activation activation, float slope, const float* x, int64_t count, float* y) {
  for_lanes(count, [&](Lanes lanes) GQ_LAMBDA {
    Floats values[] = {lanes.read(x)};
    activate_vectors(activation, slope, values);
    lanes.write(y, values[0]);
  });
}

// A tile whose operands are of type T.
template <class T>
struct Typed {
  const Tile& tile;

  const T* operand(int index) const { return static_cast<const T*>(tile.operands[index]); }

  // `function` takes the first two operands. A unary one gets its only operand twice.
  template <class Result = T, class Function>
  GQ_INLINE void map(Function function) const {
    const T *const a = operand(0), *const b = operand(1);
    Result* __restrict const result = static_cast<Result*>(tile.result);
    for (int64_t i = 0, end = tile.count; i < end; ++i) result[i] = Result(function(a[i], b[i]));
  }

  template <class Function>
  GQ_INLINE void map_vectors(Function function) const {
    const float* const x = operand(0);
    float* const result = static_cast<float*>(tile.result);
    for_lanes(tile.count,
              [&](Lanes lanes) GQ_LAMBDA { lanes.write(result, function(lanes.read(x))); });
  }
};

#define GQ_CASE(name, formula) \
  case Function::name:         \
    return typed.map([](T a, [[maybe_unused]] T b) GQ_LAMBDA { return formula; })

#define GQ_COMPARISON(name, formula) \
  case Function::name:               \
    return typed.template map<uint8_t>([](T a, T b) GQ_LAMBDA { return formula; })

template <class T>
void select_values(Typed<T> typed) {
  const uint8_t* const condition = static_cast<const uint8_t*>(typed.tile.operands[0]);
  const T *const if_true = typed.operand(1), *const if_false = typed.operand(2);
  T* __restrict const result = static_cast<T*>(typed.tile.result);
  for (int64_t i = 0, end = typed.tile.count; i < end; ++i) {
    const T a = if_true[i], b = if_false[i];
    result[i] = condition[i] ? a : b;
  }
}

// The functions that are the same for every type.
template <class T>
void map_any(Function function, Typed<T> typed) {
  switch (function) {
    GQ_COMPARISON(eq, a == b);
    GQ_COMPARISON(ne, a != b);
    GQ_COMPARISON(lt, a < b);
    GQ_COMPARISON(le, a <= b);
    GQ_COMPARISON(gt, a > b);
    GQ_COMPARISON(ge, a >= b);
    GQ_CASE(maximum, (a > b) | (a != a) ? a : b);
    GQ_CASE(minimum, (a < b) | (a != a) ? a : b);
    GQ_CASE(sign, int(a > 0) - int(a < 0));
    case Function::where:
      return select_values(typed);
    default:
      __builtin_trap();
  }
}

template <class T>
void map_bits(Function function, Typed<T> typed) {
  switch (function) {
    GQ_CASE(bitwise_and, a & b);
    GQ_CASE(bitwise_or, a | b);
    GQ_CASE(bitwise_xor, a ^ b);
    default:
      return map_any(function, typed);
  }
}

// The caller refuses a divisor of zero. One of -1 could overflow, which traps.
GQ_INLINE int64_t quotient_of(int64_t a, int64_t b) { return b == -1 ? -uint64_t(a) : a / b; }
GQ_INLINE int64_t rest_of(int64_t a, int64_t b) { return b == -1 ? 0 : a % b; }
GQ_INLINE double rest_of(double a, double b) { return __builtin_fmod(a, b); }
GQ_INLINE float rest_of(float a, float b) { return __builtin_fmodf(a, b); }

// Whether a quotient that was rounded toward zero lies above the true one.
template <class T>
GQ_INLINE bool was_rounded_up(T rest, T divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0);
}

template <class T>
GQ_INLINE T floored_rest(T a, T b) {
  const T rest = rest_of(a, b);
  return was_rounded_up(rest, b) ? rest + b : rest;
}

// As Python's, which is exact where floor(a / b) is not.
template <class T>
GQ_INLINE T floored_quotient(T a, T b) {
  if (b == 0) return a / b;
  const T rest = rest_of(a, b), quotient = (a - rest) / b - was_rounded_up(rest, b);
  const T whole = T(__builtin_floor(quotient));
  return quotient - whole > T(0.5) ? whole + 1 : whole;
}

int64_t integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1, square = base;
  for (uint64_t left = exponent; left; left >>= 1, square *= square) {
    if (left & 1) result *= square;
  }
  return result;
}

// Sums and products wrap around.
void map_integers(Function function, Typed<int64_t> typed) {
  using T = int64_t;
  switch (function) {
    GQ_CASE(add, uint64_t(a) + b);
    GQ_CASE(sub, uint64_t(a) - b);
    GQ_CASE(mul, uint64_t(a) * b);
    GQ_CASE(neg, -uint64_t(a));
    GQ_CASE(abs, a < 0 ? -uint64_t(a) : a);
    GQ_CASE(pow, integer_power(a, b));
    GQ_CASE(trunc_divide, quotient_of(a, b));
    GQ_CASE(floor_divide, quotient_of(a, b) - was_rounded_up(rest_of(a, b), b));
    GQ_CASE(fmod, rest_of(a, b));
    GQ_CASE(remainder, floored_rest(a, b));
    default:
      return map_bits(function, typed);
  }
}

#define GQ_LIBRARY(name, ...) \
  (sizeof(T) == 4 ? T(__builtin_##name##f(__VA_ARGS__)) : T(__builtin_##name(__VA_ARGS__)))

template <class T>
void map_reals(Function function, Typed<T> typed) {
  switch (function) {
    GQ_CASE(add, a + b);
    GQ_CASE(sub, a - b);
    GQ_CASE(mul, a * b);
    GQ_CASE(div, a / b);
    GQ_CASE(neg, -a);
    GQ_CASE(abs, GQ_LIBRARY(fabs, a));
    GQ_CASE(pow, GQ_LIBRARY(pow, a, b));
    GQ_CASE(trunc_divide, GQ_LIBRARY(trunc, a / b));
    GQ_CASE(floor_divide, floored_quotient(a, b));
    GQ_CASE(fmod, rest_of(a, b));
    GQ_CASE(remainder, floored_rest(a, b));
    GQ_CASE(floor, GQ_LIBRARY(floor, a));
    GQ_CASE(ceil, GQ_LIBRARY(ceil, a));
    GQ_CASE(round, GQ_LIBRARY(rint, a));
    GQ_CASE(trunc, GQ_LIBRARY(trunc, a));
    GQ_CASE(sqrt, GQ_LIBRARY(sqrt, a));
    default:
      return map_any(function, typed);
  }
}

void map_doubles(Function function, Typed<double> typed) {
  using T = double;
  switch (function) {
    GQ_CASE(erf, __builtin_erf(a));
    GQ_CASE(exp, __builtin_exp(a));
    GQ_CASE(expm1, __builtin_expm1(a));
    GQ_CASE(log, __builtin_log(a));
    GQ_CASE(log1p, __builtin_log1p(a));
    GQ_CASE(sin, __builtin_sin(a));
    GQ_CASE(cos, __builtin_cos(a));
    default:
      return map_reals(function, typed);
  }
}

void map_floats(Function function, Typed<float> typed) {
  switch (function) {
    case Function::erf:
      return typed.map_vectors([](Floats x) GQ_LAMBDA { return erf(x); });
    case Function::exp:
      return typed.map_vectors([](Floats x) GQ_LAMBDA { return exp(x); });
    case Function::expm1:
      return typed.map_vectors([](Floats x) GQ_LAMBDA { return expm1(x); });
    case Function::log:
      return typed.map_vectors([](Floats x) GQ_LAMBDA { return log(x); });
    case Function::log1p:
      return typed.map_vectors([](Floats x) GQ_LAMBDA { return log1p(x); });
    case Function::sin:
      return typed.map_vectors([](Floats x) GQ_LAMBDA { return sine<0>(x); });
    case Function::cos:
      return typed.map_vectors([](Floats x) GQ_LAMBDA { return sine<1>(x); });
    default:
      return map_reals(function, typed);
  }
}

#undef GQ_CASE
#undef GQ_COMPARISON
#undef GQ_LIBRARY

void map_tile(Function function, Lane lane, const Tile& tile) {
  switch (lane) {
    case Lane::boolean:
      return map_bits(function, Typed<uint8_t>{tile});
    case Lane::int64:
      return map_integers(function, {tile});
    case Lane::float32:
      return map_floats(function, {tile});
    case Lane::float64:
      return map_doubles(function, {tile});
  }
}

float dot_product(const float* x, const float* y, int64_t count) {
  return ordered_sum(count, [&](Lanes lanes) GQ_LAMBDA { return lanes.read(x) * lanes.read(y); });
}

void add_scaled_codes(const int8_t* codes, float scale, int64_t count, float* __restrict sums) {
  for (int64_t i = 0; i < count; ++i) sums[i] += codes[i] * scale;
}

}  // namespace
}  // namespace gq
