#include "dispatch.h"
#include "drivers.h"
#include "runtime.h"

namespace gq {

void recurrent(const Recurrence& problem, const Weight& weight, float* hidden, float* cell,
               float* output) {
  thread_local Scratch<float> gate_scratch;
  const Path& kernels = path();
  const int64_t size = weight.in_features, width = weight.out_features;
  const auto batch_at = [&](int64_t step) {
    return problem.batch_sizes ? problem.batch_sizes[step] : problem.batch;
  };
  Output hidden_gates{width};
  hidden_gates.values = gate_scratch.reserve(problem.batch * width);

  int64_t row = 0;
  if (problem.reverse) {
    for (int64_t step = 0; step < problem.steps; ++step) row += batch_at(step);
  }
  for (int64_t i = 0; i < problem.steps; ++i) {
    const int64_t active = batch_at(problem.reverse ? problem.steps - 1 - i : i);
    if (problem.reverse) row -= active;
    LinearInput input{active, problem.group_size, hidden};
    input.rotation = problem.rotation;
    linear(input, weight, hidden_gates);
    for_rows(active, 2 * width, [&](int64_t begin, int64_t end) {
      for (int64_t b = begin; b < end; ++b) {
        kernels.step_cell(problem.kind, problem.input_gates + (row + b) * width,
                          hidden_gates.values + b * width, size, hidden + b * size,
                          cell ? cell + b * size : nullptr);
        std::copy_n(hidden + b * size, size, output + (row + b) * size);
      }
    });
    if (!problem.reverse) row += active;
  }
}

}  // namespace gq
