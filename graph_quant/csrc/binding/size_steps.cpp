// The steps that compute with sizes, as Python does with numbers, and the guards.
#include <cmath>

#include "step_calls.h"

namespace gq::steps {
namespace {

int64_t sym_size(Tensor& x, int64_t axis) { return x.size(axis_of(axis, x.dim())); }
int64_t sym_numel(Tensor& x) { return x.numel(); }

Number whole(double real) {
  GQ_CHECK(std::abs(real) < 0x1p63, real, " is not a size");
  return int64_t(real);
}

std::optional<Number> of_integers(std::string_view name, int64_t a, int64_t b) {
  int64_t result = 0;
  const auto checked = [&](bool overflows) {
    GQ_CHECK(!overflows, "a size is too large");
    return result;
  };
  if (name == "add") return checked(__builtin_add_overflow(a, b, &result));
  if (name == "sub") return checked(__builtin_sub_overflow(a, b, &result));
  if (name == "mul") return checked(__builtin_mul_overflow(a, b, &result));
  if (name == "floor" || name == "ceil" || name == "trunc") return a;
  if (name == "pow" && b >= 0) return whole(std::pow(double(a), double(b)));
  if (name != "floordiv" && name != "mod") return {};
  checked(a == INT64_MIN);
  const bool was_rounded_up = a % b && (a < 0) != (b < 0);
  return name == "mod" ? a % b + was_rounded_up * b : a / b - was_rounded_up;
}

Number of_reals(std::string_view name, double a, double b) {
  if (name == "add") return a + b;
  if (name == "sub") return a - b;
  if (name == "mul") return a * b;
  if (name == "truediv") return a / b;
  if (name == "floordiv") return std::floor(a / b);
  if (name == "mod") return a - std::floor(a / b) * b;
  if (name == "pow") return std::pow(a, b);
  if (name == "to_float") return a;
  if (name == "floor") return whole(std::floor(a));
  if (name == "ceil") return whole(std::ceil(a));
  GQ_CHECK(name == "trunc", "unknown operation '", name, "'");
  return whole(a);
}

// The names are those of graph_quant/program/size_rules.py. A flag is 0 or 1. A division by zero
// gives NaN, which fails a guard unless Python's `and` or `or` would have skipped it.
Number number(std::string_view name, Number a, Number b) {
  if (std::isnan(a.real)) return a;
  if (name == "and_" || name == "or_") return (a.real != 0) == (name == "or_") ? a : b;
  const bool divides = name == "floordiv" || name == "mod" || name == "truediv";
  if (std::isnan(b.real) || (divides && b.real == 0)) return double(NAN);
  const bool are_integers = !a.is_real && !b.is_real;
  const bool is_less = are_integers ? a.integer < b.integer : a.real < b.real;
  const bool is_equal = are_integers ? a.integer == b.integer : a.real == b.real;
  if (name == "eq" || name == "ne") return is_equal == (name == "eq");
  if (name == "lt" || name == "ge") return is_less == (name == "lt");
  if (name == "le" || name == "gt") return (is_less || is_equal) == (name == "le");
  if (name == "minimum" || name == "maximum") return is_less == (name == "minimum") ? a : b;
  if (name == "not_") return a.real == 0;
  if (name == "abs") return a.real < 0 ? number("sub", 0, a) : a;
  const std::optional<Number> exact =
      are_integers ? of_integers(name, a.integer, b.integer) : std::nullopt;
  return exact ? *exact : of_reals(name, a.real, b.real);
}

void require(Number holds, std::string_view message) {
  if (holds.real == 0 || std::isnan(holds.real)) throw Refusal(std::string(message));
}

// A size of -1 is dynamic.
void check_tensor(Tensor& x, OptionalDType dtype, Shape& sizes, std::string_view expected,
                  std::string_view way_out) {
  bool fits = x.dtype() == dtype && x.dim() == int64_t(sizes.size());
  for (int64_t axis = 0; fits && axis < x.dim(); ++axis)
    fits = sizes[axis] < 0 || sizes[axis] == x.size(axis);
  if (!fits)
    fail<Refusal>(expected, "; this one is ", x.dtype(), " and has shape ", x.shape(), ". ",
                  way_out);
}

}  // namespace
}  // namespace gq::steps

namespace gq {

StepKinds size_steps() {
  return {GQ_STEP(check_tensor), GQ_STEP(number), GQ_STEP(require), GQ_STEP(sym_numel),
          GQ_STEP(sym_size)};
}

}  // namespace gq
