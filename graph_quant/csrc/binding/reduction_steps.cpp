// The steps that work along axes: reductions, softmax, running sums and the largest values.
// A row's result has the same bits whatever the other rows are.
#include <cmath>
#include <limits>
#include <numeric>

#include "../drivers/dispatch.h"
#include "../drivers/runtime.h"
#include "step_calls.h"

namespace gq::steps {
namespace {

// Contiguous values as (outer, count, inner), of which the middle axis is reduced. They are
// float32, float64 or int64. No axes means all of them.
struct Folded {
  // With `is_any_order`, the reduced values may come in the order that they have in memory.
  Folded(Tensor x, Shape axes, bool keeps_axes, bool is_any_order = true) {
    std::vector<bool> is_reduced(x.dim(), axes.empty());
    for (const int64_t axis : axes) {
      const int64_t own = axis_of(axis, std::max<int64_t>(x.dim(), 1));
      if (x.dim()) is_reduced[own] = true;
    }
    for (int64_t axis = 0; axis < x.dim(); ++axis) {
      if (keeps_axes || !is_reduced[axis])
        result_shape.push_back(is_reduced[axis] ? 1 : x.size(axis));
    }
    if (is_any_order) follow_memory(x, is_reduced);
    Shape kept, reduced;
    for (int64_t axis = 0; axis < x.dim(); ++axis)
      (is_reduced[axis] ? reduced : kept).push_back(axis);
    int64_t first = reduced.empty() ? 0 : reduced[0];
    if (!reduced.empty() && reduced.back() - first >= int64_t(reduced.size())) {
      first = kept.size();
      kept.insert(kept.end(), reduced.begin(), reduced.end());
      x = permute(x, kept);
    }
    const int64_t end = first + reduced.size();
    outer = count_between(x, 0, first);
    count = count_between(x, first, end);
    inner = count_between(x, end, x.dim());
    const DType real = x.dtype() == DType::float64 ? DType::float64 : DType::float32;
    values = converted(x, is_float(x.dtype()) ? real : DType::int64);
  }

  // Orders the axes as they lie in memory, which spares a copy, unless the result would change.
  static void follow_memory(Tensor& x, std::vector<bool>& is_reduced) {
    Shape order = x.axis_order(), kept;
    std::vector<bool> in_order;
    for (const int64_t axis : order) {
      in_order.push_back(is_reduced[axis]);
      if (!is_reduced[axis]) kept.push_back(axis);
    }
    if (order.empty() || !std::is_sorted(kept.begin(), kept.end())) return;
    x = permute(x, order);
    is_reduced = in_order;
  }

  // Calls `visit` with a pointer to the values.
  template <class Visit>
  void with_values(Visit visit) const {
    if (values.dtype() == DType::float32) return visit(values.data<const float>());
    if (values.dtype() == DType::float64) return visit(values.data<const double>());
    visit(values.data<const int64_t>());
  }

  // Calls `visit(block, column, columns)` for some neighbouring columns of each outer block.
  template <class Visit>
  void for_columns(Visit visit) const {
    const int64_t strips = ceil_div(inner, kMostColumns);
    const int64_t work = 8 + count * std::min(inner, kMostColumns) / 2;
    for_rows(outer * strips, work, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t column = strips == 1 ? 0 : task % strips * kMostColumns;
        visit(strips == 1 ? task : task / strips, column, std::min(kMostColumns, inner - column));
      }
    });
  }

  static constexpr int64_t kMostColumns = 256;
  Tensor values;
  int64_t outer, count, inner;
  Shape result_shape;
};

template <class T>
using ValueAt = std::remove_const_t<std::remove_pointer_t<T>>;

// Sums of integers wrap around, and long sums of floats need more bits.
template <class T>
using Total = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;

float sum_of_floats(const float* values, int64_t count) {
  constexpr int64_t kBlock = 4096;
  double total = 0;
  for (int64_t at = 0; at < count; at += kBlock)
    total += path().sum(values + at, std::min(kBlock, count - at));
  return float(total);
}

template <class T>
void sum_columns(const T* rows, int64_t count, int64_t stride, int64_t columns, T* sums) {
  // Short stretches are added in the values' own type, which is quicker.
  constexpr int64_t kStretch = 64;
  using Partial = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  Total<T> totals[Folded::kMostColumns];
  Partial partials[Folded::kMostColumns];
  std::fill_n(totals, columns, 0);
  for (int64_t first = 0; first < count; first += kStretch) {
    std::fill_n(partials, columns, 0);
    for (int64_t row = first; row < std::min(count, first + kStretch); ++row) {
      for (int64_t i = 0; i < columns; ++i) partials[i] += rows[row * stride + i];
    }
    for (int64_t i = 0; i < columns; ++i) totals[i] += partials[i];
  }
  std::copy_n(totals, columns, sums);
}

// In the folded dtype.
Tensor sums_of(const Folded& x) {
  const Tensor result = Tensor::empty(x.result_shape, x.values.dtype());
  x.with_values([&](auto* values) {
    using T = ValueAt<decltype(values)>;
    x.for_columns([&](int64_t block, int64_t column, int64_t columns) {
      const T* const rows = values + block * x.count * x.inner + column;
      T* const sums = result.data<T>() + block * x.inner + column;
      if constexpr (std::is_same_v<T, float>) {
        if (x.inner == 1) return void(*sums = sum_of_floats(rows, x.count));
      }
      sum_columns(rows, x.count, x.inner, columns, sums);
    });
  });
  return result;
}

DType sum_dtype(const Tensor& x) { return is_float(x.dtype()) ? x.dtype() : DType::int64; }

Tensor sum(Tensor& x, Shape& axes, bool keeps_axes) {
  return converted(sums_of({x, axes, keeps_axes}), sum_dtype(x));
}

void check_real(const Tensor& x) { GQ_CHECK(is_float(x.dtype()), "it does not take ", x.dtype()); }

Tensor mean(Tensor& x, Shape& axes, bool keeps_axes) {
  check_real(x);
  const Folded folded(x, axes, keeps_axes);
  return div(sums_of(folded), Number(folded.count)).cast(x.dtype()).evaluate();
}

Tensor widened(Tensor& x) {
  check_real(x);
  return Expression(x).cast(promoted(x.dtype(), DType::float32)).evaluate();
}

Tensor var(Tensor& x, Shape& axes, bool keeps_axes, double correction) {
  Tensor wide = widened(x);
  const Tensor centred = sub(wide, mean(wide, axes, true)).evaluate();
  const Folded squares(mul(centred, centred).evaluate(), axes, keeps_axes);
  const double freedom = std::max(0.0, double(squares.count) - correction);
  return div(sums_of(squares), Number(freedom)).cast(x.dtype()).evaluate();
}

// NaN comes before any number, from either end.
template <bool Largest, class T>
bool comes_before(T a, T b) {
  return (b == b) & ((Largest ? a > b : a < b) | (a != a));
}

void check_not_empty(const Folded& x) { GQ_CHECK(x.count > 0, "the reduced axes are empty"); }

template <bool Largest>
Tensor extreme(Tensor& given, Shape& axes, bool keeps_axes) {
  const Folded x(given, axes, keeps_axes);
  check_not_empty(x);
  if (!Largest && x.inner == 1 && element_of(given.dtype())) {
    // Only the largest value of a row has a kernel.
    Tensor negated = mul(given, Number(-1)).evaluate();
    return mul(extreme<true>(negated, axes, keeps_axes), Number(-1)).evaluate();
  }
  const Tensor result = Tensor::empty(x.result_shape, x.values.dtype());
  x.with_values([&](auto* values) {
    using T = ValueAt<decltype(values)>;
    x.for_columns([&](int64_t block, int64_t column, int64_t columns) {
      const T* row = values + block * x.count * x.inner + column;
      T* __restrict const best = result.data<T>() + block * x.inner + column;
      if constexpr (Largest && std::is_same_v<T, float>) {
        if (x.inner == 1) return void(*best = path().highest_score(row, x.count));
      }
      if (x.inner == 1)
        return void(*best = *std::min_element(row, row + x.count, comes_before<Largest, T>));
      std::copy_n(row, columns, best);
      for (int64_t left = x.count; --left > 0;) {
        row += x.inner;
        for (int64_t i = 0; i < columns; ++i)
          best[i] = comes_before<Largest>(row[i], best[i]) ? row[i] : best[i];
      }
    });
  });
  return converted(result, given.dtype());
}

// Of equal values, the first wins.
template <bool Largest>
Tensor index_of_extreme(Tensor& given, Shape& axes, bool keeps_axes) {
  const Folded x(given, axes, keeps_axes, false);
  check_not_empty(x);
  const Tensor result = Tensor::empty(x.result_shape, DType::int64);
  x.with_values([&](auto* values) {
    x.for_columns([&](int64_t block, int64_t first, int64_t columns) {
      for (int64_t column = first; column < first + columns; ++column) {
        const auto* const own = values + block * x.count * x.inner + column;
        int64_t best = 0;
        auto best_value = *own;
        for (int64_t i = 1; i < x.count; ++i) {
          if (comes_before<Largest>(own[i * x.inner], best_value))
            best_value = own[(best = i) * x.inner];
        }
        result.data<int64_t>()[block * x.inner + column] = best;
      }
    });
  });
  return result;
}

Tensor cumsum(Tensor& given, int64_t axis) {
  const Folded x(given, {axis}, true, false);
  const Tensor result = Tensor::empty(given.shape(), x.values.dtype());
  x.with_values([&](auto* values) {
    using T = ValueAt<decltype(values)>;
    x.for_columns([&](int64_t block, int64_t column, int64_t columns) {
      Total<T> totals[Folded::kMostColumns];
      if (x.inner == 1) {
        const T* const row = values + block * x.count;
        std::inclusive_scan(row, row + x.count, result.data<T>() + block * x.count,
                            std::plus<Total<T>>(), Total<T>{});
        return;
      }
      std::fill_n(totals, columns, 0);
      for (int64_t row = 0; row < x.count; ++row) {
        const int64_t at = (block * x.count + row) * x.inner + column;
        for (int64_t i = 0; i < columns; ++i)
          result.data<T>()[at + i] = T(totals[i] += values[at + i]);
      }
    });
  });
  return converted(result, sum_dtype(given));
}

// Returns the values less their largest, and the powers of those.
std::pair<Tensor, Tensor> shifted_and_powers(Tensor& x, Shape& axes) {
  Tensor wide = widened(x);
  const Tensor shifted = sub(wide, extreme<true>(wide, axes, true)).evaluate();
  return {shifted, exp(shifted).evaluate()};
}

Tensor log_softmax(Tensor& x, int64_t axis) {
  if (!x.numel()) return x.copy_as(x.dtype());
  Shape axes{axis};
  auto [shifted, powers] = shifted_and_powers(x, axes);
  return converted(sub(shifted, log(sum(powers, axes, true))).evaluate(), x.dtype());
}

Tensor softmax(Tensor& x, int64_t axis) {
  if (!x.numel()) return x.copy_as(x.dtype());
  // The kernel goes a row at a time, which costs a short row more than its values do.
  constexpr int64_t kLeastRow = 8;
  const bool is_last = x.dim() && axis_of(axis, x.dim()) == x.dim() - 1;
  if (!is_last || !element_of(x.dtype()) || x.size(-1) < kLeastRow) {
    Shape axes{axis};
    Tensor powers = shifted_and_powers(x, axes).second;
    return converted(div(powers, sum(powers, axes, true)).evaluate(), x.dtype());
  }
  const DType dtype = x.dtype();
  const int64_t width = x.size(-1);
  const float* const scores = x.dense<float>();
  const Tensor result = Tensor::empty(x.shape(), DType::float32);
  const Path& kernels = path();
  for_rows(x.numel() / width, 16 + 2 * width, [&](int64_t begin, int64_t end) {
    thread_local Scratch<float> scratch;
    float* const shifted = scratch.reserve(width);
    for (int64_t at = begin * width; at < end * width; at += width) {
      float* const row = result.data<float>() + at;
      const float highest = kernels.highest_score(scores + at, width);
      // Attention's own kernel cuts small powers to zero, whose logarithms would then be infinite.
      for (int64_t i = 0; i < width; ++i) shifted[i] = scores[at + i] - highest;
      kernels.map_tile(Function::exp, Lane::float32, {{shifted, shifted, shifted}, width, row});
      kernels.scale_and_add(row, width, 1 / sum_of_floats(row, width), nullptr, row);
    }
  });
  return converted(result, dtype);
}

// The indices of the `k` largest or smallest values, in their order. NaN is the largest, and of
// equal values the first wins.
Tensor top_indices(Tensor& given, int64_t k, int64_t axis, bool largest) {
  const Tensor rows = movedim(given, axis, -1);
  const Folded x(rows, {-1}, true, false);
  GQ_CHECK(k >= 0 && k <= x.count, "k is out of range");
  Tensor result = Tensor::empty(with_last(rows.shape(), k), DType::int64);
  x.with_values([&](auto* values) {
    x.for_columns([&](int64_t block, int64_t, int64_t) {
      thread_local Scratch<int64_t> scratch;
      const auto* const row = values + block * x.count;
      const auto is_ahead = [&](int64_t a, int64_t b) {
        if (comes_before<true>(row[a], row[b])) return largest;
        return comes_before<true>(row[b], row[a]) ? !largest : a < b;
      };
      int64_t* const order = scratch.reserve(x.count);
      std::iota(order, order + x.count, 0);
      k == x.count ? std::sort(order, order + k, is_ahead)
                   : std::partial_sort(order, order + k, order + x.count, is_ahead);
      std::copy_n(order, k, result.data<int64_t>() + block * k);
    });
  });
  return movedim(result, -1, axis).make_dense(DType::int64);
}

}  // namespace
}  // namespace gq::steps

namespace gq {

StepKinds reduction_steps() {
  using namespace steps;
  return {
      GQ_STEP(cumsum),
      GQ_STEP(log_softmax),
      GQ_STEP(mean),
      GQ_STEP(softmax),
      GQ_STEP(sum),
      GQ_STEP(top_indices),
      GQ_STEP(var),
      kind_of<extreme<true>>("amax"),
      kind_of<extreme<false>>("amin"),
      kind_of<index_of_extreme<true>>("argmax"),
      kind_of<index_of_extreme<false>>("argmin"),
  };
}

}  // namespace gq
