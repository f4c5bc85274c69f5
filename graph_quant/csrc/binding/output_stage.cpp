#include "output_stage.h"

#include <algorithm>
#include <cmath>
#include <locale>
#include <string_view>

#include "arguments.h"
#include "steps.h"

namespace gq {
namespace {

bool remove_suffix(std::string_view& name, std::string_view suffix) {
  const bool has_it =
      name.size() > suffix.size() && name.substr(name.size() - suffix.size()) == suffix;
  if (has_it) name.remove_suffix(suffix.size());
  return has_it;
}

// From a name such as "leaky_relu(0.01)".
bool read_slope(std::string_view name, float& slope) {
  constexpr std::string_view kStart = "leaky_relu(";
  if (name.substr(0, kStart.size()) != kStart) return false;
  std::istringstream text{std::string(name.substr(kStart.size()))};
  text.imbue(std::locale::classic());
  double number = 0;
  std::string rest;
  // Nothing here asks for white space, which `split` in program.cpp explains.
  std::getline(text >> std::noskipws >> number, rest);
  slope = float(number);
  return rest == ")";
}

}  // namespace

Output read_activation(const std::string& activation, int64_t channels) {
  constexpr std::pair<std::string_view, Activation> kNames[] = {
      {"none", Activation::none},
      {"relu", Activation::relu},
      {"gelu", Activation::gelu},
      {"gelu_tanh", Activation::gelu_tanh},
      {"silu", Activation::silu},
      {"quick_gelu", Activation::quick_gelu},
      {"relu6", Activation::relu6},
      {"hardswish", Activation::hardswish},
      {"hardsigmoid", Activation::hardsigmoid},
      {"sigmoid", Activation::sigmoid},
      {"tanh", Activation::tanh},
  };
  std::string_view name = activation;
  const bool gated = remove_suffix(name, "_gate"), is_last = !gated && remove_suffix(name, "_last");
  Output out{channels / (gated ? 2 : 1), Activation::leaky_relu, gated, is_last};
  for (const auto& [known, function] : kNames) {
    if (name == known) return {out.width, function, gated, is_last};
  }
  GQ_CHECK(read_slope(name, out.slope), "unknown activation '", activation, "'");
  return out;
}

Tensor fold_norm(TensorList& norm, double eps, int64_t channels, const float*& scale,
                 const float*& bias) {
  if (norm.empty() && scale) return {};
  GQ_CHECK(norm.empty() || norm.size() == 4,
           "norm must hold a mean, a variance, a gain and a shift");
  const float* parts[4] = {};
  for (size_t i = 0; i < norm.size(); ++i) {
    if (!norm[i]) continue;
    check_float(norm[i], "norm");
    GQ_CHECK(norm[i].numel() == channels, "each part of norm must hold ", channels,
             " values, not have shape ", norm[i].shape());
    parts[i] = norm[i].dense<float>();
  }
  const auto [mean, variance, gain, shift] = parts;
  const Tensor folded = Tensor::empty({2, channels}, DType::float32);
  float* __restrict const factor = folded.data<float>();
  float* __restrict const offset = factor + channels;
  gain ? std::copy_n(gain, channels, factor) : std::fill_n(factor, channels, 1.0f);
  bias ? std::copy_n(bias, channels, offset) : std::fill_n(offset, channels, 0.0f);
  for (int64_t i = 0; i < (variance ? channels : 0); ++i)
    factor[i] /= std::sqrt(variance[i] + float(eps));
  for (int64_t i = 0; i < (mean ? channels : 0); ++i) offset[i] -= mean[i];
  for (int64_t i = 0; i < channels; ++i) offset[i] *= factor[i];
  for (int64_t i = 0; i < (shift ? channels : 0); ++i) offset[i] += shift[i];
  for (int64_t i = 0; i < (scale ? channels : 0); ++i) factor[i] *= scale[i];
  scale = factor;
  bias = offset;
  return folded;
}

FloatResult::FloatResult(Output& out, const Shape& shape, Tensor& residual, DType dtype)
    : dtype_(dtype) {
  GQ_CHECK(is_float(dtype), "dtype must be a floating-point dtype, not ", dtype);
  if (residual) {
    check_float(residual, "residual");
    GQ_CHECK(residual.shape() == shape, "residual must have the output's shape ", shape, ", not ",
             residual.shape());
  }
  // A 16-bit model rounds before it adds.
  if (residual && residual.dtype() == dtype && bytes_of(dtype) == 2 && !out.activates_last) {
    added_later_ = residual;
  } else {
    out.residual = residual.dense<float>();
  }
  values_ = Tensor::empty(shape, DType::float32);
  out.values = values_.data<float>();
}

Tensor FloatResult::take() {
  values_.make_dense(dtype_);
  return added_later_ ? steps::add(values_, added_later_).evaluate() : std::move(values_);
}

}  // namespace gq
