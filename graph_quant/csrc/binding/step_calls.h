// Calls a function with a step's operands, and keeps its results.
#pragma once

#include <utility>

#include "program.h"
#include "steps.h"

namespace gq::step_calls {

// None reads as zero or empty, which is what an argument that a schema has gained defaults to.
template <class T>
T read(const Operand& operand, const Frame& frame) {
  const auto expect = [&](bool fits) { GQ_CHECK(fits, "the program is damaged"); };
  if constexpr (std::is_base_of_v<Tensor, T>) {
    if (std::is_same_v<T, OptionalTensor> && operand.kind == Operand::Kind::none) return {};
    expect(operand.kind == Operand::Kind::tensor);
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
    return operand.kind == Operand::Kind::none ? T{} : dtype_named(operand.word);
  } else if constexpr (std::is_same_v<T, steps::TensorOrNumber>) {
    if (operand.kind == Operand::Kind::tensor) return {frame.tensors[operand.integer]};
    return {{}, read<double>(operand, frame)};
  } else if (operand.kind == Operand::Kind::size) {
    expect(uint64_t(operand.integer) < frame.sizes.size());
    return T(frame.sizes[operand.integer]);
  } else {
    expect(operand.kind != Operand::Kind::real || std::is_floating_point_v<T>);
    return operand.kind == Operand::Kind::real ? T(operand.real) : T(operand.integer);
  }
}

inline void keep(Frame& frame, Tensor& result) { frame.tensors.push_back(std::move(result)); }
inline void keep(Frame& frame, int64_t size) { frame.sizes.push_back(size); }

inline void keep(Frame& frame, Tensors& results) {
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

}  // namespace gq::step_calls
