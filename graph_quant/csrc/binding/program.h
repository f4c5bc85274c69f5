// The steps of the `run` op. docs/format.md describes their text.
#pragma once

#include <string>
#include <string_view>

#include "boxing.h"
#include "expression.h"

namespace gq {

struct Operand {
  enum class Kind { none, tensor, size, integer, real, word, list };
  Kind kind = Kind::none;
  int64_t integer = 0;  // a number, or the index of a tensor or a size
  double real = 0;
  std::string word;
  std::vector<Operand> items;
};

struct Batch;

// A step's results go at the ends.
struct Frame {
  // Removes and returns the result of a chained step.
  Expression take_expression(int64_t index);

  // A chained step's result is absent here, and waits among the expressions with its index.
  Tensors tensors;
  std::vector<Number> sizes = {};
  std::vector<std::pair<int64_t, Expression>> expressions = {};
  // Null outside `decode`.
  const Batch* batch = nullptr;
};

// A guard's error, whose message is for the user as it stands.
struct Refusal : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

using Operands = std::vector<Operand>;

// Calls `visit` with the index of each tensor among the operands.
template <class Visit>
void for_tensors(const Operands& operands, Visit visit) {
  for (const Operand& operand : operands) {
    if (operand.kind == Operand::Kind::tensor) visit(operand.integer);
    for_tensors(operand.items, visit);
  }
}

struct Step;

struct StepKind {
  std::string_view name;
  void (*call)(const Step&, Frame&);
  // Whether its results may lie in its first operand's memory.
  bool is_view = false;
  bool is_element_wise = false;
};

const StepKind& step_kind(std::string_view name);

// Two `recurrent` steps that run side by side. They are its parts.
extern const StepKind kRecurrentPair;

struct Step {
  const StepKind* kind;
  Operands operands;
  int64_t result_count;
  // Whether a result's memory leaves the run.
  bool escapes = false;
  // Whether its result is left for an element-wise step to compute, as a part of its own.
  bool is_chained = false;
  // The results of steps that nothing reads after this one.
  std::vector<int64_t> last_reads;
  // The input that is the codes of the next linear after this step.
  int64_t next_weight = -1;
  // The steps that `join_steps` has made it from.
  std::vector<Step> parts;
};

// Every index in it names a tensor that exists by then.
struct Program {
  explicit Program(const std::string& text);

  // How often each tensor is read or returned.
  std::vector<int64_t> read_counts() const;

  int64_t input_count = 0, tensor_count = 0;
  std::vector<Step> steps;
  std::vector<int64_t> outputs;
};

void join_steps(Program&);

}  // namespace gq
