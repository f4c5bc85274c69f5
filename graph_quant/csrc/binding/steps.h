// The ATen ops that may stand between ours in a run. They give ATen's bits.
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

// From either end.
int64_t axis_of(int64_t axis, int64_t rank);

}  // namespace gq::steps
