#include "running.h"

#include <unordered_map>

#include "../drivers/team.h"
#include "arena.h"

namespace gq {

const Program& parsed(const std::string& text) {
  constexpr size_t kMostPrograms = 1024;
  thread_local std::unordered_map<std::string, Program> known;
  if (const auto found = known.find(text); found != known.end()) return found->second;
  if (known.size() == kMostPrograms) known.clear();
  return known.emplace(text, Program(text)).first->second;
}

void run_step(const Step& step, Frame& frame) try {
  if (Team* team = Team::current(); team && step.next_weight >= 0) {
    const Tensor& weight = frame.tensors[step.next_weight];
    team->expect(weight.data<char>(), weight.numel());
  }
  const size_t expected = frame.tensors.size() + step.result_count;
  step.kind->call(step, frame);
  GQ_CHECK(frame.tensors.size() == expected, "the program is damaged");
  for (const int64_t index : step.last_reads) frame.tensors[index] = {};
} catch (const Refusal&) {
  throw;
} catch (const std::exception& error) {
  fail(step.kind->name, ": ", error.what());
}

Tensors run_program(const Program& program, Frame frame) {
  // A run with so little work, about a megabyte of weights, is quicker without waking any thread.
  constexpr double kMostSoloWorkers = 10;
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

}  // namespace gq
