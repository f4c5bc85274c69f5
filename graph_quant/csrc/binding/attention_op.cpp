#include <algorithm>

#include "arguments.h"
#include "ops.h"

namespace gq::ops {
namespace {

// Slices of one merged projection are read where they lie.
void make_rows_dense(Tensor& tensor, DType dtype) {
  if (tensor.dtype() != dtype || (tensor.size(-1) > 1 && tensor.stride(-1) != 1)) {
    tensor.make_dense(dtype);
  }
}

Sequence read_sequence(Tensor& tensor, int64_t head_size, const char* name) {
  check_float(tensor, name);
  GQ_CHECK(tensor.dim() == 3 && tensor.size(2) > 0 && tensor.size(2) % head_size == 0, name,
           " must have shape [batch, length, heads * ", head_size, "], not ", tensor.shape());
  make_rows_dense(tensor, DType::float32);
  return {tensor.data<float>(), tensor.size(1), tensor.size(2) / head_size, tensor.stride(0),
          tensor.stride(1)};
}

void read_mask(Tensor& mask, Attention& problem) {
  const bool is_boolean = mask.dtype() == DType::boolean;
  GQ_CHECK(is_boolean || is_float(mask.dtype()),
           "mask must have a boolean or floating-point dtype, not ", mask.dtype());
  const Shape full{problem.batch, problem.query.heads, problem.query.length, problem.key.length};
  bool fits = mask.dim() >= 1 && mask.dim() <= 4 && mask.size(-1) == full[3];
  for (int64_t back = 2; fits && back <= mask.dim(); ++back) {
    fits = mask.size(-back) == 1 || mask.size(-back) == full[4 - back];
  }
  GQ_CHECK(fits, "mask ", mask.shape(), " must broadcast to ", full, " and have its last size");
  make_rows_dense(mask, is_boolean ? DType::boolean : DType::float32);
  const auto stride = [&](int64_t back) {
    return back <= mask.dim() && mask.size(-back) != 1 ? mask.stride(-back) : 0;
  };
  problem.mask.keep = is_boolean ? mask.data<uint8_t>() : nullptr;
  problem.mask.add = is_boolean ? nullptr : mask.data<float>();
  problem.mask.query_stride = stride(2);
  problem.mask.head_stride = stride(3);
  problem.mask.batch_stride = stride(4);
}

}  // namespace

Tensor attention(Tensor& query, Tensor& key, Tensor& value, OptionalTensor& mask, int64_t head_size,
                 double scale, bool causal) {
  GQ_CHECK(head_size >= 1, "head_size must be positive, not ", head_size);
  const DType dtype = query.dtype();
  Attention problem{read_sequence(query, head_size, "query"),
                    read_sequence(key, head_size, "key"),
                    read_sequence(value, head_size, "value"),
                    {},
                    query.size(0),
                    head_size,
                    float(scale)};
  GQ_CHECK(key.size(0) == problem.batch && value.shape() == key.shape() &&
               problem.query.heads % problem.key.heads == 0,
           "key ", key.shape(), " and value ", value.shape(), " do not fit query ", query.shape());
  problem.mask.causal = causal;
  if (mask) read_mask(mask, problem);
  Tensor output = Tensor::empty(query.shape(), DType::float32);
  if (problem.key.length == 0) {
    std::fill_n(output.data<float>(), output.numel(), 0.0f);
  } else {
    gq::attention(problem, output.data<float>());
  }
  return converted(std::move(output), dtype);
}

}  // namespace gq::ops
