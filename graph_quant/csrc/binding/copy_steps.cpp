// The steps that move values: joining, padding and gathering.
#include <cmath>
#include <cstring>

#include "../drivers/row_blocks.h"
#include "step_calls.h"
#include "strided.h"

namespace gq::steps {
namespace {

// So that values whose channels are last stay so.
Tensor empty_in_order_of(const Tensor& x, const Shape& shape, DType dtype) {
  return Tensor::empty(shape, dtype, dense_strides(shape, x.axis_order()));
}

Tensor cat(Tensors& parts, int64_t axis) {
  GQ_CHECK(!parts.empty(), "it needs a tensor");
  DType dtype = parts[0].dtype();
  for (const Tensor& part : parts) dtype = promoted(dtype, part.dtype());
  // An empty vector joins tensors of any rank.
  const auto is_left_out = [](const Tensor& x) { return x.has_shape({0}); };
  parts.erase(std::remove_if(parts.begin(), parts.end(), is_left_out), parts.end());
  if (parts.empty()) return Tensor::empty({0}, dtype);

  axis = axis_of(axis, parts[0].dim());
  const Shape order = parts[0].axis_order();
  Shape shape = parts[0].shape();
  int64_t total = 0;
  bool have_one_order = true;
  for (const Tensor& part : parts) {
    if (part.dim() == parts[0].dim()) total += shape[axis] = part.size(axis);
    GQ_CHECK(part.shape() == shape, "the shapes ", parts[0].shape(), " and ", part.shape(),
             " do not join");
    have_one_order = have_one_order && part.axis_order() == order;
  }
  shape[axis] = total;
  const Tensor result =
      have_one_order ? empty_in_order_of(parts[0], shape, dtype) : Tensor::empty(shape, dtype);
  int64_t start = 0;
  for (const Tensor& part : parts) {
    result.narrowed(axis, start, part.size(axis)).copy_from(part);
    start += part.size(axis);
  }
  return result;
}

Tensor stack(Tensors& parts, int64_t axis) {
  for (Tensor& part : parts) {
    part = unsqueeze(part, axis);
    GQ_CHECK(part.shape() == parts[0].shape(), "the tensors have different shapes");
  }
  return cat(parts, axis);
}

Tensor roll(Tensor& x, int64_t shift, int64_t axis) {
  axis = axis_of(axis, x.dim());
  const int64_t size = x.size(axis), moved = size ? (shift % size + size) % size : 0;
  Tensors parts{x.narrowed(axis, size - moved, moved), x.narrowed(axis, 0, size - moved)};
  return cat(parts, axis);
}

Tensor flip(Tensor& x, Shape& axes) {
  Shape strides = x.strides();
  int64_t offset = 0;
  for (const int64_t given : axes) {
    const int64_t axis = axis_of(given, x.dim());
    offset += (x.size(axis) - 1) * strides[axis];
    strides[axis] = -strides[axis];
  }
  const Tensor result = empty_in_order_of(x, x.shape(), x.dtype());
  copy_values(x.view(x.shape(), strides, offset), result);
  return result;
}

Tensor repeat(Tensor& x, Shape& counts) {
  const int64_t added = int64_t(counts.size()) - x.dim();
  GQ_CHECK(added >= 0, counts, " does not fit shape ", x.shape());
  Shape shape, sizes, strides;
  for (int64_t axis = -added; axis < x.dim(); ++axis) {
    sizes.insert(sizes.end(), {counts[added + axis], axis < 0 ? 1 : x.size(axis)});
    strides.insert(strides.end(), {0, axis < 0 ? 0 : x.stride(axis)});
    shape.push_back(count_of({sizes.end() - 2, sizes.end()}));
  }
  return x.view(sizes, strides).copy_as(x.dtype()).view(shape, dense_strides(shape));
}

Tensor arange(Number start, Number end, Number step, OptionalDType dtype) {
  const double count = std::ceil((end.real - start.real) / step.real);
  GQ_CHECK(step.real != 0 && (end.real - start.real) / step.real >= 0 && count < 0x1p53,
           "no range goes from ", start.real, " to ", end.real, " in steps of ", step.real);
  const bool is_real = start.is_real || step.is_real;
  const Tensor values = Tensor::empty({int64_t(count)}, is_real ? DType::float64 : DType::int64);
  for (int64_t i = 0; i < values.numel(); ++i) {
    if (is_real) {
      values.data<double>()[i] = start.real + double(i) * step.real;
    } else {
      values.data<int64_t>()[i] = start.integer + uint64_t(i) * step.integer;
    }
  }
  return converted(values, dtype.value_or(DType::int64));
}

// Returns the indices as contiguous int64 values in that shape, once it has checked their range.
Tensor checked_indices(Tensor indices, Shape shape, int64_t size, bool may_be_negative) {
  GQ_CHECK(indices.dtype() == DType::int64 || indices.dtype() == DType::int32,
           "indices must have dtype int64 or int32, not ", indices.dtype());
  if (indices.shape() != shape) indices = expand(indices, shape);
  const int64_t *const values = indices.dense<int64_t>(), least = may_be_negative ? -size : 0;
  // Signs are compared, since the compiler can vectorize that.
  uint64_t signs = 0;
  for (int64_t i = 0, end = indices.numel(); i < end; ++i)
    signs |= (uint64_t(values[i]) - least) | (uint64_t(size) - 1 - values[i]);
  const auto is_outside = [&](int64_t value) { return value < least || value >= size; };
  GQ_CHECK(!(signs >> 63), "index ", *std::find_if(values, values + indices.numel(), is_outside),
           " is out of range for size ", size);
  return indices;
}

// Indexes one axis with each of the tensors, from `first` on.
Tensor index(Tensor& x, int64_t first, Tensors& indices, bool may_be_negative) {
  first = axis_of(first, x.dim());
  const int64_t end = first + indices.size();
  GQ_CHECK(end <= x.dim(), "shape ", x.shape(), " has too few axes");
  Shape picked;
  for (const Tensor& own : indices) picked = broadcast(picked, own.shape());
  // What each index picks is copied in one piece, and the axes before may have any strides.
  const Shape sizes = x.shape(), strides = x.strides();
  const auto from = [&](const Shape& all) { return Shape(all.begin() + end, all.end()); };
  if (!x.view(from(sizes), from(strides)).is_contiguous()) x.make_dense(x.dtype());
  std::vector<int64_t> offsets(count_of(picked), 0);
  for (int64_t axis = first; axis < end; ++axis) {
    const int64_t size = x.size(axis), step = x.stride(axis) * bytes_of(x.dtype());
    const Tensor own = checked_indices(indices[axis - first], picked, size, may_be_negative);
    const int64_t* value = own.data<int64_t>();
    for (int64_t& offset : offsets) offset += (*value + (*value < 0) * size) * step, ++value;
  }
  Shape shape = x.shape();
  shape.insert(shape.erase(shape.begin() + first, shape.begin() + end), picked.begin(),
               picked.end());
  const Tensor result = Tensor::empty(shape, x.dtype());
  if (!result.numel()) return result;

  const int64_t width = count_between(x, end, x.dim()), bytes = width * bytes_of(x.dtype());
  const int64_t count = offsets.size();
  Shape outer = sizes;
  std::fill(outer.begin() + first, outer.end(), 1);
  const Strided blocks(x, outer);
  for_rows(result.numel() / width, 1 + width / 2, [&](int64_t begin, int64_t stop) {
    char* to = result.data<char>() + begin * bytes;
    while (begin < stop) {
      const char* const block = blocks.at<char>(begin / count);
      for (int64_t i = begin % count; i < count && begin < stop; ++i, ++begin, to += bytes) {
        const char* const source = block + offsets[i];
        bytes == 4 ? void(std::memcpy(to, source, 4)) : copy_short(to, source, bytes);
      }
    }
  });
  return result;
}

template <class T>
void gather_values(const Tensor& x, int64_t axis, const Tensor& indices, const Tensor& result) {
  Shape strides = x.strides();
  const int64_t step = std::exchange(strides[axis], 0);
  const int64_t width = indices.size(-1), column_step = strides.back();
  const Shape rows = with_last(indices.shape(), 1);
  const Strided starts(x.view(rows, strides), rows);
  for_rows(indices.numel() / width, width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const T* const from = starts.at<T>(row);
      const int64_t* const picks = indices.data<int64_t>() + row * width;
      T* const to = result.data<T>() + row * width;
      for (int64_t i = 0; i < width; ++i)
        std::memcpy(to + i, from + picks[i] * step + i * column_step, sizeof(T));
    }
  });
}

// The indices of a gather or a scatter along that axis.
Tensor indices_along(const Tensor& x, int64_t axis, Tensor& given) {
  for (int64_t other = 0; other < x.dim(); ++other) {
    GQ_CHECK(given.dim() == x.dim() && (other == axis || given.size(other) <= x.size(other)),
             "indices of shape ", given.shape(), " do not fit shape ", x.shape());
  }
  return checked_indices(given, given.shape(), x.size(axis), false);
}

Tensor scatter(Tensor& x, int64_t axis, Tensor& given, Number value) {
  axis = axis_of(axis, x.dim());
  const Tensor result = x.copy_as(x.dtype());
  if (!given.numel()) return result;
  const Tensor indices = indices_along(x, axis, given);
  const Tensor filler = Expression::full({}, value, x.dtype()).evaluate();
  const int64_t bytes = bytes_of(x.dtype()), width = indices.size(-1);
  Shape strides = result.strides();
  const int64_t step = std::exchange(strides[axis], 0), column_step = strides.back();
  const Shape rows = with_last(indices.shape(), 1);
  const Strided starts(result.view(rows, strides), rows);
  for (int64_t row = 0; row < indices.numel() / width; ++row) {
    char* const to = starts.at<char>(row);
    const int64_t* const picks = indices.data<int64_t>() + row * width;
    for (int64_t i = 0; i < width; ++i)
      std::copy_n(filler.data<char>(), bytes, to + (picks[i] * step + i * column_step) * bytes);
  }
  return result;
}

Tensor gather(Tensor& x, int64_t axis, Tensor& given) {
  axis = axis_of(axis, x.dim());
  const Tensor indices = indices_along(x, axis, given);
  const Tensor result = Tensor::empty(indices.shape(), x.dtype());
  const int64_t bytes = bytes_of(x.dtype());
  const auto copy = bytes == 8   ? gather_values<uint64_t>
                    : bytes == 4 ? gather_values<uint32_t>
                    : bytes == 2 ? gather_values<uint16_t>
                                 : gather_values<uint8_t>;
  if (result.numel()) copy(x, axis, indices, result);
  return result;
}

}  // namespace

// The sizes are pairs, from the last axis on.
Tensor pad(Tensor& x, Shape& sizes, Number value) {
  const int64_t axes = sizes.size() / 2;
  GQ_CHECK(sizes.size() % 2 == 0 && axes <= x.dim(), sizes, " does not fit shape ", x.shape());
  Shape shape = x.shape();
  Tensor kept = x;
  for (int64_t i = 0, axis = x.dim() - 1; i < axes; ++i, --axis) {
    const int64_t before = sizes[2 * i], after = sizes[2 * i + 1];
    const auto is_usable = [](int64_t size) { return size >= -INT32_MAX && size <= INT32_MAX; };
    GQ_CHECK(is_usable(before) && is_usable(after), sizes, " is out of range");
    // A negative size cuts.
    const int64_t start = std::max<int64_t>(-before, 0);
    const int64_t length = shape[axis] - start + std::min<int64_t>(after, 0);
    GQ_CHECK(length >= 0, sizes, " cuts more than there is of shape ", x.shape());
    kept = kept.narrowed(axis, start, length);
    shape[axis] += before + after;
  }
  const Tensor result = empty_in_order_of(x, shape, x.dtype());
  const Tensor filler = Expression::full({}, value, x.dtype()).evaluate();
  Tensor inside = result;
  for (int64_t i = 0, axis = x.dim() - 1; i < axes; ++i, --axis) {
    const int64_t start = std::max<int64_t>(sizes[2 * i], 0), end = start + kept.size(axis);
    copy_values(filler, inside.narrowed(axis, 0, start));
    copy_values(filler, inside.narrowed(axis, end, shape[axis] - end));
    inside = inside.narrowed(axis, start, end - start);
  }
  inside.copy_from(kept);
  return result;
}

}  // namespace gq::steps

namespace gq {

StepKinds copy_steps() {
  return {GQ_STEP(arange), GQ_STEP(cat),    GQ_STEP(flip), GQ_STEP(gather),  GQ_STEP(index),
          GQ_STEP(pad),    GQ_STEP(repeat), GQ_STEP(roll), GQ_STEP(scatter), GQ_STEP(stack)};
}

}  // namespace gq
