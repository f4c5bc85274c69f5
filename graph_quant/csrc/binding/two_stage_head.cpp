#include "two_stage_head.h"

#include <chrono>
#include <cmath>
#include <cstdlib>
#include <map>
#include <utility>

#include "../drivers/runtime.h"
#include "arguments.h"
#include "linear_step.h"
#include "running.h"
#include "step_calls.h"

namespace gq {
namespace {

// So many rows show their usual directions, and a job that ends sooner would not repay the sketch.
constexpr int64_t kSampleRows = 128;
// A smaller head stays in the caches.
constexpr int64_t kLeastHeadBytes = 4 << 20;
constexpr double kMostShareOfWeights = 0.13;
// With more, most panels hold a token that may be among them.
constexpr int64_t kMostWanted = 32;

// Of each channel's scale and its first block's sum, which a new row would change.
uint64_t checksum_of(const Weight& head) {
  uint64_t sum = head.in_features;
  for (int64_t first = 0; first < head.out_features; first += kPanel) {
    const int64_t count = std::min(kPanel, head.out_features - first);
    uint64_t words[kPanel] = {}, mixed = 0;
    std::memcpy(words, head.scale + first, count * sizeof(float));
    std::memcpy(words + kPanel / 2, head.blocks + first / kPanel * head.panel_words, 4 * kPanel);
    for (int i = 0; i < kPanel; ++i) mixed += words[i] * (2 * i + 1);
    sum = (sum + mixed) * 0x9e3779b97f4a7c15;
  }
  return sum;
}

// The frame has little else by the last step. Tied weights count once.
int64_t bytes_of_weights(const Frame& frame) {
  std::map<const void*, int64_t> sizes;
  for (const Tensor& x : frame.tensors) {
    if (x) sizes[x.data<void>()] = x.numel() * bytes_of(x.dtype());
  }
  int64_t bytes = 0;
  for (const auto& [start, size] : sizes) bytes += size;
  return bytes;
}

}  // namespace

// The operands of a plain `dynamic_linear`, with its rows quantized as it would.
struct TwoStageHead::Call {
  bool read(const Step& step, Frame& frame) {
    using namespace linear_step;
    if (!is_plain(step) || step.operands[kGroupSize].integer != -1) return false;
    const auto tensor = [&](int index) {
      return step_calls::read<OptionalTensor>(step.operands[index], frame);
    };
    x = tensor(kInput), codes = tensor(kCodes), scale = tensor(kScale), blocks = tensor(kBlocks);
    bias = tensor(kBias), rotation = tensor(kRotation);
    if (!codes || !scale || !blocks || x.dtype() != DType::float32) return false;
    head = read_weight(codes, scale, blocks, bias, step.operands[kInFeatures].integer);
    return HeadSketch::takes(head);
  }

  // Returns whether all the rows are finite.
  bool quantize() {
    const int64_t count = count_rows(x, head), width = head.in_features;
    rows.emplace(x.shape(), width);
    const CodeRows out{rows->codes.data<uint8_t>(), rows->scale.data<float>(),
                       rows->zero_point.data<int32_t>(), width, 1};
    rotate_and_quantize({x.dense<float>(), count, width, width}, read_rotation(rotation, width),
                        width, out);
    input = {count, width, nullptr, nullptr, out.codes, out.scale, out.zero_point, 1};
    return std::all_of(out.scale, out.scale + count, [](float s) { return std::isnormal(s); });
  }

  Tensor x, codes, scale, blocks, bias, rotation;
  Weight head;
  std::optional<QuantizedRows> rows;
  LinearInput input;
};

TwoStageHead::TwoStageHead() {
  const char* const given = std::getenv("GRAPH_QUANT_TWO_STAGE_HEAD");
  const std::string_view choice = given ? given : "";
  use_ = choice == "0" ? Use::never : choice == "1" ? Use::always : Use::where_faster;
}

// The slower way gets a turn now and then, since the texts and the machine change.
bool TwoStageHead::Race::picks_sketch() {
  constexpr int64_t kFirstTurns = 8, kRetryEvery = 64;
  if (++runs <= kFirstTurns) return runs % 2;
  return (seconds[true] < seconds[false]) != (runs % kRetryEvery == 0);
}

void TwoStageHead::Race::learn(bool by_sketch, double taken) {
  constexpr double kRate = 0.125, kLargestRise = 1.5;
  double& usual = seconds[by_sketch];
  // The first turns wait for memory that is new, so their best counts.
  const bool is_early = runs <= 8;
  if (!usual || (is_early && taken < usual)) usual = taken;
  if (!is_early) usual += kRate * (std::min(taken, kLargestRise * usual) - usual);
}

void TwoStageHead::collect(const Call& call, const Frame& frame) {
  const LinearInput& input = call.input;
  const int64_t width = call.head.in_features, panels = ceil_div(call.head.out_features, kPanel);
  for (int64_t i = 0; i < input.rows * width; ++i) {
    samples_.push_back(float(input.codes[i] - input.zero_point[i / width]));
  }
  if (int64_t(samples_.size()) < (use_ == Use::always ? 1 : kSampleRows) * width) return;
  // The first tokens are the commonest, and so the likeliest to need their true scores anyway.
  const double room = kMostShareOfWeights * bytes_of_weights(frame);
  const int64_t copied = std::llround(room / HeadSketch::bytes_of_a_panel(call.head));
  sketch_.emplace(call.head, panels - std::clamp<int64_t>(copied, 1, panels),
                  std::exchange(samples_, {}));
  checksum_ = checksum_of(call.head);
}

void TwoStageHead::run(const Step& step, Frame& frame, const std::vector<BestTokens>& wanted) {
  const int64_t rows = wanted.size();
  int64_t most_wanted = 0;
  for (const BestTokens& row : wanted) most_wanted = std::max(most_wanted, row.count);
  Call call;
  const bool is_possible = use_ != Use::never && rows >= 1 && rows <= kMostRows &&
                           most_wanted <= kMostWanted && call.read(step, frame) &&
                           count_rows(call.x, call.head) == rows;
  if (!is_possible || (use_ != Use::always && call.codes.numel() < kLeastHeadBytes) ||
      !call.quantize()) {
    return run_step(step, frame);
  }
  if (sketch_ && std::exchange(is_in_doubt_, false) && checksum_ != checksum_of(call.head)) {
    sketch_.reset();
  }
  if (!sketch_) {
    collect(call, frame);
    return run_step(step, frame);
  }

  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  Race& race = races_[most_wanted > 1][rows - 1];
  const bool by_sketch = use_ == Use::always || race.picks_sketch();
  if (by_sketch) {
    const Shape shape = with_last(call.x.shape(), call.head.out_features);
    const Tensor& scores = frame.tensors.emplace_back(Tensor::empty(shape, DType::float32));
    sketch_->score(call.input, call.head, wanted, scores.data<float>());
  } else {
    run_step(step, frame);
  }
  race.learn(by_sketch, std::chrono::duration<double>(Clock::now() - start).count());
}

}  // namespace gq
