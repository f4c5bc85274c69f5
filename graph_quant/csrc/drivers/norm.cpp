#include "dispatch.h"
#include "drivers.h"
#include "runtime.h"

namespace gq {

void norm_quantize(const float* x, int64_t rows, const Norm& norm, const Output& out) {
  const Path& kernels = path();
  const int64_t width = out.width, groups = ceil_div(width, out.group_size);
  for_rows(rows, 2 * width, [&](int64_t begin, int64_t end) {
    thread_local Scratch<float> row_scratch;
    for (int64_t r = begin; r < end; ++r) {
      float* y = out.values ? out.values + r * width : row_scratch.reserve(width);
      kernels.normalize(x + r * width, width, norm, y);
      kernels.quantize_groups(y, width, out.group_size, out.codes + r * width,
                              out.scale + r * groups, out.zero_point + r * groups);
    }
  });
}

}  // namespace gq
