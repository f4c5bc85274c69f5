#include "tensor.h"

#include <algorithm>
#include <utility>

namespace gq {
namespace {

struct DTypeFacts {
  DType dtype;
  const char* name;
  int bytes;
};

constexpr DTypeFacts kDTypes[] = {
    {DType::float32, "float32", 4},
    {DType::int32, "int32", 4},
    {DType::uint8, "uint8", 1},
    {DType::int8, "int8", 1},
    {DType::int16, "int16", 2},
    {DType::int64, "int64", 8},
    {DType::float16, "float16", 2},
    {DType::float64, "float64", 8},
    {DType::boolean, "bool", 1},
    {DType::bfloat16, "bfloat16", 2},
    {DType::float8_e5m2, "float8_e5m2", 1},
    {DType::float8_e4m3fn, "float8_e4m3fn", 1},
    {DType::uint16, "uint16", 2},
    {DType::uint32, "uint32", 4},
    {DType::uint64, "uint64", 8},
};

DTypeFacts facts_of(DType dtype) {
  for (const DTypeFacts& facts : kDTypes) {
    if (facts.dtype == dtype) return facts;
  }
  return {dtype, "an unsupported dtype", 1};
}

}  // namespace

bool is_float(DType t) {
  return t == DType::float32 || t == DType::float16 || t == DType::bfloat16 || t == DType::float64;
}

bool is_float8(DType t) { return t == DType::float8_e5m2 || t == DType::float8_e4m3fn; }

bool is_integer(DType t) { return t <= DType::int64 || (t >= DType::uint16 && t <= DType::uint64); }

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << facts_of(dtype).name; }

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (size_t i = 0; i < shape.size(); ++i) out << (i ? ", " : "") << shape[i];
  return out << ']';
}

Tensor& Tensor::operator=(Tensor&& other) noexcept {
  std::swap(handle_, other.handle_);
  data_ = other.data_;
  sizes_ = other.sizes_;
  strides_ = other.strides_;
  dim_ = other.dim_;
  numel_ = other.numel_;
  dtype_ = other.dtype_;
  return *this;
}

Tensor::~Tensor() {
  if (handle_) api.aoti_torch_delete_tensor_object(handle_);
}

Handle Tensor::release() { return std::exchange(handle_, nullptr); }

void Tensor::describe() {
  if (!handle_) return;
  int32_t dtype = 0;
  int64_t storage_bytes = 0, last = 0;
  succeed(api.aoti_torch_get_dim(handle_, &dim_) || api.aoti_torch_get_sizes(handle_, &sizes_) ||
              api.aoti_torch_get_strides(handle_, &strides_) ||
              api.aoti_torch_get_dtype(handle_, &dtype) ||
              api.aoti_torch_get_storage_size(handle_, &storage_bytes) ||
              api.aoti_torch_get_storage_offset(handle_, &last) ||
              api.aoti_torch_get_data_ptr(handle_, &data_),
          "read an argument as a plain strided tensor");
  dtype_ = DType(dtype);
  numel_ = 1;
  for (int64_t axis = 0; axis < dim_; ++axis) {
    numel_ *= sizes_[axis];
    last += (sizes_[axis] - 1) * strides_[axis];
  }
  GQ_CHECK(numel_ == 0 || last < storage_bytes / facts_of(dtype_).bytes, "a tensor of shape ",
           shape(), " is larger than its storage");
}

Tensor Tensor::empty(const Shape& shape, DType dtype) {
  constexpr int32_t kCpu = 0;
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) {
    GQ_CHECK(!__builtin_mul_overflow(strides[axis], std::max<int64_t>(shape[axis], 1),
                                     &strides[axis - 1]),
             "a tensor of shape ", shape, " is too large");
  }
  Tensor tensor;
  GQ_CHECK(api.aoti_torch_empty_strided(int64_t(shape.size()), shape.data(), strides.data(),
                                        int32_t(dtype), kCpu, 0, &tensor.handle_) == 0,
           "out of memory for a tensor of shape ", shape);
  tensor.describe();
  return tensor;
}

bool Tensor::has_shape(std::initializer_list<int64_t> sizes) const {
  return std::equal(sizes.begin(), sizes.end(), sizes_, sizes_ + dim_);
}

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (int64_t axis = dim_; axis-- > 0;) {
    if (sizes_[axis] != 1 && strides_[axis] != expected) return numel_ == 0;
    expected *= sizes_[axis];
  }
  return true;
}

Tensor Tensor::copy_as(DType dtype) const {
  Tensor copy = empty(shape(), dtype);
  succeed(api.aoti_torch_copy_(copy.handle_, handle_, 0), "copy a tensor");
  return copy;
}

Tensor& Tensor::make_dense(DType dtype) {
  if (handle_ && (dtype_ != dtype || !is_contiguous())) *this = copy_as(dtype);
  return *this;
}

}  // namespace gq
