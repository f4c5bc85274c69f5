// Group norm, without its weight and bias. Channels that lie last stay there, as the convolutions
// around it want them.
#include <cmath>

#include "../drivers/drivers.h"
#include "../drivers/runtime.h"
#include "step_calls.h"

namespace gq::steps {
namespace {

// Of some values: their number, their mean, and the sum of their squared distances from it.
struct Moments {
  double count = 0, mean = 0, squares = 0;

  void include(const Moments& more) {
    const double distance = more.mean - mean, share = more.count / (count + more.count);
    squares += more.squares + distance * distance * count * share;
    mean += distance * share;
    count += more.count;
  }
};

// For each channel. The positions are few, so the second pass finds them in cache.
void measure(const float* __restrict x, int64_t positions, int64_t channels, Moments* moments) {
  thread_local Scratch<float> scratch;
  float* __restrict const means = scratch.reserve(2 * channels);
  float* __restrict const squares = means + channels;
  std::fill_n(means, 2 * channels, 0.0f);
  const float* const end = x + positions * channels;
  for (const float* row = x; row < end; row += channels) {
    for (int64_t c = 0; c < channels; ++c) means[c] += row[c];
  }
  for (int64_t c = 0; c < channels; ++c) means[c] /= float(positions);
  for (const float* row = x; row < end; row += channels) {
    for (int64_t c = 0; c < channels; ++c) squares[c] += (row[c] - means[c]) * (row[c] - means[c]);
  }
  for (int64_t c = 0; c < channels; ++c) moments[c] = {double(positions), means[c], squares[c]};
}

Expression with_channels_last(const Tensor& x, int64_t groups, double eps) {
  constexpr int64_t kStretch = 128;
  const int64_t batch = x.size(0), channels = x.size(1), positions = count_between(x, 2, x.dim());
  const int64_t stretches = ceil_div(positions, kStretch), in_a_group = channels / groups;
  // By sample, group and stretch.
  std::vector<Moments> parts(batch * groups * stretches);
  for_rows(batch * stretches, kStretch * channels, [&](int64_t begin, int64_t end) {
    thread_local Scratch<Moments> scratch;
    Moments* const by_channel = scratch.reserve(channels);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t sample = task / stretches, stretch = task % stretches;
      const int64_t first = stretch * kStretch;
      measure(x.data<float>() + (sample * positions + first) * channels,
              std::min(kStretch, positions - first), channels, by_channel);
      for (int64_t c = 0; c < channels; ++c) {
        parts[(sample * groups + c / in_a_group) * stretches + stretch].include(by_channel[c]);
      }
    }
  });
  Shape shape(x.dim(), 1);
  shape[0] = batch, shape[1] = channels;
  const Tensor mean = Tensor::empty(shape, DType::float32);
  const Tensor gain = Tensor::empty(shape, DType::float32);
  for_rows(batch * groups, 16 * stretches, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) {
      Moments whole;
      for (int64_t i = 0; i < stretches; ++i) whole.include(parts[group * stretches + i]);
      const double deviation = std::sqrt(whole.squares / whole.count + eps);
      std::fill_n(mean.data<float>() + group * in_a_group, in_a_group, float(whole.mean));
      std::fill_n(gain.data<float>() + group * in_a_group, in_a_group, float(1 / deviation));
    }
  });
  return mul(sub(x, mean), gain);
}

// The result is float32.
Expression group_norm(Expression given, int64_t groups, double eps) {
  Tensor x = given.cast(DType::float32).evaluate();
  GQ_CHECK(x.dim() >= 2 && groups >= 1 && x.size(1) % groups == 0, "the channels of ", x.shape(),
           " do not divide into ", groups, " groups");
  if (!x.numel()) return x.copy_as(DType::float32);
  if (!x.is_contiguous() && movedim(x, 1, -1).is_contiguous()) {
    return with_channels_last(x, groups, eps);
  }
  const Tensor y = Tensor::empty(x.shape(), DType::float32);
  const int64_t rows = x.size(0) * groups, width = x.numel() / rows;
  norm(x.dense<float>(), rows, width, {nullptr, nullptr, float(eps), true}, y.data<float>());
  return y;
}

}  // namespace
}  // namespace gq::steps

namespace gq {

StepKinds group_norm_steps() { return {GQ_STEP(group_norm)}; }

}  // namespace gq
