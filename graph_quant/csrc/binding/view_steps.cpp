#include <algorithm>

#include "step_calls.h"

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

int64_t count_between(const Tensor& x, int64_t first, int64_t end) {
  int64_t count = 1;
  for (int64_t axis = first; axis < end; ++axis) count *= x.size(axis);
  return count;
}

Tensor contiguous(Tensor& x) { return x.make_dense(x.dtype()); }

Tensor reshape(Tensor& x, Shape& sizes) {
  complete(sizes, x.numel());
  Shape strides(sizes.size());
  if (x.numel() && find_strides(x, sizes, strides))
    return x.view(std::move(sizes), std::move(strides));
  return contiguous(x).view(sizes, dense_strides(sizes));
}

Tensor flatten(Tensor& x, int64_t first, int64_t last) {
  if (!x.dim()) return unsqueeze(x, 0);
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

// Drops those of the axes that have one value.
Tensor squeeze(Tensor& x, Shape& axes) {
  for (int64_t& axis : axes) axis = axis_of(axis, std::max<int64_t>(x.dim(), 1));
  Shape sizes, strides;
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    if (x.size(axis) == 1 && std::count(axes.begin(), axes.end(), axis)) continue;
    sizes.push_back(x.size(axis));
    strides.push_back(x.stride(axis));
  }
  return x.view(std::move(sizes), std::move(strides));
}

Tensor expand(Tensor& x, Shape& sizes) {
  const int64_t added = int64_t(sizes.size()) - x.dim();
  GQ_CHECK(added >= 0, "shape ", x.shape(), " does not expand to ", sizes);
  Shape strides(sizes.size(), 0);
  for (int64_t axis = 0; axis < x.dim(); ++axis) {
    int64_t& size = sizes[added + axis];
    if (size == -1) size = x.size(axis);
    GQ_CHECK(size == x.size(axis) || x.size(axis) == 1, "shape ", x.shape(), " does not expand to ",
             sizes);
    if (size == x.size(axis)) strides[added + axis] = x.stride(axis);
  }
  return x.view(sizes, std::move(strides));
}

Tensor expand_as(Tensor& x, Tensor& other) {
  Shape sizes = other.shape();
  return expand(x, sizes);
}

Tensor reshape_as(Tensor& x, Tensor& other) {
  Shape sizes = other.shape();
  return reshape(x, sizes);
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

// A step of 0 means 1.
Tensor slice(Tensor& x, int64_t axis, int64_t start, int64_t end, int64_t step) {
  axis = axis_of(axis, x.dim());
  const int64_t size = x.size(axis);
  start = std::clamp<int64_t>(start < 0 ? start + size : start, 0, size);
  end = std::clamp<int64_t>(end < 0 ? end + size : end, start, size);
  GQ_CHECK(step >= 0, "the step must be positive");
  if (step <= 1 || end - start <= 1) return x.narrowed(axis, start, end - start);
  Shape sizes = x.shape(), strides = x.strides();
  sizes[axis] = (end - start - 1) / step + 1;
  strides[axis] *= std::min(step, size);
  return x.view(std::move(sizes), std::move(strides), start * x.stride(axis));
}

Tensor narrow(Tensor& x, int64_t axis, int64_t start, int64_t length) {
  axis = axis_of(axis, x.dim());
  const int64_t size = x.size(axis), first = start < 0 ? start + size : start;
  GQ_CHECK(first >= 0 && length >= 0 && length <= size - first, length, " values from ", start,
           " are out of range for size ", size);
  return x.narrowed(axis, first, length);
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

namespace gq {

StepKinds view_steps() {
  return {
      GQ_VIEW_STEP(contiguous), GQ_VIEW_STEP(expand),    GQ_VIEW_STEP(expand_as),
      GQ_VIEW_STEP(flatten),    GQ_VIEW_STEP(movedim),   GQ_VIEW_STEP(narrow),
      GQ_VIEW_STEP(permute),    GQ_VIEW_STEP(reshape),   GQ_VIEW_STEP(reshape_as),
      GQ_VIEW_STEP(select),     GQ_VIEW_STEP(slice),     GQ_VIEW_STEP(split_with_sizes),
      GQ_VIEW_STEP(squeeze),    GQ_VIEW_STEP(transpose), GQ_VIEW_STEP(unflatten),
      GQ_VIEW_STEP(unsqueeze),
  };
}

}  // namespace gq
