// Steps that only the programs of `decode` need.
#include <cmath>
#include <numeric>

#include "../drivers/dispatch.h"
#include "../drivers/runtime.h"
#include "arguments.h"
#include "batch.h"
#include "steps.h"

namespace gq::steps {
namespace {

// Its rows must divide into stretches of `count` values. Returns how many each has.
int64_t read_stretches(Tensor& x, int64_t count) {
  GQ_CHECK(x.dtype() == DType::float32 && x.dim() == 3 && x.size(1) == 1 && count >= 1 &&
               count <= x.size(2) && x.size(2) % count == 0,
           "it takes float32 rows in stretches of ", count, " values, not ", x.shape());
  x.make_dense(DType::float32);
  return x.size(2) / count;
}

int64_t read_index(float value, int64_t count) {
  GQ_CHECK(value >= 0 && value < float(count), "index ", value, " is out of range");
  return int64_t(value);
}

Tensor new_rows(const Tensor& like, int64_t width) {
  return Tensor::empty({like.size(0), 1, width}, DType::float32);
}

template <class Function>
Tensor map_values(Tensor& x, Function function) {
  read_stretches(x, 1);
  Tensor result = new_rows(x, x.size(2));
  for_rows(x.numel(), 8, [&](int64_t begin, int64_t end) {
    const float* const values = x.data<float>();
    std::transform(values + begin, values + end, result.data<float>() + begin, function);
  });
  return result;
}

float* memory_of(const Batch& batch, int64_t row, int64_t offset, int64_t count) {
  const Tensor& memory = *batch.memories[row];
  GQ_CHECK(offset >= 0 && count >= 1 && count <= memory.numel() && offset <= memory.numel() - count,
           "a memory of ", memory.numel(), " values is too small");
  return memory.data<float>() + offset;
}

void copy_floats(const float* from, int64_t count, float* to) {
  for_rows(count, 1,
           [&](int64_t begin, int64_t end) { std::copy(from + begin, from + end, to + begin); });
}

const int64_t* read_indices(const Tensor& x, int64_t axis, Tensor& indices) {
  GQ_CHECK(indices.dtype() == DType::int64 && indices.dim() == 1, "it takes an int64 vector");
  const int64_t* const values = indices.dense<int64_t>();
  for (int64_t i = 0; i < indices.numel(); ++i) {
    GQ_CHECK(values[i] >= 0 && values[i] < x.size(axis), "index ", values[i], " is out of range");
  }
  return values;
}

}  // namespace

Tensor take_rows(Tensor& x, Tensor& indices) {
  GQ_CHECK(x.dim(), "it takes rows");
  x.make_dense(x.dtype());
  const int64_t* const rows = read_indices(x, 0, indices);
  Shape shape = x.shape();
  shape[0] = indices.numel();
  Tensor result = Tensor::empty(shape, x.dtype());
  const int64_t bytes = x.numel() / std::max<int64_t>(x.size(0), 1) * bytes_of(x.dtype());
  for (int64_t i = 0; i < indices.numel(); ++i) {
    std::copy_n(x.data<char>() + rows[i] * bytes, bytes, result.data<char>() + i * bytes);
  }
  return result;
}

Tensor take_columns(Tensor& x, Tensor& indices) {
  GQ_CHECK(x.dtype() == DType::float32 && x.dim() == 3 && x.size(1) == 1, "it takes float32 rows");
  make_rows_dense(x, DType::float32);
  const int64_t *const columns = read_indices(x, 2, indices), width = indices.numel();
  Tensor result = Tensor::empty({x.size(0), 1, width}, DType::float32);
  for_rows(x.size(0), width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* const from = x.data<float>() + row * x.stride(0);
      float* const to = result.data<float>() + row * width;
      for (int64_t i = 0; i < width; ++i) to[i] = from[columns[i]];
    }
  });
  return result;
}

Tensor apply(Tensor& x, std::string& name) {
  if (name == "exp") return map_values(x, [](float v) { return std::exp(v); });
  if (name == "log") return map_values(x, [](float v) { return std::log(v); });
  if (name == "sqrt") return map_values(x, [](float v) { return std::sqrt(v); });
  if (name == "rsqrt") return map_values(x, [](float v) { return 1 / std::sqrt(v); });
  if (name == "reciprocal") return map_values(x, [](float v) { return 1 / v; });
  if (name == "is_zero") return map_values(x, [](float v) { return float(v == 0); });
  GQ_CHECK(name == "softplus", "unknown function '", name, "'");
  return map_values(x, [](float v) { return v > 20 ? v : std::log1p(std::exp(v)); });
}

Tensor fill(Tensor& x, OptionalTensor& mask, double value) {
  read_stretches(x, 1);
  GQ_CHECK(!mask || mask.shape() == x.shape(), "the mask has another shape");
  const float* const is_filled = mask.dense<float>();
  Tensor result = new_rows(x, x.size(2));
  for (int64_t i = 0; i < x.numel(); ++i) {
    result.data<float>()[i] = !is_filled || is_filled[i] ? float(value) : x.data<float>()[i];
  }
  return result;
}

Tensor reduce(Tensor& x, int64_t count, int64_t inner, std::string& name) {
  GQ_CHECK(name == "sum" || name == "max", "unknown reduction '", name, "'");
  const int64_t width = read_stretches(x, count);
  GQ_CHECK(inner >= 1 && width % inner == 0, "the program is damaged");
  Tensor result = new_rows(x, width);
  const bool takes_largest = name == "max";
  for_rows(result.numel() / inner, count * inner / 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const float* const values = x.data<float>() + i * count * inner;
      float* const to = result.data<float>() + i * inner;
      if (inner == 1 && !takes_largest) {
        *to = path().sum(values, count);
      } else {
        // The reduced values are the positions of a window, and those side by side its channels.
        path().pool({values, 1, count, 0, inner, takes_largest, 1}, to);
      }
    }
  });
  return result;
}

Tensor top_k(Tensor& x, int64_t count, int64_t k) {
  const int64_t stretches = read_stretches(x, count);
  GQ_CHECK(k >= 1 && k <= count, "k is out of range");
  Tensor result = new_rows(x, stretches * k);
  std::vector<int64_t> order(count);
  for (int64_t i = 0; i < x.size(0) * stretches; ++i) {
    const float* const values = x.data<float>() + i * count;
    // As in torch, NaN is the largest. Of equal values, the first wins.
    const auto rank = [&](int64_t at) {
      return std::tuple(std::isnan(values[at]), std::isnan(values[at]) ? 0 : values[at], -at);
    };
    std::iota(order.begin(), order.end(), 0);
    std::partial_sort(order.begin(), order.begin() + k, order.end(),
                      [&](int64_t a, int64_t b) { return rank(a) > rank(b); });
    std::copy_n(order.begin(), k, result.data<float>() + i * k);
  }
  return result;
}

Tensor pick(Tensor& x, int64_t count, Tensor& indices) {
  const int64_t k = read_stretches(indices, read_stretches(x, count));
  GQ_CHECK(indices.size(0) == x.size(0), "the indices have other rows");
  Tensor result = new_rows(x, indices.size(2));
  for (int64_t i = 0; i < indices.numel(); ++i) {
    const int64_t index = read_index(indices.data<float>()[i], count);
    result.data<float>()[i] = x.data<float>()[i / k * count + index];
  }
  return result;
}

Tensor mark(Tensor& indices, int64_t k, int64_t count) {
  const int64_t stretches = read_stretches(indices, k);
  GQ_CHECK(count >= 1 && count <= 1 << 24, "count is out of range");
  Tensor result = new_rows(indices, stretches * count);
  std::fill_n(result.data<float>(), result.numel(), 0.0f);
  for (int64_t i = 0; i < indices.numel(); ++i) {
    result.data<float>()[i / k * count + read_index(indices.data<float>()[i], count)] = 1;
  }
  return result;
}

Tensor read_memory(const Batch*& batch, int64_t offset, int64_t count) {
  GQ_CHECK(batch, "only decode has this step");
  const int64_t rows = batch->memories.size();
  memory_of(*batch, 0, offset, count);
  Tensor result = Tensor::empty({rows, 1, count}, DType::float32);
  for (int64_t row = 0; row < rows; ++row) {
    copy_floats(memory_of(*batch, row, offset, count), count, result.data<float>() + row * count);
  }
  return result;
}

Tensor write_memory(const Batch*& batch, Tensor& x, int64_t offset) {
  const int64_t count = read_stretches(x, 1);
  GQ_CHECK(batch && x.size(0) == int64_t(batch->memories.size()), "the program is damaged");
  for (int64_t row = 0; row < x.size(0); ++row) {
    copy_floats(x.data<float>() + row * count, count, memory_of(*batch, row, offset, count));
  }
  return x;
}

}  // namespace gq::steps
