#include "tensor.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <tuple>
#include <utility>

#include "../drivers/drivers.h"
#include "../drivers/runtime.h"
#include "../drivers/thread_pool.h"
#include "arena.h"
#include "strided.h"

namespace gq {
namespace {

constexpr int32_t kCpu = 0;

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

int64_t bytes_of(DType dtype) { return facts_of(dtype).bytes; }

DType dtype_named(const std::string& name) {
  for (const DTypeFacts& facts : kDTypes) {
    if (name == facts.name) return facts.dtype;
  }
  fail("unknown dtype '", name, "'");
}

std::optional<Element> element_of(DType dtype) {
  if (dtype == DType::bfloat16) return Element::bfloat16;
  if (dtype == DType::float16) return Element::float16;
  return dtype == DType::float32 ? std::optional(Element::float32) : std::nullopt;
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << facts_of(dtype).name; }

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (size_t i = 0; i < shape.size(); ++i) out << (i ? ", " : "") << shape[i];
  return out << ']';
}

int64_t count_of(const Shape& shape) {
  // So that no count of bytes overflows.
  constexpr int64_t kMostValues = int64_t{1} << 56;
  int64_t room = 1;
  for (const int64_t size : shape) {
    GQ_CHECK(size >= 0, "the shape ", shape, " has a negative size");
    GQ_CHECK(
        !__builtin_mul_overflow(room, std::max<int64_t>(size, 1), &room) && room <= kMostValues,
        "a tensor of shape ", shape, " is too large");
  }
  return std::count(shape.begin(), shape.end(), 0) ? 0 : room;
}

Shape dense_strides(const Shape& shape, const Shape& order) {
  count_of(shape);
  Shape strides(shape.size());
  int64_t step = 1;
  for (size_t place = shape.size(); place-- > 0;) {
    const int64_t axis = order.empty() ? place : order[place];
    strides[axis] = step;
    step *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

// Has a handle, a block, or the owner that it is a view of.
struct Tensor::Owner {
  Handle handle = nullptr;
  Block block;
  std::shared_ptr<Owner> base;
  Shape sizes, strides;
  // Of the handle.
  char* data = nullptr;
  int64_t offset = 0, storage_size = 0;

  ~Owner() {
    if (handle) api.aoti_torch_delete_tensor_object(handle);
    if (block.data) give_back(block);
  }
};

Tensor::Tensor(Handle handle) {
  if (handle) (owner_ = std::make_shared<Owner>())->handle = handle;
}

const Tensor::Owner& Tensor::root() const { return owner_->base ? *owner_->base : *owner_; }

Handle Tensor::release() {
  if (owner_->handle && owner_.use_count() == 1) return std::exchange(owner_->handle, nullptr);
  if (!root().handle) {
    const ArenaUse off(false);
    return copy_as(dtype_).release();
  }
  Handle handle = nullptr;
  const int64_t offset = numel_ ? (data<char>() - root().data) / bytes_of(dtype_) : 0;
  succeed(
      api.aoti_torch__reinterpret_tensor(root().handle, dim_, sizes_, strides_, offset, &handle),
      "make a view");
  return handle;
}

void Tensor::describe() {
  if (!owner_) return;
  const Handle handle = owner_->handle;
  int32_t dtype = 0;
  int64_t storage_bytes = 0;
  succeed(api.aoti_torch_get_dim(handle, &dim_) || api.aoti_torch_get_sizes(handle, &sizes_) ||
              api.aoti_torch_get_strides(handle, &strides_) ||
              api.aoti_torch_get_dtype(handle, &dtype) ||
              api.aoti_torch_get_storage_size(handle, &storage_bytes) ||
              api.aoti_torch_get_storage_offset(handle, &owner_->offset) ||
              api.aoti_torch_get_data_ptr(handle, &data_),
          "read an argument as a plain strided tensor");
  dtype_ = DType(dtype);
  owner_->data = data<char>();
  owner_->storage_size = storage_bytes / bytes_of(dtype_);
  numel_ = 1;
  int64_t last = owner_->offset;
  for (int64_t axis = 0; axis < dim_; ++axis) {
    numel_ *= sizes_[axis];
    last += (sizes_[axis] - 1) * strides_[axis];
  }
  GQ_CHECK(numel_ == 0 || last < owner_->storage_size, "a tensor of shape ", shape(),
           " is larger than its storage");
}

bool Tensor::has_moved() const {
  void* data = nullptr;
  succeed(api.aoti_torch_get_data_ptr(owner_->handle, &data), "read a held tensor");
  return data != data_;
}

Tensor Tensor::described_anew() const {
  Handle handle = nullptr;
  succeed(api.aoti_torch_new_tensor_handle(owner_->handle, &handle), "read a held tensor");
  Tensor moved(handle);
  moved.describe();
  return moved;
}

Tensor Tensor::borrowed(std::vector<int64_t>& numbers) const {
  Tensor copy;
  copy.owner_ = std::shared_ptr<Owner>(std::shared_ptr<Owner>(), owner_.get());
  std::tie(copy.data_, copy.dim_, copy.numel_, copy.dtype_) = std::tie(data_, dim_, numel_, dtype_);
  copy.sizes_ = numbers.data() + numbers.size();
  copy.strides_ = copy.sizes_ + dim_;
  numbers.insert(numbers.end(), sizes_, sizes_ + dim_);
  numbers.insert(numbers.end(), strides_, strides_ + dim_);
  return copy;
}

std::vector<Tensor> borrowed(const std::vector<Tensor>& tensors, std::vector<int64_t>& numbers) {
  int64_t axes = 0;
  for (const Tensor& tensor : tensors) axes += tensor.dim();
  numbers.reserve(2 * axes);
  std::vector<Tensor> copies;
  copies.reserve(tensors.size());
  for (const Tensor& tensor : tensors) copies.push_back(tensor.borrowed(numbers));
  return copies;
}

Tensor Tensor::over(void* data, DType dtype, const Shape& shape) {
  Tensor tensor = Tensor().view(shape, dense_strides(shape));
  tensor.dtype_ = dtype;
  tensor.data_ = data;
  return tensor;
}

Tensor Tensor::view(Shape sizes, Shape strides, int64_t offset) const {
  Tensor view;
  Owner& owner = *(view.owner_ = std::make_shared<Owner>());
  if (owner_) owner.base = owner_->base ? owner_->base : owner_;
  owner.sizes = std::move(sizes);
  owner.strides = std::move(strides);
  view.sizes_ = owner.sizes.data();
  view.strides_ = owner.strides.data();
  view.dim_ = int64_t(owner.sizes.size());
  view.dtype_ = dtype_;
  view.numel_ = count_of(owner.sizes);
  view.data_ = view.numel_ ? data<char>() + offset * bytes_of(dtype_) : data_;
  return view;
}

Tensor Tensor::narrowed(int64_t axis, int64_t start, int64_t length) const {
  Shape sizes = shape();
  sizes[axis] = length;
  return view(std::move(sizes), strides(), start * strides_[axis]);
}

Tensor Tensor::storage() const {
  if (!root().handle || !numel_) return {};
  const int64_t offset = root().offset + (data<char>() - root().data) / bytes_of(dtype_);
  return view({root().storage_size}, {1}, -offset);
}

Tensor Tensor::empty(const Shape& shape, DType dtype, Shape strides) {
  if (strides.empty()) strides = dense_strides(shape);
  // A model that has threads of its own runs without torch.
  if (ArenaUse::is_on() || ThreadPool::current()) {
    Tensor tensor = Tensor().view(shape, std::move(strides), 0);
    tensor.dtype_ = dtype;
    tensor.data_ = (tensor.owner_->block = take_block(tensor.numel_ * bytes_of(dtype))).data;
    return tensor;
  }
  Handle handle = nullptr;
  GQ_CHECK(api.aoti_torch_empty_strided(int64_t(shape.size()), shape.data(), strides.data(),
                                        int32_t(dtype), kCpu, 0, &handle) == 0,
           "out of memory for a tensor of shape ", shape);
  Tensor tensor(handle);
  tensor.describe();
  ask_for_huge_pages(tensor.data_, tensor.numel_ * bytes_of(dtype));
  return tensor;
}

Tensor Tensor::with_handle() const {
  if (owner_->handle) return *this;
  Handle handle = nullptr;
  succeed(api.aoti_torch_create_tensor_from_blob(data_, dim_, sizes_, strides_, 0, int32_t(dtype_),
                                                 kCpu, 0, &handle),
          "wrap a tensor");
  return Tensor(handle);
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

Shape Tensor::axis_order() const {
  if (is_contiguous()) return {};
  // An axis of one value, or one along which it is repeated, keeps its place.
  Shape order(dim_), moving;
  std::iota(order.begin(), order.end(), 0);
  const auto moves = [&](int64_t axis) { return sizes_[axis] > 1 && strides_[axis]; };
  std::copy_if(order.begin(), order.end(), std::back_inserter(moving), moves);
  const auto is_outer = [&](int64_t a, int64_t b) { return strides_[a] > strides_[b]; };
  if (std::is_sorted(moving.begin(), moving.end(), is_outer)) return {};
  std::stable_sort(moving.begin(), moving.end(), is_outer);
  auto next = moving.begin();
  for (int64_t& axis : order) {
    if (moves(axis)) axis = *next++;
  }
  return order;
}

bool Tensor::transpose_from(const Tensor& from) const {
  if (dtype_ != DType::float32 || from.dtype_ != dtype_ || !is_contiguous()) return false;
  // The source is matrices whose rows run over axes `first` to `split`, and columns over the rest.
  int64_t split = dim_, first = 0, rows = 1, columns = 1;
  while (split > 0 && !(from.sizes_[split - 1] > 1 && from.strides_[split - 1] == 1))
    columns *= sizes_[--split];
  for (first = split; first > 0 && from.strides_[first - 1] == rows;) rows *= sizes_[--first];
  int64_t step = rows;
  for (int64_t axis = dim_; axis-- > 0;) {
    if (axis >= first && axis < split) continue;
    if (sizes_[axis] > 1 && from.strides_[axis] != step) return false;
    step *= sizes_[axis];
  }
  if (rows < 4 || columns < 2) return false;
  transpose_matrices(from.data<float>(), numel_ / (rows * columns), columns, rows, data<float>());
  return true;
}

void Tensor::copy_from(const Tensor& from) const {
  if (!numel_ || transpose_from(from)) return;
  if (is_computable(dtype_) && is_computable(from.dtype_)) return copy_values(from, *this);
  GQ_CHECK(has_torch(), "only torch can copy ", from.dtype_, " to ", dtype_);
  succeed(api.aoti_torch_copy_(with_handle().owner_->handle, from.with_handle().owner_->handle, 0),
          "copy a tensor");
}

Tensor Tensor::copy_as(DType dtype) const {
  Tensor copy = empty(shape(), dtype);
  copy.copy_from(*this);
  return copy;
}

Tensor& Tensor::make_dense(DType dtype) {
  if (owner_ && (dtype_ != dtype || !is_contiguous())) *this = copy_as(dtype);
  return *this;
}

}  // namespace gq
