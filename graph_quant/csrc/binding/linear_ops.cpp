#include "../drivers/blocks.h"
#include "arguments.h"
#include "ops.h"
#include "output_stage.h"
#include "windows.h"

namespace gq::ops {

// In rotate_op.cpp.
Tensor rotate(Tensor& x, Tensor& rotation, bool inverse, OptionalDType dtype);

namespace {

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
  const Output out = read_activation(activation, channels);
  GQ_CHECK(!out.gated || (weights.size() == 1
                              ? channels % (2 * kPanel) == 0
                              : weights.size() == 2 && channels == 2 * weights[0].out_features),
           "a gated activation needs two weights of one size, or one with a multiple of 32 "
           "channels");
  return out;
}

// Checks the output's arguments, and only then asks for the input, which may scan memory.
template <class ReadInput>
Tensor run_to_floats(const Shape& rows, std::vector<Weight>& weights, const std::string& activation,
                     Tensor& residual, TensorList& norm, double eps, DType dtype,
                     ReadInput read_input) {
  Output out = output_stage(activation, weights);
  Weight& first = weights[0];
  GQ_CHECK(norm.empty() || weights.size() == 1, "a linear with a norm takes one weight");
  const Tensor folded = fold_norm(norm, eps, first.out_features, first.scale, first.bias);
  FloatResult result(out, with_last(rows, out.width), residual, dtype);
  gq::linear(read_input(), weights, out);
  return result.take();
}

}  // namespace

Tensor linear(Tensor& codes, Tensor& scale, Tensor& zero_point, GQ_WEIGHT_PARAMETERS,
              int64_t in_features, int64_t group_size, std::string& activation,
              OptionalTensor& residual, OptionalDType dtype, TensorList& more, TensorList& norm,
              double eps) {
  auto packed = read_weights(weight, weight_scale, weight_blocks, bias, in_features, more);
  count_rows(codes, packed[0]);
  return run_to_floats(
      codes.shape(), packed, activation, residual, norm, eps, dtype.value_or(DType::float32),
      [&] { return read_quantized_input(codes, scale, zero_point, group_size, packed[0]); });
}
GQ_DEFINE_STEP_OP(linear)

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
GQ_DEFINE_STEP_OP(linear_quantize)

Tensor dynamic_linear(Tensor& x, GQ_WEIGHT_PARAMETERS, int64_t in_features, int64_t group_size,
                      std::string& activation, OptionalTensor& residual, TensorList& more,
                      OptionalTensor& rotation, TensorList& norm, double eps, Shape& window) {
  check_float(x, "the input");
  auto packed = read_weights(weight, weight_scale, weight_blocks, bias, in_features, more);
  if (!window.empty()) {
    GQ_CHECK(group_size != 0, "patches take no group_size of 0");
    const DType dtype = x.dtype();
    Shape rows;
    const Patches patches = read_patches(x, window, in_features, rows);
    return run_to_floats(rows, packed, activation, residual, norm, eps, dtype, [&] {
      LinearInput input{product(with_last(rows, 1)), read_group_size(group_size, packed[0])};
      input.rotation = read_rotation(rotation, in_features);
      input.patches = &patches;
      return input;
    });
  }
  QParams whole_tensor;
  Tensor rotated;
  count_rows(x, packed[0]);
  return run_to_floats(x.shape(), packed, activation, residual, norm, eps, x.dtype(), [&] {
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
GQ_DEFINE_STEP_OP(dynamic_linear)

Tensor static_linear(Tensor& x, Tensor& scale, Tensor& zero_point, GQ_WEIGHT_PARAMETERS,
                     int64_t in_features, std::string& activation, OptionalTensor& residual,
                     TensorList& more, TensorList& norm, double eps) {
  check_float(x, "the input");
  check_float(scale, "scale");
  GQ_CHECK(scale.numel() == 1 && zero_point.shape() == scale.shape(), "scale ", scale.shape(),
           " and zero_point ", zero_point.shape(), " must each hold one value");
  auto packed = read_weights(weight, weight_scale, weight_blocks, bias, in_features, more);
  const QParams fixed{*scale.dense<float>(), *read_zero_points(zero_point, 0, 255)};
  count_rows(x, packed[0]);
  return run_to_floats(x.shape(), packed, activation, residual, norm, eps, x.dtype(), [&] {
    return LinearInput{count_rows(x, packed[0]), in_features, x.dense<float>(), &fixed};
  });
}
GQ_DEFINE_STEP_OP(static_linear)

}  // namespace gq::ops
