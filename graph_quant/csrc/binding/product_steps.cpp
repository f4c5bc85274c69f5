// The steps that sum products: float matrices, and bags of a table's rows.
#include <numeric>

#include "../drivers/drivers.h"
#include "arguments.h"
#include "step_calls.h"
#include "strided.h"

namespace gq::steps {
namespace {

Matrices matrices_of(const Tensor& x, Shape batch) {
  const int64_t count = count_of(batch);
  batch.insert(batch.end(), {1, 1});
  const Strided corners(x, batch);
  Matrices matrices{std::vector<const float*>(count), x.stride(-2), x.stride(-1)};
  for (int64_t i = 0; i < count; ++i) matrices.starts[i] = corners.at<float>(i);
  return matrices;
}

// It computes in float32.
Tensor matmul(Tensor& a, Tensor& b) {
  const DType dtype = a.dtype();
  GQ_CHECK(is_float(dtype) && b.dtype() == dtype && a.dim() && b.dim(),
           "it takes floats of one dtype that have axes, not ", dtype, " and ", b.dtype());
  const bool has_rows = a.dim() > 1, has_columns = b.dim() > 1;
  if (!has_rows) a = unsqueeze(a, 0);
  if (!has_columns) b = unsqueeze(b, 1);
  GQ_CHECK(a.size(-1) == b.size(-2), "the shapes ", a.shape(), " and ", b.shape(),
           " cannot be multiplied");
  if (dtype != DType::float32) a.make_dense(DType::float32), b.make_dense(DType::float32);
  const auto batch_of = [](const Tensor& x) {
    Shape sizes = x.shape();
    sizes.resize(x.dim() - 2);
    return sizes;
  };
  Shape batch = broadcast(batch_of(a), batch_of(b)), shape = batch;
  if (has_rows) shape.push_back(a.size(-2));
  if (has_columns) shape.push_back(b.size(-1));
  if (!count_of(shape) || !a.size(-1)) return Expression::full(shape, 0, dtype).evaluate();

  if (b.dim() == 2 && a.dim() > 2) {
    Shape as_matrix{-1, a.size(-1)};
    a = reshape(a, as_matrix);
    batch.clear();
  }
  const Tensor result = Tensor::empty(shape, DType::float32);
  gq::matmul(matrices_of(a, batch), matrices_of(b, batch),
             {count_of(batch), a.size(-2), a.size(-1), b.size(-1)}, result.data<float>());
  return converted(result, dtype);
}

// Where each bag starts among the indices, and then where the last one ends.
Shape bag_bounds(const Tensor& indices, Tensor& offsets, bool has_last_offset) {
  GQ_CHECK(indices.dim() == (offsets ? 1 : 2),
           "it takes a matrix of indices, or a vector and its offsets, not shape ",
           indices.shape());
  if (!offsets) {
    Shape bounds(indices.size(0) + 1);
    for (size_t bag = 0; bag < bounds.size(); ++bag) bounds[bag] = bag * indices.size(1);
    return bounds;
  }
  GQ_CHECK(offsets.dim() == 1 && is_integer(offsets.dtype()),
           "offsets must be a vector of integers");
  const int64_t* const starts = offsets.dense<int64_t>();
  Shape bounds(starts, starts + offsets.numel());
  if (!has_last_offset) bounds.push_back(indices.numel());
  GQ_CHECK(!bounds.empty() && (!offsets.numel() || bounds[0] == 0) &&
               std::is_sorted(bounds.begin(), bounds.end()) && bounds.back() <= indices.numel(),
           "offsets must rise from 0 to at most the number of indices");
  return bounds;
}

BagMode read_bag_mode(std::string_view mode) {
  if (mode == "sum") return BagMode::sum;
  if (mode == "mean") return BagMode::mean;
  GQ_CHECK(mode == "max", "unknown mode '", mode, "'");
  return BagMode::max;
}

// The table's arguments are those of `embedding`. One that has no scale holds floats.
Tensor embedding_bag(Tensor& indices, OptionalTensor& offsets, std::string_view mode,
                     OptionalTensor& factors, int64_t padding_index, bool has_last_offset,
                     Tensor& weight, OptionalTensor& weight_scale, OptionalTensor& weight_blocks,
                     int64_t width, OptionalDType dtype, OptionalTensor& rotation) {
  const Table table = read_table(weight, weight_scale, weight_blocks, width, rotation);
  const Shape bounds = bag_bounds(indices, offsets, has_last_offset);
  GQ_CHECK(!factors || (mode == "sum" && factors.shape() == indices.shape()),
           "per_sample_weights need the mode 'sum', and the indices' shape");
  const int64_t count = bounds.size() - 1;
  const Tensor result = Tensor::empty({count, width}, DType::float32);
  gq::embedding_bag({read_indices(indices, table), bounds.data(), count, read_bag_mode(mode),
                     factors.dense<float>(), padding_index},
                    table, result.data<float>());
  return converted(result, dtype.value_or(DType::float32));
}

}  // namespace
}  // namespace gq::steps

namespace gq {

StepKinds product_steps() {
  return {GQ_STEP(embedding_bag), GQ_STEP(matmul), GQ_STEP(scaled_dot_product_attention)};
}

}  // namespace gq
