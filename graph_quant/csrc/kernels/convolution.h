// A block of patches times a strip of channels: one integer sum for each tap, added in float.
#pragma once

#include "strip.h"

namespace gq {
namespace {

// Where the prefetching of each tap begins, from its own weights, and how fast it goes.
struct Lookahead {
  int64_t bytes, bytes_per_step;
};

// Adds the taps from `first` to `end` to the totals.
template <int R, int P>
__attribute__((noinline)) void multiply_taps(const Taps& taps, int64_t first, int64_t end,
                                             int64_t panel, const Rows& rows, int64_t row,
                                             Lookahead ahead, float* __restrict totals) {
  constexpr int V = P * kPanelVectors;
  const int64_t stride = rows.stride, panel_bytes = taps.panel_bytes;
  const BlockTerm* const terms = rows.terms;
  for (int64_t t = first; t < end; ++t) {
    const Tap& tap = taps.taps[t];
    const int64_t* const picks = rows.picks + t * rows.count + row;
    // Any codes will do for padding, whose scale is zero.
    const uint8_t* starts[R];
    GQ_UNROLL for (int r = 0; r < R; ++r) {
      starts[r] = rows.codes + larger<int64_t>(picks[r], 0) * stride;
    }
    int64_t at = 0;
    const auto codes_of = [&](int r) GQ_LAMBDA { return starts[r] + at; };
    const uint8_t* weights = tap.codes + panel * panel_bytes;
    const uint8_t* const stop = weights + panel_bytes;
    Prefetcher prefetcher =
        Prefetcher::in_order(uintptr_t(weights) + ahead.bytes, ahead.bytes_per_step);
    Ints sums[R][V];
    for_tile<R, V>([&](int r, int v) GQ_LAMBDA {
      sums[r][v] = Ints(load<Words>(tap.sums + panel * kPanel + v * kLanes) *
                        uint32_t(terms[picks[r]].minus_zero_point));
    });
    do {
      prefetcher.step<1>();
      multiply_step<R, P, WeightFormat::int8, 0>(sums, codes_of, weights, panel_bytes);
      at += 4;
      weights += kStepBytes;
    } while (weights != stop);
    // Keeps the totals in memory: the registers belong to the integer sums.
    asm volatile("" : : "r"(totals) : "memory");
    float* const corner = totals + panel * kPanel - tap.skip;
    const float* const scale = tap.scale + panel * kPanel;
    for_tile<R, V>([&](int r, int v) GQ_LAMBDA {
      float* const total = corner + r * kSumsStride + v * kLanes;
      store(total, fma(to_floats(sums[r][v]) * terms[picks[r]].scale,
                       load<Floats>(scale + v * kLanes), load<Floats>(total)));
    });
  }
}

template <int R>
void multiply_patches(const Taps& taps, int64_t taps_at_once, const Rows& rows, int64_t row,
                      float* totals) {
  constexpr int P = tile_panels(R);
  for (int r = 0; r < R; ++r) {
    GQ_UNROLL for (int at = 0; at < kTapStrip; at += kLanes) {
      store(totals + r * kSumsStride + at, Floats{});
    }
  }
  // The next strip's panels follow each tap's own, and every tile asks for its share of them.
  const int64_t share = P * taps.panel_bytes * row / rows.count;
  const Lookahead ahead{taps.panels * taps.panel_bytes + share,
                        smaller<int64_t>(P * kStepBytes * R / rows.count + 1, 64)};
  for (int64_t t = 0; t < taps.count; t += taps_at_once) {
    int64_t p = 0;
    for (; p + P <= taps.panels; p += P) {
      multiply_taps<R, P>(taps, t, t + taps_at_once, p, rows, row, ahead, totals);
    }
    for (; p < taps.panels; ++p) {
      multiply_taps<R, 1>(taps, t, t + taps_at_once, p, rows, row, ahead, totals);
    }
  }
}

// Adds one tap of `panels` panels, from `first` on, to the totals of all rows.
GQ_INLINE void add_block_tap(const Rows& rows, const Taps& taps, int64_t t, int64_t first,
                             int64_t panels) {
  const Tap& tap = taps.taps[t];
  const int64_t count = rows.count, of_a_panel = block_sums_of_a_panel(count);
  const uint8_t* const codes = tap.codes + first * taps.panel_bytes;
  const bool is_last = t + 1 == taps.count;
  const intptr_t ahead = is_last ? taps.taps[0].codes - tap.codes + panels * taps.panel_bytes
                                 : taps.taps[t + 1].codes - tap.codes;
  rows.block_product->multiply(rows.blocks[t], {codes, panels, taps.panel_bytes, ahead},
                               rows.block_sums);
  const int32_t centre = rows.blocks[t].centre;
  const BlockTerm* const terms = rows.terms;
  const int64_t* const picks = rows.picks + t * count;
  for (int64_t p = 0; p < panels; ++p) {
    const int32_t* __restrict sums = rows.block_sums + p * of_a_panel;
    float* __restrict totals = rows.block_totals + (first + p) * of_a_panel;
    Words weight_sums[kPanelVectors];
    Floats scales[kPanelVectors];
    memcpy(weight_sums, tap.sums + (first + p) * kPanel, sizeof weight_sums);
    memcpy(scales, tap.scale + (first + p) * kPanel, sizeof scales);
    for (int64_t r = 0; r < count; ++r, sums += kPanel, totals += kPanel) {
      const BlockTerm term = terms[picks[r]];
      GQ_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats product = scaled_block_sums(sums + v * kLanes, weight_sums[v], centre, term);
        const Floats before = t ? load<Floats>(totals + v * kLanes) : Floats{};
        store(totals + v * kLanes, fma(product, scales[v], before));
      }
    }
  }
}

void convolve_blocks(const Rows& rows, const Taps& taps, const Output& out, const Strip& strip) {
  // Their sums and totals stay in L1.
  constexpr int64_t kPanelsAtOnce = 2;
  for (int64_t first = 0; first < taps.panels; first += kPanelsAtOnce) {
    const int64_t panels = smaller(kPanelsAtOnce, taps.panels - first);
    for (int64_t t = 0; t < taps.count; ++t) add_block_tap(rows, taps, t, first, panels);
  }
  alignas(64) float totals[kTileRows * kSumsStride];
  const int64_t of_a_panel = block_sums_of_a_panel(rows.count);
  for_tiles(rows.count, out, strip, totals, [&](int64_t row, int64_t count) GQ_LAMBDA {
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t p = 0; p < taps.panels; ++p) {
        memcpy(totals + r * kSumsStride + p * kPanel,
               rows.block_totals + p * of_a_panel + (row + r) * kPanel, kPanel * sizeof *totals);
      }
    }
  });
}

void convolution_strip(const Rows& rows, const Taps& taps, const Output& out, const Strip& strip) {
  if (rows.blocks) return convolve_blocks(rows, taps, out, strip);
  // The channels that share a panel with the strip's land beside its totals.
  constexpr int64_t kMargin = 2 * kPanel;
  alignas(64) float room[kMargin + kTileRows * kSumsStride] = {};
  float* const totals = room + kMargin;
  bool lines_up = true;
  for (int64_t t = 0; t < taps.count; ++t) lines_up &= taps.taps[t].skip == taps.taps[0].skip;
  for_tiles(rows.count, out, strip, totals, [&](int64_t row, int64_t count) GQ_LAMBDA {
    with_constant<kTileRows>(count, [&](auto tile_rows) {
      // Each channel adds its taps in order, even if they lie in different tiles.
      multiply_patches<decltype(tile_rows)::value>(taps, lines_up ? taps.count : 1, rows, row,
                                                   totals);
    });
  });
}

}  // namespace
}  // namespace gq
