#include "../drivers/dispatch.h"
#include "../drivers/runtime.h"
#include "arguments.h"
#include "ops.h"
#include "output_stage.h"

namespace gq::ops {

Tensor activate(Tensor& x, std::string& activation) {
  check_float(x, "the input");
  const Output stage = read_activation(activation, 0);
  GQ_CHECK(!stage.gated && !stage.activates_last, "unknown activation '", activation, "'");
  const DType dtype = x.dtype();
  const float* const values = x.dense<float>();
  Tensor result = Tensor::empty(x.shape(), DType::float32);
  for_rows(x.numel(), 1, [&](int64_t begin, int64_t end) {
    path().activate(stage.activation, stage.slope, values + begin, end - begin,
                    result.data<float>() + begin);
  });
  return converted(std::move(result), dtype);
}
GQ_DEFINE_STEP_OP(activate)

}  // namespace gq::ops
