// The tile for so few rows that it waits for memory, as in decoding.
#pragma once

#include "one_sum_tile.h"

namespace gq {
namespace {

// With registers enough, more rows than the usual tile's still leave room for two panels.
constexpr int kRowsOfTwoPanels = kAccumulators / (2 * kPanelVectors);
constexpr int kStreamRows = kRowsOfTwoPanels > kTileRows ? kRowsOfTwoPanels : kTileRows;

// One block of two-level weights, without its zero points.
template <int R, int V>
GQ_INLINE void multiply_nibbles(Ints (&sums)[R][V], const uint8_t* codes, int64_t stride,
                                const uint8_t* weights, int64_t panel_bytes,
                                const Ints (&multipliers)[V]) {
  const auto stored = [&](int v, int step) GQ_LAMBDA {
    return weights + v / kPanelVectors * panel_bytes + v % kPanelVectors * sizeof(Ints) +
           step * kStepBytes;
  };
  const auto nibbles_of = [&](int v, int quad) GQ_LAMBDA {
    return quad % 2 ? load_weights<WeightFormat::uint4, 1>(stored(v, quad / 2))
                    : load_weights<WeightFormat::uint4, 0>(stored(v, quad / 2));
  };
#ifdef GQ_HAS_NIBBLE_PRODUCTS
  GQ_UNROLL for (int v = 0; v < V; ++v) {
    GQ_UNROLL for (int half = 0; half < 2; ++half) {
      Ints nibbles[4];
      GQ_UNROLL for (int i = 0; i < 4; ++i) nibbles[i] = nibbles_of(v, 4 * half + i);
      GQ_UNROLL for (int r = 0; r < R; ++r) {
        sums[r][v] += nibble_products(codes + r * stride + 16 * half, nibbles, multipliers[v]);
      }
    }
  }
#else
  GQ_UNROLL for (int quad = 0; quad < kTwoLevelBlock / 4; ++quad) {
    Ints columns[V];
    // No product passes 127, so two share a multiply.
    GQ_UNROLL for (int v = 0; v < V; ++v) {
      columns[v] = Ints(Halves(nibbles_of(v, quad)) * Halves(multipliers[v]));
    }
    GQ_UNROLL for (int r = 0; r < R; ++r) {
      const Ints four_codes = splat(load<int32_t>(codes + r * stride + 4 * quad));
      GQ_UNROLL for (int v = 0; v < V; ++v) {
        sums[r][v] = dot<false>(sums[r][v], four_codes, columns[v]);
      }
      end_tile_row();
    }
  }
#endif
}

template <int R, int V>
GQ_INLINE void multiply_two_level_block(Ints (&sums)[R][V], const Panels& panels, int64_t block,
                                        const Rows& rows) {
  Ints multipliers[V];
  GQ_UNROLL for (int v = 0; v < V; ++v) {
    const int32_t* const scales = panels.scales + v / kPanelVectors * panels.panel_words;
    const Words byte = block_byte(scales + v % kPanelVectors * kLanes, block);
    const Words multiplier = byte >> 4 & 15u;
    multipliers[v] = Ints(multiplier | multiplier << 16);
    const Ints offset = multiply_pairs(Ints(byte & 15u), Ints(multiplier));
    GQ_UNROLL for (int r = 0; r < R; ++r) {
      sums[r][v] = add_pair_products(sums[r][v], offset, splat(-rows.code_sums[block * R + r]));
    }
  }
  multiply_nibbles(sums, rows.codes + block * kTwoLevelBlock, rows.stride,
                   panels.codes + block * kTwoLevelBytes, panels.panel_bytes, multipliers);
}

// Of all a tile's streams together. With less, a tile of several rows leaves memory idle.
constexpr int64_t kBytesAhead = 8192;

// Each panel is fetched as a stream of its own, which near its end moves on to the panels that
// begin at `following`.
template <int R, int P, bool TwoLevel>
__attribute__((noinline)) void multiply_streams(const Panels& panels, const Rows& rows,
                                                uintptr_t following, float* __restrict totals) {
  constexpr int64_t kTurnBytes = TwoLevel ? kTwoLevelBytes : kStepBytes;
  const int64_t stride = rows.stride, panel_bytes = panels.panel_bytes;
  const int64_t lead = smaller(kBytesAhead / P / kTurnBytes * kTurnBytes, panel_bytes);
  with_sums<R, P>(panels, rows.terms, totals, [&](auto& sums) GQ_LAMBDA {
    uintptr_t ahead = uintptr_t(panels.codes) + lead;
    const uint8_t *weights = panels.codes, *codes = rows.codes;
    const uint8_t *const end = weights + panel_bytes, *const turning_point = end - lead;
    do {
      if (weights == turning_point) ahead = following;
      GQ_UNROLL for (int at = 0; at < kTurnBytes; at += kStepBytes) {
        GQ_UNROLL for (int p = 0; p < P; ++p) {
          __builtin_prefetch(reinterpret_cast<const void*>(ahead + at + p * panel_bytes));
        }
      }
      if constexpr (TwoLevel) {
        multiply_two_level_block(sums, panels, uint64_t(weights - panels.codes) / kTurnBytes, rows);
      } else {
        const auto codes_of = [&](int r) GQ_LAMBDA { return codes + r * stride; };
        multiply_step<R, P, WeightFormat::int8, 0>(sums, codes_of, weights, panel_bytes);
        codes += 4;
      }
      ahead += kTurnBytes;
      weights += kTurnBytes;
    } while (weights != end);
  });
}

// The multipliers and the nibbles take registers.
constexpr int two_level_panels(int rows) {
  const int fit = (kAccumulators + 4) / ((rows + 2) * kPanelVectors);
  return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

// For all the rows at once. `following` is where the weights that are read next begin.
void stream_panels(const Panels& panels, int64_t count, const Rows& rows, uintptr_t following,
                   float* totals) {
  with_constant<kStreamRows>(rows.count, [&](auto row_count) {
    constexpr int R = decltype(row_count)::value;
    const auto multiply = [&](auto is_two_level) {
      constexpr bool kTwoLevel = decltype(is_two_level)::value;
      constexpr int P = kTwoLevel ? two_level_panels(R) : tile_panels(R);
      for_panel_tiles<P, !kTwoLevel>(count, [&](int64_t p, auto width) GQ_LAMBDA {
        const int64_t next = p + width.value;
        multiply_streams<R, decltype(width)::value, kTwoLevel>(
            panels.from(p), rows, next < count ? uintptr_t(panels.from(next).codes) : following,
            totals + p * kPanel);
      });
    };
    panels.scales ? multiply(Constant<true>{}) : multiply(Constant<false>{});
  });
}

}  // namespace
}  // namespace gq
