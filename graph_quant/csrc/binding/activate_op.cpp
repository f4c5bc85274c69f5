#include "arguments.h"
#include "ops.h"

namespace gq::ops {

// A program has the element-wise step of this name in its place.
Tensor activate(Tensor& x, std::string& activation) {
  check_float(x, "the input");
  return converted(steps::activate(x, activation).evaluate(), x.dtype());
}
GQ_DEFINE_OP(activate)

}  // namespace gq::ops
