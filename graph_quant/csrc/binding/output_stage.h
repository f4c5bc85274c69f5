// What follows a product inside its kernel: a norm of its channels, an activation and a residual.
#pragma once

#include "../drivers/drivers.h"
#include "boxing.h"

namespace gq {

// A gate halves the width.
Output read_activation(const std::string& activation, int64_t channels);

// `norm` is empty, or a mean, a variance, a gain and a shift that may each be absent. Points
// `scale`, where null stands for ones, and `bias` into the result, with the norm folded in.
Tensor fold_norm(TensorList& norm, double eps, int64_t channels, const float*& scale,
                 const float*& bias);

// The float result of a product, which the kernel writes through `out`.
class FloatResult {
 public:
  FloatResult(Output& out, const Shape&, Tensor& residual, DType);
  Tensor take();

 private:
  Tensor values_, added_later_;
  DType dtype_;
};

}  // namespace gq
