#include <string_view>

#include "../drivers/runtime.h"
#include "arguments.h"
#include "ops.h"

namespace gq::ops {
namespace {

int64_t count_rows(const Tensor& x, const Weight& weight) {
  GQ_CHECK(x.dim() >= 1 && x.size(-1) == weight.in_features, "the input has shape ", x.shape(),
           ", but the layer takes a last dimension (in_features) of ", weight.in_features);
  return x.numel() / weight.in_features;
}

Output output_stage(const std::string& activation, const Weight& weight) {
  constexpr std::string_view kGate = "_gate";
  constexpr std::pair<std::string_view, Activation> kNames[] = {
      {"none", Activation::none},           {"relu", Activation::relu}, {"gelu", Activation::gelu},
      {"gelu_tanh", Activation::gelu_tanh}, {"silu", Activation::silu},
  };
  std::string_view name = activation;
  const bool gated = name.size() > kGate.size() && name.substr(name.size() - kGate.size()) == kGate;
  if (gated) {
    name.remove_suffix(kGate.size());
    GQ_CHECK(weight.out_features % (2 * kPanel) == 0,
             "a gated activation needs a multiple of 32 channels, not ", weight.out_features);
  }
  for (const auto& [known, function] : kNames) {
    if (name == known) return {weight.out_features / (gated ? 2 : 1), function, gated};
  }
  fail("unknown activation '", activation, "'");
}

LinearInput read_quantized_input(Tensor& codes, Tensor& scale, Tensor& zero_point,
                                 int64_t group_size, const Weight& weight) {
  GQ_CHECK(codes.dtype() == DType::uint8, "codes must have dtype uint8, not ", codes.dtype());
  LinearInput input{count_rows(codes, weight), read_group_size(group_size, weight)};
  check_float(scale, "scale");
  const int64_t groups = ceil_div(weight.in_features, input.group_size);
  const bool fits =
      group_size == 0 ? scale.numel() == 1 : scale.shape() == with_last(codes.shape(), groups);
  GQ_CHECK(fits && zero_point.shape() == scale.shape(), "scale ", scale.shape(), " and zero_point ",
           zero_point.shape(), " do not fit codes ", codes.shape(), " with group_size ",
           group_size);
  input.codes = codes.make_dense(DType::uint8).data<uint8_t>();
  input.scale = scale.dense<float>();
  input.zero_point = read_zero_points(zero_point, 0, 255);
  input.qparams_stride = group_size == 0 ? 0 : groups;
  return input;
}

// Checks the output's arguments, and only then asks for the input, which may scan memory.
template <class ReadInput>
Tensor run_to_floats(const Tensor& x, const Weight& weight, const std::string& activation,
                     Tensor& residual, DType dtype, ReadInput read_input) {
  Output out = output_stage(activation, weight);
  count_rows(x, weight);
  const Shape shape = with_last(x.shape(), out.width);
  if (residual) {
    check_float(residual, "residual");
    GQ_CHECK(residual.shape() == shape, "residual must have the output's shape ", shape, ", not ",
             residual.shape());
    out.residual = residual.dense<float>();
  }
  const LinearInput input = read_input();
  Tensor y = Tensor::empty(shape, DType::float32);
  out.values = y.data<float>();
  gq::linear(input, weight, out);
  return converted(std::move(y), dtype);
}

}  // namespace

Tensor linear(Tensor& codes, Tensor& scale, Tensor& zero_point, GQ_WEIGHT_PARAMETERS,
              int64_t in_features, int64_t group_size, std::string& activation,
              OptionalTensor& residual, OptionalDType dtype) {
  const DType result_dtype = dtype.value_or(DType::float32);
  GQ_CHECK(is_float(result_dtype), "dtype must be a floating-point dtype, not ", result_dtype);
  const Weight packed = read_weight(weight, weight_scale, weight_blocks, bias, in_features);
  return run_to_floats(codes, packed, activation, residual, result_dtype, [&] {
    return read_quantized_input(codes, scale, zero_point, group_size, packed);
  });
}

std::tuple<Tensor, Tensor, Tensor> linear_quantize(Tensor& codes, Tensor& scale, Tensor& zero_point,
                                                   GQ_WEIGHT_PARAMETERS, int64_t in_features,
                                                   int64_t group_size, std::string& activation,
                                                   int64_t out_group_size) {
  GQ_CHECK(out_group_size > 0 && kMaxStrip % out_group_size == 0,
           "out_group_size must divide 128, not be ", out_group_size);
  const Weight packed = read_weight(weight, weight_scale, weight_blocks, bias, in_features);
  Output out = output_stage(activation, packed);
  const LinearInput input = read_quantized_input(codes, scale, zero_point, group_size, packed);
  QuantizedRows result(with_last(codes.shape(), out.width), out_group_size);
  result.attach_to(out);
  gq::linear(input, packed, out);
  return {std::move(result.codes), std::move(result.scale), std::move(result.zero_point)};
}

Tensor dynamic_linear(Tensor& x, GQ_WEIGHT_PARAMETERS, int64_t in_features, int64_t group_size,
                      std::string& activation, OptionalTensor& residual) {
  check_float(x, "the input");
  const Weight packed = read_weight(weight, weight_scale, weight_blocks, bias, in_features);
  QParams whole_tensor;
  return run_to_floats(x, packed, activation, residual, x.dtype(), [&] {
    LinearInput input{count_rows(x, packed), read_group_size(group_size, packed), x.dense<float>()};
    if (group_size == 0) {
      whole_tensor = activation_qparams(scan_all(input.values, x.numel()));
      input.fixed = &whole_tensor;
    }
    return input;
  });
}

Tensor static_linear(Tensor& x, Tensor& scale, Tensor& zero_point, GQ_WEIGHT_PARAMETERS,
                     int64_t in_features, std::string& activation, OptionalTensor& residual) {
  check_float(x, "the input");
  check_float(scale, "scale");
  GQ_CHECK(scale.numel() == 1 && zero_point.shape() == scale.shape(), "scale ", scale.shape(),
           " and zero_point ", zero_point.shape(), " must each hold one value");
  const Weight packed = read_weight(weight, weight_scale, weight_blocks, bias, in_features);
  const QParams fixed{*scale.dense<float>(), *read_zero_points(zero_point, 0, 255)};
  return run_to_floats(x, packed, activation, residual, x.dtype(), [&] {
    return LinearInput{count_rows(x, packed), in_features, x.dense<float>(), &fixed};
  });
}

}  // namespace gq::ops
