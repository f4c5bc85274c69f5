// Element-wise arithmetic that has not been computed yet. A chain of steps builds one expression,
// which then takes one pass over memory, a tile at a time.
#pragma once

#include <initializer_list>

#include "../path.h"
#include "tensor.h"

namespace gq {

// A Python int or float.
struct Number {
  Number(int64_t value = 0) : integer(value), real(double(value)) {}
  Number(int value) : Number(int64_t{value}) {}
  Number(double value) : real(value), is_real(true) {}

  int64_t integer = 0;
  double real;
  bool is_real = false;
};

class Expression {
 public:
  Expression(Tensor);
  // It has no axes, and counts for least when dtypes are promoted.
  Expression(Number);
  static Expression full(Shape, Number, DType);

  // The operands must have one dtype, but for the condition of `where`. They are used up.
  static Expression apply(Function, DType result, std::initializer_list<Expression*> operands);

  // These change the expression itself. `cast` does nothing if it has that dtype.
  Expression& cast(DType);
  Expression& activate(Activation, float slope);
  // Makes `evaluate` give new memory.
  Expression& copy();

  DType dtype() const { return nodes_.back().dtype; }
  const Shape& shape() const { return shape_; }
  // Null unless it was made from a number.
  const Number* number() const { return is_number_ ? &nodes_[0].number : nullptr; }

  // The result has the strides that torch's element-wise ops give.
  Tensor evaluate() const;

 private:
  enum class Kind { load, constant, cast, activation, function };

  struct Node {
    Kind kind;
    DType dtype;
    Tensor tensor = {};
    Number number = {};
    Function function = {};
    Activation activation = {};
    // How far before this node each of its operands lies.
    int operands[3] = {1, 1, 1};
  };

  class Evaluation;

  Expression(Shape shape) : shape_(std::move(shape)) {}
  void add_unary(Node);
  void compute_if_long();

  // Each comes after its operands.
  std::vector<Node> nodes_;
  Shape shape_;
  // Empty if it is contiguous.
  Shape strides_;
  bool is_number_ = false;
};

// The dtype that torch computes in, for these operands.
DType promoted(std::initializer_list<const Expression*>);
DType promoted(DType, DType);

}  // namespace gq
