// Calls the ops and the steps between them with a program's operands.
#include <utility>

#include "batch.h"
#include "ops.h"
#include "program.h"
#include "steps.h"

namespace gq {
namespace {

using Kind = Operand::Kind;

// None reads as zero or empty, which is what an argument that a schema has gained defaults to.
template <class T>
T read(const Operand& operand, const Frame& frame) {
  const auto expect = [&](bool fits) { GQ_CHECK(fits, "the program is damaged"); };
  if constexpr (std::is_base_of_v<Tensor, T>) {
    if (std::is_same_v<T, OptionalTensor> && operand.kind == Kind::none) return {};
    expect(operand.kind == Kind::tensor);
    return frame.tensors[operand.integer];
  } else if constexpr (std::is_same_v<T, const Batch*>) {
    return frame.batch;
  } else if constexpr (std::is_same_v<T, std::string>) {
    return operand.word;
  } else if constexpr (std::is_same_v<T, Shape> || std::is_same_v<T, TensorList> ||
                       std::is_same_v<T, Tensors>) {
    T items;
    items.reserve(operand.items.size());
    for (const Operand& item : operand.items)
      items.push_back(read<typename T::value_type>(item, frame));
    return items;
  } else if constexpr (std::is_same_v<T, OptionalDType>) {
    return operand.kind == Kind::none ? T{} : dtype_named(operand.word);
  } else if constexpr (std::is_same_v<T, steps::TensorOrNumber>) {
    if (operand.kind == Kind::tensor) return {frame.tensors[operand.integer]};
    return {{}, read<double>(operand, frame)};
  } else if (operand.kind == Kind::size) {
    expect(uint64_t(operand.integer) < frame.sizes.size());
    return T(frame.sizes[operand.integer]);
  } else {
    expect(operand.kind != Kind::real || std::is_floating_point_v<T>);
    return operand.kind == Kind::real ? T(operand.real) : T(operand.integer);
  }
}

void keep(Frame& frame, Tensor& result) { frame.tensors.push_back(std::move(result)); }
void keep(Frame& frame, int64_t size) { frame.sizes.push_back(size); }

void keep(Frame& frame, Tensors& results) {
  for (Tensor& result : results) keep(frame, result);
}

template <class... Results>
void keep(Frame& frame, std::tuple<Results...>& results) {
  std::apply([&](auto&... result) { (keep(frame, result), ...); }, results);
}

template <class Result, class... Arguments>
void call_with(Result (*function)(Arguments...), const Operands& operands, Frame& frame) {
  static const Operand& none = *new Operand;
  GQ_CHECK(operands.size() <= sizeof...(Arguments), "it needs a newer graph-quant");
  size_t at = 0;
  const auto next = [&]() -> const Operand& {
    return at < operands.size() ? operands[at++] : none;
  };
  std::tuple<std::decay_t<Arguments>...> arguments{read<std::decay_t<Arguments>>(next(), frame)...};
  Result result = std::apply(function, arguments);
  keep(frame, result);
}

template <auto Function>
void call(const Operands& operands, Frame& frame) {
  call_with(Function, operands, frame);
}

#define GQ_KIND(space, name, is_view) {#name, call<space::name>, is_view}
constexpr StepKind kKinds[] = {
#define GQ_STEP_OP(name, signature) GQ_KIND(ops, name, false),
#define GQ_OP(name, signature)
#define GQ_PYTHON_OP(name, signature)
#include "../schemas.inc"
    GQ_KIND(steps, add, false),
    GQ_KIND(steps, cat, false),
    GQ_KIND(steps, mul, false),
    GQ_KIND(steps, pad, false),
    GQ_KIND(steps, sub, false),
    GQ_KIND(steps, sym_size, false),
    GQ_KIND(steps, contiguous, true),
    GQ_KIND(steps, flatten, true),
    GQ_KIND(steps, movedim, true),
    GQ_KIND(steps, permute, true),
    GQ_KIND(steps, reshape, true),
    GQ_KIND(steps, select, true),
    GQ_KIND(steps, slice, true),
    GQ_KIND(steps, split_with_sizes, true),
    GQ_KIND(steps, to, true),
    GQ_KIND(steps, transpose, true),
    GQ_KIND(steps, unflatten, true),
    GQ_KIND(steps, unsqueeze, true),
    GQ_KIND(steps, apply, false),
    GQ_KIND(steps, div, false),
    GQ_KIND(steps, fill, false),
    GQ_KIND(steps, mark, false),
    GQ_KIND(steps, maximum, false),
    GQ_KIND(steps, minimum, false),
    GQ_KIND(steps, pick, false),
    GQ_KIND(steps, read_memory, false),
    GQ_KIND(steps, reduce, false),
    GQ_KIND(steps, top_k, false),
    GQ_KIND(steps, write_memory, true),
    GQ_KIND(steps, paged_attention, false),
    GQ_KIND(steps, take_columns, false),
    GQ_KIND(steps, take_rows, false),
};

}  // namespace

const StepKind& step_kind(std::string_view name) {
  for (const StepKind& kind : kKinds) {
    if (kind.name == name) return kind;
  }
  fail("the program has the step '", name, "', which needs a newer graph-quant");
}

}  // namespace gq
