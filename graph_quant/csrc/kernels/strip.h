// A block of rows times a strip of channels. The output stage runs while the tile is in cache.
#pragma once

#include "activations.h"
#include "block_product.h"
#include "quantize.h"
#include "rotate.h"
#include "stream_tile.h"

namespace gq {
namespace {

template <int R, WeightFormat Format, bool ScalePerBlock>
void multiply_panels(const Weight& weight, const Rows& rows, int64_t row, int64_t column,
                     int64_t columns, Prefetcher& prefetcher, float* totals) {
  constexpr bool kIsDefault = Format == WeightFormat::int8 && !ScalePerBlock;
  const int64_t first = column / kPanel, count = (columns + kPanel - 1) / kPanel;
  for_panel_tiles<tile_panels(R), kIsDefault>(count, [&](int64_t p, auto width) GQ_LAMBDA {
    multiply_tile<R, decltype(width)::value, Format, ScalePerBlock>(
        weight, rows, row, first + p, prefetcher, totals + p * kPanel);
  });
}

using MultiplyPanels = void (*)(const Weight&, const Rows&, int64_t, int64_t, int64_t, Prefetcher&,
                                float*);

MultiplyPanels multiplier_for(const Weight& weight, int64_t rows) {
  MultiplyPanels chosen = nullptr;
  with_constant<kTileRows>(rows, [&](auto count) {
    constexpr int R = decltype(count)::value;
    if (weight.format == WeightFormat::uint4) {
      chosen = multiply_panels<R, WeightFormat::uint4, true>;
    } else if (weight.format == WeightFormat::uint8) {
      chosen = weight.scale_per_block ? multiply_panels<R, WeightFormat::uint8, true>
                                      : multiply_panels<R, WeightFormat::uint8, false>;
    } else {
      chosen = weight.scale_per_block ? multiply_panels<R, WeightFormat::int8, true>
                                      : multiply_panels<R, WeightFormat::int8, false>;
    }
  });
  return chosen;
}

auto one_sum_multiplier_for(int64_t rows) {
  auto chosen = multiply_one_sum_panels<1>;
  with_constant<kTileRows>(
      rows, [&](auto count) { chosen = multiply_one_sum_panels<decltype(count)::value>; });
  return chosen;
}

// Applies the channel scales, bias, activation, gate and residual. The result goes to the
// output, or back into `totals` if it is to be quantized.
template <int R>
__attribute__((noinline)) void finish_rows(const Output& out, const Strip& strip, int64_t row,
                                           float* totals) {
  const int64_t width = out.width, corner = row * width + strip.first_column;
  const auto bias_of = [](const Channels& of) {
    return of.weight->bias ? of.weight->bias + of.first : nullptr;
  };
  const Channels &own = strip.channels[0], &up = strip.channels[out.gated];
  const float *const scale = own.weight->scale + own.first, *const bias = bias_of(own);
  const float *const up_scales = up.weight->scale + up.first, *const up_biases = bias_of(up);
  const float* const residual = out.residual ? out.residual + corner : nullptr;
  float* const result = out.values ? out.values + corner : totals;
  const int64_t result_stride = out.values ? width : kSumsStride;
  const bool gated = out.gated, activates_last = out.activates_last;
  const Activation activation = out.activation;
  const float slope = out.slope;
  for_lanes(strip.columns, [&](Lanes lanes) GQ_LAMBDA {
    const Floats channel_scale = lanes.read(scale);
    const Floats channel_bias = bias ? lanes.read(bias) : Floats{};
    Floats y[R];
    GQ_UNROLL for (int r = 0; r < R; ++r) {
      y[r] = fma(load<Floats>(totals + r * kSumsStride + lanes.at), channel_scale, channel_bias);
    }
    const auto add_residual = [&]() GQ_LAMBDA {
      GQ_UNROLL for (int r = 0; r < R; ++r) y[r] += lanes.read(residual + r * width);
    };
    if (residual && activates_last) add_residual();
    activate_vectors(activation, slope, y);
    if (gated) {
      const Floats up_scale = lanes.read(up_scales),
                   up_bias = up_biases ? lanes.read(up_biases) : Floats{};
      GQ_UNROLL for (int r = 0; r < R; ++r) {
        y[r] *=
            fma(load<Floats>(totals + r * kSumsStride + kMaxStrip + lanes.at), up_scale, up_bias);
      }
    }
    if (residual && !activates_last) add_residual();
    GQ_UNROLL for (int r = 0; r < R; ++r) lanes.write(result + r * result_stride, y[r]);
  });
}

void quantize_output(const Output& out, int64_t row, int64_t count, int64_t column, int64_t columns,
                     float* totals) {
  if (out.rotation.block) {
    rotate({totals, count, columns, kSumsStride},
           {out.rotation.factors + column, out.rotation.block}, totals);
  }
  const int64_t groups = (out.width + out.group_size - 1) / out.group_size;
  const int64_t at = row * groups + column / out.group_size;
  quantize_rows({totals, count, columns, kSumsStride}, out.group_size,
                {out.codes + row * out.width + column, out.scale + at, out.zero_point + at,
                 out.width, groups});
}

GQ_INLINE void prefetch_outputs(const Output& out, const Strip& strip, int64_t row, int64_t count) {
  const int64_t corner = (strip.first_row + row) * out.width + strip.first_column;
  if (out.values) prefetch_rows<true>(out.values + corner, count, strip.columns, out.width);
  if (out.residual) prefetch_rows<false>(out.residual + corner, count, strip.columns, out.width);
  if (out.codes) prefetch_rows<true>(out.codes + corner, count, strip.columns, out.width);
}

GQ_INLINE void finish_tile(const Output& out, const Strip& strip, int64_t row, int64_t count,
                           float* totals) {
  const int64_t first = strip.first_row + row;
  with_constant<kTileRows>(count, [&](auto tile_rows) {
    finish_rows<decltype(tile_rows)::value>(out, strip, first, totals);
  });
  if (out.codes) quantize_output(out, first, count, strip.first_column, strip.columns, totals);
}

// Calls `multiply(row, count)` for each tile, and then runs its output stage on `totals`.
template <class Multiply>
GQ_INLINE void for_tiles(int64_t rows, const Output& out, const Strip& strip, float* totals,
                         Multiply multiply) {
  const int64_t tiles = (rows + kTileRows - 1) / kTileRows;
  for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
    // Even tiles: a lone row at the end would cost almost as much as a full tile.
    const int64_t count = rows / tiles + (tile < rows % tiles);
    prefetch_outputs(out, strip, row, count);
    multiply(row, count);
    finish_tile(out, strip, row, count, totals);
    row += count;
  }
}

// Where the next strip's weights begin, for one half of a gate.
GQ_INLINE uintptr_t next_codes(const Strip& strip, int64_t half, int64_t panels) {
  const auto& [weight, first] = strip.next[half];
  if (strip.next_job) return strip.next_job + half * panels * weight->panel_bytes;
  return uintptr_t(weight->codes) + first / kPanel * weight->panel_bytes;
}

void block_strip(const Rows& rows, const Output& out, const Strip& strip, const Panels* weights,
                 int64_t panels, float* totals) {
  const int64_t halves = out.gated ? 2 : 1, of_a_half = panels * block_sums_of_a_panel(rows.count);
  for (int64_t half = 0; half < halves; ++half) {
    const uint8_t* const codes = weights[half].codes;
    const intptr_t ahead = next_codes(strip, half, panels) - uintptr_t(codes);
    rows.block_product->multiply(*rows.blocks, {codes, panels, weights[half].panel_bytes, ahead},
                                 rows.block_sums + half * of_a_half);
  }
  for_tiles(rows.count, out, strip, totals, [&](int64_t row, int64_t count) GQ_LAMBDA {
    for (int64_t half = 0; half < halves; ++half) {
      totals_from_block(rows, rows.block_sums + half * of_a_half, weights[half].sums, panels, row,
                        count, totals + half * kMaxStrip);
    }
  });
}

void stream_strip(const Rows& rows, const Output& out, const Strip& strip, const Panels* weights,
                  int64_t panels, float* totals) {
  const uintptr_t next = next_codes(strip, 0, panels);
  prefetch_outputs(out, strip, 0, rows.count);
  stream_panels(weights[0], panels, rows, out.gated ? uintptr_t(weights[1].codes) : next, totals);
  if (out.gated) stream_panels(weights[1], panels, rows, next, totals + kMaxStrip);
  for (int64_t row = 0; row < rows.count; row += kTileRows) {
    finish_tile(out, strip, row, smaller<int64_t>(kTileRows, rows.count - row),
                totals + row * kSumsStride);
  }
}

// It is paced so that the next strip has arrived by the last tile.
Prefetcher prefetcher_for(const Rows& rows, const Strip& strip, int64_t half, int64_t panel_count) {
  const int64_t tiles = (rows.count + kTileRows - 1) / kTileRows;
  const int tile_rows = int((rows.count + tiles - 1) / tiles), panels = tile_panels(tile_rows);
  const int lines = prefetch_lines(tile_rows, panels);
  const uintptr_t start = next_codes(strip, half, panel_count);
  if (tiles == 1) {
    return Prefetcher::in_streams(start, panel_count * strip.next[half].weight->panel_bytes, lines);
  }
  const int64_t step_bytes = panels * kStepBytes / (rows.unpacked ? 2 : 1);
  return Prefetcher::in_order(start,
                              smaller<int64_t>((step_bytes + tiles - 1) / tiles, lines * 64));
}

// Inlined, since GCC drops the calls of a function that only prefetches.
GQ_INLINE void prefetch_channels(const Channels& channels, int64_t columns) {
  const auto& [weight, first] = channels;
  const int64_t panels = (smaller(columns, weight->out_features - first) + kPanel - 1) / kPanel;
  prefetch_rows<false>(weight->blocks + first / kPanel * weight->panel_words, 1,
                       panels * weight->panel_words, 0);
  prefetch_rows<false>(weight->scale + first, 1, panels * kPanel, 0);
}

void linear_strip(const Rows& rows, const Output& out, const Strip& strip) {
  alignas(64) float totals[kStreamRows * kSumsStride];
  const int64_t columns = strip.columns, halves = out.gated ? 2 : 1;
  const int64_t panel_count = (columns + kPanel - 1) / kPanel;
  alignas(64) int32_t sums[2][kMaxStrip];
  Panels one_sum[2] = {};
  for (int64_t half = 0; half < (rows.is_one_sum ? halves : 0); ++half) {
    // A job's first strip has had no earlier one to do this for it.
    prefetch_channels(strip.channels[half], columns);
    const int64_t before = half * panel_count * kPanel * strip.channels[0].weight->in_features;
    one_sum[half] = read_panels(strip.channels[half], panel_count, sums[half],
                                rows.unpacked ? rows.unpacked + before : nullptr);
    prefetch_channels(strip.next[half], columns);
  }
  if (rows.blocks) return block_strip(rows, out, strip, one_sum, panel_count, totals);
  if (rows.is_one_sum && rows.count <= kStreamRows) {
    return stream_strip(rows, out, strip, one_sum, panel_count, totals);
  }

  Prefetcher prefetchers[2];
  for (int64_t half = 0; half < halves; ++half) {
    prefetchers[half] = prefetcher_for(rows, strip, half, panel_count);
  }
  for_tiles(rows.count, out, strip, totals, [&](int64_t row, int64_t count) GQ_LAMBDA {
    for (int64_t half = 0; half < halves; ++half) {
      const auto& [weight, first] = strip.channels[half];
      float* const to = totals + half * kMaxStrip;
      if (rows.is_one_sum) {
        one_sum_multiplier_for(count)(one_sum[half], panel_count, rows, row, prefetchers[half], to);
      } else {
        multiplier_for(*weight, count)(*weight, rows, row, first, columns, prefetchers[half], to);
      }
    }
  });
}

}  // namespace
}  // namespace gq
