#include "arguments.h"
#include "ops.h"
#include "output_stage.h"

namespace gq::ops {
namespace {

constexpr int64_t kMostExtent = int64_t{1} << 20, kMostPositions = int64_t{1} << 40;

void check_window(const Shape& kernel, const Shape& stride, const Shape& padding,
                  const Shape& dilation, int64_t groups, bool transposed) {
  const size_t rank = kernel.size();
  GQ_CHECK(
      (rank == 1 || rank == 2) && stride.size() == rank && dilation.size() == rank &&
          padding.size() == 2 * rank,
      "kernel, stride and dilation must have an entry for each of 1 or 2 axes, and padding two");
  bool fits = groups >= 1 && groups <= kMostExtent;
  for (const Shape* sizes : {&kernel, &stride, &dilation}) {
    for (const int64_t size : *sizes) fits = fits && size >= 1 && size <= kMostExtent;
  }
  for (const int64_t size : padding)
    fits = fits && size >= -kMostExtent * transposed && size <= kMostExtent;
  GQ_CHECK(fits, "kernel, stride, padding, dilation or groups is out of range");
}

// `read_input` may scan memory, and so comes last.
template <class ReadInput>
Tensor convolve(const Tensor& x, DType dtype, GQ_CONVOLUTION_PARAMETERS, ReadInput read_input) {
  check_window(kernel, stride, padding, dilation, groups, transposed);
  Tensor no_bias;
  const Weight packed = read_weight(weight, weight_scale, weight_blocks, no_bias, in_features);
  GQ_CHECK(
      packed.format == WeightFormat::int8 && !packed.scale_per_block && in_features <= kMaxSpan,
      "a convolution takes int8 weights with one scale a row, and up to 32768 channels");
  const int64_t rank = int64_t(kernel.size()), taps = kernel[0] * (rank == 2 ? kernel[1] : 1);
  GQ_CHECK(packed.out_features % (taps * groups) == 0, "the weight's ", packed.out_features,
           " rows do not divide among its taps and groups");
  const int64_t first_axis = x.dim() - rank - (groups > 1 ? 2 : 1);
  GQ_CHECK(first_axis >= 0 && x.size(-1) == in_features && (groups == 1 || x.size(-2) == groups),
           "the input has shape ", x.shape(), " with its channels last, but the layer takes ", rank,
           " spatial axes and ", groups, " group(s) of ", in_features, " channels");

  Output out = read_activation(activation, packed.out_features / taps);
  GQ_CHECK(!out.gated, "a convolution has no gated activation");
  Convolution shape{1, groups, {}, {}, transposed, nullptr, read_vector(bias, out.width, "bias")};
  Shape sizes;
  for (int64_t axis = 0; axis < first_axis; ++axis) {
    shape.batch *= sizes.emplace_back(x.size(axis));
  }
  for (int64_t i = 0; i < rank; ++i) {
    const int64_t size = x.size(first_axis + i), span = dilation[i] * (kernel[i] - 1) + 1;
    const int64_t added = padding[2 * i] + padding[2 * i + 1];
    const int64_t known = std::min(size, kMostPositions);
    const int64_t out_size = transposed ? (known - 1) * stride[i] + span - added
                                        : (known + added - span + stride[i]) / stride[i];
    GQ_CHECK(size >= 1 && size == known && out_size >= 1, "an input of size ", size,
             " is too short for a kernel that spans ", span, " with this padding");
    (i + 1 < rank ? shape.height : shape.width) =
        Axis{size, out_size, kernel[i], stride[i], padding[2 * i], dilation[i]};
    sizes.push_back(out_size);
  }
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

Tensor dynamic_convolution(Tensor& x, GQ_CONVOLUTION_PARAMETERS, OptionalTensor& rotation) {
  check_float(x, "the input");
  return convolve(x, x.dtype(), GQ_CONVOLUTION_ARGUMENTS, [&](const Weight& packed) {
    LinearInput input{count_rows(x, packed), in_features, x.dense<float>()};
    input.rotation = read_rotation(rotation, in_features);
    return input;
  });
}

}  // namespace gq::ops
