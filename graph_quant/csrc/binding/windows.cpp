#include "windows.h"

#include <algorithm>

namespace gq {

Axis read_axis(int64_t size, int64_t kernel, int64_t stride, int64_t before, int64_t after,
               int64_t dilation, bool transposed) {
  GQ_CHECK(std::min({kernel, stride, dilation}) >= 1 &&
               std::min(before, after) >= -kMostExtent * transposed &&
               std::max({kernel, stride, dilation, before, after}) <= kMostExtent &&
               size <= kMostExtent * kMostExtent,
           "kernel, stride, padding or dilation is out of range");
  const int64_t span = dilation * (kernel - 1) + 1, added = before + after;
  const int64_t out_size =
      transposed ? (size - 1) * stride + span - added : (size + added - span + stride) / stride;
  GQ_CHECK(size >= 1 && out_size >= 1, "an input of size ", size,
           " is too short for a kernel that spans ", span, " with this padding");
  return {size, out_size, kernel, stride, before, dilation};
}

Patches read_patches(Tensor& x, const Shape& window, int64_t in_features, Shape& shape) {
  const int64_t rank = int64_t(window.size()) / 5, batch_axes = x.dim() - rank - 1;
  GQ_CHECK(
      window.size() % 5 == 0 && rank <= Patches::kMostAxes && (batch_axes == 0 || batch_axes == 1),
      "an input of shape ", x.shape(), " does not have the axes of window ", window);
  if (x.dtype() != DType::float32) x.make_dense(DType::float32);
  Patches::Axes axes;
  Patches::Steps steps{};
  shape = Shape(batch_axes, x.size(0));
  int64_t taps = 1;
  for (int64_t i = 0; i < rank; ++i) {
    const int64_t *const given = window.data() + 5 * i, at = Patches::kMostAxes - rank + i;
    axes[at] = read_axis(x.size(i - rank), given[0], given[1], given[2], given[3], given[4], false);
    steps[at] = x.stride(i - rank);
    shape.push_back(axes[at].out_size);
    taps *= given[0];
  }
  const int64_t channels = x.size(batch_axes);
  GQ_CHECK(in_features % taps == 0 && channels == in_features / taps, "the input has shape ",
           x.shape(), ", but the layer takes ", in_features / taps, " channels");
  shape.push_back(in_features);
  int64_t extent = 1;
  for (int64_t i = 0; i < x.dim(); ++i) extent += (x.size(i) - 1) * x.stride(i);
  return Patches(x.data<float>(), extent, channels, axes, batch_axes ? x.stride(0) : 0,
                 x.stride(batch_axes), steps);
}

}  // namespace gq
