#include <algorithm>
#include <cfloat>
#include <cmath>

#include "../drivers/runtime.h"
#include "arguments.h"
#include "ops.h"

namespace gq::ops {
namespace {

// `block_size` lines up with the last axes; earlier ones get blocks of 1. An entry of -1 is
// the whole axis, and an empty list the whole tensor.
Blocks read_blocks(const Tensor& x, const Shape& block_size) {
  const int64_t leading = x.dim() - int64_t(block_size.size());
  GQ_CHECK(leading >= 0, "block_size ", block_size, " has more axes than shape ", x.shape());
  Blocks blocks{x.shape(), {}, {}};
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    const int64_t size = block_size.empty() ? -1 : axis < leading ? 1 : block_size[axis - leading];
    GQ_CHECK(size >= 1 || size == -1, "block_size entries must be positive or -1, not ",
             block_size);
    const int64_t whole = std::max<int64_t>(x.size(axis), 1);
    blocks.size.push_back(size == -1 ? whole : std::min(size, whole));
    blocks.counts.push_back(size == -1 ? 1 : ceil_div(x.size(axis), blocks.size.back()));
  }
  return x.dim() == 0 ? Blocks{{1}, {1}, {1}} : blocks;
}

Shape qparams_shape(const Tensor& x, const Blocks& blocks) {
  return x.dim() == 0 ? Shape{} : blocks.counts;
}

void check_qparams(const Tensor& x, const Blocks& blocks, const Tensor& scale,
                   const Tensor& zero_point) {
  check_float(scale, "scale");
  const Shape expected = qparams_shape(x, blocks);
  const bool one_block =
      std::all_of(expected.begin(), expected.end(), [](int64_t count) { return count == 1; });
  GQ_CHECK((scale.shape() == expected || (one_block && scale.numel() == 1)) &&
               zero_point.shape() == scale.shape(),
           "scale ", scale.shape(), " and zero_point ", zero_point.shape(), " must have shape ",
           expected, ", one entry to a block");
}

void check_numeric(const Tensor& x, const char* name) {
  GQ_CHECK(is_float(x.dtype()) || is_float8(x.dtype()) || is_integer(x.dtype()), name,
           " must have a floating-point or integer dtype, not ", x.dtype());
}

void check_code_range(int64_t quant_min, int64_t quant_max, int64_t lowest, int64_t highest) {
  GQ_CHECK(lowest <= quant_min && quant_min < quant_max && quant_max <= highest,
           "quant_min and quant_max must rise within [", lowest, ", ", highest, "], not be ",
           quant_min, " and ", quant_max);
}

std::pair<int64_t, int64_t> code_limits(DType dtype) {
  switch (dtype) {
    case DType::uint8:
      return {0, 255};
    case DType::int8:
      return {-128, 127};
    case DType::int16:
      return {INT16_MIN, INT16_MAX};
    case DType::uint16:
      return {0, UINT16_MAX};
    case DType::int32:
      return {INT32_MIN, INT32_MAX};
    case DType::float8_e4m3fn:
      return {-448, 448};
    case DType::float8_e5m2:
      return {-57344, 57344};
    default:
      fail("codes cannot have dtype ", dtype);
  }
}

// Float32 holds every value of the narrower types exactly.
bool needs_double(DType dtype) {
  return dtype == DType::float64 || dtype == DType::int32 || dtype == DType::int64 ||
         dtype == DType::uint32 || dtype == DType::uint64;
}

template <class Real>
constexpr DType kDTypeOf = sizeof(Real) == 4 ? DType::float32 : DType::float64;

template <class Real>
Tensor quantize_in(Tensor& x, const Blocks& blocks, Tensor& scale, const int32_t* zero_point,
                   int32_t quant_min, int32_t quant_max, DType dtype) {
  const auto run = [&](auto code, DType stored) {
    Tensor codes = Tensor::empty(x.shape(), stored);
    gq::quantize(x.dense<Real>(), blocks, scale.dense<Real>(), zero_point, quant_min, quant_max,
                 codes.data<decltype(code)>());
    return converted(std::move(codes), dtype);
  };
  if (is_float8(dtype)) return run(Real{}, kDTypeOf<Real>);
  if (dtype == DType::uint8 || dtype == DType::int8) return run(uint8_t{}, dtype);
  return run(int32_t{}, DType::int32);
}

template <class Real>
Tensor dequantize_in(const Tensor& codes, const Blocks& blocks, Tensor& scale,
                     const int32_t* zero_point, DType dtype) {
  const double limit = dtype == DType::float16    ? 65504
                       : dtype == DType::bfloat16 ? 0x1.fep127
                       : dtype == DType::float32  ? FLT_MAX
                                                  : DBL_MAX;
  Tensor values = codes.copy_as(kDTypeOf<Real>);
  gq::dequantize(values.data<Real>(), blocks, scale.dense<Real>(), zero_point, Real(limit));
  return converted(std::move(values), dtype);
}

}  // namespace

std::tuple<Tensor, Tensor> choose_qparams(Tensor& x, Shape& block_size, int64_t quant_min,
                                          int64_t quant_max, bool symmetric, double eps,
                                          OptionalDType scale_dtype) {
  const DType dtype = scale_dtype.value_or(DType::float32);
  check_numeric(x, "x");
  check_code_range(quant_min, quant_max, INT32_MIN, INT32_MAX);
  GQ_CHECK(is_float(dtype), "scale_dtype must be a floating-point dtype, not ", dtype);
  GQ_CHECK(eps >= 0 && std::isfinite(eps), "eps must be finite and not negative, not ", eps);
  const Blocks blocks = read_blocks(x, block_size);
  const QParamsRule rule{int32_t(quant_min), int32_t(quant_max), symmetric, eps,
                         dtype == DType::float16    ? ScaleType::float16
                         : dtype == DType::bfloat16 ? ScaleType::bfloat16
                         : dtype == DType::float32  ? ScaleType::float32
                                                    : ScaleType::float64};
  Tensor scale = Tensor::empty(qparams_shape(x, blocks), DType::float64);
  Tensor zero_point = Tensor::empty(scale.shape(), DType::int32);
  double* scales = scale.data<double>();
  if (needs_double(x.dtype())) {
    gq::choose_qparams(x.dense<double>(), blocks, rule, scales, zero_point.data<int32_t>());
  } else {
    gq::choose_qparams(x.dense<float>(), blocks, rule, scales, zero_point.data<int32_t>());
  }
  GQ_CHECK(std::none_of(scales, scales + scale.numel(), [](double s) { return std::isinf(s); }),
           "the range (or eps) is too wide for scale_dtype ", dtype,
           "; use a wider scale_dtype, with float64 input if float32 is too narrow");
  return {converted(std::move(scale), dtype), std::move(zero_point)};
}
GQ_DEFINE_STEP_OP(choose_qparams)

std::tuple<double, int64_t> choose_qparams_per_tensor(Tensor& x, bool reduce_range) {
  check_numeric(x, "x");
  const float* values = x.dense<float>();
  const Range range = scan_all(values, x.numel());
  GQ_CHECK(std::isfinite(range.low) && std::isfinite(range.high),
           "x holds NaN or an infinity (as float32), so it has no finite range");
  return torch_compatible_qparams(range, reduce_range);
}
GQ_DEFINE_OP(choose_qparams_per_tensor)

Tensor quantize(Tensor& x, Tensor& scale, Tensor& zero_point, Shape& block_size, int64_t quant_min,
                int64_t quant_max, OptionalDType dtype) {
  const DType code_dtype = dtype.value_or(DType::uint8);
  check_numeric(x, "x");
  const auto [lowest, highest] = code_limits(code_dtype);
  check_code_range(quant_min, quant_max, lowest, highest);
  const Blocks blocks = read_blocks(x, block_size);
  check_qparams(x, blocks, scale, zero_point);
  const bool wide = needs_double(x.dtype()) || needs_double(scale.dtype());
  return (wide ? quantize_in<double>
               : quantize_in<float>)(x, blocks, scale,
                                     read_zero_points(zero_point, quant_min, quant_max),
                                     int32_t(quant_min), int32_t(quant_max), code_dtype);
}
GQ_DEFINE_STEP_OP(quantize)

Tensor dequantize(Tensor& codes, Tensor& scale, Tensor& zero_point, Shape& block_size,
                  OptionalDType dtype) {
  const DType value_dtype = dtype.value_or(DType::float32);
  const auto [lowest, highest] = code_limits(codes.dtype());
  GQ_CHECK(is_float(value_dtype), "dtype must be a floating-point dtype, not ", value_dtype);
  const Blocks blocks = read_blocks(codes, block_size);
  check_qparams(codes, blocks, scale, zero_point);
  const bool wide =
      needs_double(codes.dtype()) || needs_double(scale.dtype()) || needs_double(value_dtype);
  return (wide ? dequantize_in<double>
               : dequantize_in<float>)(codes, blocks, scale,
                                       read_zero_points(zero_point, lowest, highest), value_dtype);
}
GQ_DEFINE_OP(dequantize)

}  // namespace gq::ops
