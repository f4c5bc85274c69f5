// Checks and conversions that several ops share.
#pragma once

#include "../drivers/drivers.h"
#include "tensor.h"

namespace gq {

void check_float(const Tensor&, const char* name);

// Slices of one merged projection are read where they lie.
void make_rows_dense(Tensor&, DType);

// The span of each sequence from its first real position to its last.
std::vector<Span> read_spans(Tensor& real);

inline int64_t row_count(const std::vector<Span>& spans) {
  return spans.empty() ? 0 : spans.back().row + spans.back().count;
}

// Null for an absent tensor.
const float* read_vector(Tensor&, int64_t length, const char* name);

const int32_t* read_zero_points(Tensor&, int64_t quant_min, int64_t quant_max);

// Every size that the tile relies on is checked here.
Weight read_weight(Tensor& codes, Tensor& scale, Tensor& blocks, Tensor& bias, int64_t in_features);

// Absent for an absent tensor.
Rotation read_rotation(Tensor&, int64_t width);

// `blocks` is absent for plain int8 rows, and `scale` too for float rows.
Table read_table(Tensor& codes, Tensor& scale, Tensor& blocks, int64_t width, Tensor& rotation);

// Refuses an index that is not a row of the table.
const int64_t* read_indices(Tensor& indices, const Table&);

// The number of values that share qparams within a row; -1 and 0 mean all of them.
int64_t read_group_size(int64_t group_size, const Weight&);

int64_t count_rows(const Tensor& x, const Weight&);

LinearInput read_quantized_input(Tensor& codes, Tensor& scale, Tensor& zero_point,
                                 int64_t group_size, const Weight&);

struct QuantizedRows {
  QuantizedRows(const Shape& shape, int64_t group_size);
  void attach_to(Output&) const;

  int64_t group_size;
  Tensor codes, scale, zero_point;
};

}  // namespace gq
