// The ops on raw, contiguous, already validated memory. They own the loops and the threads.
#pragma once

#include <utility>
#include <vector>

#include "../path.h"
#include "elements.h"

namespace gq {

class Patches;

// One spatial axis of a convolution.
struct Axis {
  int64_t size = 1, out_size = 1, kernel = 1, stride = 1, padding = 0, dilation = 1;
};

// Rows of floats, to be quantized by group or with fixed qparams; or rows already quantized.
struct LinearInput {
  int64_t rows;
  int64_t group_size;  // the row length, if a row or the whole input shares its qparams
  const float* values = nullptr;
  const QParams* fixed = nullptr;
  const uint8_t* codes = nullptr;
  const float* scale = nullptr;
  const int32_t* zero_point = nullptr;
  int64_t qparams_stride = 0;
  Rotation rotation = {};            // of `values`
  const Patches* patches = nullptr;  // in place of `values`
};

// Weights of one format whose outputs lie side by side. A gated output takes the gate and what
// it multiplies, as two weights or as the halves of one. Only those may be quantized.
struct Weights {
  Weights(const Weight& only) : parts(&only), count(1) {}
  Weights(const std::vector<Weight>& all) : parts(all.data()), count(int64_t(all.size())) {}

  const Weight* parts;
  int64_t count;
};

void linear(const LinearInput&, Weights, const Output&);

// For a few rows, and only the listed panels, which ascend. `out.width` is the rows' stride.
void linear_panels(const LinearInput&, const Weight&, const std::vector<int64_t>& panels,
                   const Output&);

// Each of `count` picks multiplies one float row by one expert's channels, and gives one output
// row. The index `experts` picks none, and gives zeros.
struct Routing {
  const int64_t* indices;
  int64_t count, picks_for_a_row, experts;
};

// The weight has each expert's channels in turn, in whole panels.
void experts(const LinearInput&, const Routing&, const Weight&, const Output&);

struct Convolution {
  int64_t batch, groups;
  Axis height, width;
  bool transposed;
  // A last factor for each output channel, and a bias that may be null.
  const float *gain, *bias;
};

// The input has a row, with one scale, for each position and group. The weight is pair-safe int8,
// with a row for each tap and output channel.
void convolution(const LinearInput&, const Convolution&, const Weight&, const Output&);

// The input has its channels last. The weight is (out.width, in_features, height, width).
void float_convolution(const float* x, int64_t in_features, const Convolution&, const float* weight,
                       const Output&);

struct Pooling {
  int64_t batch, channels;
  Axis height, width;
  bool takes_largest, counts_padding;
};

// Both have their channels last. Each window must hold a position.
void pool(const float* x, const Pooling&, float* y);

// `weight.blocks` is null for plain int8 rows, and `weight.scale` too for float rows.
struct Table {
  Weight weight;
  Rotation rotation = {};
};

void embedding(const int64_t* indices, int64_t count, const Table&, float* rows);

enum class BagMode { sum, mean, max };

// A bag has the indices from its bound to the next, less those that equal `padding_index`.
struct Bags {
  const int64_t *indices, *bounds;
  int64_t count;
  BagMode mode;
  const float* factors;  // one for each index, or null
  int64_t padding_index;
};

// An empty bag gives zeros.
void embedding_bag(const Bags&, const Table&, float* rows);

// Float matrices of one shape.
struct Matrices {
  std::vector<const float*> starts;
  int64_t row_stride, column_stride;
};

// None of the sizes is zero.
struct Product {
  int64_t count, rows, depth, columns;
};

void matmul(const Matrices& a, const Matrices& b, const Product&, float* result);

// An adapter such as LoRA's. `down` is (rank, in_features), and `up` is (channels, rank).
struct LowRank {
  const float *down, *up;
  int64_t rank, channels;
  float factor;
};

void low_rank(const FloatRows&, const LowRank&, float* y);

// The inverse gives back what was rotated.
void rotate(const float* x, int64_t rows, int64_t width, Rotation, bool inverse, float* y);

// On the calling thread. The rotation may be absent.
void rotate_and_quantize(const FloatRows&, Rotation, int64_t group_size, const CodeRows&);

void transpose_matrices(const float* from, int64_t count, int64_t rows, int64_t columns, float* to);

void norm(const float* x, int64_t rows, int64_t width, const Norm&, float* y);

// Fills `out.values` too, unless it is null.
void norm_quantize(const float* x, int64_t rows, const Norm&, const Output& out);

// (batch, head, position, head_size), with a last stride of 1.
struct Sequence {
  const void* data;
  int64_t length, heads, batch_stride, head_stride, stride;
  Element element = Element::float32;  // a query's is always float32
};

// `count` positions of one sequence, which lie from `row` on among the packed rows.
struct Span {
  int64_t first, count, row;
};

// (batch, head, query, key), with a stride of 0 where it broadcasts and a last stride of 1.
struct AttentionMask {
  const uint8_t* keep = nullptr;
  const float* add = nullptr;
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0;
  bool causal = false;
};

struct Attention {
  Sequence query, key, value;
  AttentionMask mask;
  int64_t batch, head_size;
  float scale;
  bool may_narrow = false;  // to bfloat16
  bool may_use_integers = false;
  // If given, the sequences and the output are packed rows, and the mask is as before packing.
  const Span* spans = nullptr;
  float cap = 0;  // as in `Head`
  // Its `add`, if not null, has the scores of one more key, whose value is zero.
  AttentionMask sinks = {};
};

// The output is (batch, position, heads * head_size).
void attention(const Attention&, float* output);

// One direction of a recurrent layer.
struct Recurrence {
  Cell kind;
  const float* input_gates;
  const int64_t* batch_sizes;  // null if every step has the whole batch
  int64_t steps, batch, group_size;
  bool reverse;
  Weight weight;
  // The first two go in as the first state, and come out as the last.
  float *hidden, *cell, *output;
  Rotation rotation = {};
};

// The directions must not read each other's results.
void recurrent(const std::vector<Recurrence>& directions);

// A tensor cut into blocks; the last on each axis may be shorter. The rank is at least 1.
struct Blocks {
  std::vector<int64_t> shape, size, counts;
};

enum class ScaleType { float16, bfloat16, float32, float64 };

struct QParamsRule {
  int32_t quant_min, quant_max;
  bool symmetric;
  double eps;
  ScaleType scale_type;
};

Range scan_all(const float* x, int64_t count);
QParams activation_qparams(Range);
std::pair<double, int64_t> torch_compatible_qparams(Range, bool reduce_range);

// Each scale is exact in the rule's type, or infinite where that type is too narrow.
template <class Real>
void choose_qparams(const Real* x, const Blocks&, const QParamsRule&, double* scale,
                    int32_t* zero_point);

// `Code` is uint8_t for either 8-bit type, int32_t for wider ones, or Real for float8, which
// the caller rounds.
template <class Real, class Code>
void quantize(const Real* x, const Blocks&, const Real* scale, const int32_t* zero_point,
              int32_t quant_min, int32_t quant_max, Code* codes);

// `values` holds the codes on entry. Finite results are held within `limit`.
template <class Real>
void dequantize(Real* values, const Blocks&, const Real* scale, const int32_t* zero_point,
                Real limit);

}  // namespace gq
