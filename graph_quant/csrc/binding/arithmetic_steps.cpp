#include <functional>

#include "../drivers/runtime.h"
#include "arguments.h"
#include "steps.h"

namespace gq::steps {
namespace {

Shape broadcast(const Tensor& a, const Tensor& b) {
  if (a.dim() < b.dim()) return broadcast(b, a);
  Shape shape = a.shape();
  for (int64_t back = 1; back <= b.dim(); ++back) {
    int64_t& size = shape[a.dim() - back];
    if (size == 1) size = b.size(-back);
    GQ_CHECK(b.size(-back) == size || b.size(-back) == 1, "the shapes ", a.shape(), " and ",
             b.shape(), " do not broadcast");
  }
  return shape;
}

template <class Operation>
Tensor combine(Tensor& x, TensorOrNumber& other, Operation operation) {
  const DType dtype = x.dtype();
  Tensor& y = other.tensor;
  GQ_CHECK(element_of(dtype) && (!y || y.dtype() == dtype), "it takes floats of one dtype");
  if (!y) {
    y = Tensor::empty({}, DType::float32);
    *y.data<float>() = float(other.number);
  }
  const Shape shape = broadcast(x, y);
  Tensor result = Tensor::empty(shape, DType::float32);
  make_rows_dense(x, DType::float32);
  make_rows_dense(y, DType::float32);
  const RowFinder lefts(x, shape), rights(y, shape);
  const int64_t width = shape.empty() ? 1 : shape.back();
  const bool left_moves = x.dim() && x.size(-1) > 1, right_moves = y.dim() && y.size(-1) > 1;
  for_rows(width ? result.numel() / width : 0, width / 2, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float *a = lefts.at<float>(row), *b = rights.at<float>(row);
      float* __restrict out = result.data<float>() + row * width;
      if (left_moves && right_moves) {
        for (int64_t i = 0; i < width; ++i) out[i] = operation(a[i], b[i]);
      } else {
        const float left = *a, right = *b;
        if (right_moves) {
          for (int64_t i = 0; i < width; ++i) out[i] = operation(left, b[i]);
        } else {
          for (int64_t i = 0; i < width; ++i) out[i] = operation(a[i], right);
        }
      }
    }
  });
  return converted(std::move(result), dtype);
}

}  // namespace

Tensor add(Tensor& x, TensorOrNumber& other) { return combine(x, other, std::plus<float>()); }

Tensor mul(Tensor& x, TensorOrNumber& other) { return combine(x, other, std::multiplies<float>()); }

Tensor sub(Tensor& x, TensorOrNumber& other) { return combine(x, other, std::minus<float>()); }

Tensor div(Tensor& x, TensorOrNumber& other) { return combine(x, other, std::divides<float>()); }

// Both keep a NaN.
Tensor maximum(Tensor& x, TensorOrNumber& other) {
  return combine(x, other, [](float a, float b) { return a > b || a != a ? a : b; });
}

Tensor minimum(Tensor& x, TensorOrNumber& other) {
  return combine(x, other, [](float a, float b) { return a < b || a != a ? a : b; });
}

Tensor pad(Tensor& x, Shape& sizes) {
  const int64_t axes = sizes.size() / 2;
  GQ_CHECK(sizes.size() % 2 == 0 && axes <= x.dim(), sizes, " does not fit shape ", x.shape());
  Shape shape = x.shape();
  Tensor kept = x;
  for (int64_t i = 0, axis = x.dim() - 1; i < axes; ++i, --axis) {
    const int64_t before = sizes[2 * i], after = sizes[2 * i + 1];
    const auto is_usable = [](int64_t size) { return size >= -INT32_MAX && size <= INT32_MAX; };
    GQ_CHECK(is_usable(before) && is_usable(after), sizes, " is out of range");
    // A negative size cuts.
    const int64_t start = std::max<int64_t>(-before, 0);
    const int64_t length = shape[axis] - start + std::min<int64_t>(after, 0);
    GQ_CHECK(length >= 0, sizes, " cuts more than there is of shape ", x.shape());
    kept = kept.narrowed(axis, start, length);
    shape[axis] += before + after;
  }
  const Tensor result = Tensor::empty(shape, x.dtype());
  const int64_t bytes = bytes_of(x.dtype());
  for_rows(result.numel(), 1, [&](int64_t begin, int64_t end) {
    std::fill_n(result.data<char>() + begin * bytes, (end - begin) * bytes, 0);
  });
  Tensor inside = result;
  for (int64_t i = 0, axis = x.dim() - 1; i < axes; ++i, --axis) {
    inside = inside.narrowed(axis, std::max<int64_t>(sizes[2 * i], 0), kept.size(axis));
  }
  inside.copy_from(kept);
  return result;
}

Tensor to(Tensor& x, OptionalDType dtype) {
  return dtype.value_or(x.dtype()) == x.dtype() ? x : x.copy_as(*dtype);
}

Tensor cat(Tensors& parts, int64_t axis) {
  GQ_CHECK(!parts.empty(), "it needs a tensor");
  axis = axis_of(axis, parts[0].dim());
  Shape shape = parts[0].shape();
  int64_t total = 0;
  for (const Tensor& part : parts) {
    if (part.dim() == parts[0].dim()) total += shape[axis] = part.size(axis);
    GQ_CHECK(part.shape() == shape, "the shapes ", parts[0].shape(), " and ", part.shape(),
             " do not join");
  }
  shape[axis] = total;
  const Tensor result = Tensor::empty(shape, parts[0].dtype());
  int64_t start = 0;
  for (const Tensor& part : parts) {
    result.narrowed(axis, start, part.size(axis)).copy_from(part);
    start += part.size(axis);
  }
  return result;
}

}  // namespace gq::steps
