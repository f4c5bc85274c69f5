#include <algorithm>

#include "arguments.h"
#include "ops.h"
#include "strided.h"

namespace gq::ops {
namespace {

// From (batch, length, heads * head_size) or (batch, heads, length, head_size).
Sequence read_sequence(Tensor& tensor, int64_t head_size, const char* name, bool is_query = false) {
  check_float(tensor, name);
  const bool has_heads =
      !is_query && tensor.dim() == 4 && tensor.size(1) > 0 && tensor.size(3) == head_size;
  GQ_CHECK(
      has_heads || (tensor.dim() == 3 && tensor.size(2) > 0 && tensor.size(2) % head_size == 0),
      name, " must have shape [batch, length, heads * ", head_size, "], not ", tensor.shape());
  make_rows_dense(tensor,
                  !is_query && element_of(tensor.dtype()) ? tensor.dtype() : DType::float32);
  return {tensor.data<void>(),
          tensor.size(-2),
          has_heads ? tensor.size(1) : tensor.size(2) / head_size,
          tensor.stride(0),
          has_heads ? tensor.stride(1) : head_size,
          tensor.stride(-2),
          *element_of(tensor.dtype())};
}

// It must broadcast to the scores of that many keys.
AttentionMask read_mask(Tensor& mask, const char* name, const Attention& problem, int64_t keys) {
  const bool is_boolean = mask.dtype() == DType::boolean;
  GQ_CHECK(is_boolean || is_float(mask.dtype()), name,
           " must have a boolean or floating-point dtype, not ", mask.dtype());
  const Shape full{problem.batch, problem.query.heads, problem.query.length, keys};
  bool fits = mask.dim() >= 1 && mask.dim() <= 4 && mask.size(-1) == full[3];
  for (int64_t back = 2; fits && back <= mask.dim(); ++back) {
    fits = mask.size(-back) == 1 || mask.size(-back) == full[4 - back];
  }
  GQ_CHECK(fits, name, " ", mask.shape(), " must broadcast to ", full, " and have its last size");
  make_rows_dense(mask, is_boolean ? DType::boolean : DType::float32);
  const auto stride = [&](int64_t back) {
    return back <= mask.dim() && mask.size(-back) != 1 ? mask.stride(-back) : 0;
  };
  return {is_boolean ? mask.data<uint8_t>() : nullptr, is_boolean ? nullptr : mask.data<float>(),
          stride(4), stride(3), stride(2)};
}

}  // namespace

Tensor attention(Tensor& query, Tensor& key, Tensor& value, OptionalTensor& mask, int64_t head_size,
                 double scale, bool causal, bool bfloat16, OptionalTensor& real, bool integers,
                 double cap, OptionalTensor& sinks) {
  GQ_CHECK(cap >= 0, "cap must not be negative");
  GQ_CHECK(head_size >= 1, "head_size must be positive, not ", head_size);
  const DType dtype = query.dtype();
  Attention problem{read_sequence(query, head_size, "query", true),
                    read_sequence(key, head_size, "key"),
                    read_sequence(value, head_size, "value"),
                    {},
                    query.size(0),
                    head_size,
                    float(scale),
                    bfloat16,
                    integers};
  GQ_CHECK(key.size(0) == problem.batch && value.size(0) == problem.batch &&
               problem.value.length == problem.key.length &&
               problem.value.heads == problem.key.heads &&
               problem.query.heads % problem.key.heads == 0,
           "key ", key.shape(), " and value ", value.shape(), " do not fit query ", query.shape());
  std::vector<Span> spans;
  if (real) {
    spans = read_spans(real);
    GQ_CHECK(problem.batch == 1 && problem.query.length == row_count(spans) &&
                 problem.key.length == row_count(spans),
             "query ", query.shape(), " and key ", key.shape(), " do not have the ",
             row_count(spans), " rows that real spans");
    problem.spans = spans.data();
    problem.batch = real.size(0);
    problem.query.length = problem.key.length = real.size(1);
  }
  problem.cap = float(cap);
  if (sinks) {
    check_float(sinks, "sinks");
    GQ_CHECK(sinks.dim() == 4, "sinks must have four axes, not shape ", sinks.shape());
    problem.sinks = read_mask(sinks, "sinks", problem, 1);
  }
  if (mask) problem.mask = read_mask(mask, "mask", problem, problem.key.length);
  problem.mask.causal = causal;
  Tensor output = Tensor::empty(query.shape(), DType::float32);
  if (problem.key.length == 0) {
    std::fill_n(output.data<float>(), output.numel(), 0.0f);
  } else {
    gq::attention(problem, output.data<float>());
  }
  return converted(std::move(output), dtype);
}
GQ_DEFINE_STEP_OP(attention)

}  // namespace gq::ops

namespace gq::steps {

Tensor scaled_dot_product_attention(Tensor& query, Tensor& key, Tensor& value, OptionalTensor& mask,
                                    bool causal, Number scale) {
  GQ_CHECK(std::min({query.dim(), key.dim(), value.dim()}) >= 2 && query.size(-1) == key.size(-1) &&
               key.size(-2) == value.size(-2) && !(mask && causal),
           "key ", key.shape(), " and value ", value.shape(), " do not fit query ", query.shape());
  const int64_t queries = query.size(-2), keys = key.size(-2), value_size = value.size(-1);
  const int64_t size = std::max(query.size(-1), value_size);
  const double factor =
      scale.is_real ? scale.real : 1 / std::sqrt(std::max<double>(query.size(-1), 1));
  Shape outer;
  for (const Shape& own : {query.shape(), key.shape(), value.shape()})
    outer = broadcast(outer, Shape(own.begin(), own.end() - 2));
  const auto with_ends = [&](int64_t rows, int64_t columns) {
    Shape shape = outer;
    shape.insert(shape.end(), {rows, columns});
    return shape;
  };
  Shape shape = with_ends(queries, value_size);
  if (!count_of(shape)) return Tensor::empty(shape, query.dtype());

  // The op takes one axis of the batch and one of the heads, and heads of one size.
  const int64_t heads = outer.empty() ? 1 : outer.back(), batch = count_of(outer) / heads;
  const auto by_head = [&](Tensor x, int64_t rows, int64_t columns) {
    Shape whole = with_ends(rows, columns), flat{batch, heads, rows, columns};
    x = expand(x, whole);
    return reshape(x, flat);
  };
  const auto widened = [&](Tensor& x) {
    Shape added{0, size - x.size(-1)};
    return by_head(added[1] ? pad(x, added, 0) : x, x.size(-2), size);
  };
  Tensor q = widened(query), k = widened(key), v = widened(value);
  Shape rows{batch, queries, heads * size}, split{batch, queries, heads, size};
  q = movedim(q, 1, 2);
  q = reshape(q, rows);
  OptionalTensor bias, none;
  if (mask) bias = by_head(mask, queries, keys);
  Tensor y = ops::attention(q, k, v, bias, size, factor, causal, false, none, false, 0, none);
  y = reshape(y, split);
  y = movedim(y, 1, 2).narrowed(3, 0, value_size);
  return reshape(y, shape);
}

}  // namespace gq::steps
