#include "arguments.h"
#include "ops.h"

namespace gq::ops {
namespace {

Weight read_plain_table(Tensor& codes, Tensor& scale, int64_t width) {
  GQ_CHECK(scale.dtype() == DType::float32 && scale.dim() == 1 && codes.dtype() == DType::int8 &&
               codes.has_shape({scale.size(0), width}),
           "weight must be int8 rows of ", width, " with a float32 weight_scale for each, not ",
           codes.dtype(), " ", codes.shape(), " with ", scale.dtype(), " ", scale.shape());
  Weight table{};
  table.codes = codes.make_dense(DType::int8).data<uint8_t>();
  table.scale = scale.dense<float>();
  table.in_features = width;
  table.out_features = scale.size(0);
  return table;
}

}  // namespace

Tensor embedding(Tensor& indices, Tensor& weight, Tensor& weight_scale,
                 OptionalTensor& weight_blocks, int64_t width, OptionalDType dtype,
                 OptionalTensor& rotation) {
  const DType result_dtype = dtype.value_or(DType::float32);
  GQ_CHECK(is_float(result_dtype), "dtype must be a floating-point dtype, not ", result_dtype);
  GQ_CHECK(indices.dtype() == DType::int64 || indices.dtype() == DType::int32,
           "indices must have dtype int64 or int32, not ", indices.dtype());
  Tensor no_bias;
  const Weight table = weight_blocks
                           ? read_weight(weight, weight_scale, weight_blocks, no_bias, width)
                           : read_plain_table(weight, weight_scale, width);
  const int64_t* rows = indices.dense<int64_t>();
  for (int64_t i = 0; i < indices.numel(); ++i) {
    GQ_CHECK(rows[i] >= 0 && rows[i] < table.out_features, "index ", rows[i],
             " is out of range for a table of ", table.out_features, " rows");
  }
  Shape shape = indices.shape();
  shape.push_back(width);
  Tensor result = Tensor::empty(shape, DType::float32);
  gq::embedding(rows, indices.numel(), table, read_rotation(rotation, width), result.data<float>());
  return converted(std::move(result), result_dtype);
}
GQ_DEFINE_STEP_OP(embedding)

}  // namespace gq::ops
