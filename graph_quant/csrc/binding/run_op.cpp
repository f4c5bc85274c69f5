#include "../drivers/team.h"
#include "arena.h"
#include "held.h"
#include "ops.h"
#include "running.h"

namespace gq::ops {
namespace {

// A run with so little work, about a megabyte of weights, is quicker without waking any thread.
constexpr double kMostSoloWorkers = 10;

Tensors outputs_of(const Program& program, Frame frame) {
  frame.tensors.reserve(program.tensor_count);
  auto next = program.steps.begin();
  const auto run_next = [&] {
    const ArenaUse arena(!next->escapes);
    run_step(*next++, frame);
  };
  for (Solo solo(kMostSoloWorkers); !solo.is_over() && next != program.steps.end();) run_next();
  if (next != program.steps.end()) {
    Team::lead([&] {
      while (next != program.steps.end()) run_next();
    });
  }
  Tensors outputs;
  outputs.reserve(program.outputs.size());
  for (const int64_t index : program.outputs) outputs.push_back(frame.tensors[index]);
  frame = {};
  trim_arena();
  return outputs;
}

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
    return outputs_of(program, {inputs, {sizes.begin(), sizes.end()}});
  } catch (const Refusal& refusal) {
    if (!returns_refusal) throw;
    return Tensors(program.outputs.size() + 1, bytes_of(refusal.what()));
  }
}
GQ_DEFINE_OP(run)

}  // namespace gq::ops
