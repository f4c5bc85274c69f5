#include <cstring>

#include "dispatch.h"
#include "drivers.h"
#include "packed_blocks.h"
#include "row_blocks.h"

namespace gq {
namespace {

// The whole input as the tile reads it. Each position is quantized once, however many patches hold
// it, and is read where it lies.
class Image {
 public:
  Image(const Path& kernels, const LinearInput& input, int64_t width)
      // The tile reads codes in fours, and multiplies those past a row's end by zero.
      : owned_(input.codes && width % 4 == 0 && !kernels.signed_codes
                   ? nullptr
                   : new uint8_t[input.rows * width + 3]),
        terms_(new BlockTerm[input.rows + 1]),
        codes_(owned_ ? owned_.get() : input.codes) {
    terms_[0] = {};
    if (owned_) std::memset(owned_.get() + input.rows * width, 0, 3);
    const int flip = kernels.signed_codes ? 128 : 0;
    for_rows(input.rows, width + 32, [&](int64_t begin, int64_t end) {
      thread_local Scratch<float> scales;
      thread_local Scratch<int32_t> zero_points;
      uint8_t* const own = owned_ ? owned_.get() + begin * width : nullptr;
      const int64_t bytes = (end - begin) * width;
      const float* scale = input.codes ? input.scale + begin : nullptr;
      const int32_t* zero_point = input.codes ? input.zero_point + begin : nullptr;
      if (!input.codes) {
        const CodeRows made{own, scales.reserve(end - begin), zero_points.reserve(end - begin),
                            width, 1};
        rotate_and_quantize({input.values + begin * width, end - begin, width, width},
                            input.rotation, width, made);
        scale = made.scale;
        zero_point = made.zero_point;
      } else if (own) {
        std::memcpy(own, input.codes + begin * width, bytes);
      }
      for (int64_t row = begin; row < end; ++row, ++scale, ++zero_point) {
        terms_[row + 1] = {usable_scale(*scale, codes_ + row * width, width, *zero_point),
                           int16_t(flip - *zero_point), 0};
      }
      for (int64_t i = 0; i < (flip ? bytes : 0); ++i) own[i] ^= 0x80;
    });
  }

  const uint8_t* codes() const { return codes_; }
  // By row. That of `kPaddingRow` lies before the first.
  const BlockTerm* terms() const { return terms_.get() + 1; }

 private:
  const std::unique_ptr<uint8_t[]> owned_;
  const std::unique_ptr<BlockTerm[]> terms_;
  const uint8_t* const codes_;
};

// The places of the kernel that reach an output along one axis, and the inputs that they read.
struct Reach {
  int64_t first, step, count, input_step;

  static Reach of(const Axis& axis, bool transposed, int64_t output) {
    if (!transposed) return {0, 1, axis.kernel, axis.dilation};
    Reach reach{0, 1, 0, 0};
    for (int64_t tap = 0; tap < axis.kernel; ++tap) {
      if ((output + axis.padding - tap * axis.dilation) % axis.stride) continue;
      if (reach.count == 0) reach.first = tap;
      if (reach.count++ == 1) reach.step = tap - reach.first;
    }
    reach.input_step = -reach.step * axis.dilation / axis.stride;
    return reach;
  }

  int64_t tap(int64_t index) const { return first + index * step; }
};

// Outputs that the same taps reach, evenly spaced in memory. An ordinary convolution is one line.
struct Line {
  int64_t first, step, count;
  Reach down, across;

  int64_t taps() const { return down.count * across.count; }
};

class Convolver {
 public:
  Convolver(const LinearInput& input, const Convolution& shape, const Weight& weight,
            const Output& out)
      : kernels_(path()),
        shape_(shape),
        weight_(weight),
        out_(out),
        width_(weight.in_features),
        group_channels_(out.width / shape.groups),
        image_(kernels_, input, width_) {
    last_stage_.scale = shape.gain;
    last_stage_.bias = shape.bias;
  }

  void run() const {
    const int64_t phases = std::min(shape_.width.stride, shape_.width.out_size);
    const int64_t lines = shape_.transposed ? shape_.batch * shape_.height.out_size * phases : 1;
    const Line longest = line_at(0, phases);
    const int64_t patch = std::max<int64_t>(longest.taps(), 1) * (width_ + sizeof(BlockTerm));
    const int64_t strips = ceil_div(group_channels_, kTapStrip), per_block = shape_.groups * strips;
    const int workers = workers_for(
        lines * std::max<int64_t>(longest.count, 4) * patch * out_.width, kLeastProductsPerWorker);
    const int64_t blocks =
        row_block_count(longest.count, patch, per_block, lines > 1 ? 1 : workers);
    run_tasks(lines * blocks * per_block, workers, [&] {
      return [&, gathered = int64_t{-1}, rows = Rows{}](int64_t task) mutable {
        const int64_t block = task / per_block % blocks, group = task / strips % shape_.groups;
        const Line line = line_at(task / per_block / blocks, phases);
        const int64_t first = line.count * block / blocks, end = line.count * (block + 1) / blocks;
        if (first == end) return;
        if (gathered != task / strips) rows = gather(line, first, end, group);
        gathered = task / strips;
        multiply(line, first, rows, group, task % strips * kTapStrip);
      };
    });
  }

 private:
  Line line_at(int64_t index, int64_t phases) const {
    const Axis &height = shape_.height, &width = shape_.width;
    const int64_t row = index / phases, phase = index % phases;
    const Reach down = Reach::of(height, shape_.transposed, row % height.out_size);
    const Reach across = Reach::of(width, shape_.transposed, phase);
    if (!shape_.transposed)
      return {0, 1, shape_.batch * height.out_size * width.out_size, down, across};
    return {row * width.out_size + phase, width.stride,
            ceil_div(width.out_size - phase, width.stride), down, across};
  }

  // Outside the axis where the tap meets padding.
  int64_t source(const Axis& axis, int64_t output, int64_t tap) const {
    const int64_t shift = tap * axis.dilation - axis.padding;
    return shape_.transposed ? (output - shift) / axis.stride : output * axis.stride + shift;
  }

  // For each tap, the image's rows that the line's outputs from `first` to `end` read.
  Rows gather(const Line& line, int64_t first, int64_t end, int64_t group) const {
    thread_local Scratch<int64_t> scratch;
    const Axis &height = shape_.height, &width = shape_.width;
    const int64_t taps = line.taps(), count = end - first, groups = shape_.groups;
    const int64_t size = width.size, step = shape_.transposed ? 1 : width.stride;
    int64_t* const picks = scratch.reserve(taps * count + 1);
    for (int64_t r = 0, run; r < count; r += run) {
      const int64_t position = line.first + (first + r) * line.step;
      const int64_t output_row = position / width.out_size, output = position % width.out_size;
      const int64_t top = source(height, output_row % height.out_size, line.down.first);
      const int64_t left = source(width, output, line.across.first);
      const int64_t above = output_row / height.out_size * height.size;
      run = std::min(count - r, ceil_div(width.out_size - output, line.step));
      int64_t* to = picks + r;
      for (int64_t down = 0; down < line.down.count; ++down) {
        const int64_t y = top + down * line.down.input_step;
        const uint64_t inside = y >= 0 && y < height.size ? size : 0;
        for (int64_t across = 0; across < line.across.count; ++across, to += count) {
          int64_t x = left + across * line.across.input_step;
          int64_t row = ((above + y) * size + x) * groups + group;
          for (int64_t i = 0; i < run; ++i, x += step, row += step * groups) {
            to[i] = uint64_t(x) < inside ? row : kPaddingRow;
          }
        }
      }
    }
    Rows rows{image_.codes(), image_.terms(), count, width_, 1, true, nullptr};
    rows.picks = picks;
    // Each tap's channels must begin at a panel.
    const bool has_whole_panels = group_channels_ % kPanel == 0;
    if (taps && has_whole_panels) add_packed_blocks(kernels_, width_, taps, rows);
    return rows;
  }

  void read_tap(int64_t channel, int64_t panels, Tap& tap) const {
    const int64_t first =
        std::min(channel / kPanel, ceil_div(weight_.out_features, kPanel) - panels);
    tap.codes = weight_.codes + first * weight_.panel_bytes;
    tap.skip = channel - first * kPanel;
    const int64_t count = std::min(panels * kPanel, weight_.out_features - first * kPanel);
    std::fill(std::copy_n(weight_.scale + first * kPanel, count, tap.scale),
              tap.scale + panels * kPanel, 0.0f);
    for (int64_t p = 0; p < panels; ++p) {
      const int32_t* words = weight_.blocks + (first + p) * weight_.panel_words;
      int32_t sums[kPanel] = {};
      for (int64_t b = 0; b < weight_.block_count; ++b, words += kPanel) {
        for (int i = 0; i < kPanel; ++i) sums[i] += int16_t(words[i]);
      }
      std::copy_n(sums, kPanel, tap.sums + p * kPanel);
    }
  }

  void multiply(const Line& line, int64_t first, const Rows& rows, int64_t group,
                int64_t offset) const {
    thread_local Scratch<Tap> tap_scratch;
    const int64_t column = group * group_channels_ + offset;
    const int64_t columns = std::min(kTapStrip, group_channels_ - offset);
    const auto channel_of = [&](int64_t t) {
      const int64_t tap = line.down.tap(t / line.across.count) * shape_.width.kernel +
                          line.across.tap(t % line.across.count);
      return tap * out_.width + column;
    };
    int64_t panels = 1;
    for (int64_t t = 0; t < line.taps(); ++t) {
      panels = std::max(panels, ceil_div(channel_of(t) % kPanel + columns, kPanel));
    }
    Tap* const taps = tap_scratch.reserve(line.taps());
    for (int64_t t = 0; t < line.taps(); ++t) read_tap(channel_of(t), panels, taps[t]);

    Output out = out_;
    out.width *= line.step;
    out.values += line.first * out_.width;
    if (out.residual) out.residual += line.first * out_.width;
    kernels_.convolution_strip(rows, {taps, line.taps(), panels, weight_.panel_bytes}, out,
                               {first, column, columns, {{&last_stage_, column}}, {}});
  }

  const Path& kernels_;
  const Convolution& shape_;
  const Weight& weight_;
  const Output& out_;
  const int64_t width_, group_channels_;
  const Image image_;
  Weight last_stage_{};
};

}  // namespace

void convolution(const LinearInput& input, const Convolution& shape, const Weight& weight,
                 const Output& out) {
  if (shape.batch && out.width) Convolver(input, shape, weight, out).run();
}

}  // namespace gq
