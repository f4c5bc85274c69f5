// The steps that may stand between our ops in a program. Those named as in ATen give its bits.
#pragma once

#include "boxing.h"

namespace gq::steps {

struct TensorOrNumber {
  Tensor tensor;
  double number = 0;
};

// Of one dtype, float32 or narrower. The results are contiguous.
Tensor add(Tensor& x, TensorOrNumber& other);
Tensor mul(Tensor& x, TensorOrNumber& other);
Tensor sub(Tensor& x, TensorOrNumber& other);
Tensor div(Tensor& x, TensorOrNumber& other);
Tensor maximum(Tensor& x, TensorOrNumber& other);
Tensor minimum(Tensor& x, TensorOrNumber& other);
// With zeros. The sizes are pairs, from the last axis on.
Tensor pad(Tensor& x, Shape& sizes);
Tensor cat(Tensors& parts, int64_t axis);
Tensor to(Tensor& x, OptionalDType dtype);

int64_t sym_size(Tensor& x, int64_t axis);
Tensor contiguous(Tensor& x);
Tensor flatten(Tensor& x, int64_t first, int64_t last);
Tensor movedim(Tensor& x, int64_t from, int64_t to);
Tensor permute(Tensor& x, Shape& axes);
Tensor reshape(Tensor& x, Shape& sizes);
Tensor select(Tensor& x, int64_t axis, int64_t index);
Tensor slice(Tensor& x, int64_t axis, int64_t start, int64_t end);
Tensors split_with_sizes(Tensor& x, Shape& sizes, int64_t axis);
Tensor transpose(Tensor& x, int64_t a, int64_t b);
Tensor unflatten(Tensor& x, int64_t axis, Shape& sizes);
Tensor unsqueeze(Tensor& x, int64_t axis);

// Of float32 tensors of shape (rows, 1, columns). graph_quant/program/native_steps.py defines them.
Tensor take_rows(Tensor& x, Tensor& indices);
Tensor take_columns(Tensor& x, Tensor& indices);
Tensor apply(Tensor& x, std::string& name);
Tensor fill(Tensor& x, OptionalTensor& mask, double value);
Tensor reduce(Tensor& x, int64_t count, int64_t inner, std::string& name);
Tensor top_k(Tensor& x, int64_t count, int64_t k);
Tensor pick(Tensor& x, int64_t count, Tensor& indices);
Tensor mark(Tensor& indices, int64_t k, int64_t count);

// From either end.
int64_t axis_of(int64_t axis, int64_t rank);

}  // namespace gq::steps
