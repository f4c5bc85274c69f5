#include <unordered_map>

#include "../drivers/team.h"
#include "arena.h"
#include "held.h"
#include "ops.h"
#include "program.h"

namespace gq::ops {
namespace {

const Program& parsed(const std::string& text) {
  constexpr size_t kMostPrograms = 1024;
  thread_local std::unordered_map<std::string, Program> known;
  if (const auto found = known.find(text); found != known.end()) return found->second;
  if (known.size() == kMostPrograms) known.clear();
  return known.emplace(text, Program(text)).first->second;
}

void run_step(const Step& step, Frame& frame) try {
  const ArenaUse arena(!step.escapes);
  if (Team* team = Team::current(); team && step.next_weight >= 0) {
    const Tensor& weight = frame.tensors[step.next_weight];
    team->expect(weight.data<char>(), weight.numel());
  }
  const size_t expected = frame.tensors.size() + step.result_count;
  step.kind->call(step.operands, frame);
  GQ_CHECK(frame.tensors.size() == expected, "the program is damaged");
  for (const int64_t index : step.last_reads) frame.tensors[index] = {};
} catch (const std::exception& error) {
  fail(step.kind->name, ": ", error.what());
}

}  // namespace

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
    for (const Step& step : program.steps) run_step(step, frame);
  });
  Tensors outputs;
  for (const int64_t index : program.outputs) outputs.push_back(frame.tensors[index]);
  frame = {};
  trim_arena();
  return outputs;
}

}  // namespace gq::ops
