#include "dispatch.h"
#include "drivers.h"
#include "runtime.h"

namespace gq {
namespace {

// As a picture's colours are, which would fill little of a square of vectors.
constexpr int64_t kMostInterleaved = 4;

void interleave_rows(const float* from, int64_t count, int64_t rows, int64_t columns, float* to) {
  constexpr int64_t kStretch = 512;
  const int64_t stretches = ceil_div(columns, kStretch);
  for_rows(count * stretches, rows * kStretch, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t start = index / stretches * rows * columns;
      const int64_t first = index % stretches * kStretch,
                    last = std::min(first + kStretch, columns);
      for (int64_t r = 0; r < rows; ++r) {
        for (int64_t c = first; c < last; ++c)
          to[start + c * rows + r] = from[start + r * columns + c];
      }
    }
  });
}

}  // namespace

void transpose_matrices(const float* from, int64_t count, int64_t rows, int64_t columns,
                        float* to) {
  if (rows <= kMostInterleaved) return interleave_rows(from, count, rows, columns, to);
  constexpr int64_t kSide = 64;
  const Path& kernels = path();
  const int64_t down = ceil_div(rows, kSide), across = ceil_div(columns, kSide);
  for_rows(count * down * across, kSide * kSide, [&](int64_t begin, int64_t end) {
    alignas(64) float turned[kSide * kSide];
    for (int64_t block = begin; block < end; ++block) {
      const int64_t start = block / (down * across) * rows * columns;
      const int64_t row = block / across % down * kSide, column = block % across * kSide;
      const int64_t height = std::min(kSide, rows - row), width = std::min(kSide, columns - column);
      const int64_t padded = round_up(height, kKeyAlign);
      kernels.transpose_keys(from + start + row * columns + column, height, width, columns, padded,
                             turned);
      for (int64_t i = 0; i < width; ++i)
        std::copy_n(turned + i * padded, height, to + start + (column + i) * rows + row);
    }
  });
}

}  // namespace gq
