// An owned torch tensor, and the checks that every op makes.
#pragma once

#include <sstream>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "torch_api.h"

namespace gq {

// Torch's numbering, which its saved files fix.
enum class DType : int32_t {
  uint8 = 0,
  int8 = 1,
  int16 = 2,
  int32 = 3,
  int64 = 4,
  float16 = 5,
  float32 = 6,
  float64 = 7,
  boolean = 11,
  bfloat16 = 15,
  float8_e5m2 = 23,
  float8_e4m3fn = 24,
  uint16 = 27,
  uint32 = 28,
  uint64 = 29,
};

bool is_float(DType);
bool is_float8(DType);
bool is_integer(DType);
std::ostream& operator<<(std::ostream&, DType);

using Shape = std::vector<int64_t>;
std::ostream& operator<<(std::ostream&, const Shape&);

template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// The message is built only on failure.
#define GQ_CHECK(condition, ...)         \
  do {                                   \
    if (!(condition)) fail(__VA_ARGS__); \
  } while (false)

class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(Handle handle) : handle_(handle) {}
  Tensor(Tensor&& other) noexcept { *this = std::move(other); }
  Tensor& operator=(Tensor&& other) noexcept;
  ~Tensor();

  static Tensor empty(const Shape&, DType);

  // Reads the tensor's description. Apart from the constructor, which must not throw.
  void describe();

  explicit operator bool() const { return handle_ != nullptr; }
  Handle release();

  DType dtype() const { return dtype_; }
  int64_t dim() const { return dim_; }
  int64_t numel() const { return numel_; }
  int64_t size(int64_t axis) const { return sizes_[axis < 0 ? axis + dim_ : axis]; }
  int64_t stride(int64_t axis) const { return strides_[axis < 0 ? axis + dim_ : axis]; }
  Shape shape() const { return Shape(sizes_, sizes_ + dim_); }
  bool has_shape(std::initializer_list<int64_t> sizes) const;

  template <class T>
  T* data() const {
    return static_cast<T*>(data_);
  }

  Tensor copy_as(DType) const;

  // Becomes a contiguous tensor of `dtype`, by a copy if need be. An absent tensor stays so.
  Tensor& make_dense(DType dtype);

  template <class T>
  const T* dense() {
    static_assert(std::is_floating_point_v<T> || std::is_signed_v<T>);
    constexpr DType kNarrow = std::is_floating_point_v<T> ? DType::float32 : DType::int32;
    constexpr DType kWide = std::is_floating_point_v<T> ? DType::float64 : DType::int64;
    return make_dense(sizeof(T) == 4 ? kNarrow : kWide).template data<T>();
  }

 private:
  bool is_contiguous() const;

  Handle handle_ = nullptr;
  void* data_ = nullptr;
  int64_t *sizes_ = nullptr, *strides_ = nullptr;
  int64_t dim_ = 0, numel_ = 0;
  DType dtype_ = DType::float32;
};

inline Tensor converted(Tensor tensor, DType dtype) { return std::move(tensor.make_dense(dtype)); }

inline Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

}  // namespace gq
