// Float attention for one head, a few queries at a time, so the scores never leave the cache.
#pragma once

#include "activations.h"

namespace gq {
namespace {

void transpose_keys(const float* keys, int64_t count, int64_t size, int64_t stride,
                    int64_t padded_keys, float* transposed) {
  for (int64_t first = 0; first < count; first += kLanes) {
    for_lanes(size, [&](Lanes lanes) GQ_LAMBDA {
      Floats square[kLanes];
      GQ_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = lanes.read(keys + smaller(first + i, count - 1) * stride);
      }
      transpose(square);
      GQ_UNROLL for (int i = 0; i < kLanes; ++i) {
        if (i < lanes.count) store(transposed + (lanes.at + i) * padded_keys + first, square[i]);
      }
    });
  }
}

struct Matrix {
  const float* data;
  int64_t stride;
};

// Hands `emit(row, column, vector)` R x V vectors of a * b.
template <int R, int V, Floats (*Multiply)(Floats, Floats, Floats), class Emit>
GQ_INLINE void float_tile(Matrix a, Matrix b, int64_t depth, int64_t column, Emit emit) {
  Floats sums[R][V];
  GQ_UNROLL for (int r = 0; r < R; ++r) {
    GQ_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = Floats{};
  }
  for (int64_t k = 0; k < depth; ++k) {
    Floats right[V];
    GQ_UNROLL for (int v = 0; v < V; ++v) {
      right[v] = load<Floats>(b.data + k * b.stride + column + v * kLanes);
    }
    GQ_UNROLL for (int r = 0; r < R; ++r) {
      const Floats left = splat(a.data[r * a.stride + k]);
      GQ_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = Multiply(left, right[v], sums[r][v]);
      end_tile_row();
    }
  }
  GQ_UNROLL for (int r = 0; r < R; ++r) {
    GQ_UNROLL for (int v = 0; v < V; ++v) emit(r, column + v * kLanes, sums[r][v]);
  }
}

constexpr int float_tile_vectors(int rows) {
  const int fit = kFloatAccumulators / rows;
  return fit >= 8 ? 8 : fit >= 4 ? 4 : 2;
}

// The rows of b must be readable up to a whole vector.
template <int R, Floats (*Multiply)(Floats, Floats, Floats), int V = float_tile_vectors(R),
          class Emit>
GQ_INLINE void float_product(Matrix a, Matrix b, int64_t depth, int64_t columns, Emit emit,
                             int64_t at = 0) {
  for (; columns - at > (V - 1) * kLanes; at += V * kLanes)
    float_tile<R, V, Multiply>(a, b, depth, at, emit);
  if constexpr (V > 1) float_product<R, Multiply, V / 2>(a, b, depth, columns, emit, at);
}

// Asks for a matrix's cache lines in the order that they lie in, which memory serves fastest. It
// holds an integer, as it runs past the end.
struct RowPrefetcher {
  uintptr_t row;
  int64_t stride, size, at = 0;

  RowPrefetcher(Matrix rows, int64_t size, int64_t first)
      : row(uintptr_t(rows.data) + first * rows.stride * sizeof(float)),
        stride(rows.stride),
        size(size) {}

  template <int Locality>
  GQ_INLINE void fetch_square() {
    GQ_UNROLL for (int i = 0; i < kLanes * kLanes; i += kKeyAlign) {
      __builtin_prefetch(reinterpret_cast<const void*>(row + at * sizeof(float)), 0, Locality);
      if ((at += kKeyAlign) == size) at = 0, row += stride * sizeof(float);
    }
  }
};

// The same sums from keys that lie in rows, for a cache that so few queries read only once.
template <int R, class Emit>
GQ_INLINE void product_with_rows(Matrix a, Matrix keys, int64_t size, int64_t count, Matrix values,
                                 Emit emit) {
  RowPrefetcher next_keys(keys, size, larger(16, 2 * kLanes)), next_values(values, size, 0);
  // Values that one pass reads in order come fastest unasked.
  const bool asks_for_values = size > float_tile_vectors(R) * kLanes;
  for (int64_t first = 0; first < count; first += kLanes) {
    Floats sums[R] = {};
    const int64_t last = smaller<int64_t>(kLanes, count - first) - 1;
    for (int64_t at = 0; at < size; at += kLanes) {
      next_keys.fetch_square<3>();
      if (asks_for_values) next_values.fetch_square<2>();
      Floats square[kLanes];
      GQ_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] =
            load<Floats>(keys.data + (first + smaller<int64_t>(i, last)) * keys.stride + at);
      }
      transpose(square);
      GQ_UNROLL for (int i = 0; i < kLanes; ++i) {
        GQ_UNROLL for (int r = 0; r < R; ++r) sums[r] =
            fma(splat(a.data[r * a.stride + at + i]), square[i], sums[r]);
      }
    }
    GQ_UNROLL for (int r = 0; r < R; ++r) emit(r, first, sums[r]);
  }
}

GQ_INLINE Floats capped(Floats scores, float cap) { return tanh(scores * (1 / cap)) * cap; }

// Applies the mask and returns the highest score. `padded` is a whole number of vectors.
GQ_INLINE float mask_scores(float* scores, const MaskRow& mask, int64_t padded) {
  constexpr float kHidden = -__builtin_inff();
  const int64_t end = mask.end;
  if (const float* add = mask.add) {
    for_lanes(end, [&](Lanes lanes)
                       GQ_LAMBDA { lanes.write(scores, lanes.read(scores) + lanes.read(add)); });
  }
  if (const uint8_t* __restrict keep = mask.keep) {
    for (int64_t i = 0; i < end; ++i) scores[i] = keep[i] ? scores[i] : kHidden;
  }
  // Four chains, since each comparison waits for the one before it.
  Floats chains[4] = {splat(kHidden), splat(kHidden), splat(kHidden), splat(kHidden)};
  int64_t at = 0;
  for (; at + 4 * kLanes <= end; at += 4 * kLanes) {
    GQ_UNROLL for (int i = 0; i < 4; ++i) {
      chains[i] = larger(load<Floats>(scores + at + i * kLanes), chains[i]);
    }
  }
  Floats highest = larger(larger(chains[0], chains[1]), larger(chains[2], chains[3]));
  for (; at + kLanes <= end; at += kLanes) highest = larger(load<Floats>(scores + at), highest);
  for (; at < padded; at += kLanes) {
    const Ints visible = Ints(Lanes{0, int(larger<int64_t>(end - at, 0))}.zero_rest(splat(1.0f)));
    const Floats v = visible != 0 ? load<Floats>(scores + at) : splat(kHidden);
    store(scores + at, v);
    highest = larger(v, highest);
  }
  return largest_lane(highest);
}

// Leaves the softmax's numerators in `scores` and returns their sum.
GQ_INLINE float exponentiate(float* scores, float highest, int64_t padded) {
  if (highest == -__builtin_inff()) highest = 0;
  return ordered_sum(padded, [&](Lanes lanes) GQ_LAMBDA {
    const Floats weight = exp_of_negative(load<Floats>(scores + lanes.at) - highest);
    store(scores + lanes.at, weight);
    return weight;
  });
}

// How the two products are computed.
struct InFloats {
  static constexpr int kPerWord = 1;
  static GQ_INLINE Floats multiply(Floats a, Floats b, Floats sums) { return fma(a, b, sums); }
  static GQ_INLINE Matrix queries(Matrix rows, int, int64_t, float*) { return rows; }
  static GQ_INLINE int64_t weights(float*, int64_t keys) { return keys; }
};

template <int R, class Way>
void attend_tile(const Head& head, const Queries& queries, int64_t first, float* scores) {
  const int64_t stride = head.padded_keys, size = head.size;
  int64_t begin = stride, end = 0;
  MaskRow masks[R];
  for (int r = 0; r < R; ++r) {
    masks[r] = queries.masks[first + r];
    if (masks[r].end) begin = smaller(begin, masks[r].begin);
    end = larger(end, masks[r].end);
  }
  begin = smaller(begin, end) / kKeyBlock * kKeyBlock;
  for (MaskRow& mask : masks) {
    mask = {0, larger<int64_t>(mask.end - begin, 0), mask.keep ? mask.keep + begin : nullptr,
            mask.add ? mask.add + begin : nullptr};
  }
  constexpr int64_t kAlign = Way::kPerWord * kLanes;
  const int64_t keys = end - begin, padded = (keys + kAlign - 1) / kAlign * kAlign;

  const float scale = head.scale;
  const auto keep_score = [&](int r, int64_t at, Floats v)
                              GQ_LAMBDA { store(scores + r * stride + at, v * scale); };
  const Matrix rows = Way::queries({queries.values + first * queries.stride, queries.stride}, R,
                                   size, scores + R * stride);
  const Matrix values{head.values + begin / Way::kPerWord * head.value_stride, head.value_stride};
  if (Way::kPerWord == 1 && head.key_stride) {
    product_with_rows<R>(rows, {head.keys + begin * head.key_stride, head.key_stride}, size, keys,
                         values, keep_score);
  } else {
    float_product<R, Way::multiply>(rows, {head.keys + begin, stride}, size / Way::kPerWord, keys,
                                    keep_score);
  }

  float highest[R], shares[R];
  int64_t depth = 0;
  for (int r = 0; r < R; ++r) {
    float* const row = scores + r * stride;
    for (int64_t at = 0; head.cap && at < keys; at += kLanes) {
      store(row + at, capped(load<Floats>(row + at), head.cap));
    }
    highest[r] = mask_scores(row, masks[r], padded);
  }
  for (int r = 0; r < R; ++r) {
    const float* const sink =
        queries.sinks ? queries.sinks + (first + r) * queries.sink_stride : nullptr;
    if (sink) highest[r] = larger(*sink, highest[r]);
    float total = exponentiate(scores + r * stride, highest[r], padded);
    if (sink && *sink != -__builtin_inff()) total += exp_of_negative(splat(*sink - highest[r]))[0];
    // A query that may see nothing gives zeros, as in torch.
    shares[r] = total == 0 ? 0 : 1 / total;
    depth = Way::weights(scores + r * stride, keys);
  }

  const int64_t output_stride = queries.output_stride;
  float* const output = queries.output + first * output_stride;
  float_product<R, Way::multiply>({scores, stride}, values, depth, size,
                                  [&](int r, int64_t at, Floats v) GQ_LAMBDA {
                                    const Lanes lanes{at, int(smaller<int64_t>(kLanes, size - at))};
                                    lanes.write(output + r * output_stride, v * shares[r]);
                                  });
}

// `scores` has room for a tile's scores, and then for its queries.
template <class Way>
void attend(const Head& head, const Queries& queries, float* scores) {
  const int64_t tiles = (queries.count + kQueryTile - 1) / kQueryTile;
  for (int64_t tile = 0, first = 0; tile < tiles; ++tile) {
    const int64_t count = queries.count / tiles + (tile < queries.count % tiles);
    with_constant<kQueryTile>(count, [&](auto rows) {
      attend_tile<decltype(rows)::value, Way>(head, queries, first, scores);
    });
    first += count;
  }
}

#ifdef GQ_HAS_PAIR_PRODUCT
GQ_INLINE Floats paired(Floats low, Floats high) {
  const auto rounded = [](Floats v) GQ_LAMBDA {
    return v == v ? Words(v) + 0x8000u : Words{} + 0x7fc00000u;
  };
  return Floats(rounded(low) >> 16 | (rounded(high) & 0xffff0000u));
}

// `high` may be null, for zeros.
void pair_up(const float* low, const float* high, int64_t count, float* words) {
  for_lanes(count, [&](Lanes lanes) GQ_LAMBDA {
    lanes.write(words, paired(lanes.read(low), high ? lanes.read(high) : Floats{}));
  });
}

struct InPairs {
  static_assert(2 * kLanes == kKeyBlock);
  static constexpr int kPerWord = 2;
  static GQ_INLINE Floats multiply(Floats a, Floats b, Floats sums) {
    return pair_product(a, b, sums);
  }

  static GQ_INLINE Matrix queries(Matrix rows, int count, int64_t size, float* words) {
    for (int r = 0; r < count; ++r) {
      const float* row = rows.data + r * rows.stride;
      pair_up(row, row + size / 2, size / 2, words + r * size);
    }
    return {words, size};
  }

  static GQ_INLINE int64_t weights(float* row, int64_t keys) {
    int64_t at = 0;
    for (; at < keys; at += kKeyBlock) {
      store(row + at / 2, paired(load<Floats>(row + at), load<Floats>(row + at + kLanes)));
    }
    return at / 2;
  }
};
#define GQ_PAIR_KERNELS pair_up, attend<InPairs>
#else
#define GQ_PAIR_KERNELS nullptr, nullptr
#endif

}  // namespace
}  // namespace gq
