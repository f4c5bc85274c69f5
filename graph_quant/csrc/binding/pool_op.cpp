#include <algorithm>

#include "arguments.h"
#include "ops.h"
#include "windows.h"

namespace gq::ops {
namespace {

Axis read_pooled_axis(int64_t size, int64_t kernel, int64_t stride, int64_t padding,
                      bool ceil_mode) {
  GQ_CHECK(stride >= 1 && stride <= kMostExtent && padding >= 0 && padding <= kMostExtent / 2 &&
               2 * padding <= kernel,
           "the stride is out of range, or the padding is more than half of the kernel");
  const int64_t after = ceil_mode ? std::min(padding + stride - 1, kernel - 1) : padding;
  // With `ceil_mode`, a last window may reach past the padding, if it starts before that.
  return read_axis(size, kernel, stride, padding, after, 1, false);
}

}  // namespace

Tensor pool(Tensor& x, std::string& kind, Shape& kernel, Shape& stride, Shape& padding,
            bool ceil_mode) {
  check_float(x, "the input");
  GQ_CHECK(kind == "max" || kind == "mean" || kind == "mean_with_padding", "unknown kind '", kind,
           "'");
  GQ_CHECK(x.dim() == 4 && x.size(1) && x.size(2),
           "the input must have shape [batch, height, width, channels], not ", x.shape());
  GQ_CHECK((kernel.empty() || kernel.size() == 2) && stride.size() == kernel.size() &&
               padding.size() == kernel.size(),
           "kernel, stride and padding must all have two entries, or none");
  const auto axis_at = [&](int i) {
    const int64_t size = x.size(i + 1);
    return kernel.empty() ? Axis{size, 1, size}
                          : read_pooled_axis(size, kernel[i], stride[i], padding[i], ceil_mode);
  };
  const Pooling shape{x.size(0),  x.size(3),     axis_at(0),
                      axis_at(1), kind == "max", kind == "mean_with_padding"};
  const DType dtype = x.dtype();
  Tensor result = Tensor::empty(
      {shape.batch, shape.height.out_size, shape.width.out_size, shape.channels}, DType::float32);
  if (result.numel()) gq::pool(x.dense<float>(), shape, result.data<float>());
  return converted(std::move(result), dtype);
}
GQ_DEFINE_STEP_OP(pool)

}  // namespace gq::ops
