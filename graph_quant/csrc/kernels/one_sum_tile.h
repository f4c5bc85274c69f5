// The register tile for rows with one scale: nothing but integer products until the row's end.
#pragma once

#include "tile.h"

namespace gq {
namespace {

// A strip of pair-safe weights, from its first panel on.
struct Panels {
  const uint8_t* codes;
  int64_t panel_bytes;
  const int32_t* scales;  // the block bytes of two-level codes; null for int8 ones
  int64_t panel_words;
  const int32_t* sums;  // of each channel

  GQ_INLINE Panels from(int64_t panel) const {
    return {codes + panel * panel_bytes, panel_bytes,
            scales ? scales + panel * panel_words : nullptr, panel_words, sums + panel * kPanel};
  }
};

// In its low byte, each channel's multiplier and zero point for that block.
GQ_INLINE Words block_byte(const int32_t* scales, int64_t block) {
  return load<Words>(scales + block / 4 * kPanel) >> int(block % 4 * 8);
}

// Turns the nibbles of one block of two-level weights into int8 codes.
struct Widener {
  Halves multiplier;
  Bytes offset;

  static GQ_INLINE Widener of(const int32_t* scales, int64_t block) {
    const Words byte = block_byte(scales, block);
    const Words once = byte >> 4 & 15u;
    const Halves multiplier = Halves(once | once << 16);
    return {multiplier, Bytes(Halves((byte & 15u) * 0x01010101u) * multiplier)};
  }

  // No product passes a byte, so two share a multiply.
  template <int Half>
  GQ_INLINE Ints widen(Words stored) const {
    return Ints(Bytes(Halves(stored >> (4 * Half) & 0x0f0f0f0fu) * multiplier) - offset);
  }
};

constexpr int64_t kTwoLevelBytes = kTwoLevelBlock / 2 * kPanel;

void unpack_panels(const Panels& packed, int64_t count, uint8_t* __restrict to) {
  for (int64_t p = 0; p < count; ++p) {
    const Panels panel = packed.from(p);
    const uint8_t* from = panel.codes;
    for (int64_t block = 0; block < packed.panel_bytes / kTwoLevelBytes; ++block) {
      GQ_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Widener widener = Widener::of(panel.scales + v * kLanes, block);
        GQ_UNROLL for (int at = 0; at < kTwoLevelBytes; at += kStepBytes) {
          const Words stored = load<Words>(from + at + v * sizeof(Words));
          store(to + 2 * at + v * sizeof(Words), widener.widen<0>(stored));
          store(to + 2 * at + kStepBytes + v * sizeof(Words), widener.widen<1>(stored));
        }
      }
      from += kTwoLevelBytes;
      to += 2 * kTwoLevelBytes;
    }
  }
}

// `sums` and `unpacked` give room for the strip; the second may be null.
Panels read_panels(const Channels& channels, int64_t count, int32_t* sums, uint8_t* unpacked) {
  const Weight& weight = *channels.weight;
  const int64_t first = channels.first / kPanel;
  const int32_t* const blocks = weight.blocks + first * weight.panel_words;
  const bool is_two_level = weight.format == WeightFormat::two_level;
  for (int64_t at = 0; at < count * kPanel; at += kLanes) {
    const int32_t* words = blocks + at / kPanel * weight.panel_words + at % kPanel;
    Ints sum = is_two_level ? load<Ints>(words) : Ints{};
    for (int64_t b = 0; b < (is_two_level ? 0 : weight.block_count); ++b) {
      sum += Ints(load<Words>(words + b * kPanel) << 16) >> 16;
    }
    store(sums + at, sum);
  }
  const Panels stored{weight.codes + first * weight.panel_bytes, weight.panel_bytes,
                      is_two_level ? blocks + kPanel : nullptr, weight.panel_words, sums};
  if (!is_two_level || !unpacked) return stored;
  unpack_panels(stored, count, unpacked);
  return {unpacked, 2 * weight.panel_bytes, nullptr, 0, sums};
}

// Starts each sum at its row's zero point, lets `multiply` add the products, and scales them.
template <int R, int P, class Multiply>
GQ_INLINE void with_sums(const Panels& panels, const BlockTerm* terms, float* __restrict totals,
                         Multiply multiply) {
  constexpr int V = P * kPanelVectors;
  Ints sums[R][V];
  for_tile<R, V>([&](int r, int v) GQ_LAMBDA {
    sums[r][v] = Ints(load<Words>(panels.sums + v * kLanes) * uint32_t(terms[r].minus_zero_point));
  });
  multiply(sums);
  for_tile<R, V>([&](int r, int v) GQ_LAMBDA {
    store(totals + r * kSumsStride + v * kLanes, to_floats(sums[r][v]) * terms[r].scale);
  });
}

// One of a strip's several tiles of rows, which fetch the next strip between them.
template <int R, int P>
__attribute__((noinline)) void multiply_one_sum(const Panels& panels, const Rows& rows, int64_t row,
                                                Prefetcher& next_strip, float* __restrict totals) {
  const int64_t stride = rows.stride, panel_bytes = panels.panel_bytes;
  const uint8_t* codes = rows.codes + row * stride;
  const uint8_t* weights = panels.codes;
  const uint8_t* const end = weights + panel_bytes;
  const auto codes_of = [&](int r) GQ_LAMBDA { return codes + r * stride; };
  Prefetcher prefetcher = next_strip;
  with_sums<R, P>(panels, rows.terms + row, totals, [&](auto& sums) GQ_LAMBDA {
    do {
      prefetcher.step<prefetch_lines(R, P)>();
      multiply_step<R, P, WeightFormat::int8, 0>(sums, codes_of, weights, panel_bytes);
      codes += 4;
      weights += kStepBytes;
    } while (weights != end);
  });
  next_strip = prefetcher;
}

template <int R>
void multiply_one_sum_panels(const Panels& panels, int64_t count, const Rows& rows, int64_t row,
                             Prefetcher& prefetcher, float* totals) {
  for_panel_tiles<tile_panels(R), true>(count, [&](int64_t p, auto width) GQ_LAMBDA {
    multiply_one_sum<R, decltype(width)::value>(panels.from(p), rows, row, prefetcher,
                                                totals + p * kPanel);
  });
}

}  // namespace
}  // namespace gq
