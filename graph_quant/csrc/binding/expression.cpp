#include "expression.h"

#include <atomic>
#include <cstring>
#include <numeric>
#include <utility>

#include "../drivers/dispatch.h"
#include "../drivers/runtime.h"
#include "strided.h"

namespace gq {
namespace {

// The tiles of a longer expression would not stay in L1.
constexpr size_t kMostNodes = 24;

// Narrow dtypes are computed in a wider one, and rounded after each function.
DType wide_dtype(DType dtype) {
  if (is_integer(dtype)) return DType::int64;
  return element_of(dtype) ? DType::float32 : dtype;
}

Lane lane_of(DType dtype) {
  if (dtype == DType::boolean) return Lane::boolean;
  if (dtype == DType::float64) return Lane::float64;
  return is_integer(dtype) ? Lane::int64 : Lane::float32;
}

int category_of(DType dtype) { return is_float(dtype) ? 2 : dtype != DType::boolean; }

bool divides(Function function) {
  return function == Function::floor_divide || function == Function::trunc_divide ||
         function == Function::remainder || function == Function::fmod;
}

// Sorts the axes as torch does: by the first operand that has different strides on both.
Shape order_for(const std::vector<Shape>& strides, const Shape& shape) {
  const auto comparison = [&](int64_t outer, int64_t inner) {
    for (const Shape& own : strides) {
      if (!own[outer] || !own[inner]) continue;
      if (own[outer] != own[inner]) return own[outer] < own[inner] ? -1 : 1;
      if (shape[inner] > shape[outer]) return -1;
    }
    return 0;
  };
  const int64_t rank = shape.size();
  Shape order(rank);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t start = rank - 2; start >= 0; --start) {
    for (int64_t moving = start, inner = start + 1; inner < rank; ++inner) {
      const int sign = comparison(order[moving], order[inner]);
      if (sign > 0) break;
      if (sign < 0) std::swap(order[std::exchange(moving, inner)], order[inner]);
    }
  }
  return order;
}

// With a zero for each axis along which it is repeated.
Shape broadcast_strides(const Shape& own_shape, const Shape& own_strides, const Shape& shape) {
  const Shape strides = own_strides.empty() ? dense_strides(own_shape) : own_strides;
  Shape all(shape.size(), 0);
  for (size_t own = 0, axis = shape.size() - own_shape.size(); axis < shape.size(); ++own, ++axis) {
    if (own_shape[own] == shape[axis]) all[axis] = strides[own];
  }
  return all;
}

}  // namespace

DType promoted(DType a, DType b) {
  if (a == b) return a;
  if (category_of(a) != category_of(b)) return category_of(a) > category_of(b) ? a : b;
  if (bytes_of(a) != bytes_of(b)) return bytes_of(a) > bytes_of(b) ? a : b;
  return is_float(a) ? DType::float32 : DType::int16;
}

DType promoted(std::initializer_list<const Expression*> operands) {
  // Of the tensors that have axes, of those that have none, and of the numbers.
  DType by_priority[] = {DType::boolean, DType::boolean, DType::boolean};
  for (const Expression* x : operands) {
    DType& dtype = by_priority[x->number() ? 2 : x->shape().empty()];
    const bool is_real_number = x->number() && x->number()->is_real;
    dtype = promoted(dtype, is_real_number ? DType::float32 : x->dtype());
  }
  return *std::max_element(by_priority, by_priority + 3,
                           [](DType a, DType b) { return category_of(a) < category_of(b); });
}

Expression::Expression(Tensor x) : shape_(x.shape()) {
  GQ_CHECK(is_computable(x.dtype()), "it cannot compute with ", x.dtype());
  if (!x.is_contiguous()) strides_ = x.strides();
  nodes_.push_back({Kind::load, x.dtype(), std::move(x)});
}

Expression::Expression(Number number)
    : nodes_{{Kind::constant, number.is_real ? DType::float64 : DType::int64, {}, number}},
      is_number_(true) {}

Expression Expression::full(Shape shape, Number number, DType dtype) {
  GQ_CHECK(std::all_of(shape.begin(), shape.end(), [](int64_t size) { return size >= 0; }),
           "the shape ", shape, " has a negative size");
  Expression filled(number);
  filled.cast(dtype);
  filled.shape_ = std::move(shape);
  filled.is_number_ = false;
  return filled;
}

void Expression::compute_if_long() {
  if (nodes_.size() > kMostNodes / 3) *this = evaluate();
}

Expression Expression::apply(Function function, DType result,
                             std::initializer_list<Expression*> operands) {
  Expression whole{Shape{}};
  bool is_contiguous = true;
  size_t node_count = 1;
  for (const Expression* x : operands) {
    if (x->shape_ != whole.shape_) whole.shape_ = broadcast(whole.shape_, x->shape_);
    is_contiguous = is_contiguous && x->strides_.empty();
    node_count += x->nodes_.size();
  }
  if (!is_contiguous) {
    std::vector<Shape> strides;
    for (const Expression* x : operands)
      strides.push_back(broadcast_strides(x->shape_, x->strides_, whole.shape_));
    whole.strides_ = dense_strides(whole.shape_, order_for(strides, whole.shape_));
  }
  whole.nodes_.reserve(node_count + 1);
  int ends[3], count = 0;
  for (Expression* x : operands) {
    // It would be computed again for each value that it is broadcast to.
    const bool is_repeated = x->nodes_.size() > 1 && count_of(x->shape_) < count_of(whole.shape_);
    if (is_repeated) *x = x->evaluate();
    if (node_count > kMostNodes) x->compute_if_long();
    std::move(x->nodes_.begin(), x->nodes_.end(), std::back_inserter(whole.nodes_));
    ends[count++] = int(whole.nodes_.size());
  }
  Node node{Kind::function, result, {}, {}, function};
  for (int i = 0; i < 3; ++i) node.operands[i] = ends[count - 1] - ends[std::min(i, count - 1)] + 1;
  whole.nodes_.push_back(std::move(node));
  return whole;
}

void Expression::add_unary(Node node) {
  if (nodes_.size() >= kMostNodes) compute_if_long();
  if (!strides_.empty()) strides_ = dense_strides(shape_, order_for({strides_}, shape_));
  nodes_.push_back(std::move(node));
  is_number_ = false;
}

Expression& Expression::cast(DType to) {
  GQ_CHECK(is_computable(to), "it cannot compute with ", to);
  if (is_number_) {
    nodes_[0].dtype = to;
    is_number_ = false;
  } else if (to != dtype()) {
    add_unary({Kind::cast, to});
  }
  return *this;
}

Expression& Expression::activate(Activation activation, float slope) {
  cast(DType::float32);
  add_unary({Kind::activation, DType::float32, {}, double(slope), {}, activation});
  return *this;
}

Expression& Expression::copy() {
  if (nodes_.back().kind == Kind::load) add_unary({Kind::cast, dtype()});
  return *this;
}

// Computes an expression's tiles. Each node's values are held in its wide dtype.
class Expression::Evaluation {
 public:
  Evaluation(const Expression& expression, const Tensor& result)
      : nodes_(expression.nodes_), result_(result) {
    const Shape order = expression.strides_.empty() ? Shape{} : result.axis_order();
    sources_.reserve(nodes_.size());
    for (const Node& node : nodes_) {
      if (node.kind == Kind::load) sources_.emplace_back(node.tensor, expression.shape_, order);
    }
  }

  void compute_tiles(int64_t begin, int64_t end) {
    thread_local Scratch<TileBuffer> scratch;
    // One for each node, and one for values in a narrow dtype.
    TileBuffer* const buffers = scratch.reserve(kMostNodes + 4);
    void* const narrow = buffers + nodes_.size();
    const DType dtype = result_.dtype(), wide = wide_dtype(dtype);
    const int64_t value_bytes = bytes_of(dtype), last = nodes_.size() - 1;
    const void* values[kMostNodes + 3];
    for (int64_t first = begin * kTile; first < end * kTile; first += kTile) {
      const int64_t count = std::min(kTile, result_.numel() - first);
      void* const place = result_.data<char>() + first * value_bytes;
      const Strided* source = sources_.data();
      for (int64_t i = 0; i <= last; ++i) {
        const Node& node = nodes_[i];
        void* const room = i == last && wide == dtype ? place : buffers + i;
        if (node.kind == Kind::load) {
          values[i] = load(*source++, node.dtype, first, count, narrow, room);
        } else if (node.kind != Kind::constant) {
          values[i] = compute(&node, values + i, count, room);
          if (i < last) values[i] = rounded(values[i], node.dtype, count, narrow, room);
        } else if (values[i] = room; first == begin * kTile || room == place) {
          fill(node, count, room);
        }
      }
      if (values[last] != place) convert(values[last], wide, count, place, dtype);
    }
  }

  bool has_divided_by_zero() const { return has_divided_by_zero_; }

 private:
  static const void* load(const Strided& source, DType dtype, int64_t first, int64_t count,
                          void* narrow, void* room) {
    if (wide_dtype(dtype) == dtype) return source.read(first, count, room);
    convert(source.read(first, count, narrow), dtype, count, room, wide_dtype(dtype));
    return room;
  }

  static const void* rounded(const void* values, DType dtype, int64_t count, void* narrow,
                             void* room) {
    if (wide_dtype(dtype) == dtype) return values;
    convert(values, wide_dtype(dtype), count, narrow, dtype);
    convert(narrow, dtype, count, room, wide_dtype(dtype));
    return room;
  }

  static void fill(const Node& node, int64_t count, void* room) {
    const Number& number = node.number;
    const DType wide = wide_dtype(node.dtype);
    alignas(8) char narrow[8];
    number.is_real ? convert(&number.real, DType::float64, 1, narrow, node.dtype)
                   : convert(&number.integer, DType::int64, 1, narrow, node.dtype);
    convert(narrow, node.dtype, 1, room, wide);
    const auto repeat = [&](auto* values) { std::fill_n(values + 1, count - 1, +*values); };
    if (wide == DType::float32) return repeat(static_cast<float*>(room));
    if (wide == DType::float64) return repeat(static_cast<double*>(room));
    wide == DType::int64 ? repeat(static_cast<int64_t*>(room))
                         : repeat(static_cast<uint8_t*>(room));
  }

  // `values` points to this node's place among all the nodes' values.
  const void* compute(const Node* node, const void* const* values, int64_t count, void* room) {
    const auto [a, b, c] = node->operands;
    const Tile tile{{values[-a], values[-b], values[-c]}, count, room};
    const DType operand_dtype = node[-b].dtype;
    if (node->kind == Kind::cast) {
      if (wide_dtype(operand_dtype) == wide_dtype(node->dtype)) return values[-a];
      convert(values[-a], wide_dtype(operand_dtype), count, room, wide_dtype(node->dtype));
    } else if (node->kind == Kind::activation) {
      kernels_.activate(node->activation, float(node->number.real),
                        static_cast<const float*>(values[-a]), count, static_cast<float*>(room));
    } else if (is_integer(operand_dtype) && divides(node->function) &&
               std::count(static_cast<const int64_t*>(values[-b]),
                          static_cast<const int64_t*>(values[-b]) + count, 0)) {
      has_divided_by_zero_ = true;
      return values[-a];
    } else {
      kernels_.map_tile(node->function, lane_of(operand_dtype), tile);
    }
    return room;
  }

  const Path& kernels_ = path();
  const std::vector<Node>& nodes_;
  const Tensor& result_;
  // One for each node that loads.
  std::vector<Strided> sources_;
  // A worker cannot throw.
  std::atomic<bool> has_divided_by_zero_{false};
};

Tensor Expression::evaluate() const {
  if (nodes_.back().kind == Kind::load) return nodes_.back().tensor;
  const Tensor result = Tensor::empty(shape_, dtype(), strides_);
  Evaluation evaluation(*this, result);
  for_rows(ceil_div(result.numel(), kTile), kTile / 4 * nodes_.size(),
           [&](int64_t begin, int64_t end) { evaluation.compute_tiles(begin, end); });
  GQ_CHECK(!evaluation.has_divided_by_zero(), "ZeroDivisionError: an integer is divided by zero");
  return result;
}

}  // namespace gq
