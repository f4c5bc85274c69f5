#include "patches.h"

#include "row_blocks.h"

namespace gq {

Patches::Patches(const float* values, int64_t extent, int64_t channels, const Axes& axes,
                 int64_t sample_step, int64_t channel_step, const Steps& steps)
    : values_(values),
      channels_(channels),
      sample_step_(sample_step),
      channel_step_(channel_step),
      axes_(axes),
      steps_(steps),
      offsets_{0} {
  const auto repeat = [&](int64_t count, int64_t step) {
    if (offsets_.size() == 1 && step == run_) {
      run_ *= count;
      return;
    }
    const size_t inner = offsets_.size();
    for (size_t i = inner; i < inner * count; ++i) offsets_.push_back(offsets_[i - inner] + step);
  };
  for (int i = kMostAxes; i-- > 0;) repeat(axes[i].kernel, axes[i].dilation * steps[i]);
  repeat(channels, channel_step);
  roomy_end_ = extent - offsets_.back() - kSlack;
}

void Patches::gather_at_edge(const float* sample, const Steps& corner, float* row) const {
  const int64_t taps = axes_[0].kernel * axes_[1].kernel * axes_[2].kernel;
  Steps place{};
  for (int64_t tap = 0; tap < taps; ++tap) {
    bool is_inside = true;
    int64_t offset = 0;
    for (int i = 0; i < kMostAxes; ++i) {
      const int64_t at = corner[i] + place[i] * axes_[i].dilation;
      is_inside &= at >= 0 && at < axes_[i].size;
      offset += is_inside ? at * steps_[i] : 0;
    }
    for (int64_t c = 0; c < channels_; ++c)
      row[c * taps + tap] = is_inside ? sample[offset + c * channel_step_] : 0;
    for (int i = kMostAxes; i-- > 0 && ++place[i] == axes_[i].kernel;) place[i] = 0;
  }
}

void Patches::gather(int64_t first, int64_t count, float* __restrict rows) const {
  Steps output;
  int64_t sample = first;
  for (int i = kMostAxes; i-- > 0; sample /= axes_[i].out_size)
    output[i] = sample % axes_[i].out_size;
  const int64_t run = run_, runs = int64_t(offsets_.size()), *const offsets = offsets_.data();
  for (; count--; rows += runs * run) {
    Steps corner;
    bool is_inside = true;
    const float* const image = values_ + sample * sample_step_;
    int64_t start = 0;
    for (int i = 0; i < kMostAxes; ++i) {
      const Axis& axis = axes_[i];
      corner[i] = output[i] * axis.stride - axis.padding;
      is_inside &= corner[i] >= 0 && corner[i] + (axis.kernel - 1) * axis.dilation < axis.size;
      start += is_inside ? corner[i] * steps_[i] : 0;
    }
    const float* const from = image + start;
    if (!is_inside) {
      gather_at_edge(image, corner, rows);
    } else if (run == 1) {
      for (int64_t i = 0; i < runs; ++i) rows[i] = from[offsets[i]];
    } else if (run <= kSlack / 2 && from - values_ < roomy_end_) {
      for (int64_t i = 0; i < runs; ++i)
        std::memcpy(rows + i * run, from + offsets[i], kSlack / 2 * sizeof *rows);
    } else if (run <= kSlack && from - values_ < roomy_end_) {
      for (int64_t i = 0; i < runs; ++i)
        std::memcpy(rows + i * run, from + offsets[i], kSlack * sizeof *rows);
    } else {
      for (int64_t i = 0; i < runs; ++i)
        copy_short(rows + i * run, from + offsets[i], run * sizeof *rows);
    }
    int axis = kMostAxes;
    while (axis-- > 0 && ++output[axis] == axes_[axis].out_size) output[axis] = 0;
    sample += axis < 0;
  }
}

}  // namespace gq
