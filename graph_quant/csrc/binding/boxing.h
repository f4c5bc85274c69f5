// Adapts a typed function to torch's stack of boxed values.
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <tuple>

#include "tensor.h"

namespace gq {

// `Tensor?`: false when absent.
struct OptionalTensor : Tensor {
  using Tensor::Tensor;
  OptionalTensor(const Tensor& tensor) : Tensor(tensor) {}
};

using OptionalDType = std::optional<DType>;

// `Tensor?[]?`: empty when absent.
using TensorList = std::vector<OptionalTensor>;

// `Tensor[]`
using Tensors = std::vector<Tensor>;

// Takes ownership of an optional's box, which must be present.
inline Boxed open_optional(Boxed value) {
  Boxed* box = reinterpret_cast<Boxed*>(value);
  const Boxed content = *box;
  if (api.torch_delete_stable_ivalue) {
    api.torch_delete_stable_ivalue(box);
  } else {
    delete box;
  }
  return content;
}

template <class T>
T unbox(Boxed value);

template <class Item>
std::vector<Item> unbox_list(Handle list) {
  size_t count = 0;
  api.torch_list_size(list, &count);
  std::vector<Item> items(count);
  for (size_t i = 0; i < count; ++i) {
    Boxed item = 0;
    api.torch_list_get_item(list, i, &item);
    items[i] = unbox<Item>(item);
  }
  api.torch_delete_list(list);
  return items;
}

template <class T>
T unbox(Boxed value) {
  const Handle handle = reinterpret_cast<Handle>(value);
  if constexpr (std::is_same_v<T, Tensor>) {
    return Tensor(handle);
  } else if constexpr (std::is_same_v<T, OptionalTensor>) {
    return OptionalTensor(value ? reinterpret_cast<Handle>(open_optional(value)) : nullptr);
  } else if constexpr (std::is_same_v<T, OptionalDType>) {
    return value ? OptionalDType(DType(int32_t(open_optional(value)))) : std::nullopt;
  } else if constexpr (std::is_same_v<T, std::string>) {
    const char* text = "";
    api.torch_string_c_str(handle, &text);
    std::string copy = text;
    api.torch_delete_string(handle);
    return copy;
  } else if constexpr (std::is_same_v<T, Shape>) {
    return unbox_list<int64_t>(handle);
  } else if constexpr (std::is_same_v<T, Tensors>) {
    return unbox_list<Tensor>(handle);
  } else if constexpr (std::is_same_v<T, TensorList>) {
    return value ? unbox_list<OptionalTensor>(reinterpret_cast<Handle>(open_optional(value))) : T{};
  } else {
    static_assert(std::is_arithmetic_v<T>);
    T number;
    std::memcpy(&number, &value, sizeof number);
    return number;
  }
}

inline void box(Boxed* slot, Tensor& tensor) { *slot = reinterpret_cast<Boxed>(tensor.release()); }
inline void box(Boxed* slot, int64_t number) { *slot = Boxed(number); }
inline void box(Boxed* slot, double number) { std::memcpy(slot, &number, sizeof number); }

inline void box(Boxed* slot, Tensors& tensors) {
  Handle list = nullptr;
  succeed(api.torch_new_list_reserve_size(tensors.size(), &list), "make a list");
  for (Tensor& tensor : tensors) {
    succeed(api.torch_list_push_back(list, reinterpret_cast<Boxed>(tensor.release())),
            "fill a list");
  }
  *slot = reinterpret_cast<Boxed>(list);
}

template <class... Results>
void box(Boxed* slot, std::tuple<Results...>& results) {
  std::apply([&](auto&... result) { (box(slot++, result), ...); }, results);
}

template <class T>
void describe(T& argument) {
  if constexpr (std::is_base_of_v<Tensor, T>) argument.describe();
  if constexpr (std::is_same_v<T, TensorList> || std::is_same_v<T, Tensors>) {
    for (Tensor& item : argument) item.describe();
  }
}

// Returns null, or a message that lasts until this thread's next one.
template <class Result, class... Arguments>
__attribute__((noinline)) const char* try_boxed(const char* name, Result (*op)(Arguments...),
                                                Boxed* stack, uint64_t inputs) {
  try {
    GQ_CHECK(inputs == sizeof...(Arguments), "the library does not match the op's schema");
    // Every argument has an owner before anything can throw.
    auto next = [slot = stack]() mutable { return *slot++; };
    std::tuple<std::decay_t<Arguments>...> arguments{unbox<std::decay_t<Arguments>>(next())...};
    std::apply([](auto&... argument) { (describe(argument), ...); }, arguments);
    Result result = std::apply(op, arguments);
    box(stack, result);
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string message;
    return (message = std::string("graph_quant::") + name + ": " + error.what()).c_str();
  }
}

// Torch throws the error, since it may have another C++ runtime, whose exceptions differ from ours.
// That passes only this frame, which has nothing to destroy.
template <class Op>
void call_boxed(const char* name, Op op, Boxed* stack, uint64_t inputs) {
  if (const char* message = try_boxed(name, op, stack, inputs)) {
    api.aoti_torch_check(false, name, __FILE__, __LINE__, message);
  }
}

}  // namespace gq
