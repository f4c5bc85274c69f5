#include "dispatch.h"
#include "drivers.h"
#include "row_blocks.h"

namespace gq {
namespace {

constexpr int64_t kStripWidth = 64;
// What a band of output rows reads of one strip's inputs should stay near L1.
constexpr int64_t kBandFloats = 12 * 1024;
constexpr int64_t kLeastFloatProductsPerWorker = 100'000;

// Some output channels, and the input channels that they read.
struct FloatStrip {
  int64_t first, count, first_input, inputs;
};

// What every worker needs to know of one convolution.
struct Problem {
  Problem(const float* x, int64_t in_features, const Convolution& shape, const Output& out)
      : x(x),
        shape(shape),
        out(out),
        channels(in_features * shape.groups),
        depth(in_features * shape.height.kernel * shape.width.kernel),
        is_depthwise(in_features == 1 && out.width == shape.groups),
        padded_width(extent(shape.width, shape.width.out_size)) {
    const int64_t stretch = is_depthwise ? out.width : out.width / shape.groups;
    weight_stride = std::min(kStripWidth, round_up(stretch, kPanel));
    for (int64_t start = 0; start < out.width; start += stretch) {
      for (int64_t first = start; first < start + stretch; first += kStripWidth) {
        const int64_t count = std::min(kStripWidth, start + stretch - first);
        strips.push_back(
            is_depthwise ? FloatStrip{first, count, first, count}
                         : FloatStrip{first, count, start / stretch * in_features, in_features});
      }
    }
    const auto is_inside = [](const Axis& axis) {
      return !axis.padding && extent(axis, axis.out_size) <= axis.size;
    };
    // A depthwise tile reads whole vectors.
    is_copied =
        !is_inside(shape.height) || !is_inside(shape.width) || (is_depthwise && channels % kPanel);
    position_stride = !is_copied ? channels : is_depthwise ? weight_stride : in_features;
    row_stride = position_stride * (is_copied ? padded_width : shape.width.size);
    offsets.reserve(depth);
    for (int64_t c = 0; c < in_features; ++c) {
      for (int64_t i = 0; i < shape.height.kernel; ++i) {
        for (int64_t j = 0; j < shape.width.kernel; ++j) {
          offsets.push_back(i * shape.height.dilation * row_stride +
                            j * shape.width.dilation * position_stride + c);
        }
      }
    }
  }

  // How many padded inputs that many outputs span.
  static int64_t extent(const Axis& axis, int64_t outputs) {
    return (outputs - 1) * axis.stride + (axis.kernel - 1) * axis.dilation + 1;
  }

  const float* const x;
  const Convolution& shape;
  const Output& out;
  const int64_t channels, depth;
  const bool is_depthwise;
  const int64_t padded_width;
  std::vector<FloatStrip> strips;
  std::vector<int64_t> offsets;
  // Whether a band is read from a padded copy. The strides are those of what is read.
  bool is_copied;
  int64_t weight_stride, position_stride, row_stride;
};

// Some output rows of one picture.
struct Band {
  int64_t picture, first, count;
};

// The input at the band's first corner, with zeros around it.
const float* padded_copy(const Problem& problem, Band band, const FloatStrip& strip) {
  thread_local Scratch<float> scratch;
  const Axis &height = problem.shape.height, &width = problem.shape.width;
  const int64_t rows = Problem::extent(height, band.count), step = problem.position_stride;
  float* const copy = scratch.reserve(rows * problem.row_stride);
  const int64_t before = std::min(width.padding, problem.padded_width);
  const int64_t inside = std::min(width.size, problem.padded_width - before);
  for (int64_t r = 0; r < rows; ++r) {
    float* to = copy + r * problem.row_stride;
    float* const end = to + problem.row_stride;
    const int64_t y = band.first * height.stride - height.padding + r;
    if (y >= 0 && y < height.size) {
      const int64_t position = (band.picture * height.size + y) * width.size;
      const float* from = problem.x + position * problem.channels + strip.first_input;
      to = std::fill_n(to, before * step, 0.0f);
      if (step == problem.channels) {
        to = std::copy_n(from, inside * step, to);
      } else {
        // The tile reads the lanes past the strip's end, and a denormal there would be slow.
        if (strip.inputs % kPanel) std::fill_n(to, inside * step, 0.0f);
        for (int64_t i = 0; i < inside; ++i, to += step, from += problem.channels) {
          copy_short(to, from, strip.inputs * sizeof *to);
        }
      }
    }
    std::fill(to, end, 0.0f);
  }
  return copy;
}

// For each of the band's positions, the first value that it reads.
const float* const* corners_of(const Problem& problem, Band band, const FloatStrip& strip) {
  thread_local Scratch<const float*> scratch;
  const Axis &height = problem.shape.height, &width = problem.shape.width;
  const int64_t first_row = band.picture * height.size + band.first * height.stride;
  const float* const start = problem.is_copied
                                 ? padded_copy(problem, band, strip)
                                 : problem.x + first_row * problem.row_stride + strip.first_input;
  const float** const corners = scratch.reserve(band.count * width.out_size);
  for (int64_t r = 0; r < band.count; ++r) {
    for (int64_t c = 0; c < width.out_size; ++c) {
      corners[r * width.out_size + c] = start + r * height.stride * problem.row_stride +
                                        c * width.stride * problem.position_stride;
    }
  }
  return corners;
}

}  // namespace

void float_convolution(const float* x, int64_t in_features, const Convolution& shape,
                       const float* weight, const Output& out) {
  if (shape.batch == 0 || out.width == 0) return;
  const Path& kernels = path();
  const Problem problem(x, in_features, shape, out);
  const int64_t rows = shape.height.out_size, columns = shape.width.out_size;
  const int64_t depth = problem.depth, strips = problem.strips.size();
  const int64_t positions = std::max(shape.batch * rows * columns, kPanel);
  const int workers = workers_for(positions * out.width * depth, kLeastFloatProductsPerWorker);
  const int64_t of_a_row = shape.height.stride * problem.padded_width * problem.strips[0].inputs;
  const int64_t for_cache = ceil_div(rows, std::max(kBandFloats / of_a_row, shape.height.kernel));
  // As a linear does, so that a worker finds its inputs in its own cache.
  const bool splits_rows = positions >= workers * kLeastRowsPerWorker;
  const int64_t for_workers = splits_rows ? workers : ceil_div(workers, strips);
  const int64_t bands = std::min(rows, round_up(for_cache, ceil_div(for_workers, shape.batch)));
  const int64_t all_bands = shape.batch * bands, strip_floats = depth * problem.weight_stride;
  Weight stage{};
  stage.scale = shape.gain;
  stage.bias = shape.bias;

  run_tasks(strips * all_bands, workers, [&] {
    thread_local Scratch<float> scratch;
    // With few rows, a worker is done with one strip before it begins the next.
    float* const packed = scratch.reserve((splits_rows ? strips : 1) * strip_floats);
    return [&, packed, is_packed = std::vector<bool>(strips),
            last_column = int64_t{-1}](int64_t task) mutable {
      const int64_t column = splits_rows ? task % strips : task / all_bands;
      const int64_t row = splits_rows ? task / strips : task % all_bands;
      const FloatStrip& strip = problem.strips[column];
      float* const weights = packed + (splits_rows ? column * strip_floats : 0);
      const bool is_ready = splits_rows ? is_packed[column] : column == last_column;
      if (!is_ready) {
        kernels.transpose_keys(weight + strip.first * depth, strip.count, depth, depth,
                               problem.weight_stride, weights);
      }
      is_packed[last_column = column] = true;
      const int64_t index = row % bands, first = rows * index / bands;
      const Band band{row / bands, first, rows * (index + 1) / bands - first};
      const Stencil stencil{corners_of(problem, band, strip),
                            problem.offsets.data(),
                            band.count * columns,
                            depth,
                            weights,
                            problem.weight_stride,
                            problem.is_depthwise};
      const int64_t first_position = (band.picture * rows + first) * columns;
      kernels.float_strip(stencil, out,
                          {first_position, strip.first, strip.count, {{&stage, strip.first}}});
    };
  });
}

}  // namespace gq
