// Calls a function with a step's operands, and keeps its results.
#pragma once

#include <cmath>
#include <utility>

#include "program.h"
#include "steps.h"

namespace gq {
namespace step_calls {

inline void expect(bool fits) { GQ_CHECK(fits, "the program is damaged"); }

inline Number read_number(const Operand& operand, const Frame& frame) {
  if (operand.kind == Operand::Kind::real) return operand.real;
  if (operand.kind != Operand::Kind::size) return operand.integer;
  expect(uint64_t(operand.integer) < frame.sizes.size());
  return frame.sizes[operand.integer];
}

inline Number read_defined_number(const Operand& operand, const Frame& frame) {
  const Number number = read_number(operand, frame);
  GQ_CHECK(operand.kind != Operand::Kind::size || !std::isnan(number.real),
           "a size is divided by zero");
  return number;
}

// None reads as zero or empty, which is what an argument that a schema has gained defaults to.
template <class T>
T read(const Operand& operand, Frame& frame) {
  if constexpr (std::is_base_of_v<Tensor, T>) {
    if (std::is_same_v<T, OptionalTensor> && operand.kind == Operand::Kind::none) return {};
    expect(operand.kind == Operand::Kind::tensor);
    const Tensor& tensor = frame.tensors[operand.integer];
    return tensor ? tensor : frame.take_expression(operand.integer).evaluate();
  } else if constexpr (std::is_same_v<T, Expression>) {
    if (operand.kind != Operand::Kind::tensor) return read_defined_number(operand, frame);
    const Tensor& tensor = frame.tensors[operand.integer];
    return tensor ? Expression(tensor) : frame.take_expression(operand.integer);
  } else if constexpr (std::is_same_v<T, const Batch*>) {
    return frame.batch;
  } else if constexpr (std::is_same_v<T, std::string> || std::is_same_v<T, std::string_view>) {
    return operand.word;
  } else if constexpr (std::is_same_v<T, Shape> || std::is_same_v<T, TensorList> ||
                       std::is_same_v<T, Tensors>) {
    T items;
    items.reserve(operand.items.size());
    for (const Operand& item : operand.items)
      items.push_back(read<typename T::value_type>(item, frame));
    return items;
  } else if constexpr (std::is_same_v<T, OptionalDType>) {
    return operand.kind == Operand::Kind::none ? T{} : dtype_named(operand.word);
  } else if constexpr (std::is_same_v<T, Number>) {
    return read_number(operand, frame);
  } else {
    const Number number = read_defined_number(operand, frame);
    expect(!number.is_real || std::is_floating_point_v<T>);
    return number.is_real ? T(number.real) : T(number.integer);
  }
}

inline void keep(Frame& frame, Tensor& result) { frame.tensors.push_back(std::move(result)); }
inline void keep(Frame& frame, Number size) { frame.sizes.push_back(size); }

inline void keep(Frame& frame, Tensors& results) {
  for (Tensor& result : results) keep(frame, result);
}

template <class... Results>
void keep(Frame& frame, std::tuple<Results...>& results) {
  std::apply([&](auto&... result) { (keep(frame, result), ...); }, results);
}

template <class Result, class... Arguments>
std::tuple<std::decay_t<Arguments>...> arguments_for(Result (*)(Arguments...),
                                                     const Operands& operands, Frame& frame) {
  static const Operand& none = *new Operand;
  GQ_CHECK(operands.size() <= sizeof...(Arguments), "it needs a newer graph-quant");
  size_t at = 0;
  const auto next = [&]() -> const Operand& {
    return at < operands.size() ? operands[at++] : none;
  };
  return {read<std::decay_t<Arguments>>(next(), frame)...};
}

template <class Result, class... Arguments>
void call_with(Result (*function)(Arguments...), const Step& step, Frame& frame) {
  auto arguments = arguments_for(function, step.operands, frame);
  const auto call = [&](auto&... argument) {
    return function(std::forward<Arguments>(argument)...);
  };
  if constexpr (std::is_void_v<Result>) {
    std::apply(call, arguments);
  } else if constexpr (std::is_same_v<Result, Expression>) {
    Expression result = std::apply(call, arguments);
    frame.tensors.push_back(step.is_chained ? Tensor() : result.evaluate());
    if (step.is_chained)
      frame.expressions.emplace_back(frame.tensors.size() - 1, std::move(result));
  } else {
    Result result = std::apply(call, arguments);
    keep(frame, result);
  }
}

template <auto Function>
void call(const Step& step, Frame& frame) {
  call_with(Function, step, frame);
}

template <class Result, class... Arguments>
constexpr bool gives_expression(Result (*)(Arguments...)) {
  return std::is_same_v<Result, Expression>;
}

}  // namespace step_calls

template <auto Function>
StepKind kind_of(std::string_view name, bool is_view = false) {
  return {name, step_calls::call<Function>, is_view, step_calls::gives_expression(Function)};
}

#define GQ_STEP(name) kind_of<steps::name>(#name)
#define GQ_VIEW_STEP(name) kind_of<steps::name>(#name, true)

// Each lies in the file of its name.
using StepKinds = std::vector<StepKind>;
StepKinds copy_steps();
StepKinds element_steps();
StepKinds group_norm_steps();
StepKinds product_steps();
StepKinds reduction_steps();
StepKinds size_steps();
StepKinds view_steps();

}  // namespace gq
