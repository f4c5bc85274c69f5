// Lane-by-lane forms of the primitives that an instruction set has nothing better for.
#pragma once

#include "vector.h"

namespace gq {
namespace {
namespace portable {

// Lanes from `count` on are zero.
GQ_INLINE Floats load_first(const float* from, int count) {
  Floats v{};
  for (int i = 0; i < count; ++i) v[i] = from[i];
  return v;
}

GQ_INLINE void store_first(float* to, Floats v, int count) {
  for (int i = 0; i < count; ++i) to[i] = v[i];
}

GQ_INLINE void store_low_bytes(uint8_t* to, Ints v) {
  GQ_UNROLL for (int i = 0; i < kLanes; ++i) to[i] = uint8_t(v[i]);
}

// Rounds, shifts and clamps four vectors to 0..255. The steps are NaN or under 2^14 in size.
GQ_INLINE void store_codes(uint8_t* to, const Floats (&steps)[4], int32_t zero_point) {
  const Floats low = splat(float(-zero_point)), high = low + 255.0f;
  GQ_UNROLL for (int i = 0; i < 4; ++i) {
    const Floats clamped = smaller(larger(steps[i], low), high);
    store_low_bytes(to + i * kLanes, Ints(clamped + kRounder) + zero_point);
  }
}

// The sum of the products of each lane's two int16 halves.
GQ_INLINE Ints multiply_pairs(Ints a, Ints b) {
  const auto low = [](Ints v) { return Ints(Words(v) << 16) >> 16; };
  return low(a) * low(b) + (a >> 16) * (b >> 16);
}

GQ_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) { return sums + multiply_pairs(a, b); }

// Rounds two vectors to the nearest int16, ties to even. What does not fit gives any value.
GQ_INLINE void store_shorts(int16_t* to, Floats a, Floats b) {
  typedef int16_t Shorts __attribute__((vector_size(2 * kLanes)));
  store(to, __builtin_convertvector(Ints(a + kRounder), Shorts));
  store(to + kLanes, __builtin_convertvector(Ints(b + kRounder), Shorts));
}

// Two for each lane.
GQ_INLINE Ints load_bytes_as_shorts(const int8_t* from) {
  typedef int8_t Narrow __attribute__((vector_size(2 * kLanes)));
  typedef int16_t Wide __attribute__((vector_size(4 * kLanes)));
  return Ints(__builtin_convertvector(load<Narrow>(from), Wide));
}

}  // namespace portable
}  // namespace
}  // namespace gq
