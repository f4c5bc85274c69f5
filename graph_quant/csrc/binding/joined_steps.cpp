// Joins neighbouring steps that are quicker together. Their results stay the same, within rounding.
#include <algorithm>

#include "../drivers/drivers.h"
#include "linear_step.h"

namespace gq {
namespace {

using namespace linear_step;
using Kind = Operand::Kind;
using Steps = std::vector<Step>;

constexpr int64_t kLargestRank = 128;

// The first part has the norm and any activation in its output stage, and the others are the steps
// as they were. Only a matrix has its channels, which the norm takes from axis 1, on its last axis.
void call_normed_linear(const Step& step, Frame& frame) {
  const auto call = [&](const Step& part) { part.kind->call(part, frame); };
  if (frame.tensors[step.operands[0].integer].dim() == 2) {
    frame.tensors.resize(frame.tensors.size() + step.result_count - 1);
    call(step.parts[0]);
  } else {
    std::for_each(step.parts.begin() + 1, step.parts.end(), call);
  }
}

const StepKind kNormedLinear{"dynamic_linear", call_normed_linear};

// The parts are two products of float rows and matrices, and perhaps one with a number.
void call_low_rank(const Step& step, Frame& frame) {
  const auto operand = [&](int part, int index) -> const Operand& {
    return step.parts[part].operands[index];
  };
  const Tensor& x = frame.tensors[operand(0, 0).integer];
  const Tensor& down = frame.tensors[operand(0, 1).integer];
  const Tensor& up = frame.tensors[operand(1, 1).integer];
  const auto is_dense = [](const Tensor& one, int64_t dim) {
    return one && one.dtype() == DType::float32 && one.dim() == dim && one.numel() &&
           one.is_contiguous();
  };
  if (!is_dense(x, 3) || !is_dense(down, 2) || !is_dense(up, 2) || down.size(1) != x.size(2) ||
      up.size(1) != down.size(0) || up.size(1) > kLargestRank) {
    for (const Step& part : step.parts) part.kind->call(part, frame);
    return;
  }
  const float factor = step.parts.size() == 3 ? float(operand(2, 1).real) : 1;
  Tensor y = Tensor::empty({x.size(0), x.size(1), up.size(0)}, DType::float32);
  low_rank({x.data<float>(), x.size(0) * x.size(1), x.size(2), x.size(2)},
           {down.data<float>(), up.data<float>(), up.size(1), up.size(0), factor}, y.data<float>());
  frame.tensors.resize(frame.tensors.size() + step.result_count - 1);
  frame.tensors.push_back(std::move(y));
}

const StepKind kLowRank{"float_convolution", call_low_rank};

// Whether the step is a `float_convolution` that only multiplies each position by a matrix.
bool is_float_product(const Step& step, int64_t input_count) {
  const Operands& given = step.operands;
  const auto is_list = [&](int index, size_t count, int64_t value) {
    const Operands& items = given[index].items;
    const auto has_it = [&](const Operand& x) {
      return x.kind == Kind::integer && x.integer == value;
    };
    return items.size() == count && std::all_of(items.begin(), items.end(), has_it);
  };
  return step.kind->name == "float_convolution" && step.result_count == 1 && given.size() == 9 &&
         given[0].kind == Kind::tensor && given[1].kind == Kind::tensor &&
         given[1].integer < input_count && given[2].kind == Kind::none && is_list(3, 1, 1) &&
         is_list(4, 1, 1) && is_list(5, 2, 0) && is_list(6, 1, 1) &&
         given[7].kind == Kind::integer && given[7].integer == 1 && given[8].word == "none";
}

// Its operands are all those of its parts, which shows what it reads.
Step joined(const StepKind& kind, Steps::iterator first, Steps::iterator end) {
  Step whole{&kind, {}, 0};
  for (auto part = first; part != end; ++part) {
    whole.operands.insert(whole.operands.end(), part->operands.begin(), part->operands.end());
    whole.result_count += part->result_count;
  }
  whole.parts.assign(first, end);
  return whole;
}

// Goes through a program's steps. `result_` is the index of the first result of the one at `step_`.
class Joiner {
 public:
  explicit Joiner(Program& program)
      : steps_(program.steps),
        read_counts_(program.read_counts()),
        input_count_(program.input_count),
        result_(program.input_count) {}

  void run() {
    Steps all;
    for (step_ = steps_.begin(); step_ != steps_.end(); result_ += all.back().result_count) {
      if (are_directions()) {
        all.push_back(take(kRecurrentPair, 2));
      } else if (is_plain(*step_) && is_norm_of_axis_1()) {
        all.push_back(take_normed_linear());
      } else if (is_low_rank()) {
        const bool scales = continues(2, "mul", 2) && step_[2].operands[1].kind == Kind::real;
        all.push_back(take(kLowRank, 2 + scales));
      } else {
        all.push_back(*step_++);
      }
    }
    steps_ = std::move(all);
  }

 private:
  bool is(int64_t ahead, std::string_view name) const {
    return ahead < steps_.end() - step_ && step_[ahead].kind->name == name;
  }

  // Whether that step is the only reader of the one before it, through its first operand.
  bool continues(int64_t ahead, std::string_view name, size_t operand_count) const {
    if (!is(ahead, name) || step_[ahead].operands.size() != operand_count) return false;
    const Operand& x = step_[ahead].operands[0];
    return step_[ahead].result_count == 1 && x.kind == Kind::tensor &&
           x.integer == result_ + ahead - 1 && read_counts_[x.integer] == 1;
  }

  // Two recurrences of which the second reads nothing from the first.
  bool are_directions() const {
    if (!is(0, "recurrent") || !is(1, "recurrent")) return false;
    bool is_independent = true;
    for_tensors(step_[1].operands, [&](int64_t index) { is_independent &= index < result_; });
    return is_independent;
  }

  bool is_low_rank() const {
    return continues(1, "float_convolution", 9) && is_float_product(step_[0], input_count_) &&
           is_float_product(step_[1], input_count_);
  }

  bool is_norm_of_axis_1() const {
    return continues(1, "batch_norm", 4) && step_[1].operands[3].integer == 1;
  }

  Step take(const StepKind& kind, int64_t count) {
    step_ += count;
    return joined(kind, step_ - count, step_);
  }

  // A traced graph has no ranks, and so its passes could not fuse these.
  Step take_normed_linear() {
    const bool activates = continues(2, "activate", 2);
    Step fused = *step_;
    fused.operands[kNorm] = step_[1].operands[1];
    fused.operands[kEps] = step_[1].operands[2];
    if (activates) fused.operands[kActivation] = step_[2].operands[1];
    Step whole = take(kNormedLinear, 2 + activates);
    whole.parts.insert(whole.parts.begin(), std::move(fused));
    return whole;
  }

  Steps& steps_;
  const std::vector<int64_t> read_counts_;
  const int64_t input_count_;
  Steps::iterator step_;
  int64_t result_;
};

}  // namespace

void join_steps(Program& program) { Joiner(program).run(); }

}  // namespace gq
