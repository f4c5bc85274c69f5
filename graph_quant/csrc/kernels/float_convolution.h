// A convolution in float, for layers too narrow for the integer tile. Each output adds its
// products in the order of its weights, so no other position or channel can change its bits.
#pragma once

#include "strip.h"

namespace gq {
namespace {

constexpr int stencil_vectors(int rows) { return kFloatAccumulators / rows >= 4 ? 4 : 2; }

template <int R, bool Depthwise, int V = stencil_vectors(R)>
void multiply_stencil(const Stencil& stencil, int64_t row, int64_t column, int64_t columns,
                      float* __restrict totals) {
  for (; columns - column > (V - 1) * kLanes; column += V * kLanes) {
    const float* corners[R];
    GQ_UNROLL for (int r = 0; r < R; ++r) {
      corners[r] = stencil.corners[row + r] + (Depthwise ? column : 0);
    }
    Floats sums[R][V];
    for_tile<R, V>([&](int r, int v) GQ_LAMBDA { sums[r][v] = Floats{}; });
    const float* weights = stencil.weights + column;
    for (int64_t k = 0; k < stencil.depth; ++k, weights += stencil.stride) {
      const int64_t offset = stencil.offsets[k];
      for_tile<R, V>([&](int r, int v) GQ_LAMBDA {
        const float* const input = corners[r] + offset;
        const Floats x = Depthwise ? load<Floats>(input + v * kLanes) : splat(*input);
        sums[r][v] = fma(x, load<Floats>(weights + v * kLanes), sums[r][v]);
      });
    }
    for_tile<R, V>([&](int r, int v) GQ_LAMBDA {
      store(totals + r * kSumsStride + column + v * kLanes, sums[r][v]);
    });
  }
  if constexpr (V > 1) multiply_stencil<R, Depthwise, V / 2>(stencil, row, column, columns, totals);
}

void float_strip(const Stencil& stencil, const Output& out, const Strip& strip) {
  alignas(64) float totals[kTileRows * kSumsStride];
  for_tiles(stencil.count, out, strip, totals, [&](int64_t row, int64_t count) GQ_LAMBDA {
    with_constant<kTileRows>(count, [&](auto tile_rows) {
      constexpr int R = decltype(tile_rows)::value;
      stencil.is_depthwise ? multiply_stencil<R, true>(stencil, row, 0, strip.columns, totals)
                           : multiply_stencil<R, false>(stencil, row, 0, strip.columns, totals);
    });
  });
}

}  // namespace
}  // namespace gq
