// Makes a 4-bit copy of int8 weights, and bounds the true scores from the copy's.
#pragma once

#include "one_sum_tile.h"

namespace gq {
namespace {

// With no value over this size, any two neighbours are pair-safe.
constexpr float kLargestSketchValue = 64, kLargestMultiplier = 8;

GQ_INLINE Floats nearest(Floats x) { return x + kRounder - kRounder; }
GQ_INLINE Floats clamped(Floats x, Floats low, Floats high) {
  return smaller(larger(x, low), high);
}
GQ_INLINE Ints truncated(Floats x) { return __builtin_convertvector(x, Ints); }

// One vector of a panel's channels, less the mean channel.
struct CentredChannels {
  const uint8_t* codes;
  Floats scale;
  const float* mean;

  GQ_INLINE void read_block(int64_t block, Floats (&values)[kTwoLevelBlock], Floats& low,
                            Floats& high) const {
    low = high = Floats{};
    GQ_UNROLL for (int i = 0; i < kTwoLevelBlock; ++i) {
      const int64_t k = block * kTwoLevelBlock;
      const Words word = load<Words>(codes + (k / 4 + i / 4) * kStepBytes);
      values[i] = to_floats(Ints(word << (24 - i % 4 * 8)) >> 24) * scale - mean[k + i];
      low = smaller(values[i], low);
      high = larger(values[i], high);
    }
  }
};

// The scale at which the widest block takes the largest multiplier.
GQ_INLINE Floats sketch_scale(const CentredChannels& channels, int64_t blocks) {
  Floats values[kTwoLevelBlock], low, high, widest = splat(1e-30f);
  for (int64_t block = 0; block < blocks; ++block) {
    channels.read_block(block, values, low, high);
    widest = larger(larger(high, -low), widest);
  }
  return widest / kLargestSketchValue;
}

void sketch_panel(const Weight& weight, int64_t panel, const float* mean, const SketchPanel& to) {
  const int64_t blocks = weight.in_features / kTwoLevelBlock, first = panel * kPanel;
  for_lanes(smaller(kPanel, weight.out_features - first), [&](Lanes lanes) {
    const CentredChannels channels{weight.codes + panel * weight.panel_bytes + 4 * lanes.at,
                                   lanes.read(weight.scale + first), mean};
    const Floats scale = sketch_scale(channels, blocks);
    Floats values[kTwoLevelBlock], low, high, total{}, errors{}, squares{};
    Ints block_bytes{};
    for (int64_t block = 0; block < blocks; ++block) {
      channels.read_block(block, values, low, high);
      const Floats multiplier =
          clamped(nearest((high - low) / (15.5f * scale)), splat(1.0f), splat(kLargestMultiplier));
      const Floats step = multiplier * scale, inverse = 1 / step;
      const Floats zero_point =
          clamped(nearest(7.5f - (high + low) / 2 * inverse), Floats{}, splat(15.0f));
      const Floats limit = to_floats(truncated(kLargestSketchValue / multiplier));
      const Floats lowest = larger(-zero_point, -limit), highest = smaller(15 - zero_point, limit);
      GQ_UNROLL for (int first = 0; first < kTwoLevelBlock; first += 8) {
        Words nibbles{};
        GQ_UNROLL for (int i = 0; i < 8; ++i) {
          const Floats value = values[first + i];
          const Floats code = clamped(nearest(value * inverse), lowest, highest);
          const Floats error = fma(-code, step, value);
          errors = fma(error, error, errors);
          squares = fma(value, value, squares);
          total = fma(code, multiplier, total);
          nibbles |= Words(truncated(code + zero_point)) << (i % 4 * 8 + i / 4 * 4);
        }
        store(to.codes + block * kTwoLevelBytes + first / 8 * kStepBytes + 4 * lanes.at, nibbles);
      }
      const Words byte = Words(truncated(fma(multiplier, splat(16.0f), zero_point)));
      block_bytes = (block % 4 ? block_bytes : Ints{}) | Ints(byte << int(block % 4 * 8));
      store(to.blocks + (1 + block / 4) * kPanel + lanes.at, block_bytes);
    }
    store(to.blocks + lanes.at, truncated(total));
    store(to.scale + lanes.at, scale);
    store(to.squared_errors + lanes.at, errors);
    store(to.squared_lengths + lanes.at, squares);
  });
}

void bound_scores(const float* of_channels, const BoundTerms& terms, int64_t count, float* scores,
                  float* highest) {
  for (int64_t first = 0; first < count; first += kPanel) {
    const float* const own = of_channels + first * kBoundTerms;
    Floats best = splat(-__builtin_inff());
    for_lanes(smaller(kPanel, count - first), [&](Lanes lanes) GQ_LAMBDA {
      Floats bound = lanes.read(scores + first) + terms.shift;
      GQ_UNROLL for (int i = 0; i < kBoundTerms; ++i) {
        bound = fma(load<Floats>(own + i * kPanel + lanes.at), splat(terms.factors[i]), bound);
      }
      lanes.write(scores + first, bound);
      best = larger(bound == bound ? bound : splat(__builtin_inff()), best);
    });
    highest[first / kPanel] = largest_lane(best);
  }
}

}  // namespace
}  // namespace gq
