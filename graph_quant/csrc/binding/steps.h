// The steps that may stand between our ops in a program, and that other steps build on.
// graph_quant/program/native_steps.py defines each in terms of torch.
#pragma once

#include <string_view>

#include "boxing.h"
#include "expression.h"

namespace gq::steps {

Expression add(Expression a, Expression b);
Expression sub(Expression a, Expression b);
Expression mul(Expression a, Expression b);
Expression div(Expression a, Expression b);
Expression exp(Expression x);
Expression log(Expression x);
Expression activate(Expression x, const std::string& name);

Tensor expand(Tensor& x, Shape& sizes);
Tensor movedim(Tensor& x, int64_t from, int64_t to);
Tensor pad(Tensor& x, Shape& sizes, Number value);
Tensor permute(Tensor& x, Shape& axes);
Tensor reshape(Tensor& x, Shape& sizes);
Tensor unsqueeze(Tensor& x, int64_t axis);

// For any ranks that broadcast. A scale that is no float stands for the default.
Tensor scaled_dot_product_attention(Tensor& query, Tensor& key, Tensor& value, OptionalTensor& mask,
                                    bool causal, Number scale);

// From either end.
int64_t axis_of(int64_t axis, int64_t rank);

// The product of the sizes from axis `first` to before `end`.
int64_t count_between(const Tensor& x, int64_t first, int64_t end);

}  // namespace gq::steps
