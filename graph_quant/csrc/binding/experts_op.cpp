#include "arguments.h"
#include "ops.h"
#include "output_stage.h"

namespace gq::ops {
namespace {

Routing read_routing(const Tensor& x, int64_t count, Tensor& indices) {
  GQ_CHECK(indices.dtype() == DType::int64 && indices.dim() == 2,
           "indices must be int64 of shape [rows, picks], not ", indices.dtype(), " ",
           indices.shape());
  const int64_t picks = indices.size(1);
  GQ_CHECK(x.dim() == 3 && x.size(0) == indices.size(0) && (x.size(1) == 1 || x.size(1) == picks),
           "the input ", x.shape(), " does not fit indices ", indices.shape());
  const Routing routing{indices.dense<int64_t>(), indices.numel(), x.size(1) == 1 ? picks : 1,
                        count};
  for (int64_t i = 0; i < routing.count; ++i) {
    GQ_CHECK(routing.indices[i] >= 0 && routing.indices[i] <= count, "index ", routing.indices[i],
             " is out of range for ", count, " experts");
  }
  return routing;
}

}  // namespace

Tensor experts(Tensor& x, GQ_WEIGHT_PARAMETERS, int64_t in_features, int64_t group_size,
               std::string& activation, OptionalTensor& rotation, int64_t count, Tensor& indices) {
  check_float(x, "the input");
  Tensor none;
  Weight packed = read_weight(weight, weight_scale, weight_blocks, none, in_features);
  GQ_CHECK(count >= 1 && count <= packed.out_features && packed.out_features % count == 0,
           "the weight's ", packed.out_features, " rows do not divide among ", count, " experts");
  const int64_t channels = packed.out_features / count;
  Output out = read_activation(activation, channels);
  GQ_CHECK(channels % (out.gated ? 2 * kPanel : kPanel) == 0,
           "each expert needs a multiple of 16 channels, or of 32 with a gated activation");
  if (bias) {
    check_float(bias, "bias");
    GQ_CHECK(bias.has_shape({count, channels}), "bias must have shape [", count, ", ", channels,
             "], not ", bias.shape());
    packed.bias = bias.dense<float>();
  }
  const int64_t rows = count_rows(x, packed);
  const Routing routing = read_routing(x, count, indices);
  FloatResult result(out, {indices.size(0), indices.size(1), out.width}, none, x.dtype());
  LinearInput input{rows, read_group_size(group_size, packed), x.dense<float>()};
  input.rotation = read_rotation(rotation, in_features);
  gq::experts(input, routing, packed, out);
  return result.take();
}
GQ_DEFINE_STEP_OP(experts)

}  // namespace gq::ops
