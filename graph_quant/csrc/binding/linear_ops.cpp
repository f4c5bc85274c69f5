#include <string_view>

#include "../drivers/runtime.h"
#include "arguments.h"
#include "ops.h"
#include "steps.h"

namespace gq::ops {
namespace {

int64_t count_rows(const Tensor& x, const Weight& weight) {
  GQ_CHECK(x.dim() >= 1 && x.size(-1) == weight.in_features, "the input has shape ", x.shape(),
           ", but the layer takes a last dimension (in_features) of ", weight.in_features);
  return x.numel() / weight.in_features;
}

// `more` has the codes, scale, blocks and bias of each further weight.
std::vector<Weight> read_weights(GQ_WEIGHT_PARAMETERS, int64_t in_features, TensorList& more) {
  GQ_CHECK(more.size() % 4 == 0, "more must hold a weight, scale, blocks and bias for each weight");
  std::vector<Weight> all;
  all.reserve(1 + more.size() / 4);
  all.push_back(read_weight(weight, weight_scale, weight_blocks, bias, in_features));
  for (size_t i = 0; i < more.size(); i += 4) {
    GQ_CHECK(more[i] && more[i + 1] && more[i + 2], "in more, only a bias may be None");
    const Weight next = read_weight(more[i], more[i + 1], more[i + 2], more[i + 3], in_features);
    GQ_CHECK(next.format == all[0].format && next.block_count == all[0].block_count &&
                 next.block_words == all[0].block_words,
             "the weights of one linear must have the same scheme");
    all.push_back(next);
  }
  return all;
}

Output output_stage(const std::string& activation, const std::vector<Weight>& weights) {
  int64_t channels = 0;
  for (const Weight& weight : weights) channels += weight.out_features;
  constexpr std::string_view kGate = "_gate";
  constexpr std::pair<std::string_view, Activation> kNames[] = {
      {"none", Activation::none},           {"relu", Activation::relu}, {"gelu", Activation::gelu},
      {"gelu_tanh", Activation::gelu_tanh}, {"silu", Activation::silu},
  };
  std::string_view name = activation;
  const bool gated = name.size() > kGate.size() && name.substr(name.size() - kGate.size()) == kGate;
  if (gated) {
    name.remove_suffix(kGate.size());
    GQ_CHECK(weights.size() == 1 ? channels % (2 * kPanel) == 0
                                 : weights.size() == 2 && channels == 2 * weights[0].out_features,
             "a gated activation needs two weights of one size, or one with a multiple of 32 "
             "channels");
  }
  for (const auto& [known, function] : kNames) {
    if (name == known) return {channels / (gated ? 2 : 1), function, gated};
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
Tensor run_to_floats(const Tensor& x, const std::vector<Weight>& weights,
                     const std::string& activation, Tensor& residual, DType dtype,
                     ReadInput read_input) {
  Output out = output_stage(activation, weights);
  count_rows(x, weights[0]);
  const Shape shape = with_last(x.shape(), out.width);
  if (residual) {
    check_float(residual, "residual");
    GQ_CHECK(residual.shape() == shape, "residual must have the output's shape ", shape, ", not ",
             residual.shape());
  }
  // A 16-bit model rounds before it adds.
  const bool adds_later = residual && residual.dtype() == dtype && bytes_of(dtype) == 2;
  if (!adds_later) out.residual = residual.dense<float>();
  const LinearInput input = read_input();
  Tensor y = Tensor::empty(shape, DType::float32);
  out.values = y.data<float>();
  gq::linear(input, weights, out);
  y.make_dense(dtype);
  steps::TensorOrNumber addend{residual};
  return adds_later ? steps::add(y, addend) : y;
}

}  // namespace

Tensor linear(Tensor& codes, Tensor& scale, Tensor& zero_point, GQ_WEIGHT_PARAMETERS,
              int64_t in_features, int64_t group_size, std::string& activation,
              OptionalTensor& residual, OptionalDType dtype, TensorList& more) {
  const DType result_dtype = dtype.value_or(DType::float32);
  GQ_CHECK(is_float(result_dtype), "dtype must be a floating-point dtype, not ", result_dtype);
  const auto packed = read_weights(weight, weight_scale, weight_blocks, bias, in_features, more);
  return run_to_floats(codes, packed, activation, residual, result_dtype, [&] {
    return read_quantized_input(codes, scale, zero_point, group_size, packed[0]);
  });
}

std::tuple<Tensor, Tensor, Tensor> linear_quantize(Tensor& codes, Tensor& scale, Tensor& zero_point,
                                                   GQ_WEIGHT_PARAMETERS, int64_t in_features,
                                                   int64_t group_size, std::string& activation,
                                                   int64_t out_group_size, TensorList& more,
                                                   OptionalTensor& out_rotation) {
  GQ_CHECK(out_group_size > 0 && kMaxStrip % out_group_size == 0,
           "out_group_size must divide 128, not be ", out_group_size);
  const auto packed = read_weights(weight, weight_scale, weight_blocks, bias, in_features, more);
  Output out = output_stage(activation, packed);
  GQ_CHECK(out.gated || more.empty(),
           "only a gated linear may quantize the output of several weights");
  const LinearInput input = read_quantized_input(codes, scale, zero_point, group_size, packed[0]);
  QuantizedRows result(with_last(codes.shape(), out.width), out_group_size);
  result.attach_to(out);
  out.rotation = read_rotation(out_rotation, out.width);
  gq::linear(input, packed, out);
  return {std::move(result.codes), std::move(result.scale), std::move(result.zero_point)};
}

Tensor dynamic_linear(Tensor& x, GQ_WEIGHT_PARAMETERS, int64_t in_features, int64_t group_size,
                      std::string& activation, OptionalTensor& residual, TensorList& more,
                      OptionalTensor& rotation) {
  check_float(x, "the input");
  const auto packed = read_weights(weight, weight_scale, weight_blocks, bias, in_features, more);
  QParams whole_tensor;
  Tensor rotated;
  return run_to_floats(x, packed, activation, residual, x.dtype(), [&] {
    LinearInput input{count_rows(x, packed[0]), read_group_size(group_size, packed[0]),
                      x.dense<float>()};
    input.rotation = read_rotation(rotation, in_features);
    if (group_size == 0) {
      if (rotation) {
        rotated = rotate(x, rotation, false, std::nullopt);
        input.values = rotated.data<float>();
      }
      whole_tensor = activation_qparams(scan_all(input.values, x.numel()));
      input.fixed = &whole_tensor;
    }
    return input;
  });
}

Tensor static_linear(Tensor& x, Tensor& scale, Tensor& zero_point, GQ_WEIGHT_PARAMETERS,
                     int64_t in_features, std::string& activation, OptionalTensor& residual,
                     TensorList& more) {
  check_float(x, "the input");
  check_float(scale, "scale");
  GQ_CHECK(scale.numel() == 1 && zero_point.shape() == scale.shape(), "scale ", scale.shape(),
           " and zero_point ", zero_point.shape(), " must each hold one value");
  const auto packed = read_weights(weight, weight_scale, weight_blocks, bias, in_features, more);
  const QParams fixed{*scale.dense<float>(), *read_zero_points(zero_point, 0, 255)};
  return run_to_floats(x, packed, activation, residual, x.dtype(), [&] {
    return LinearInput{count_rows(x, packed[0]), in_features, x.dense<float>(), &fixed};
  });
}

}  // namespace gq::ops
