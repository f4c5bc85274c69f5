#include <cfloat>
#include <cmath>
#include <mutex>
#include <type_traits>

#include "../kernels/qparams.h"
#include "blocks.h"
#include "dispatch.h"

namespace gq {
namespace {

template <class Real>
struct Bounds {
  Real low = 0, high = 0;

  // NaN sticks.
  void include(Real x) {
    if (x < low) low = x;
    if (x > high || x != x) high = x;
  }
  void include(Range range) {
    include(range.low);
    include(range.high);
  }
};

struct FloatFormat {
  int digits, least_exponent;
  double floor, largest;
};

// The floor is the least value whose reciprocal is finite in the format.
FloatFormat format_of(ScaleType type) {
  switch (type) {
    case ScaleType::float16:
      return {11, -24, 0x1.01p-16, 65504};
    case ScaleType::bfloat16:
      return {8, -133, 0x1.08p-128, 0x1.fep127};
    case ScaleType::float32:
      return {24, -149, kFloatScaleFloor, FLT_MAX};
    default:
      return {53, -1074, 0x0.4000000000001p-1022, DBL_MAX};
  }
}

// 16-bit scales round up: half their last digit would clip the range by up to a step.
double cast_scale(double scale, ScaleType type, const FloatFormat& format) {
  if (scale > format.largest) return INFINITY;
  if (type == ScaleType::float64 || scale != scale) return scale;
  if (type == ScaleType::float32) return float(scale);
  const int unit = std::max(std::ilogb(scale) + 1 - format.digits, format.least_exponent);
  return std::ldexp(std::ceil(std::ldexp(scale, -unit)), unit);
}

}  // namespace

Range scan_all(const float* x, int64_t count) {
  constexpr int64_t kChunk = 65536;
  const Path& kernels = path();
  Bounds<float> bounds;
  std::mutex mutex;
  run_tasks(ceil_div(count, kChunk), workers_for(count, kChunk), [&] {
    return [&](int64_t chunk) {
      const Range range =
          kernels.scan(x + chunk * kChunk, std::min(kChunk, count - chunk * kChunk));
      const std::lock_guard<std::mutex> lock(mutex);
      bounds.include(range);
    };
  });
  return {bounds.low, bounds.high};
}

QParams activation_qparams(Range range) {
  const float scale = activation_scale(range.low, range.high);
  return {scale, zero_point_for(range.low, scale, kActivationTarget)};
}

// Which steps are in float and which in double decides the last bit, so each matches torch.
std::pair<double, int64_t> torch_compatible_qparams(Range range, bool reduce_range) {
  constexpr float kFloor = 6.1e-5f;
  const int top = reduce_range ? 127 : 255;
  float low = range.low, high = range.high;
  double scale = exact_scale(low, high, {0, top, false});
  if (float(scale) < kFloatScaleFloor) scale = 0.1;
  if (scale < kFloor) {
    const float stretch = kFloor / float(scale);
    const bool one_sided = low == 0 || high == 0;
    high = low == 0 ? kFloor * top : high * stretch;
    low = one_sided && low != 0 ? -kFloor * top : low * stretch;
    scale = kFloor;
  }
  const double below = -low / scale, above = high / scale;
  const double zero_point = -below < top - above ? below : top - above;
  return {scale, int64_t(round_even(std::clamp<double>(zero_point, 0, top)))};
}

template <class Real>
void choose_qparams(const Real* x, const Blocks& blocks, const QParamsRule& rule, double* scale,
                    int32_t* zero_point) {
  constexpr bool kIsFloat = std::is_same_v<Real, float>;
  const Path& kernels = path();
  std::vector<Bounds<Real>> bounds(product(blocks.counts));
  if (kIsFloat && bounds.size() == 1) {
    bounds[0].include(scan_all(reinterpret_cast<const float*>(x), product(blocks.shape)));
  } else {
    for_runs(blocks, true, [&](int64_t offset, int64_t length, int64_t block) {
      if constexpr (kIsFloat) {
        if (length >= 8) return bounds[block].include(kernels.scan(x + offset, length));
      }
      for (int64_t i = 0; i < length; ++i) bounds[block].include(x[offset + i]);
    });
  }

  const Target target{rule.quant_min, rule.quant_max, rule.symmetric};
  const FloatFormat format = format_of(rule.scale_type);
  const double floor = std::max({format.floor, rule.eps, kIsFloat ? kFloatScaleFloor : 0});
  for (size_t b = 0; b < bounds.size(); ++b) {
    const double exact = exact_scale(bounds[b].low, bounds[b].high, target);
    scale[b] = cast_scale(exact < floor ? floor : exact, rule.scale_type, format);
    if (kIsFloat && scale[b] > FLT_MAX) scale[b] = INFINITY;
    zero_point[b] = zero_point_for(bounds[b].low, scale[b], target);
  }
}

template void choose_qparams(const float*, const Blocks&, const QParamsRule&, double*, int32_t*);
template void choose_qparams(const double*, const Blocks&, const QParamsRule&, double*, int32_t*);

}  // namespace gq
