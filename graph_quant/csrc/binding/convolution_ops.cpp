#include "arguments.h"
#include "ops.h"
#include "output_stage.h"
#include "windows.h"

#define GQ_CONVOLUTION_PARAMETERS                                                          \
  GQ_WEIGHT_PARAMETERS, int64_t in_features, Shape &kernel, Shape &stride, Shape &padding, \
      Shape &dilation, int64_t groups, bool transposed, std::string &activation,           \
      OptionalTensor &residual, TensorList &norm, double eps

namespace gq::ops {
namespace {

void check_window(const Shape& kernel, const Shape& stride, const Shape& padding,
                  const Shape& dilation, int64_t groups) {
  const size_t axes = kernel.size();
  GQ_CHECK(
      (axes == 1 || axes == 2) && stride.size() == axes && dilation.size() == axes &&
          padding.size() == 2 * axes,
      "kernel, stride and dilation must have an entry for each of 1 or 2 axes, and padding two");
  GQ_CHECK(groups >= 1 && groups <= kMostExtent, "groups is out of range");
}

// `read_input` may scan memory, and so comes last.
template <class ReadInput>
Tensor convolve(const Tensor& x, DType dtype, GQ_CONVOLUTION_PARAMETERS, ReadInput read_input) {
  check_window(kernel, stride, padding, dilation, groups);
  Tensor no_bias;
  const Weight packed = read_weight(weight, weight_scale, weight_blocks, no_bias, in_features);
  GQ_CHECK(
      packed.format == WeightFormat::int8 && !packed.scale_per_block && in_features <= kMaxSpan,
      "a convolution takes int8 weights with one scale a row, and up to 32768 channels");
  const int64_t rank = kernel.size(), first_axis = x.dim() - rank - (groups > 1 ? 2 : 1);
  GQ_CHECK(first_axis >= 0 && x.size(-1) == in_features && (groups == 1 || x.size(-2) == groups),
           "the input has shape ", x.shape(), " with its channels last, but the layer takes ", rank,
           " spatial axes and ", groups, " group(s) of ", in_features, " channels");

  Convolution shape{1, groups, {}, {}, transposed, nullptr, nullptr};
  Shape sizes;
  for (int64_t i = 0; i < first_axis; ++i) shape.batch *= sizes.emplace_back(x.size(i));
  for (int64_t i = 0; i < rank; ++i) {
    Axis& axis = i + 1 < rank ? shape.height : shape.width;
    axis = read_axis(x.size(first_axis + i), kernel[i], stride[i], padding[2 * i],
                     padding[2 * i + 1], dilation[i], transposed);
    sizes.push_back(axis.out_size);
  }
  const int64_t taps = shape.height.kernel * shape.width.kernel;
  GQ_CHECK(packed.out_features % (taps * groups) == 0, "the weight's ", packed.out_features,
           " rows do not divide among its taps and groups");
  Output out = read_activation(activation, packed.out_features / taps);
  GQ_CHECK(!out.gated, "a convolution has no gated activation");
  shape.bias = read_vector(bias, out.width, "bias");
  sizes.push_back(out.width);
  const Tensor folded = fold_norm(norm, eps, out.width, shape.gain, shape.bias);
  FloatResult result(out, sizes, residual, dtype);
  gq::convolution(read_input(packed), shape, packed, out);
  return result.take();
}

}  // namespace

#define GQ_CONVOLUTION_ARGUMENTS                                                             \
  weight, weight_scale, weight_blocks, bias, in_features, kernel, stride, padding, dilation, \
      groups, transposed, activation, residual, norm, eps

Tensor convolution(Tensor& codes, Tensor& scale, Tensor& zero_point, GQ_CONVOLUTION_PARAMETERS,
                   OptionalDType dtype) {
  return convolve(codes, dtype.value_or(DType::float32), GQ_CONVOLUTION_ARGUMENTS,
                  [&](const Weight& packed) {
                    return read_quantized_input(codes, scale, zero_point, -1, packed);
                  });
}
GQ_DEFINE_STEP_OP(convolution)

Tensor dynamic_convolution(Tensor& x, GQ_CONVOLUTION_PARAMETERS, OptionalTensor& rotation) {
  check_float(x, "the input");
  return convolve(x, x.dtype(), GQ_CONVOLUTION_ARGUMENTS, [&](const Weight& packed) {
    LinearInput input{count_rows(x, packed), in_features, x.dense<float>()};
    input.rotation = read_rotation(rotation, in_features);
    return input;
  });
}
GQ_DEFINE_STEP_OP(dynamic_convolution)

Tensor float_convolution(Tensor& x, Tensor& weight, OptionalTensor& bias, Shape& kernel,
                         Shape& stride, Shape& padding, Shape& dilation, int64_t groups,
                         std::string& activation, OptionalTensor& residual, TensorList& norm,
                         double eps) {
  check_float(x, "the input");
  check_float(weight, "weight");
  check_window(kernel, stride, padding, dilation, groups);
  const int64_t rank = kernel.size();
  GQ_CHECK(x.dim() == rank + 2 && x.size(-1) && x.size(-1) % groups == 0, "the input has shape ",
           x.shape(), ", but the layer takes a batch, ", rank, " spatial axes and ", groups,
           " group(s) of channels");
  Convolution shape{x.size(0), groups, {}, {}, false, nullptr, nullptr};
  Shape sizes{shape.batch};
  for (int64_t i = 0; i < rank; ++i) {
    Axis& axis = i ? shape.width : shape.height;
    axis = read_axis(x.size(i + 1), kernel[i], stride[i], padding[2 * i], padding[2 * i + 1],
                     dilation[i], false);
    sizes.push_back(axis.out_size);
  }
  const int64_t in_features = x.size(-1) / groups, channels = weight.dim() ? weight.size(0) : 0;
  Shape whole{channels, in_features};
  whole.insert(whole.end(), kernel.begin(), kernel.end());
  const int64_t taps = shape.height.kernel * shape.width.kernel;
  const bool is_matrix =
      weight.dim() == 2 && weight.size(1) % taps == 0 && weight.size(1) / taps == in_features;
  GQ_CHECK((is_matrix || weight.shape() == whole) && channels % groups == 0, "weight ",
           weight.shape(), " does not fit the input ", x.shape(), " and the kernel ", kernel);
  Output out = read_activation(activation, channels);
  GQ_CHECK(!out.gated, "a convolution has no gated activation");
  shape.bias = read_vector(bias, channels, "bias");
  sizes.push_back(channels);
  const Tensor folded = fold_norm(norm, eps, channels, shape.gain, shape.bias);
  FloatResult result(out, sizes, residual, x.dtype());
  gq::float_convolution(x.dense<float>(), in_features, shape, weight.dense<float>(), out);
  return result.take();
}
GQ_DEFINE_STEP_OP(float_convolution)

}  // namespace gq::ops
