// A tensor in torch's memory, the arena's or a caller's, and the checks that every op makes.
#pragma once

#include <memory>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <type_traits>
#include <vector>

#include "../drivers/elements.h"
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
int64_t bytes_of(DType);
DType dtype_named(const std::string&);
std::optional<Element> element_of(DType);
std::ostream& operator<<(std::ostream&, DType);

using Shape = std::vector<int64_t>;
std::ostream& operator<<(std::ostream&, const Shape&);

template <class Error = std::invalid_argument, class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

// The message is built only on failure.
#define GQ_CHECK(condition, ...)         \
  do {                                   \
    if (!(condition)) fail(__VA_ARGS__); \
  } while (false)

class Tensor {
 public:
  Tensor() = default;
  // Takes ownership. Copies of a Tensor share its memory.
  explicit Tensor(Handle);

  // `strides` must be dense. Without them it is contiguous.
  static Tensor empty(const Shape&, DType, Shape strides = {});

  // A contiguous tensor in memory that the caller keeps for as long as it is used.
  static Tensor over(void* data, DType, const Shape&);

  // Reads the tensor's description. Apart from the constructor, which must not refuse it.
  void describe();

  // Of a described torch tensor, whose memory may have moved since.
  bool has_moved() const;
  Tensor described_anew() const;

  // A copy that owns nothing, and so counts no references. It adds its sizes and strides to
  // `numbers`, which must have room for them. This tensor must outlive it and its views.
  Tensor borrowed(std::vector<int64_t>& numbers) const;

  explicit operator bool() const { return owner_ != nullptr; }
  // As a torch tensor that the caller owns.
  Handle release();

  // `offset` is in elements, from this tensor's first.
  Tensor view(Shape sizes, Shape strides, int64_t offset = 0) const;
  Tensor narrowed(int64_t axis, int64_t start, int64_t length) const;
  // The whole of its torch storage, as a vector. Absent in the arena.
  Tensor storage() const;

  DType dtype() const { return dtype_; }
  int64_t dim() const { return dim_; }
  int64_t numel() const { return numel_; }
  int64_t size(int64_t axis) const { return sizes_[axis < 0 ? axis + dim_ : axis]; }
  int64_t stride(int64_t axis) const { return strides_[axis < 0 ? axis + dim_ : axis]; }
  Shape shape() const { return Shape(sizes_, sizes_ + dim_); }
  Shape strides() const { return Shape(strides_, strides_ + dim_); }
  bool is_contiguous() const;
  // Its axes as they lie in memory, from the outermost. Empty if that is their own order.
  Shape axis_order() const;
  bool has_shape(std::initializer_list<int64_t> sizes) const;

  template <class T>
  T* data() const {
    return static_cast<T*>(data_);
  }

  Tensor copy_as(DType) const;
  // From a tensor of this shape.
  void copy_from(const Tensor&) const;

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
  struct Owner;
  const Owner& root() const;
  // For torch to read or write, while this tensor lives.
  Tensor with_handle() const;
  // Torch moves channels first or last a value at a time. False for any other copy.
  bool transpose_from(const Tensor&) const;

  std::shared_ptr<Owner> owner_;
  void* data_ = nullptr;
  int64_t *sizes_ = nullptr, *strides_ = nullptr;
  int64_t dim_ = 0, numel_ = 0;
  DType dtype_ = DType::float32;
};

// Borrows each tensor, and gathers all their sizes and strides in `numbers`.
std::vector<Tensor> borrowed(const std::vector<Tensor>&, std::vector<int64_t>& numbers);

// `order` is as `Tensor::axis_order` gives it.
Shape dense_strides(const Shape&, const Shape& order = {});
// How many values a tensor of that shape has. It refuses a shape that no tensor can have.
int64_t count_of(const Shape&);

inline Tensor converted(Tensor tensor, DType dtype) { return std::move(tensor.make_dense(dtype)); }

inline Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

}  // namespace gq
