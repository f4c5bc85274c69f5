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
template <int R, int V, class Emit>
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
      GQ_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = fma(left, right[v], sums[r][v]);
    }
  }
  GQ_UNROLL for (int r = 0; r < R; ++r) {
    GQ_UNROLL for (int v = 0; v < V; ++v) emit(r, column + v * kLanes, sums[r][v]);
  }
}

// The rows of b must be readable up to a whole vector.
template <int R, class Emit>
GQ_INLINE void float_product(Matrix a, Matrix b, int64_t depth, int64_t columns, Emit emit) {
  constexpr int V = kFloatAccumulators / R >= 4 ? 4 : 2;
  int64_t at = 0;
  for (; columns - at > (V - 1) * kLanes; at += V * kLanes) float_tile<R, V>(a, b, depth, at, emit);
  if (V > 2 && columns - at > kLanes) {
    float_tile<R, 2>(a, b, depth, at, emit);
    at += 2 * kLanes;
  }
  if (at < columns) float_tile<R, 1>(a, b, depth, at, emit);
}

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
  Floats highest = splat(kHidden);
  int64_t at = 0;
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
    const Floats power = (load<Floats>(scores + lanes.at) - highest) * kLog2E;
    // Cut to zero well above the denormals, which are slow to multiply.
    const Floats weight = exp2_in_range(power < -80.0f ? splat(-127.0f) : power);
    store(scores + lanes.at, weight);
    return weight;
  });
}

template <int R>
void attend_tile(const Head& head, const Queries& queries, int64_t first, float* scores) {
  const MaskRow* masks = queries.masks + first;
  const int64_t stride = head.padded_keys, size = head.size;
  int64_t keys = 0;
  for (int r = 0; r < R; ++r) keys = larger(keys, masks[r].end);
  const int64_t padded = (keys + kLanes - 1) / kLanes * kLanes;

  const float scale = head.scale;
  float_product<R>(
      {queries.values + first * queries.stride, queries.stride}, {head.keys, stride}, size, keys,
      [&](int r, int64_t at, Floats v) GQ_LAMBDA { store(scores + r * stride + at, v * scale); });

  float highest[R], shares[R];
  for (int r = 0; r < R; ++r) highest[r] = mask_scores(scores + r * stride, masks[r], padded);
  for (int r = 0; r < R; ++r) {
    const float total = exponentiate(scores + r * stride, highest[r], padded);
    // A query that may see nothing gives zeros, as in torch.
    shares[r] = total == 0 ? 0 : 1 / total;
  }

  const int64_t output_stride = queries.output_stride;
  float* const output = queries.output + first * output_stride;
  float_product<R>({scores, stride}, {head.values, head.value_stride}, keys, size,
                   [&](int r, int64_t at, Floats v) GQ_LAMBDA {
                     const Lanes lanes{at, int(smaller<int64_t>(kLanes, size - at))};
                     lanes.write(output + r * output_stride, v * shares[r]);
                   });
}

void attend(const Head& head, const Queries& queries, float* scores) {
  const int64_t tiles = (queries.count + kQueryTile - 1) / kQueryTile;
  for (int64_t tile = 0, first = 0; tile < tiles; ++tile) {
    const int64_t count = queries.count / tiles + (tile < queries.count % tiles);
    with_constant<kQueryTile>(count, [&](auto rows) {
      attend_tile<decltype(rows)::value>(head, queries, first, scores);
    });
    first += count;
  }
}

}  // namespace
}  // namespace gq
