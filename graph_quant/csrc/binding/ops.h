// The ops of schemas.inc. Each checks its arguments, then calls a driver.
#pragma once

#include "../drivers/drivers.h"
#include "boxing.h"

namespace gq::ops {

std::tuple<Tensor, Tensor> choose_qparams(Tensor& x, Shape& block_size, int64_t quant_min,
                                          int64_t quant_max, bool symmetric, double eps,
                                          OptionalDType scale_dtype);
std::tuple<double, int64_t> choose_qparams_per_tensor(Tensor& x, bool reduce_range);
Tensor quantize(Tensor& x, Tensor& scale, Tensor& zero_point, Shape& block_size, int64_t quant_min,
                int64_t quant_max, OptionalDType dtype);
Tensor dequantize(Tensor& codes, Tensor& scale, Tensor& zero_point, Shape& block_size,
                  OptionalDType dtype);
Tensor rotate(Tensor& x, Tensor& rotation, bool inverse, OptionalDType dtype);

#define GQ_WEIGHT_PARAMETERS \
  Tensor &weight, Tensor &weight_scale, Tensor &weight_blocks, OptionalTensor &bias

Tensor linear(Tensor& codes, Tensor& scale, Tensor& zero_point, GQ_WEIGHT_PARAMETERS,
              int64_t in_features, int64_t group_size, std::string& activation,
              OptionalTensor& residual, OptionalDType dtype, TensorList& more, TensorList& norm,
              double eps);
std::tuple<Tensor, Tensor, Tensor> linear_quantize(Tensor& codes, Tensor& scale, Tensor& zero_point,
                                                   GQ_WEIGHT_PARAMETERS, int64_t in_features,
                                                   int64_t group_size, std::string& activation,
                                                   int64_t out_group_size, TensorList& more,
                                                   OptionalTensor& out_rotation);
Tensor dynamic_linear(Tensor& x, GQ_WEIGHT_PARAMETERS, int64_t in_features, int64_t group_size,
                      std::string& activation, OptionalTensor& residual, TensorList& more,
                      OptionalTensor& rotation, TensorList& norm, double eps, Shape& window);
Tensor static_linear(Tensor& x, Tensor& scale, Tensor& zero_point, GQ_WEIGHT_PARAMETERS,
                     int64_t in_features, std::string& activation, OptionalTensor& residual,
                     TensorList& more, TensorList& norm, double eps);

#define GQ_CONVOLUTION_PARAMETERS                                                          \
  GQ_WEIGHT_PARAMETERS, int64_t in_features, Shape &kernel, Shape &stride, Shape &padding, \
      Shape &dilation, int64_t groups, bool transposed, std::string &activation,           \
      OptionalTensor &residual, TensorList &norm, double eps

Tensor convolution(Tensor& codes, Tensor& scale, Tensor& zero_point, GQ_CONVOLUTION_PARAMETERS,
                   OptionalDType dtype);
Tensor dynamic_convolution(Tensor& x, GQ_CONVOLUTION_PARAMETERS, OptionalTensor& rotation);

Tensor experts(Tensor& x, GQ_WEIGHT_PARAMETERS, int64_t in_features, int64_t group_size,
               std::string& activation, OptionalTensor& rotation, int64_t count, Tensor& indices);
Tensor float_convolution(Tensor& x, Tensor& weight, OptionalTensor& bias, Shape& kernel,
                         Shape& stride, Shape& padding, Shape& dilation, int64_t groups,
                         std::string& activation, OptionalTensor& residual, TensorList& norm,
                         double eps);
Tensor pool(Tensor& x, std::string& kind, Shape& kernel, Shape& stride, Shape& padding,
            bool ceil_mode);
Tensor activate(Tensor& x, std::string& activation);
Tensor embedding(Tensor& indices, Tensor& weight, Tensor& weight_scale,
                 OptionalTensor& weight_blocks, int64_t width, OptionalDType dtype,
                 OptionalTensor& rotation);
std::tuple<Tensor, Tensor, Tensor, Tensor> norm_quantize(Tensor& x, OptionalTensor& weight,
                                                         OptionalTensor& bias, double eps,
                                                         bool center, int64_t group_size,
                                                         bool keep_values,
                                                         OptionalTensor& rotation);
Tensor attention(Tensor& query, Tensor& key, Tensor& value, OptionalTensor& mask, int64_t head_size,
                 double scale, bool causal, bool bfloat16, OptionalTensor& real, bool integers,
                 double cap, OptionalTensor& sinks);
Tensor norm(Tensor& x, OptionalTensor& weight, OptionalTensor& bias, double eps, bool center);
Tensor rope(Tensor& x, Tensor& cos, Tensor& sin);
Tensor append(Tensor& cache, Tensor& added);
Tensor pack_rows(Tensor& x, Tensor& real);
Tensor unpack_rows(Tensor& x, Tensor& real);
Tensors run(std::string& steps, Tensors& inputs, Shape& sizes, int64_t held);
Tensors decode(std::string& steps, Tensors& tables, int64_t held, Tensors& texts,
               Shape& page_counts, bool narrow, Tensor& signal, double seconds);
Tensor pack_pages(Tensors& keys, Tensors& values, bool narrow);
Tensor adjust_scores(Tensor& scores, Tensor& texts, Tensor& settings, Tensor& hidden);
Tensor draw_tokens(Tensor& scores, Tensor& seeds, Tensor& positions);
Tensors hold(Tensors& tensors, int64_t number);
std::tuple<Tensor, Tensor, Tensor> recurrent(Tensor& gates, OptionalTensor& batch_sizes,
                                             Tensor& hidden, OptionalTensor& cell,
                                             GQ_WEIGHT_PARAMETERS, std::string& mode, bool reverse,
                                             int64_t group_size, OptionalTensor& rotation);

}  // namespace gq::ops
