#include <algorithm>

#include "steps.h"

namespace gq::steps {
namespace {

// Fills in a size of -1.
void complete(Shape& sizes, int64_t count) {
  int64_t known = 1, *open = nullptr;
  bool fits = true;
  for (int64_t& size : sizes) {
    if (size == -1 && !open) {
      open = &size;
    } else {
      fits = fits && size >= 0 && !__builtin_mul_overflow(known, size, &known);
    }
  }
  fits = fits && (open ? known > 0 && count % known == 0 : known == count);
  GQ_CHECK(fits, "shape ", sizes, " is invalid for ", count, " values");
  if (open) *open = count / known;
}

// A new axis may lie only within a stretch of old ones that has even steps.
bool find_strides(const Tensor& x, const Shape& sizes, Shape& strides) {
  int64_t old = x.dim(), left = 1, step = 1;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    while (left % sizes[axis]) {
      if (x.size(--old) == 1) continue;
      if (left == 1) step = x.stride(old);
      if (x.stride(old) != step * left) return false;
      left *= x.size(old);
    }
    strides[axis] = step;
    step *= sizes[axis];
    left /= sizes[axis];
  }
  return true;
}

}  // namespace

int64_t axis_of(int64_t axis, int64_t rank) {
  GQ_CHECK(-rank <= axis && axis < rank, "axis ", axis, " is out of range for rank ", rank);
  return axis < 0 ? axis + rank : axis;
}

int64_t sym_size(Tensor& x, int64_t axis) { return x.size(axis_of(axis, x.dim())); }

Tensor contiguous(Tensor& x) { return x.make_dense(x.dtype()); }

Tensor reshape(Tensor& x, Shape& sizes) {
  complete(sizes, x.numel());
  Shape strides(sizes.size());
  if (x.numel() && find_strides(x, sizes, strides))
    return x.view(std::move(sizes), std::move(strides));
  return contiguous(x).view(sizes, dense_strides(sizes));
}

Tensor flatten(Tensor& x, int64_t first, int64_t last) {
  first = axis_of(first, x.dim());
  Shape sizes = x.shape();
  for (last = axis_of(last, x.dim()); last > first; sizes.erase(sizes.begin() + last--)) {
    sizes[first] *= sizes[last];
  }
  return reshape(x, sizes);
}

Tensor unflatten(Tensor& x, int64_t axis, Shape& sizes) {
  axis = axis_of(axis, x.dim());
  complete(sizes, x.size(axis));
  Shape all = x.shape();
  all.insert(all.erase(all.begin() + axis), sizes.begin(), sizes.end());
  return reshape(x, all);
}

Tensor unsqueeze(Tensor& x, int64_t axis) {
  axis = axis_of(axis, x.dim() + 1);
  Shape sizes = x.shape(), strides = x.strides();
  strides.insert(strides.begin() + axis, axis < x.dim() ? sizes[axis] * strides[axis] : 1);
  sizes.insert(sizes.begin() + axis, 1);
  return x.view(std::move(sizes), std::move(strides));
}

Tensor permute(Tensor& x, Shape& axes) {
  Shape sizes, strides;
  for (int64_t& axis : axes) axis = axis_of(axis, x.dim());
  for (const int64_t axis : axes) {
    GQ_CHECK(int64_t(axes.size()) == x.dim() && std::count(axes.begin(), axes.end(), axis) == 1,
             axes, " is no order of the axes of shape ", x.shape());
    sizes.push_back(x.size(axis));
    strides.push_back(x.stride(axis));
  }
  GQ_CHECK(!axes.empty() || !x.dim(), "it needs an order of the axes");
  return x.view(std::move(sizes), std::move(strides));
}

Tensor movedim(Tensor& x, int64_t from, int64_t to) {
  from = axis_of(from, x.dim());
  Shape axes;
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    if (axis != from) axes.push_back(axis);
  }
  axes.insert(axes.begin() + axis_of(to, x.dim()), from);
  return permute(x, axes);
}

Tensor transpose(Tensor& x, int64_t a, int64_t b) {
  a = axis_of(a, x.dim());
  b = axis_of(b, x.dim());
  Shape sizes = x.shape(), strides = x.strides();
  std::swap(sizes[a], sizes[b]);
  std::swap(strides[a], strides[b]);
  return x.view(std::move(sizes), std::move(strides));
}

Tensor select(Tensor& x, int64_t axis, int64_t index) {
  axis = axis_of(axis, x.dim());
  const int64_t size = x.size(axis);
  GQ_CHECK(-size <= index && index < size, "index ", index, " is out of range for size ", size);
  Shape sizes = x.shape(), strides = x.strides();
  sizes.erase(sizes.begin() + axis);
  strides.erase(strides.begin() + axis);
  return x.view(std::move(sizes), std::move(strides),
                (index + (index < 0) * size) * x.stride(axis));
}

Tensor slice(Tensor& x, int64_t axis, int64_t start, int64_t end) {
  axis = axis_of(axis, x.dim());
  const int64_t size = x.size(axis);
  start = std::clamp<int64_t>(start < 0 ? start + size : start, 0, size);
  end = std::clamp<int64_t>(end < 0 ? end + size : end, start, size);
  return x.narrowed(axis, start, end - start);
}

Tensors split_with_sizes(Tensor& x, Shape& sizes, int64_t axis) {
  axis = axis_of(axis, x.dim());
  Tensors parts;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    if (size < 0 || size > x.size(axis) - start) break;
    parts.push_back(x.narrowed(axis, start, size));
    start += size;
  }
  GQ_CHECK(parts.size() == sizes.size() && start == x.size(axis), sizes, " does not add up to ",
           x.size(axis));
  return parts;
}

}  // namespace gq::steps
