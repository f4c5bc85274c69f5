// The output columns of a linear, as its tasks take them.
#pragma once

#include "drivers.h"
#include "runtime.h"

namespace gq {

// Cuts the output's columns into strips, none of which spans two weights.
class Strips {
 public:
  Strips(Weights weights, const Output& out, int64_t least_count)
      : weights_(weights), out_(out), width_(width_for(out, least_count)) {
    for (int64_t p = 0; p < (out.gated ? 1 : weights.count); ++p) {
      count_ += ceil_div(columns_of(p), width_);
    }
  }

  int64_t count() const { return count_; }
  int64_t most_channels() const { return width_ * (out_.gated ? 2 : 1); }

  Strip at(int64_t index, int64_t first_row) const {
    Strip strip = locate(index);
    const Strip next = locate((index + 1) % count_);
    strip.first_row = first_row;
    std::copy_n(next.channels, 2, strip.next);
    return strip;
  }

 private:
  // A quantized output needs whole groups. Others get narrower until each worker has a strip.
  static int64_t width_for(const Output& out, int64_t least_count) {
    if (out.codes) return kMaxStrip;
    int64_t width = kMaxStrip / 2;
    while (width > kPanel && out.width / width < least_count) width /= 2;
    return width;
  }

  int64_t columns_of(int64_t part) const {
    return out_.gated ? out_.width : weights_.parts[part].out_features;
  }

  Strip locate(int64_t index) const {
    int64_t part = 0, start = 0;
    for (; index * width_ >= columns_of(part); start += columns_of(part++)) {
      index -= ceil_div(columns_of(part), width_);
    }
    const int64_t first = index * width_;
    const Weight* own = weights_.parts + part;
    const Channels up = weights_.count == 1 ? Channels{own, first + out_.width}
                                            : Channels{weights_.parts + 1, first};
    return {0, start + first, std::min(width_, columns_of(part) - first), {{own, first}, up}, {},
            0};
  }

  const Weights weights_;
  const Output& out_;
  const int64_t width_;
  int64_t count_ = 0;
};

}  // namespace gq
