#include "arguments.h"
#include "ops.h"

namespace gq::ops {

Tensor embedding(Tensor& indices, Tensor& weight, Tensor& weight_scale,
                 OptionalTensor& weight_blocks, int64_t width, OptionalDType dtype,
                 OptionalTensor& rotation) {
  const DType result_dtype = dtype.value_or(DType::float32);
  GQ_CHECK(is_float(result_dtype), "dtype must be a floating-point dtype, not ", result_dtype);
  const Table table = read_table(weight, weight_scale, weight_blocks, width, rotation);
  const int64_t* const rows = read_indices(indices, table);
  Shape shape = indices.shape();
  shape.push_back(width);
  Tensor result = Tensor::empty(shape, DType::float32);
  gq::embedding(rows, indices.numel(), table, result.data<float>());
  return converted(std::move(result), result_dtype);
}
GQ_DEFINE_STEP_OP(embedding)

}  // namespace gq::ops
