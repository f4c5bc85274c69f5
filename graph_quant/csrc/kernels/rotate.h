// The block Hadamard transform. Its stages join values 1, 2, 4 ... apart, in that order whatever
// the vector width, so that every path gives the same bits.
#pragma once

#include "lanes.h"

namespace gq {
namespace {

template <int Distance = 1>
GQ_INLINE Floats mix_lanes(Floats v) {
  static constexpr int32_t kIndex[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Floats signs = (load<Ints>(kIndex) & Distance) != 0 ? splat(-1.0f) : splat(1.0f);
  const Floats other = shuffle<Swap<Distance>>(v, v);
  // The product is exact, so both forms round once. The narrowest path may lack a fast fma.
  v = kLanes > 4 ? fma(v, signs, other) : v * signs + other;
  if constexpr (2 * Distance < kLanes) return mix_lanes<2 * Distance>(v);
  return v;
}

template <int Vectors, bool HasFactors>
GQ_INLINE void rotate_block(const float* x, const float* factors, float* y) {
  if constexpr (Vectors > 8) {
    // More would not stay in 16 registers.
    constexpr int kHalf = Vectors / 2 * kLanes;
    rotate_block<Vectors / 2, HasFactors>(x, factors, y);
    rotate_block<Vectors / 2, HasFactors>(x + kHalf, factors + HasFactors * kHalf, y + kHalf);
    GQ_UNROLL for (int at = 0; at < kHalf; at += kLanes) {
      const Floats a = load<Floats>(y + at), b = load<Floats>(y + kHalf + at);
      store(y + at, a + b);
      store(y + kHalf + at, a - b);
    }
  } else {
    Floats v[Vectors];
    GQ_UNROLL for (int i = 0; i < Vectors; ++i) {
      if (i * kLanes % 16 == 0) prefetch_ahead(x + i * kLanes);
      v[i] = load<Floats>(x + i * kLanes);
      if constexpr (HasFactors) v[i] *= load<Floats>(factors + i * kLanes);
      v[i] = mix_lanes(v[i]);
    }
    GQ_UNROLL for (int stage = 0; stage < 3; ++stage) {
      const int distance = 1 << stage;
      GQ_UNROLL for (int i = 0; i < Vectors; ++i) {
        if (distance >= Vectors || i & distance) continue;
        const Floats a = v[i], b = v[i | distance];
        v[i] = a + b;
        v[i | distance] = a - b;
      }
    }
    GQ_UNROLL for (int i = 0; i < Vectors; ++i) store(y + i * kLanes, v[i]);
  }
}

void rotate_short_blocks(const float* x, int64_t count, Rotation rotation, float* y) {
  for_lanes(count, [&](Lanes lanes) GQ_LAMBDA {
    lanes.write(y, rotation.factors ? lanes.read(x) * lanes.read(rotation.factors) : lanes.read(x));
  });
  for (int64_t distance = 1; distance < rotation.block; distance *= 2) {
    for (int64_t i = 0; i < count; ++i) {
      if (i & distance) continue;
      const float a = y[i], b = y[i | distance];
      y[i] = a + b;
      y[i | distance] = a - b;
    }
  }
}

template <int Block, bool HasFactors>
GQ_INLINE void rotate_each(const FloatRows& x, const float* factors, float* y) {
  const auto [values, count, width, stride] = x;
  for (int64_t r = 0; r < count; ++r) {
    for (int64_t at = 0; at < width; at += Block) {
      rotate_block<Block / kLanes, HasFactors>(values + r * stride + at, factors + HasFactors * at,
                                               y + r * stride + at);
    }
  }
}

template <int Block = 128>
GQ_INLINE void rotate_blocks(const FloatRows& x, Rotation rotation, float* y) {
  if constexpr (Block < kLanes) {
    for (int64_t r = 0; r < x.count; ++r) {
      rotate_short_blocks(x.values + r * x.stride, x.width, rotation, y + r * x.stride);
    }
  } else if (rotation.block < Block) {
    rotate_blocks<Block / 2>(x, rotation, y);
  } else if (rotation.factors) {
    rotate_each<Block, true>(x, rotation.factors, y);
  } else {
    rotate_each<Block, false>(x, nullptr, y);
  }
}

void rotate(const FloatRows& x, Rotation rotation, float* y) { rotate_blocks(x, rotation, y); }

}  // namespace
}  // namespace gq
