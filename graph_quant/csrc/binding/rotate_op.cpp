#include "arguments.h"
#include "ops.h"

namespace gq::ops {

Tensor rotate(Tensor& x, Tensor& rotation, bool inverse, OptionalDType dtype) {
  const DType result_dtype = dtype.value_or(DType::float32);
  check_float(x, "the input");
  GQ_CHECK(is_float(result_dtype), "dtype must be a floating-point dtype, not ", result_dtype);
  const int64_t width = rotation.numel();
  GQ_CHECK(x.dim() >= 1 && width >= 1 && x.size(-1) == width, "the input has shape ", x.shape(),
           ", but the layer takes a last dimension (in_features) of ", width);
  const Rotation checked = read_rotation(rotation, width);
  Tensor y = Tensor::empty(x.shape(), DType::float32);
  const float* rows = x.dense<float>();
  gq::rotate(rows, x.numel() / width, width, checked, inverse, y.data<float>());
  return converted(std::move(y), result_dtype);
}
GQ_DEFINE_STEP_OP(rotate)

}  // namespace gq::ops
