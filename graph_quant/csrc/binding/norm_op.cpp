#include <algorithm>

#include "arguments.h"
#include "ops.h"

namespace gq::ops {
namespace {

Norm read_norm(const Tensor& x, Tensor& weight, Tensor& bias, double eps, bool center) {
  check_float(x, "the input");
  GQ_CHECK(x.dim() >= 1 && x.size(-1) >= 1, "the input needs a last dimension, not shape ",
           x.shape());
  return {read_vector(weight, x.size(-1), "weight"), read_vector(bias, x.size(-1), "bias"),
          float(eps), center};
}

}  // namespace

Tensor norm(Tensor& x, OptionalTensor& weight, OptionalTensor& bias, double eps, bool center) {
  const Norm norm = read_norm(x, weight, bias, eps, center);
  const DType dtype = x.dtype();
  Tensor y = Tensor::empty(x.shape(), DType::float32);
  const float* rows = x.dense<float>();
  gq::norm(rows, x.numel() / x.size(-1), x.size(-1), norm, y.data<float>());
  return converted(std::move(y), dtype);
}
GQ_DEFINE_STEP_OP(norm)

std::tuple<Tensor, Tensor, Tensor, Tensor> norm_quantize(Tensor& x, OptionalTensor& weight,
                                                         OptionalTensor& bias, double eps,
                                                         bool center, int64_t group_size,
                                                         bool keep_values,
                                                         OptionalTensor& rotation) {
  const Norm norm = read_norm(x, weight, bias, eps, center);
  GQ_CHECK(group_size >= 1 || group_size == -1, "group_size must be positive or -1 (token), not ",
           group_size);
  const DType dtype = x.dtype();
  const int64_t width = x.size(-1);
  QuantizedRows result(x.shape(), group_size == -1 ? width : std::min(group_size, width));
  Tensor values = Tensor::empty(keep_values ? x.shape() : Shape{0}, DType::float32);
  Output out{width};
  result.attach_to(out);
  out.rotation = read_rotation(rotation, width);
  if (keep_values) out.values = values.data<float>();
  const float* rows = x.dense<float>();
  gq::norm_quantize(rows, x.numel() / width, norm, out);
  return {std::move(result.codes), std::move(result.scale), std::move(result.zero_point),
          converted(std::move(values), dtype)};
}
GQ_DEFINE_STEP_OP(norm_quantize)

}  // namespace gq::ops
