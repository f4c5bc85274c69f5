// Vector types of GQ_LANES 32-bit lanes, and what the compiler can do with them unaided.
// Everything under simd/ and kernels/ has internal linkage and uses no standard-library
// templates, so the linker cannot leak one instruction set's code into another's.
#pragma once

#include <stdint.h>
#include <string.h>

#define GQ_INLINE inline __attribute__((always_inline))
#define GQ_UNROLL _Pragma("GCC unroll 32")

namespace gq {
namespace {

constexpr int kLanes = GQ_LANES;
typedef float Floats __attribute__((vector_size(4 * GQ_LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * GQ_LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * GQ_LANES)));
typedef uint16_t Halves __attribute__((vector_size(4 * GQ_LANES)));
typedef uint8_t Bytes __attribute__((vector_size(4 * GQ_LANES)));

// Adding this leaves the nearest integer, ties to even, in the low bits.
constexpr float kRounder = 0x1.8p23f;

template <class Vector>
GQ_INLINE Vector load(const void* from) {
  Vector v;
  memcpy(&v, from, sizeof v);
  return v;
}

template <class Vector>
GQ_INLINE void store(void* to, Vector v) {
  memcpy(to, &v, sizeof v);
}

GQ_INLINE Floats splat(float x) { return x - Floats{}; }
GQ_INLINE Ints splat(int32_t x) { return x + Ints{}; }
GQ_INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

// Both return `b` if either is NaN, as the x86 instructions do.
template <class T>
GQ_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
GQ_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// Lane i of the result is lane `Pick::lane(i)` of a followed by b.
template <class Pick, class Vector, int... I>
GQ_INLINE Vector shuffle(Vector a, Vector b) {
  if constexpr (sizeof...(I) < kLanes) {
    return shuffle<Pick, Vector, I..., sizeof...(I)>(a, b);
  } else {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Pick::lane(I)...);
#else
    return __builtin_shuffle(a, b, Ints{Pick::lane(I)...});
#endif
  }
}

template <int Distance>
struct Swap {
  static constexpr int lane(int i) { return i ^ Distance; }
};

template <int Half>
struct Zip {
  static constexpr int lane(int i) { return Half * kLanes / 2 + i / 2 + i % 2 * kLanes; }
};

// Undoes the order in which x86 packs four vectors, 128 bits at a time.
struct Unpack {
  static constexpr int lane(int i) { return i % (kLanes / 4) * 4 + i / (kLanes / 4); }
};

// Combines the halves, then their halves, and so on.
template <int Distance = kLanes / 2, class Vector, class Combine>
GQ_INLINE auto reduce(Vector v, Combine combine) {
  v = combine(v, shuffle<Swap<Distance>>(v, v));
  if constexpr (Distance > 1) {
    return reduce<Distance / 2>(v, combine);
  } else {
    return +v[0];
  }
}

template <class Vector>
GQ_INLINE auto largest_lane(Vector v) {
  return reduce(v, [](Vector a, Vector b) { return larger(a, b); });
}

template <class Vector>
GQ_INLINE auto lane_sum(Vector v) {
  return reduce(v, [](Vector a, Vector b) { return a + b; });
}

// Lane i of the result is the largest lane of `rows[i]`.
GQ_INLINE Words largest_lanes(Words (&rows)[kLanes]) {
  GQ_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    GQ_UNROLL for (int i = 0; i < half; ++i) {
      rows[i] = larger(shuffle<Zip<0>>(rows[i], rows[i + half]),
                       shuffle<Zip<1>>(rows[i], rows[i + half]));
    }
  }
  return rows[0];
}

// Alternates runs of `Run` lanes of a and b, from one half of each stretch of `Span` lanes.
template <int Run, int Span, int Half>
struct Weave {
  static constexpr int lane(int i) {
    return i / Span * Span + Half * Span / 2 + i % Span / (2 * Run) * Run + i % Run +
           i / Run % 2 * kLanes;
  }
};

// Transposes squares of four within 128 bits, where shuffles are cheap, and then moves those.
template <int Run = 1>
GQ_INLINE void transpose(Floats (&rows)[kLanes]) {
  constexpr int kSpan = Run < 4 ? 4 : 2 * Run;
  Floats woven[kLanes];
  GQ_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & Run) continue;
    const int low = Run == 2 ? i + i % 2 : i, high = Run == 2 ? low + 1 : i + Run;
    woven[low] = shuffle<Weave<Run, kSpan, 0>>(rows[i], rows[i + Run]);
    woven[high] = shuffle<Weave<Run, kSpan, 1>>(rows[i], rows[i + Run]);
  }
  GQ_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = woven[i];
  if constexpr (2 * Run < kLanes) transpose<2 * Run>(rows);
}

}  // namespace
}  // namespace gq
