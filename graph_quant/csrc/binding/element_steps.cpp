// The element-wise steps. They broadcast, and promote dtypes, as torch does.
#include "output_stage.h"
#include "step_calls.h"

namespace gq::steps {
namespace {

using F = Function;

// The dtypes that a function computes in.
enum class Takes { any, numbers, reals, bits };

DType operand_dtype(DType dtype, Takes takes) {
  if (takes == Takes::reals) return is_float(dtype) ? dtype : DType::float32;
  const bool fits =
      takes == Takes::bits ? !is_float(dtype) : takes == Takes::any || dtype != DType::boolean;
  GQ_CHECK(fits, "it does not take ", dtype);
  return dtype;
}

template <Function Which, Takes takes>
Expression unary(Expression x) {
  const DType dtype = operand_dtype(promoted({&x}), takes);
  return Expression::apply(Which, dtype, {&x.cast(dtype)});
}

template <Function Which, Takes takes>
Expression binary(Expression a, Expression b) {
  const DType dtype = operand_dtype(promoted({&a, &b}), takes);
  // ATen multiplies 16-bit floats by a lone number without rounding that first.
  const bool is_scaling = Which == F::mul || Which == F::div;
  const DType second =
      is_scaling && b.shape().empty() && element_of(dtype) ? DType::float32 : dtype;
  return Expression::apply(Which, dtype, {&a.cast(dtype), &b.cast(second)});
}

template <Function Which>
Expression comparison(Expression a, Expression b) {
  const DType dtype = promoted({&a, &b});
  return Expression::apply(Which, DType::boolean, {&a.cast(dtype), &b.cast(dtype)});
}

template <Function Which>
Expression rounding(Expression x) {
  return is_float(x.dtype()) ? unary<Which, Takes::reals>(std::move(x)) : std::move(x.copy());
}

Expression where(Expression condition, Expression a, Expression b) {
  const DType dtype = promoted({&a, &b});
  return Expression::apply(F::where, dtype,
                           {&condition.cast(DType::boolean), &a.cast(dtype), &b.cast(dtype)});
}

Expression bitwise_not(Expression x) {
  const DType dtype = x.dtype();
  return binary<F::bitwise_xor, Takes::bits>(std::move(x), Expression::full({}, -1, dtype));
}

Expression to(Expression x, OptionalDType dtype) {
  return std::move(x.cast(dtype.value_or(x.dtype())));
}

Expression clone(Expression x) { return std::move(x.copy()); }

Expression full(Shape& sizes, Number value, OptionalDType dtype) {
  return Expression::full(sizes, value, dtype.value_or(DType::float32));
}

Expression full_like(Tensor& x, Number value, OptionalDType dtype) {
  return Expression::full(x.shape(), value, dtype.value_or(x.dtype()));
}

// `norm` is as for a linear, and `axis` has the channels.
Expression batch_norm(Expression x, TensorList& norm, double eps, int64_t axis) {
  const int64_t rank = x.shape().size();
  Shape sizes(rank - axis_of(axis, rank), 1);
  sizes[0] = x.shape()[axis_of(axis, rank)];
  const float *no_scale = nullptr, *no_bias = nullptr;
  const Tensor terms = fold_norm(norm, eps, sizes[0], no_scale, no_bias);
  const Tensor factor = terms.view(sizes, dense_strides(sizes)),
               offset = terms.view(sizes, dense_strides(sizes), sizes[0]);
  const DType dtype = x.dtype();
  return std::move(add(mul(std::move(x), factor), offset).cast(dtype));
}

bool are_flags(const Expression& a, const Expression& b) {
  return a.dtype() == DType::boolean && b.dtype() == DType::boolean;
}

}  // namespace

Expression add(Expression a, Expression b) {
  const auto sum =
      are_flags(a, b) ? binary<F::bitwise_or, Takes::bits> : binary<F::add, Takes::numbers>;
  return sum(std::move(a), std::move(b));
}

Expression mul(Expression a, Expression b) {
  const auto product =
      are_flags(a, b) ? binary<F::bitwise_and, Takes::bits> : binary<F::mul, Takes::numbers>;
  return product(std::move(a), std::move(b));
}

Expression sub(Expression a, Expression b) {
  return binary<F::sub, Takes::numbers>(std::move(a), std::move(b));
}

Expression div(Expression a, Expression b) {
  return binary<F::div, Takes::reals>(std::move(a), std::move(b));
}

Expression exp(Expression x) { return unary<F::exp, Takes::reals>(std::move(x)); }
Expression log(Expression x) { return unary<F::log, Takes::reals>(std::move(x)); }

Expression activate(Expression x, const std::string& name) {
  const Output stage = read_activation(name, 0);
  GQ_CHECK(!stage.gated && !stage.activates_last, "unknown activation '", name, "'");
  const DType dtype = operand_dtype(x.dtype(), Takes::reals);
  return std::move(x.activate(stage.activation, stage.slope).cast(dtype));
}

}  // namespace gq::steps

namespace gq {

StepKinds element_steps() {
  using namespace steps;
#define GQ_UNARY(name, takes) kind_of<unary<F::name, Takes::takes>>(#name)
#define GQ_BINARY(name, takes) kind_of<binary<F::name, Takes::takes>>(#name)
#define GQ_WITH(form, name) kind_of<form<F::name>>(#name)
  return {
      GQ_STEP(add),
      GQ_STEP(sub),
      GQ_STEP(mul),
      GQ_STEP(div),
      GQ_STEP(exp),
      GQ_STEP(log),
      GQ_STEP(activate),
      GQ_STEP(batch_norm),
      GQ_STEP(bitwise_not),
      GQ_STEP(clone),
      GQ_STEP(full),
      GQ_STEP(full_like),
      GQ_STEP(where),
      GQ_VIEW_STEP(to),
      GQ_UNARY(abs, numbers),
      GQ_UNARY(neg, numbers),
      GQ_UNARY(sign, any),
      GQ_UNARY(cos, reals),
      GQ_UNARY(erf, reals),
      GQ_UNARY(expm1, reals),
      GQ_UNARY(log1p, reals),
      GQ_UNARY(sin, reals),
      GQ_UNARY(sqrt, reals),
      GQ_BINARY(bitwise_and, bits),
      GQ_BINARY(bitwise_or, bits),
      GQ_BINARY(bitwise_xor, bits),
      GQ_BINARY(floor_divide, numbers),
      GQ_BINARY(fmod, numbers),
      GQ_BINARY(pow, numbers),
      GQ_BINARY(remainder, numbers),
      GQ_BINARY(trunc_divide, numbers),
      GQ_BINARY(maximum, any),
      GQ_BINARY(minimum, any),
      GQ_WITH(comparison, eq),
      GQ_WITH(comparison, ge),
      GQ_WITH(comparison, gt),
      GQ_WITH(comparison, le),
      GQ_WITH(comparison, lt),
      GQ_WITH(comparison, ne),
      GQ_WITH(rounding, ceil),
      GQ_WITH(rounding, floor),
      GQ_WITH(rounding, round),
      GQ_WITH(rounding, trunc),
  };
}

}  // namespace gq
