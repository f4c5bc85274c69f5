#include "arguments.h"

#include "../drivers/runtime.h"

namespace gq {
namespace {

constexpr int64_t kMaxInFeatures = int64_t{1} << 24;

// The block size is the largest of 128, 64, 32 and 16 that gives this many blocks.
int64_t block_size_for(int64_t in_features, int64_t block_count) {
  for (int64_t size = 128; size >= 16; size /= 2) {
    if (ceil_div(in_features, size) == block_count) return size;
  }
  return 0;
}

void read_block_layout(const Tensor& blocks, Weight& weight) {
  const int64_t in_features = weight.in_features;
  int64_t entries = 0;
  weight.block_words = 1;
  if (weight.format == WeightFormat::two_level) {
    const bool fits = in_features % kTwoLevelBlock == 0 && in_features <= kMaxSpan;
    weight.block_size = fits ? kTwoLevelBlock : 0;
    weight.block_count = in_features / kTwoLevelBlock;
    entries = 1 + ceil_div(weight.block_count, 4);
  } else if (blocks.dim() == 4) {
    const bool four_bit = weight.format == WeightFormat::uint4;
    entries = weight.block_count = blocks.size(1);
    weight.block_words = !four_bit && blocks.size(2) == 2 ? 2 : 1;
    weight.block_size = block_size_for(in_features, weight.block_count);
    weight.scale_per_block = four_bit || weight.block_words == 2;
  }
  const int64_t panels = ceil_div(weight.out_features, kPanel);
  GQ_CHECK(blocks.dtype() == DType::int32 && weight.block_size &&
               blocks.has_shape({panels, entries, weight.block_words, kPanel}),
           "weight_blocks does not belong to this weight: it is ", blocks.dtype(), " of shape ",
           blocks.shape());
  weight.panel_words = entries * weight.block_words * kPanel;
}

}  // namespace

void check_float(const Tensor& tensor, const char* name) {
  GQ_CHECK(is_float(tensor.dtype()), name, " must have a floating-point dtype, not ",
           tensor.dtype());
}

void make_rows_dense(Tensor& tensor, DType dtype) {
  if (tensor.dtype() != dtype || (tensor.dim() && tensor.size(-1) > 1 && tensor.stride(-1) != 1)) {
    tensor.make_dense(dtype);
  }
}

std::vector<Span> read_spans(Tensor& real) {
  GQ_CHECK(real.dtype() == DType::boolean && real.dim() == 2,
           "real must be a boolean (batch, length) tensor, not ", real.dtype(), " ", real.shape());
  std::vector<Span> spans;
  for (int64_t b = 0, row = 0; b < real.size(0); row += spans[b++].count) {
    const auto is_real = [&](int64_t i) {
      return real.data<uint8_t>()[b * real.stride(0) + i * real.stride(1)];
    };
    int64_t first = 0, end = real.size(1);
    while (end > 0 && !is_real(end - 1)) --end;
    while (first < end && !is_real(first)) ++first;
    spans.push_back({first, end - first, row});
  }
  return spans;
}

const float* read_vector(Tensor& tensor, int64_t length, const char* name) {
  if (!tensor) return nullptr;
  check_float(tensor, name);
  GQ_CHECK(tensor.has_shape({length}), name, " must have shape [", length, "], not ",
           tensor.shape());
  return tensor.dense<float>();
}

const int32_t* read_zero_points(Tensor& tensor, int64_t quant_min, int64_t quant_max) {
  GQ_CHECK(is_integer(tensor.dtype()), "zero_point must have an integer dtype, not ",
           tensor.dtype());
  const auto check_range = [&](const auto* values) {
    std::decay_t<decltype(*values)> low = int32_t(quant_min), high = int32_t(quant_max);
    for (int64_t i = 0, end = tensor.numel(); i < end; ++i) {
      low = std::min(low, values[i]);
      high = std::max(high, values[i]);
    }
    GQ_CHECK(low == quant_min && high == quant_max, "zero_point must lie within [", quant_min, ", ",
             quant_max, "]");
  };
  if (tensor.dtype() == DType::int32) {
    check_range(tensor.dense<int32_t>());
  } else {
    check_range(tensor.dense<int64_t>());
  }
  return tensor.dense<int32_t>();
}

Weight read_weight(Tensor& codes, Tensor& scale, Tensor& blocks, Tensor& bias,
                   int64_t in_features) {
  GQ_CHECK(in_features >= 1 && in_features <= kMaxInFeatures, "in_features must be from 1 to ",
           kMaxInFeatures, ", not ", in_features);
  GQ_CHECK(scale.dtype() == DType::float32 && scale.dim() == 1,
           "weight_scale must be a float32 vector, not ", scale.dtype(), " of shape ",
           scale.shape(), "; cast a model before quantizing it, not after");
  Weight weight{};
  weight.in_features = in_features;
  weight.out_features = scale.size(0);
  const int64_t panels = ceil_div(weight.out_features, kPanel);

  const bool is_unsigned = codes.dtype() == DType::uint8;
  const bool is_bytes = is_unsigned || codes.dtype() == DType::int8;
  const bool four_bit = is_bytes && codes.has_shape({panels, ceil_div(in_features, 8), 64});
  const bool eight_bit = is_bytes && codes.has_shape({panels, ceil_div(in_features, 4), kPanel, 4});
  GQ_CHECK(four_bit || eight_bit, "weight is not a packed weight of ", weight.out_features, " x ",
           in_features, ": it is ", codes.dtype(), " of shape ", codes.shape());
  weight.format = four_bit      ? (is_unsigned ? WeightFormat::uint4 : WeightFormat::two_level)
                  : is_unsigned ? WeightFormat::uint8
                                : WeightFormat::int8;
  weight.panel_bytes = codes.size(1) * 4 * kPanel;

  read_block_layout(blocks, weight);
  weight.bias = read_vector(bias, weight.out_features, "bias");
  weight.codes = codes.make_dense(codes.dtype()).data<uint8_t>();
  weight.blocks = blocks.dense<int32_t>();
  weight.scale = scale.dense<float>();
  return weight;
}

Rotation read_rotation(Tensor& rotation, int64_t width) {
  if (!rotation) return {};
  const int64_t block = rotation.dim() == 2 ? rotation.size(1) : 0;
  GQ_CHECK(rotation.dtype() == DType::float32 && block && kMaxStrip % block == 0 &&
               rotation.numel() == width,
           "rotation must be ", width, " float32 values in rows whose length divides 128, not ",
           rotation.dtype(), " of shape ", rotation.shape());
  return {rotation.dense<float>(), block};
}

Table read_table(Tensor& codes, Tensor& scale, Tensor& blocks, int64_t width, Tensor& rotation) {
  Table table{{}, read_rotation(rotation, width)};
  Weight& weight = table.weight;
  if (blocks && scale) {
    Tensor no_bias;
    weight = read_weight(codes, scale, blocks, no_bias, width);
    return table;
  }
  if (scale) {
    GQ_CHECK(scale.dtype() == DType::float32 && scale.dim() == 1 && codes.dtype() == DType::int8 &&
                 codes.has_shape({scale.size(0), width}),
             "weight must be int8 rows of ", width, " with a float32 weight_scale for each, not ",
             codes.dtype(), " ", codes.shape(), " with ", scale.dtype(), " ", scale.shape());
    weight.scale = scale.dense<float>();
  } else {
    GQ_CHECK(codes.dtype() == DType::float32 && codes.dim() == 2 && codes.size(1) == width,
             "weight must be float32 rows of ", width);
  }
  weight.codes = codes.make_dense(codes.dtype()).data<uint8_t>();
  weight.in_features = width;
  weight.out_features = codes.size(0);
  return table;
}

const int64_t* read_indices(Tensor& indices, const Table& table) {
  GQ_CHECK(indices.dtype() == DType::int64 || indices.dtype() == DType::int32,
           "indices must have dtype int64 or int32, not ", indices.dtype());
  const int64_t *const rows = indices.dense<int64_t>(), count = table.weight.out_features;
  for (int64_t i = 0; i < indices.numel(); ++i) {
    GQ_CHECK(rows[i] >= 0 && rows[i] < count, "index ", rows[i], " is out of range for a table of ",
             count, " rows");
  }
  return rows;
}

int64_t read_group_size(int64_t group_size, const Weight& weight) {
  GQ_CHECK(group_size >= -1, "group_size must be positive, -1 (token) or 0 (tensor), not ",
           group_size);
  if (group_size <= 0 || group_size >= weight.in_features) return weight.in_features;
  GQ_CHECK(weight.format != WeightFormat::two_level,
           "a two-level weight takes one scale for a row, not group_size ", group_size);
  GQ_CHECK(group_size % weight.block_size == 0, "group_size ", group_size,
           " is not a multiple of the weight's block size, ", weight.block_size);
  return group_size;
}

int64_t count_rows(const Tensor& x, const Weight& weight) {
  GQ_CHECK(x.dim() >= 1 && x.size(-1) == weight.in_features, "the input has shape ", x.shape(),
           ", but the layer takes a last dimension (in_features) of ", weight.in_features);
  return x.numel() / weight.in_features;
}

LinearInput read_quantized_input(Tensor& codes, Tensor& scale, Tensor& zero_point,
                                 int64_t group_size, const Weight& weight) {
  GQ_CHECK(codes.dtype() == DType::uint8, "codes must have dtype uint8, not ", codes.dtype());
  LinearInput input{count_rows(codes, weight), read_group_size(group_size, weight)};
  check_float(scale, "scale");
  const int64_t groups = ceil_div(weight.in_features, input.group_size);
  const bool fits =
      group_size == 0 ? scale.numel() == 1 : scale.shape() == with_last(codes.shape(), groups);
  GQ_CHECK(fits && zero_point.shape() == scale.shape(), "scale ", scale.shape(), " and zero_point ",
           zero_point.shape(), " do not fit codes ", codes.shape(), " with group_size ",
           group_size);
  input.codes = codes.make_dense(DType::uint8).data<uint8_t>();
  input.scale = scale.dense<float>();
  input.zero_point = read_zero_points(zero_point, 0, 255);
  input.qparams_stride = group_size == 0 ? 0 : groups;
  return input;
}

QuantizedRows::QuantizedRows(const Shape& shape, int64_t group_size)
    : group_size(group_size),
      codes(Tensor::empty(shape, DType::uint8)),
      scale(Tensor::empty(with_last(shape, ceil_div(shape.back(), group_size)), DType::float32)),
      zero_point(Tensor::empty(scale.shape(), DType::int32)) {}

void QuantizedRows::attach_to(Output& out) const {
  out.codes = codes.data<uint8_t>();
  out.scale = scale.data<float>();
  out.zero_point = zero_point.data<int32_t>();
  out.group_size = group_size;
}

}  // namespace gq
