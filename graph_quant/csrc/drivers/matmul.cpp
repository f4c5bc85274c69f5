#include "dispatch.h"
#include "drivers.h"
#include "runtime.h"

namespace gq {
namespace {

constexpr int64_t kStripWidth = 64, kMostBlockRows = 192;
// For so few rows or columns, laying out the second matrix would cost more than it gains.
constexpr int64_t kMostDots = 3;
constexpr int64_t kLeastProductsPerWorker = 100'000;

// Returns some columns of the second matrix as (depth, stride).
const float* packed_strip(const Path& kernels, const Matrices& b, const float* corner,
                          int64_t depth, int64_t columns, int64_t stride) {
  thread_local Scratch<float> scratch;
  float* const packed = scratch.reserve(depth * stride);
  // The tile reads the lanes past the strip's end, and a denormal there would be slow.
  if (columns != stride) std::fill_n(packed, depth * stride, 0.0f);
  if (b.row_stride == 1 && b.column_stride != 1) {
    kernels.transpose_keys(corner, columns, depth, b.column_stride, stride, packed);
    return packed;
  }
  for (int64_t k = 0; k < depth; ++k) {
    const float* const row = corner + k * b.row_stride;
    if (b.column_stride == 1) {
      std::copy_n(row, columns, packed + k * stride);
    } else {
      for (int64_t i = 0; i < columns; ++i) packed[k * stride + i] = row[i * b.column_stride];
    }
  }
  return packed;
}

}  // namespace

void matmul(const Matrices& a, const Matrices& b, const Product& shape, float* result) {
  const auto [count, rows, depth, columns] = shape;
  const Path& kernels = path();
  const int64_t strips = ceil_div(columns, kStripWidth), blocks = ceil_div(rows, kMostBlockRows);
  const bool takes_dots =
      std::min(rows, columns) <= kMostDots && a.column_stride == 1 && b.row_stride == 1;
  std::vector<int64_t> offsets(takes_dots ? 0 : depth);
  for (size_t k = 0; k < offsets.size(); ++k) offsets[k] = k * a.column_stride;
  float ones[kStripWidth];
  std::fill_n(ones, kStripWidth, 1.0f);
  Weight unscaled{};
  unscaled.scale = ones;

  const auto multiply = [&, rows = rows, depth = depth, columns = columns](int64_t task) {
    const int64_t matrix = task / (strips * blocks), block = task % blocks;
    const int64_t column = task / blocks % strips * kStripWidth;
    const int64_t width = std::min(kStripWidth, columns - column);
    const int64_t first = rows * block / blocks, height = rows * (block + 1) / blocks - first;
    const float* const corner = b.starts[matrix] + column * b.column_stride;
    const float* a_rows[kMostBlockRows];
    for (int64_t r = 0; r < height; ++r) a_rows[r] = a.starts[matrix] + (first + r) * a.row_stride;
    Output out{columns};
    out.values = result + (matrix * rows + first) * columns;
    if (takes_dots) {
      for (int64_t i = 0; i < width; ++i) {
        for (int64_t r = 0; r < height; ++r) {
          out.values[r * columns + column + i] =
              kernels.dot_product(a_rows[r], corner + i * b.column_stride, depth);
        }
      }
      return;
    }
    const int64_t stride = round_up(width, kPanel);
    const float* const packed = packed_strip(kernels, b, corner, depth, width, stride);
    kernels.float_strip({a_rows, offsets.data(), height, depth, packed, stride, false}, out,
                        {0, column, width, {{&unscaled, 0}}, {}, 0});
  };
  // Tiny matrices are dealt out several at a time.
  const int64_t tasks = count * strips * blocks;
  const int64_t each = std::min(rows, kMostBlockRows) * (depth + 8) *
                       std::min(round_up(columns, kPanel), kStripWidth);
  const int64_t group = ceil_div(kLeastProductsPerWorker / 2, each);
  run_tasks(ceil_div(tasks, group), workers_for(tasks * each, kLeastProductsPerWorker), [&] {
    return [&](int64_t index) {
      for (int64_t task = index * group; task < std::min(tasks, (index + 1) * group); ++task)
        multiply(task);
    };
  });
}

}  // namespace gq
