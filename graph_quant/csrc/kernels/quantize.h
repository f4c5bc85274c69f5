// The range scan and quantization of float rows.
#pragma once

#include "activations.h"
#include "qparams.h"

namespace gq {
namespace {

// As integers, the signed maximum is the highest float and the unsigned maximum the lowest,
// and NaN beats every number, so it needs no test of its own.
struct Extremes {
  Ints high{};
  Words low = Words{} + 0x80000000u;

  GQ_INLINE void include(Floats v) {
    high = larger(high, Ints(v));
    low = larger(low, Words(v));
  }
};

GQ_INLINE Extremes extremes_of(const float* x, int64_t count) {
  Extremes even, odd;
  int64_t at = 0;
  for (; at + 4 * kLanes <= count; at += 4 * kLanes) {
    GQ_UNROLL for (int i = 0; i < 4; ++i)(i % 2 ? odd : even)
        .include(load<Floats>(x + at + i * kLanes));
  }
  for_lanes(count - at, [&](Lanes lanes) GQ_LAMBDA { even.include(lanes.read(x + at)); });
  return {larger(even.high, odd.high), larger(even.low, odd.low)};
}

Range scan(const float* x, int64_t count) {
  const Extremes found = extremes_of(x, count);
  const int32_t high_bits = largest_lane(found.high);
  const uint32_t low_bits = largest_lane(found.low);
  return {load<float>(&low_bits), load<float>(&high_bits)};
}

GQ_INLINE void quantize_inline(const float* x, int64_t count, float reciprocal, int32_t zero_point,
                               int32_t quant_min, int32_t quant_max, uint8_t* codes) {
  const Floats low = splat(float(quant_min - zero_point));
  const Floats high = splat(float(quant_max - zero_point));
  const auto rounded = [&](Floats v) GQ_LAMBDA {
    return Ints(smaller(larger(v * reciprocal, low), high) + kRounder) + zero_point;
  };
  if (count < kLanes) {
    uint8_t all[kLanes];
    store_low_bytes(all, rounded(load_first(x, int(count))));
    memcpy(codes, all, count);
    return;
  }
  // The last vector overlaps the one before it.
  for (int64_t next = 0; next < count; next += kLanes) {
    const int64_t at = smaller(next, count - kLanes);
    store_low_bytes(codes + at, rounded(load<Floats>(x + at)));
  }
}

void quantize(const float* x, int64_t count, QParams qparams, int32_t quant_min, int32_t quant_max,
              uint8_t* codes) {
  quantize_inline(x, count, 1 / qparams.scale, qparams.zero_point, quant_min, quant_max, codes);
}

// For values whose own range gave the qparams.
GQ_INLINE void quantize_in_range(const float* x, int64_t count, float reciprocal,
                                 int32_t zero_point, uint8_t* codes) {
  int64_t at = 0;
  for (; at + 4 * kLanes <= count; at += 4 * kLanes) {
    Floats steps[4];
    GQ_UNROLL for (int i = 0; i < 4; ++i) steps[i] = load<Floats>(x + at + i * kLanes) * reciprocal;
    store_codes(codes + at, steps, zero_point);
  }
  if (at == count) return;
  at = larger<int64_t>(smaller(at, count - kLanes), 0);
  quantize_inline(x + at, count - at, reciprocal, zero_point, 0, 255, codes + at);
}

// Where a run of groups lies: each is `size` long, and the strides lead to the next.
struct Groups {
  int64_t count, size, values_stride, codes_stride, qparams_stride;
};

// Many groups go through each step before any goes through the next, which hides the long chain
// from a range to its qparams.
GQ_INLINE void quantize_run(const float* x, Groups groups, uint8_t* codes, float* scale,
                            int32_t* zero_point) {
  // One vector holds the ranges of so many.
  constexpr int kInVector = kLanes / 2, kBatch = 48;
  for (int64_t first = 0; first < groups.count; first += kBatch) {
    const int count = int(smaller<int64_t>(kBatch, groups.count - first));
    const float* const values = x + first * groups.values_stride;
    float lows[kBatch], highs[kBatch], scales[kBatch], reciprocals[kBatch];
    int32_t zero_points[kBatch];
    for (int done = 0; done < count; done += kInVector) {
      Words bounds[kLanes];
      GQ_UNROLL for (int g = 0; g < kInVector; ++g) {
        const Extremes found =
            done + g < count ? extremes_of(values + (done + g) * groups.values_stride, groups.size)
                             : Extremes{};
        bounds[g] = found.low;
        bounds[kInVector + g] = Words(found.high);
      }
      float ranges[kLanes];
      store(ranges, largest_lanes(bounds));
      memcpy(lows + done, ranges, sizeof ranges / 2);
      memcpy(highs + done, ranges + kInVector, sizeof ranges / 2);
    }
    for (int done = 0; done < count; done += kInVector) {
      _Pragma("GCC unroll 1") for (int i = 0; i < kInVector; ++i) {
        const int g = done + i;
        scales[g] = activation_scale(lows[g], highs[g]);
        zero_points[g] = zero_point_for(lows[g], scales[g], kActivationTarget);
        reciprocals[g] = 1 / scales[g];
      }
    }
    for (int g = 0; g < count; ++g) {
      scale[(first + g) * groups.qparams_stride] = scales[g];
      zero_point[(first + g) * groups.qparams_stride] = zero_points[g];
      quantize_in_range(values + g * groups.values_stride, groups.size, reciprocals[g],
                        zero_points[g], codes + (first + g) * groups.codes_stride);
    }
  }
}

void quantize_rows(const FloatRows& x, int64_t group_size, const CodeRows& out) {
  const int64_t whole = x.width / group_size, groups = (x.width + group_size - 1) / group_size;
  const auto run = [&](int64_t row, int64_t group, Groups shape) {
    const int64_t column = group * group_size, at = row * out.qparams_stride + group;
    quantize_run(x.values + row * x.stride + column, shape, out.codes + row * out.stride + column,
                 out.scale + at, out.zero_point + at);
  };
  const bool is_one_run = whole == groups && x.stride == x.width && out.stride == x.width &&
                          out.qparams_stride == groups;
  if (is_one_run || x.count == 1) {
    run(0, 0, {x.count * whole, group_size, group_size, group_size, 1});
  }
  for (int64_t g = is_one_run || x.count == 1 ? whole : 0; g < groups; ++g) {
    const int64_t size = smaller(group_size, x.width - g * group_size);
    run(0, g, {x.count, size, x.stride, out.stride, out.qparams_stride});
  }
}

// Sums the codes as the tile reads them. `block_size` is a multiple of 16.
void sum_blocks(const uint8_t* codes, int64_t count, int64_t block_size, BlockTerm* terms,
                int64_t terms_stride) {
  constexpr int kFlip = kSignedCodes ? 128 : 0;
  for (int64_t first = 0; first < count; first += block_size, terms += terms_stride) {
    const int64_t end = smaller(count, first + block_size);
    int32_t sum = 0;
    int64_t at = first;
    for (; at + 16 <= end; at += 16) {
      _Pragma("GCC unroll 1") for (int i = 0; i < 16; ++i) sum += codes[at + i];
    }
    for (; at < end; ++at) sum += codes[at];
    terms->minus_sum = int16_t(kFlip * (end - first) - sum);
  }
}

}  // namespace
}  // namespace gq
