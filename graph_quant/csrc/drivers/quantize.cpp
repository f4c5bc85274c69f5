#include <cmath>
#include <type_traits>

#include "../kernels/qparams.h"
#include "blocks.h"
#include "dispatch.h"

namespace gq {

template <class Real, class Code>
void quantize(const Real* x, const Blocks& blocks, const Real* scale, const int32_t* zero_point,
              int32_t quant_min, int32_t quant_max, Code* codes) {
  const Path& kernels = path();
  for_runs(blocks, false, [&](int64_t offset, int64_t length, int64_t block) {
    if constexpr (std::is_same_v<Real, float> && std::is_same_v<Code, uint8_t>) {
      if (length >= 8) {
        return kernels.quantize(x + offset, length, {scale[block], zero_point[block]}, quant_min,
                                quant_max, codes + offset);
      }
    }
    const Real reciprocal = 1 / scale[block];
    const double shift = zero_point[block], low = quant_min - shift, high = quant_max - shift;
    for (int64_t i = offset; i < offset + length; ++i) {
      const double steps = x[i] * reciprocal;
      if constexpr (std::is_floating_point_v<Code>) {
        codes[i] = Code(std::clamp(steps, low, high) + shift);
      } else {
        codes[i] = Code(int64_t(round_even(steps > low ? std::min(steps, high) : low) + shift));
      }
    }
  });
}

template <class Real>
void dequantize(Real* values, const Blocks& blocks, const Real* scale, const int32_t* zero_point,
                Real limit) {
  for_runs(blocks, false, [&](int64_t offset, int64_t length, int64_t block) {
    const Real step = scale[block], shift = Real(zero_point[block]);
    for (int64_t i = offset; i < offset + length; ++i) {
      values[i] = std::clamp((values[i] - shift) * step, -limit, limit);
    }
  });
}

#define GQ_INSTANTIATE_QUANTIZE(Real, Code)                                                \
  template void quantize(const Real*, const Blocks&, const Real*, const int32_t*, int32_t, \
                         int32_t, Code*)
GQ_INSTANTIATE_QUANTIZE(float, uint8_t);
GQ_INSTANTIATE_QUANTIZE(float, int32_t);
GQ_INSTANTIATE_QUANTIZE(float, float);
GQ_INSTANTIATE_QUANTIZE(double, uint8_t);
GQ_INSTANTIATE_QUANTIZE(double, int32_t);
GQ_INSTANTIATE_QUANTIZE(double, double);
template void dequantize(float*, const Blocks&, const float*, const int32_t*, float);
template void dequantize(double*, const Blocks&, const double*, const int32_t*, double);

}  // namespace gq
