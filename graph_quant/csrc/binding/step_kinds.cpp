// The table of the steps that a program may have.
#include "batch.h"
#include "ops.h"

namespace gq {
namespace {

#define GQ_KIND(name, is_view) {#name, step_calls::call<steps::name>, is_view}
constexpr StepKind kKinds[] = {
#define GQ_STEP_OP(name, signature) {#name, ops::name##_step, false},
#define GQ_OP(name, signature)
#define GQ_PYTHON_OP(name, signature)
#include "../schemas.inc"
    GQ_KIND(add, false),
    GQ_KIND(cat, false),
    GQ_KIND(mul, false),
    GQ_KIND(pad, false),
    GQ_KIND(sub, false),
    GQ_KIND(sym_size, false),
    GQ_KIND(contiguous, true),
    GQ_KIND(flatten, true),
    GQ_KIND(movedim, true),
    GQ_KIND(permute, true),
    GQ_KIND(reshape, true),
    GQ_KIND(select, true),
    GQ_KIND(slice, true),
    GQ_KIND(split_with_sizes, true),
    GQ_KIND(to, true),
    GQ_KIND(transpose, true),
    GQ_KIND(unflatten, true),
    GQ_KIND(unsqueeze, true),
    GQ_KIND(apply, false),
    GQ_KIND(div, false),
    GQ_KIND(fill, false),
    GQ_KIND(mark, false),
    GQ_KIND(maximum, false),
    GQ_KIND(minimum, false),
    GQ_KIND(pick, false),
    GQ_KIND(read_memory, false),
    GQ_KIND(reduce, false),
    GQ_KIND(top_k, false),
    GQ_KIND(write_memory, true),
    GQ_KIND(paged_attention, false),
    GQ_KIND(take_columns, false),
    GQ_KIND(take_rows, false),
};

}  // namespace

const StepKind& step_kind(std::string_view name) {
  for (const StepKind& kind : kKinds) {
    if (kind.name == name) return kind;
  }
  fail("the program has the step '", name, "', which needs a newer graph-quant");
}

}  // namespace gq
