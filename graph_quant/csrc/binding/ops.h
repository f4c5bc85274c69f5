// How an op of schemas.inc gets its kernel. A function in `gq::ops`, with the op's name and the
// schema's arguments, checks those and computes the results. One of these macros follows it.
#pragma once

#include "../drivers/drivers.h"
#include "boxing.h"
#include "step_calls.h"

#define GQ_DEFINE_OP(name)                                     \
  void name##_boxed(Boxed* stack, uint64_t inputs, uint64_t) { \
    call_boxed(#name, name, stack, inputs);                    \
  }

#define GQ_DEFINE_STEP_OP(name) \
  GQ_DEFINE_OP(name)            \
  void name##_step(const Step& step, Frame& frame) { step_calls::call<name>(step, frame); }

#define GQ_WEIGHT_PARAMETERS \
  Tensor &weight, Tensor &weight_scale, Tensor &weight_blocks, OptionalTensor &bias

namespace gq::ops {

#define GQ_OP(name, signature) void name##_boxed(Boxed* stack, uint64_t inputs, uint64_t outputs);
#define GQ_STEP_OP(name, signature) \
  GQ_OP(name, signature)            \
  void name##_step(const Step&, Frame&);
#define GQ_PYTHON_OP(name, signature)
#include "../schemas.inc"

}  // namespace gq::ops
