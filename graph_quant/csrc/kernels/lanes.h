// Loops over rows of any length, a vector at a time.
#pragma once

#include "../path.h"

#define GQ_LAMBDA __attribute__((always_inline))

namespace gq {
namespace {

// A vector's place in a row; only the last may be short.
struct Lanes {
  int64_t at;
  int count;

  GQ_INLINE Floats read(const float* row) const {
    return count == kLanes ? load<Floats>(row + at) : load_first(row + at, count);
  }
  GQ_INLINE void write(float* row, Floats v) const {
    count == kLanes ? store(row + at, v) : store_first(row + at, v, count);
  }
  GQ_INLINE Floats zero_rest(Floats v) const {
    static constexpr int32_t kIndex[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return count == kLanes ? v : (load<Ints>(kIndex) < count ? v : Floats{});
  }
};

template <class Body>
GQ_INLINE void for_lanes(int64_t count, Body body) {
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) body(Lanes{at, kLanes});
  if (at < count) body(Lanes{at, int(count - at)});
}

// Adds in 32 chains whatever the vector width, so that every path gives the same bits.
template <class Term>
GQ_INLINE float ordered_sum(int64_t count, Term term) {
  constexpr int kParts = 32 / kLanes;
  Floats parts[kParts] = {};
  int64_t at = 0;
  for (; at + 32 <= count; at += 32) {
    GQ_UNROLL for (int i = 0; i < kParts; ++i) parts[i] += term(Lanes{at + i * kLanes, kLanes});
  }
  GQ_UNROLL for (int i = 0; i < kParts; ++i, at += kLanes) {
    if (at >= count) break;
    const Lanes lanes{at, int(smaller<int64_t>(kLanes, count - at))};
    parts[i] += lanes.zero_rest(term(lanes));
  }
  GQ_UNROLL for (int half = kParts / 2; half > 0; half /= 2) {
    GQ_UNROLL for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
  }
  return lane_sum(parts[0]);
}

template <int R, int V, class Body>
GQ_INLINE void for_tile(Body body) {
  GQ_UNROLL for (int r = 0; r < R; ++r) { GQ_UNROLL for (int v = 0; v < V; ++v) body(r, v); }
}

// Keeps the compiler from loading the next rows' values early. They would push a sum out of the
// registers, and the whole loop would then wait for that sum's round trip through memory.
GQ_INLINE void end_tile_row() { asm volatile(""); }

// Asks for `rows` rows of `columns` values, which the hardware would not see coming.
template <bool ForWriting, class T>
GQ_INLINE void prefetch_rows(const T* first, int64_t rows, int64_t columns, int64_t stride) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t at = 0; at < columns; at += 64 / sizeof(T)) {
      __builtin_prefetch(first + r * stride + at, ForWriting);
    }
  }
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Turns a count from 1 to Most into a compile-time one.
template <int Most, class Body>
GQ_INLINE void with_constant(int64_t count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

// For a kernel that goes through a batch's rows in order. The hardware stops at each page's end.
GQ_INLINE void prefetch_ahead(const float* x) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(x) + 6144), 0, 2);
}

}  // namespace
}  // namespace gq
