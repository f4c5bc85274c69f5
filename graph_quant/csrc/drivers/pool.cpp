#include "dispatch.h"
#include "drivers.h"
#include "runtime.h"

namespace gq {
namespace {

// The inputs that one output reads along an axis, and how many count in its mean.
struct Stretch {
  Stretch(const Axis& axis, int64_t output, bool counts_padding) {
    const int64_t start = output * axis.stride - axis.padding, end = start + axis.kernel;
    first = std::max<int64_t>(start, 0);
    count = std::min(end, axis.size) - first;
    counted = counts_padding ? std::min(end, axis.size + axis.padding) - start : count;
  }

  int64_t first, count, counted;
};

}  // namespace

void pool(const float* x, const Pooling& shape, float* y) {
  const Path& kernels = path();
  const Axis &height = shape.height, &width = shape.width;
  const int64_t channels = shape.channels, row_stride = width.size * channels;
  const int64_t work = width.out_size * height.kernel * width.kernel * channels / 4;
  for_rows(shape.batch * height.out_size, work, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const Stretch rows(height, row % height.out_size, shape.counts_padding);
      const float* const top = x + (row / height.out_size * height.size + rows.first) * row_stride;
      for (int64_t column = 0; column < width.out_size; ++column) {
        const Stretch columns(width, column, shape.counts_padding);
        kernels.pool({top + columns.first * channels, rows.count, columns.count, row_stride,
                      channels, shape.takes_largest, float(rows.counted * columns.counted)},
                     y + (row * width.out_size + column) * channels);
      }
    }
  });
}

}  // namespace gq
