// Checks the geometry of a convolution.
#pragma once

#include "../drivers/patches.h"
#include "tensor.h"

namespace gq {

constexpr int64_t kMostExtent = int64_t{1} << 20;

Axis read_axis(int64_t size, int64_t kernel, int64_t stride, int64_t before, int64_t after,
               int64_t dilation, bool transposed);

// `window` has a kernel, stride, two paddings and dilation for each of the last axes of `x`, which
// follow its channels. `shape` becomes that of the rows.
Patches read_patches(Tensor& x, const Shape& window, int64_t in_features, Shape& shape);

}  // namespace gq
