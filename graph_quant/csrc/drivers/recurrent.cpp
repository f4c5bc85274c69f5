#include "dispatch.h"
#include "drivers.h"
#include "row_blocks.h"

namespace gq {
namespace {

// Threads that share a step must meet twice in it, which only a large step pays for.
constexpr int64_t kLeastProductsOfASharedStep = 3'000'000;

// Takes the sequences from `first` to before `end` through all their steps.
void run_sequences(const Recurrence& problem, int64_t first, int64_t end) {
  thread_local Scratch<float> gate_scratch;
  const Path& kernels = path();
  const int64_t size = problem.weight.in_features, width = problem.weight.out_features;
  const auto batch_at = [&](int64_t step) {
    return problem.batch_sizes ? problem.batch_sizes[step] : problem.batch;
  };
  float* const hidden = problem.hidden + first * size;
  float* const cell = problem.cell ? problem.cell + first * size : nullptr;
  Output hidden_gates{width};
  hidden_gates.values = gate_scratch.reserve((end - first) * width);

  int64_t row = first;
  if (problem.reverse) {
    for (int64_t step = 0; step < problem.steps; ++step) row += batch_at(step);
  }
  for (int64_t i = 0; i < problem.steps; ++i) {
    const int64_t batch = batch_at(problem.reverse ? problem.steps - 1 - i : i);
    const int64_t active = std::clamp(batch, first, end) - first;
    if (problem.reverse) row -= batch;
    LinearInput input{active, problem.group_size, hidden};
    input.rotation = problem.rotation;
    linear(input, problem.weight, hidden_gates);
    for_rows(active, 2 * width, [&](int64_t begin, int64_t stop) {
      for (int64_t b = begin; b < stop; ++b) {
        kernels.step_cell(problem.kind, problem.input_gates + (row + b) * width,
                          hidden_gates.values + b * width, size, hidden + b * size,
                          cell ? cell + b * size : nullptr);
        std::copy_n(hidden + b * size, size, problem.output + (row + b) * size);
      }
    });
    if (!problem.reverse) row += batch;
  }
}

}  // namespace

void recurrent(const std::vector<Recurrence>& directions) {
  const Recurrence& any = directions.front();
  const int64_t count = directions.size();
  const int64_t step_products =
      std::max(any.batch, kLeastCountedRows) * any.weight.in_features * any.weight.out_features;
  const int workers = workers_for(count * any.steps * step_products, kLeastProductsPerWorker);
  // Workers that have sequences of their own never wait for each other.
  const int64_t parts =
      std::clamp<int64_t>(any.batch / kLeastCountedRows, 1, ceil_div(workers, count));
  const bool has_idle_workers = count * parts < workers;
  if (has_idle_workers && step_products >= kLeastProductsOfASharedStep * count * parts) {
    return Team::lead([&] {
      for (const Recurrence& direction : directions) run_sequences(direction, 0, direction.batch);
    });
  }
  run_tasks(count * parts, workers, [&] {
    return [&](int64_t task) {
      const Solo solo;
      const Recurrence& direction = directions[task / parts];
      const int64_t part = task % parts;
      run_sequences(direction, direction.batch * part / parts,
                    direction.batch * (part + 1) / parts);
    };
  });
}

}  // namespace gq
