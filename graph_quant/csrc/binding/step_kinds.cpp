// Finds the steps that a program may have, by their names.
#include <unordered_map>

#include "batch.h"
#include "ops.h"

namespace gq {
namespace {

StepKinds op_steps() {
  return {
#define GQ_STEP_OP(name, signature) {#name, ops::name##_step},
#define GQ_OP(name, signature)
#define GQ_PYTHON_OP(name, signature)
#include "../schemas.inc"
  };
}

StepKinds decoding_steps() {
  return {GQ_STEP(paged_attention), GQ_STEP(read_memory), GQ_VIEW_STEP(write_memory)};
}

using KindsByName = std::unordered_map<std::string_view, StepKind>;

const KindsByName* all_kinds() {
  auto* const all = new KindsByName;
  for (const auto kinds : {op_steps, decoding_steps, copy_steps, element_steps, group_norm_steps,
                           product_steps, reduction_steps, size_steps, view_steps}) {
    for (const StepKind& kind : kinds()) all->emplace(kind.name, kind);
  }
  return all;
}

// Never destroyed, since another thread may be running a program at the process's end.
const KindsByName* const kKinds = all_kinds();

}  // namespace

const StepKind& step_kind(std::string_view name) {
  const auto found = kKinds->find(name);
  if (found == kKinds->end()) {
    fail<std::runtime_error>("the program has the step '", name,
                             "', which needs a newer graph-quant");
  }
  return found->second;
}

}  // namespace gq
