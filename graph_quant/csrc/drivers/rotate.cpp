#include "dispatch.h"
#include "drivers.h"
#include "runtime.h"

namespace gq {

void rotate(const float* x, int64_t rows, int64_t width, Rotation rotation, bool inverse,
            float* y) {
  const Path& kernels = path();
  const Rotation applied = inverse ? Rotation{nullptr, rotation.block} : rotation;
  for_rows(rows, width, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      float* const row = y + r * width;
      kernels.rotate({x + r * width, 1, width, width}, applied, row);
      for (int64_t k = 0; k < (inverse ? width : 0); ++k) {
        row[k] /= rotation.factors[k] * float(rotation.block);
      }
    }
  });
}

void rotate_and_quantize(const FloatRows& x, Rotation rotation, int64_t group_size,
                         const CodeRows& out) {
  const Path& kernels = path();
  if (!rotation.block) return kernels.quantize_rows(x, group_size, out);
  thread_local Scratch<float> scratch;
  const int64_t batch = rows_in_l1(x.width);
  float* const rotated = scratch.reserve(batch * x.stride);
  for (int64_t first = 0; first < x.count; first += batch) {
    const int64_t count = std::min(batch, x.count - first), at = first * out.qparams_stride;
    kernels.rotate({x.values + first * x.stride, count, x.width, x.stride}, rotation, rotated);
    kernels.quantize_rows({rotated, count, x.width, x.stride}, group_size,
                          {out.codes + first * out.stride, out.scale + at, out.zero_point + at,
                           out.stride, out.qparams_stride});
  }
}

}  // namespace gq
