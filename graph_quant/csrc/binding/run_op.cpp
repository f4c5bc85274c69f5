#include "../drivers/team.h"
#include "arena.h"
#include "held.h"
#include "ops.h"
#include "running.h"

namespace gq::ops {

Tensors run(std::string& steps, Tensors& inputs, Shape& sizes, int64_t held) {
  const Program& program = parsed(steps);
  inputs.reserve(program.input_count);
  if (held) append_held(held, inputs);
  GQ_CHECK(int64_t(inputs.size()) == program.input_count, "the program takes ", program.input_count,
           " tensors, not ", inputs.size());
  // The caller keeps the inputs, so that none is freed inside the parallel region.
  Frame frame{inputs, sizes};
  frame.tensors.reserve(program.tensor_count);
  Team::lead([&] {
    for (const Step& step : program.steps) {
      const ArenaUse arena(!step.escapes);
      run_step(step, frame);
    }
  });
  Tensors outputs;
  for (const int64_t index : program.outputs) outputs.push_back(frame.tensors[index]);
  frame = {};
  trim_arena();
  return outputs;
}
GQ_DEFINE_OP(run)

}  // namespace gq::ops
