// The register tile: a few input rows times a few weight panels, over the whole row length.
#pragma once

#include "lanes.h"

namespace gq {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int64_t kStepBytes = 4 * kPanel;
constexpr int64_t kSumsStride = 2 * kMaxStrip;

constexpr int tile_panels(int rows) {
  const int fit = kAccumulators / (rows * kPanelVectors);
  return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

// Calls `multiply(first, panels)` for each tile of `count` panels, of which `panels` is a constant.
// A tile of one panel is half as fast, but each width that a last tile may have adds code.
template <int P, bool HasEveryWidth, class Multiply>
GQ_INLINE void for_panel_tiles(int64_t count, Multiply multiply) {
  constexpr int kMostLeft = HasEveryWidth && P > 1 ? P - 1 : 1;
  int64_t first = 0;
  for (; first + P <= count; first += P) multiply(first, Constant<P>{});
  for (; first < count; first += kMostLeft)
    with_constant<kMostLeft>(count - first, [&](auto left) GQ_LAMBDA { multiply(first, left); });
}

// A short tile is likely the strip's only one, and must ask for as much as it reads.
constexpr int prefetch_lines(int rows, int panels) { return rows <= 4 ? panels : (panels + 1) / 2; }

// Walks the next strip's weights while this one's are multiplied. Its steps take turns between
// two addresses. They are integers, as they may run past the tensor's end.
struct Prefetcher {
  uintptr_t address, other_address;
  int64_t bytes_per_turn, line_stride;

  // For a strip with many tiles, which leave memory time enough.
  static GQ_INLINE Prefetcher in_order(uintptr_t start, int64_t bytes_per_step) {
    return {start, start + bytes_per_step, 2 * bytes_per_step, 64};
  }

  // For a strip with one tile: each of a turn's lines is in a stream of its own.
  static GQ_INLINE Prefetcher in_streams(uintptr_t start, int64_t bytes, int lines_per_step) {
    return {start, start + bytes / 2, 64, bytes / (2 * lines_per_step)};
  }

  template <int Lines>
  GQ_INLINE void step() {
    GQ_UNROLL for (int i = 0; i < Lines; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + line_stride * i), 0, 2);
    }
    const uintptr_t later = address + bytes_per_turn;
    address = other_address;
    other_address = later;
  }
};

// Four codes for each channel, as signed bytes. `Half` picks the nibble of 4-bit weights.
template <WeightFormat Format, int Half>
GQ_INLINE Ints load_weights(const uint8_t* from) {
  const Words stored = load<Words>(from);
  if constexpr (Format == WeightFormat::uint4) return Ints((stored >> (4 * Half)) & 0x0f0f0f0fu);
  if constexpr (Format == WeightFormat::uint8) return Ints(stored ^ 0x80808080u);
  return Ints(stored);
}

// The block's weight sum and zero point, as two int16 halves.
template <WeightFormat Format>
GQ_INLINE Ints load_offsets(const int32_t* block) {
  const Words word = load<Words>(block);
  if constexpr (Format != WeightFormat::uint4) return Ints(word);
  return Ints(((word & 15u) << 16) | (Words(Ints(word << 16) >> 20) & 0xffffu));
}

template <WeightFormat Format>
GQ_INLINE Floats load_block_scale(const int32_t* block) {
  if constexpr (Format == WeightFormat::uint4) return Floats(load<Words>(block) & 0xffff0000u);
  return load<Floats>(block + kPanel);
}

// `codes_of(r)` points at a row's codes for this step.
template <int R, int P, WeightFormat Format, int Half, class CodesOf>
GQ_INLINE void multiply_step(Ints (&sums)[R][P * kPanelVectors], CodesOf codes_of,
                             const uint8_t* weights, int64_t panel_bytes) {
  constexpr int V = P * kPanelVectors;
  Ints columns[V];
  GQ_UNROLL for (int v = 0; v < V; ++v) {
    columns[v] = load_weights<Format, Half>(weights + v / kPanelVectors * panel_bytes +
                                            v % kPanelVectors * sizeof(Ints));
  }
  GQ_UNROLL for (int r = 0; r < R; ++r) {
    const Ints four_codes = splat(load<int32_t>(codes_of(r) + 4 * Half));
    GQ_UNROLL for (int v = 0; v < V; ++v) {
      sums[r][v] = dot<Format != WeightFormat::uint8>(sums[r][v], four_codes, columns[v]);
    }
    end_tile_row();
  }
}

// Writes, for each row and channel, the sum over blocks of scale * exact integer product.
template <int R, int P, WeightFormat Format, bool ScalePerBlock>
__attribute__((noinline)) void multiply_tile(const Weight& weight, const Rows& rows, int64_t row,
                                             int64_t panel, Prefetcher& next_strip,
                                             float* __restrict totals) {
  constexpr int V = P * kPanelVectors;
  constexpr int64_t kStepCodes = Format == WeightFormat::uint4 ? 8 : 4;
  constexpr int64_t kBlockWords = ScalePerBlock && Format != WeightFormat::uint4 ? 2 : 1;
  const int64_t stride = rows.stride, panel_bytes = weight.panel_bytes;
  const int64_t block_count = weight.block_count;
  const int64_t block_bytes = weight.block_size / kStepCodes * kStepBytes;
  const int64_t panel_words = block_count * kBlockWords * kPanel;
  const uint8_t* codes = rows.codes + row * stride;
  const BlockTerm* terms = rows.terms + row;
  const uint8_t* weights = weight.codes + panel * panel_bytes;
  const uint8_t* const weights_end = weights + panel_bytes;
  const int32_t* blocks = weight.blocks + panel * panel_words;
  const int64_t blocks_per_sum = ScalePerBlock ? 1 : rows.blocks_per_sum, row_count = rows.count;
  Prefetcher prefetcher = next_strip;

  const auto codes_of = [&](int r) GQ_LAMBDA { return codes + r * stride; };
  const auto block_of = [&](int v) GQ_LAMBDA {
    return blocks + v / kPanelVectors * panel_words + v % kPanelVectors * kLanes;
  };
  const auto offset_of = [&](int r, int v) GQ_LAMBDA {
    return multiply_pairs(splat(load<int32_t>(&terms[r].minus_zero_point)),
                          load_offsets<Format>(block_of(v)));
  };
  const auto next_block = [&]() GQ_LAMBDA {
    terms += row_count;
    blocks += kBlockWords * kPanel;
  };

  for (bool is_first = true; weights != weights_end; is_first = false, next_block()) {
    if constexpr (R <= 4) {
      // The block words are a fifth of a 4-bit weight. These are the next strip's.
      GQ_UNROLL for (int p = 0; p < P; ++p) {
        const uintptr_t word =
            reinterpret_cast<uintptr_t>(blocks) + (4 + p) * panel_words * sizeof *blocks;
        __builtin_prefetch(reinterpret_cast<const void*>(word), 0, 2);
      }
    }
    Ints sums[R][V];
    for_tile<R, V>([&](int r, int v) GQ_LAMBDA { sums[r][v] = offset_of(r, v); });
    int64_t bytes = block_bytes;
    if (__builtin_expect(blocks_per_sum > 1, false)) {
      for (int64_t b = 1; b < blocks_per_sum && bytes < weights_end - weights; ++b) {
        next_block();
        for_tile<R, V>([&](int r, int v) GQ_LAMBDA { sums[r][v] += offset_of(r, v); });
        bytes += block_bytes;
      }
    }
    const uint8_t* const stop = weights + smaller<int64_t>(bytes, weights_end - weights);
    do {
      prefetcher.step<prefetch_lines(R, P)>();
      multiply_step<R, P, Format, 0>(sums, codes_of, weights, panel_bytes);
      if constexpr (Format == WeightFormat::uint4) {
        multiply_step<R, P, Format, 1>(sums, codes_of, weights, panel_bytes);
      }
      codes += kStepCodes;
      weights += kStepBytes;
    } while (weights != stop);
    // Keeps the totals in memory: the registers belong to the integer sums.
    asm volatile("" : : "r"(totals) : "memory");
    const auto add_to_totals = [&](auto add) GQ_LAMBDA {
      GQ_UNROLL for (int r = 0; r < R; ++r) {
        const Floats row_scale = splat(terms[r].scale);
        GQ_UNROLL for (int v = 0; v < V; ++v) {
          float* total = totals + r * kSumsStride + v * kLanes;
          Floats product = to_floats(sums[r][v]);
          if constexpr (ScalePerBlock) product *= load_block_scale<Format>(block_of(v));
          store(total, add(product, row_scale, total));
        }
      }
    };
    if (is_first) {
      add_to_totals([](Floats a, Floats b, float*) GQ_LAMBDA { return a * b; });
    } else {
      add_to_totals([](Floats a, Floats b, float* c)
                        GQ_LAMBDA { return fma(a, b, load<Floats>(c)); });
    }
  }
  next_strip = prefetcher;
}

}  // namespace
}  // namespace gq
