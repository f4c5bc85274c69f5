// The range scan and quantization of float rows.
#pragma once

#include "activations.h"
#include "qparams.h"

namespace gq {
namespace {

// As integers, the signed maximum is the highest float and the unsigned maximum the lowest,
// and NaN beats every number, so it needs no test of its own.
GQ_INLINE Range scan_inline(const float* x, int64_t count) {
  Ints high[2] = {};
  Words low[2] = {Words{} + 0x80000000u, Words{} + 0x80000000u};
  const auto take = [&](int chain, Floats v) GQ_LAMBDA {
    high[chain] = larger(high[chain], Ints(v));
    low[chain] = larger(low[chain], Words(v));
  };
  int64_t at = 0;
  for (; at + 2 * kLanes <= count; at += 2 * kLanes) {
    take(0, load<Floats>(x + at));
    take(1, load<Floats>(x + at + kLanes));
  }
  for_lanes(count - at, [&](Lanes lanes) GQ_LAMBDA { take(0, lanes.read(x + at)); });
  const int32_t high_bits = largest_lane(larger(high[0], high[1]));
  const uint32_t low_bits = largest_lane(larger(low[0], low[1]));
  return {load<float>(&low_bits), load<float>(&high_bits)};
}

Range scan(const float* x, int64_t count) { return scan_inline(x, count); }

GQ_INLINE void quantize_inline(const float* x, int64_t count, float reciprocal, int32_t zero_point,
                               int32_t quant_min, int32_t quant_max, uint8_t* codes) {
  const Floats low = splat(float(quant_min - zero_point));
  const Floats high = splat(float(quant_max - zero_point));
  for_lanes(count, [&](Lanes lanes) GQ_LAMBDA {
    const Floats steps = smaller(larger(lanes.read(x) * reciprocal, low), high);
    const Ints rounded = Ints(steps + kRounder) + zero_point;
    if (lanes.count == kLanes) return store_low_bytes(codes + lanes.at, rounded);
    uint8_t last[kLanes];
    store_low_bytes(last, rounded);
    memcpy(codes + lanes.at, last, lanes.count);
  });
}

void quantize(const float* x, int64_t count, QParams qparams, int32_t quant_min, int32_t quant_max,
              uint8_t* codes) {
  quantize_inline(x, count, 1 / qparams.scale, qparams.zero_point, quant_min, quant_max, codes);
}

void quantize_groups(const float* x, int64_t count, int64_t group_size, uint8_t* codes,
                     float* scale, int32_t* zero_point) {
  // Several groups go through each step together, so that their divisions overlap.
  constexpr int kBatch = 16;
  for (int64_t first = 0; first < count; first += kBatch * group_size) {
    const int64_t end = smaller(count, first + kBatch * group_size);
    Range ranges[kBatch];
    float reciprocals[kBatch];
    int groups = 0;
    for (int64_t at = first; at < end; at += group_size) {
      ranges[groups++] = scan_inline(x + at, smaller(group_size, end - at));
    }
    for (int g = 0; g < groups; ++g) {
      scale[g] = activation_scale(ranges[g].low, ranges[g].high);
      zero_point[g] = zero_point_for(ranges[g].low, scale[g], kActivationTarget);
      reciprocals[g] = 1 / scale[g];
    }
    for (int g = 0; g < groups; ++g) {
      const int64_t at = first + g * group_size;
      quantize_inline(x + at, smaller(group_size, end - at), reciprocals[g], zero_point[g], 0, 255,
                      codes + at);
    }
    scale += groups;
    zero_point += groups;
  }
}

// Sums the codes as the tile reads them. `block_size` is a multiple of 16.
void sum_blocks(const uint8_t* codes, int64_t count, int64_t block_size, BlockTerm* terms) {
  constexpr int kFlip = kSignedCodes ? 128 : 0;
  for (int64_t first = 0; first < count; first += block_size) {
    const int64_t end = smaller(count, first + block_size);
    int32_t sum = 0;
    int64_t at = first;
    for (; at + 16 <= end; at += 16) {
      _Pragma("GCC unroll 1") for (int i = 0; i < 16; ++i) sum += codes[at + i];
    }
    for (; at < end; ++at) sum += codes[at];
    terms++->minus_sum = int16_t(kFlip * (end - first) - sum);
  }
}

}  // namespace
}  // namespace gq
