#include "dispatch.h"
#include "drivers.h"
#include "runtime.h"

namespace gq {

void norm(const float* x, int64_t rows, int64_t width, const Norm& norm, float* y) {
  const Path& kernels = path();
  for_rows(rows, width, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r)
      kernels.normalize(x + r * width, width, norm, y + r * width);
  });
}

void norm_quantize(const float* x, int64_t rows, const Norm& norm, const Output& out) {
  const Path& kernels = path();
  const int64_t width = out.width, groups = ceil_div(width, out.group_size);
  for_rows(rows, 2 * width, [&](int64_t begin, int64_t end) {
    thread_local Scratch<float> row_scratch;
    const int64_t batch = rows_in_l1(width);
    for (int64_t first = begin; first < end; first += batch) {
      const int64_t count = std::min(batch, end - first), at = first * width;
      float* y = out.values ? out.values + at : row_scratch.reserve(batch * width);
      for (int64_t r = 0; r < count; ++r)
        kernels.normalize(x + at + r * width, width, norm, y + r * width);
      rotate_and_quantize({y, count, width, width}, out.rotation, out.group_size,
                          {out.codes + at, out.scale + first * groups,
                           out.zero_point + first * groups, width, groups});
    }
  });
}

}  // namespace gq
