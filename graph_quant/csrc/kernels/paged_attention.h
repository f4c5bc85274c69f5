// Attention on pages of integer keys and values. docs/numerics.md describes the arithmetic.
// Every float sum runs in an order that the keys' positions fix, whatever else is in the tile.
#pragma once

#include "attention.h"
#include "quantize.h"

namespace gq {
namespace {

typedef int16_t LaneShorts __attribute__((vector_size(2 * kLanes)));

// A query and a key are no longer than this, so their product fits int32.
constexpr float kLongestCodes = 32000;
// A page's weights and values are under about 2 to this power, so their 32 products fit too.
constexpr float kLargestValueCode = 8000;
constexpr float kLargestNarrowCode = 127;
constexpr float kLeastValueScale = 0x1p-60f;
// Under it, a reciprocal could overflow.
constexpr float kLeastExtent = 1e-30f;

// Rounds a whole number of vectors so that `extent` becomes `limit`. Returns the codes' scale,
// which carries a NaN or an infinity.
GQ_INLINE float round_to_shorts(const float* x, int64_t count, float extent, float limit,
                                int16_t* codes) {
  const float reciprocal = extent > kLeastExtent ? limit / extent : 0;
  for (int64_t at = 0; at < count; at += kLanes) {
    const Ints rounded = Ints(load<Floats>(x + at) * reciprocal + kRounder);
    store(codes + at, __builtin_convertvector(rounded, LaneShorts));
  }
  return extent <= kLeastExtent ? 0 : extent * (1 / limit);
}

GQ_INLINE float round_by_length(const float* x, int64_t size, int16_t* codes) {
  const float squares =
      ordered_sum(size, [&](Lanes lanes) GQ_LAMBDA { return lanes.read(x) * lanes.read(x); });
  return round_to_shorts(x, size, __builtin_sqrtf(squares), kLongestCodes, codes);
}

// NaN or infinite if any value is.
GQ_INLINE float largest_size(const float* x, int64_t size) {
  Ints largest{};
  for (int64_t at = 0; at < size; at += kLanes) {
    largest = larger(largest, Ints(magnitude(load<Floats>(x + at))));
  }
  const int32_t bits = largest_lane(largest);
  return load<float>(&bits);
}

float round_query(const float* x, int64_t size, int16_t* codes) {
  return round_by_length(x, size, codes);
}

template <class Code>
struct HeadPage {
  float *key_scales, *value_scales;
  Code *keys, *values;

  HeadPage(uint8_t* start, int64_t size)
      : key_scales(reinterpret_cast<float*>(start)),
        value_scales(key_scales + kPage),
        keys(reinterpret_cast<Code*>(value_scales + kPage)),
        values(keys + kPage * size) {}
};

template <class Code>
void store_codes_in_page(const float* key, const float* value, int64_t size, int64_t slot,
                         uint8_t* start) {
  constexpr bool kIsNarrow = sizeof(Code) == 1;
  const HeadPage<Code> page(start, size);
  alignas(64) int16_t codes[kLargestPagedHead];
  const float key_scale =
      kIsNarrow ? round_to_shorts(key, size, largest_size(key, size), kLargestNarrowCode, codes)
                : round_by_length(key, size, codes);
  for (int64_t i = 0; i < size; i += 2) {
    const Code pair[2] = {Code(codes[i]), Code(codes[i + 1])};
    memcpy(page.keys + i * kPage + 2 * slot, pair, sizeof pair);
  }
  const float limit = kIsNarrow ? kLargestNarrowCode : kLargestValueCode;
  const float largest = largest_size(value, size);
  const bool is_finite = largest < __builtin_inff();
  const float extent = is_finite ? larger(largest, kLeastValueScale * limit) : limit;
  page.value_scales[slot] = round_to_shorts(value, size, extent, limit, codes);
  // A hidden position's score is dropped, so that is where a value's NaN waits.
  page.key_scales[slot] = is_finite ? key_scale : __builtin_nanf("");
  Code* const values = page.values + slot / 2 * 2 * size + slot % 2;
  for (int64_t i = 0; i < size; ++i) values[2 * i] = Code(codes[i]);
}

void store_in_page(const float* key, const float* value, HeadFormat format, int64_t slot,
                   uint8_t* start) {
  format.is_narrow ? store_codes_in_page<int8_t>(key, value, format.size, slot, start)
                   : store_codes_in_page<int16_t>(key, value, format.size, slot, start);
}

GQ_INLINE Ints load_pairs(const int16_t* from) { return load<Ints>(from); }
GQ_INLINE Ints load_pairs(const int8_t* from) { return load_bytes_as_shorts(from); }

// Rows of int16 times (depth, columns) pairs of codes.
template <class Code>
struct PairProduct {
  const int16_t* rows;
  int64_t row_stride;
  const Code* pairs;
  int64_t depth, columns;
  // From `pairs` to the codes that are read next, in bytes.
  intptr_t ahead;
};

// Hands `emit(row, column, vector)` the exact sums. The columns are a whole number of vectors.
template <int R, int V = float_tile_vectors(R), class Code, class Emit>
GQ_INLINE void multiply_by_pairs(const PairProduct<Code>& product, Emit emit, int64_t column = 0) {
  constexpr int kVectorsInLine = 64 / (2 * kLanes * sizeof(Code));
  for (; column + V * kLanes <= product.columns; column += V * kLanes) {
    Ints sums[R][V];
    for_tile<R, V>([&](int r, int v) GQ_LAMBDA { sums[r][v] = Ints{}; });
    const Code* pairs = product.pairs + 2 * column;
    for (int64_t k = 0; k < product.depth; ++k, pairs += 2 * product.columns) {
      Ints right[V];
      GQ_UNROLL for (int v = 0; v < V; ++v) right[v] = load_pairs(pairs + 2 * kLanes * v);
      GQ_UNROLL for (int v = 0; v < V; v += kVectorsInLine) {
        const uintptr_t later = uintptr_t(pairs + 2 * kLanes * v) + product.ahead;
        __builtin_prefetch(reinterpret_cast<const void*>(later));
      }
      GQ_UNROLL for (int r = 0; r < R; ++r) {
        const Ints left = splat(load<int32_t>(product.rows + r * product.row_stride + 2 * k));
        GQ_UNROLL for (int v = 0; v < V; ++v) {
          sums[r][v] = add_pair_products(sums[r][v], left, right[v]);
        }
        end_tile_row();
      }
    }
    for_tile<R, V>([&](int r, int v)
                       GQ_LAMBDA { emit(r, column + v * kLanes, to_floats(sums[r][v])); });
  }
  if constexpr (V > 1) multiply_by_pairs<R, V / 2>(product, emit, column);
}

// `scores` are those of `count` keys from `first` on. Returns the highest that is left.
GQ_INLINE float mask_segment(float* scores, int64_t first, int64_t count, const MaskRow& mask) {
  const int64_t begin = smaller(larger<int64_t>(mask.begin - first, 0), count);
  const int64_t end = smaller(larger(mask.end - first, begin), count);
  for (int64_t i = 0; i < begin; ++i) scores[i] = -__builtin_inff();
  const MaskRow own{0, end, mask.keep ? mask.keep + first : nullptr,
                    mask.add ? mask.add + first : nullptr};
  return mask_scores(scores, own, count);
}

// A value's scale, as a power of two to add to its score and the factor that undoes that again.
struct ValueScales {
  alignas(64) float logarithms[kSegmentPages * kPage];
  alignas(64) float mantissas[kSegmentPages * kPage];
  alignas(64) float inverse_powers[kSegmentPages * kPage];

  GQ_INLINE void read(const float* scales, int64_t first) {
    GQ_UNROLL for (int at = 0; at < kPage; at += kLanes) {
      const Words bits = Words(larger(load<Floats>(scales + at), splat(kLeastValueScale)));
      const Ints exponent = Ints(bits >> 23) - 126;
      store(logarithms + first + at, to_floats(exponent) * (1 / kLog2E));
      store(mantissas + first + at, (bits & 0x7fffffu) | 126u << 23);
      store(inverse_powers + first + at, Words(127 - exponent) << 23);
    }
  }
};

// The scores include the values' logarithms, so the highest one has the largest weight, and one
// pass gives the codes. Returns the softmax's denominator.
GQ_INLINE float round_weights(const float* scores, float highest, int64_t count,
                              const ValueScales& scales, int16_t* codes) {
  if (highest == -__builtin_inff()) highest = 0;
  // A page goes through each step together, which hides the long chain of one vector.
  constexpr int V = kPage / kLanes;
  const auto each = [](auto step) GQ_LAMBDA { GQ_UNROLL for (int v = 0; v < V; ++v) step(v); };
  Floats totals[V] = {};
  for (int64_t at = 0; at < count; at += kPage) {
    const auto own = [&](const float* row, int v)
                         GQ_LAMBDA { return load<Floats>(row + at + v * kLanes); };
    Floats x[V], shifted[V], curve[V];
    each([&](int v) GQ_LAMBDA { x[v] = own(scores, v) - highest; });
    each([&](int v) GQ_LAMBDA { x[v] = fma(x[v], splat(kLog2E), splat(float(kWeightBits))); });
    // Cut to zero above the denormals, which are slow to multiply.
    each([&](int v) GQ_LAMBDA { x[v] = x[v] < -80.0f ? splat(-127.0f) : x[v]; });
    // 2 to the x, within 1e-4, which is finer than the codes. It is exactly zero at -127.
    each([&](int v) GQ_LAMBDA { shifted[v] = x[v] + (kRounder + 127); });
    each([&](int v) GQ_LAMBDA { x[v] -= shifted[v] - (kRounder + 127); });
    each([&](int v) GQ_LAMBDA { curve[v] = fma(x[v], splat(0.05517167f), splat(0.24261113f)); });
    each([&](int v) GQ_LAMBDA { curve[v] = fma(curve[v], x[v], splat(0.69326099f)); });
    each([&](int v) GQ_LAMBDA { curve[v] = fma(curve[v], x[v], splat(0.99992807f)); });
    each([&](int v) GQ_LAMBDA { x[v] = Floats(Words(shifted[v]) << 23) * curve[v]; });
    each([&](int v) GQ_LAMBDA { totals[v] = fma(x[v], own(scales.inverse_powers, v), totals[v]); });
    each([&](int v) GQ_LAMBDA { x[v] *= own(scales.mantissas, v); });
    GQ_UNROLL for (int v = 0; v < V; v += 2) store_shorts(codes + at + v * kLanes, x[v], x[v + 1]);
  }
  return ordered_sum(kPage, [&](Lanes lanes) GQ_LAMBDA { return totals[lanes.at / kLanes]; });
}

template <int R, class Code>
void attend_to_codes(const Segment& segment, const QueryTile& tile, float* partials) {
  constexpr int64_t kKeys = kSegmentPages * kPage;
  const int64_t size = segment.format.size, stride = partial_floats(size);
  const int64_t page_count = segment.page_count, keys = page_count * kPage;
  const auto page_at = [&](int64_t p) { return HeadPage<Code>(segment.pages[p], size); };
  const auto distance = [](const Code* from, const Code* to) {
    return intptr_t(to) - intptr_t(from);
  };

  alignas(64) float scores[R][kKeys];
  ValueScales value_scales;
  for (int64_t p = 0; p < page_count; ++p) {
    const HeadPage<Code> page = page_at(p), next = page_at(p + 1);
    prefetch_rows<false>(next.key_scales, 1, 2 * kPage, 0);
    value_scales.read(page.value_scales, p * kPage);
    const intptr_t ahead = distance(page.keys, p + 1 < page_count ? next.keys : page_at(0).values);
    const PairProduct<Code> product{tile.codes, size, page.keys, size / 2, kPage, ahead};
    multiply_by_pairs<R>(product, [&](int r, int64_t at, Floats sums) GQ_LAMBDA {
      const Floats scales = load<Floats>(page.key_scales + at) * tile.queries[r].scale;
      const int64_t key = p * kPage + at;
      const Floats logarithms = load<Floats>(value_scales.logarithms + key);
      store(scores[r] + key, tile.cap ? capped(sums * scales, tile.cap) + logarithms
                                      : fma(sums, scales, logarithms));
    });
  }

  alignas(64) int16_t weights[R][kKeys];
  for (int r = 0; r < R; ++r) {
    float* const partial = partials + r * stride;
    const float highest = mask_segment(scores[r], segment.first_key, keys, tile.queries[r].mask);
    partial[size] = highest;
    partial[size + 1] = round_weights(scores[r], highest, keys, value_scales, weights[r]);
  }

  for (int64_t p = 0; p < page_count; ++p) {
    const HeadPage<Code> page = page_at(p), next = page_at(p + 1);
    const intptr_t ahead = distance(page.values, p + 1 < page_count ? next.values : next.keys);
    const int16_t* const rows = weights[0] + p * kPage;
    const PairProduct<Code> product{rows, kKeys, page.values, kPage / 2, size, ahead};
    multiply_by_pairs<R>(product, [&](int r, int64_t at, Floats sums) GQ_LAMBDA {
      float* const total = partials + r * stride + at;
      store(total, p ? load<Floats>(total) + sums : sums);
    });
  }
}

void scale_and_add(const float* x, int64_t count, float factor, const float* y, float* result) {
  for_lanes(count, [&](Lanes lanes) GQ_LAMBDA {
    const Floats scaled = lanes.read(x) * factor;
    lanes.write(result, y ? scaled + lanes.read(y) : scaled);
  });
}

void attend_to_segment(const Segment& segment, const QueryTile& tile, float* partials) {
  with_constant<kQueryTile>(tile.count, [&](auto rows) {
    constexpr int R = decltype(rows)::value;
    segment.format.is_narrow ? attend_to_codes<R, int8_t>(segment, tile, partials)
                             : attend_to_codes<R, int16_t>(segment, tile, partials);
  });
}

}  // namespace
}  // namespace gq
