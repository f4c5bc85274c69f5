#include "held.h"
#include "ops.h"
#include "running.h"

namespace gq::ops {
namespace {

Tensor bytes_of(std::string_view text) {
  const Tensor bytes = Tensor::empty({int64_t(text.size())}, DType::uint8);
  std::copy(text.begin(), text.end(), bytes.data<char>());
  return bytes;
}

}  // namespace

Tensors run(std::string& steps, Tensors& inputs, Shape& sizes, int64_t held, bool returns_refusal) {
  const Program& program = parsed(steps);
  inputs.reserve(program.input_count);
  if (held) append_held(held, inputs);
  GQ_CHECK(int64_t(inputs.size()) == program.input_count, "the program takes ", program.input_count,
           " tensors, not ", inputs.size());
  try {
    // The caller keeps the inputs, so that none is freed inside the parallel region.
    return run_program(program, {inputs, {sizes.begin(), sizes.end()}});
  } catch (const Refusal& refusal) {
    if (!returns_refusal) throw;
    return Tensors(program.outputs.size() + 1, bytes_of(refusal.what()));
  }
}
GQ_DEFINE_OP(run)

}  // namespace gq::ops
