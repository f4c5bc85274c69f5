#include <cstring>

#include "dispatch.h"
#include "drivers.h"
#include "runtime.h"

namespace gq {
namespace {

float float_from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// A row's codes lie in words of four bytes, among those of its panel's other rows. This puts them
// side by side, as int8 or as 0 to 15, so that the loops which scale them can be vectorized.
template <WeightFormat Format>
const int8_t* gathered_codes(const Weight& weight, int64_t index) {
  constexpr int64_t kPerWord = Format == WeightFormat::uint4 ? 8 : 4;
  thread_local Scratch<uint32_t> scratch;
  const int64_t words = ceil_div(weight.in_features, kPerWord);
  uint32_t* const codes = scratch.reserve(2 * words);
  const uint8_t* channel = weight.codes + index / kPanel * weight.panel_bytes + index % kPanel * 4;
  for (int64_t i = 0; i < words; ++i) {
    uint32_t word;
    std::memcpy(&word, channel + i * 4 * kPanel, sizeof word);
    if constexpr (Format == WeightFormat::uint4) {
      codes[2 * i] = word & 0x0f0f0f0fu;
      codes[2 * i + 1] = word >> 4 & 0x0f0f0f0fu;
    } else {
      codes[i] = Format == WeightFormat::uint8 ? word ^ 0x80808080u : word;
    }
  }
  return reinterpret_cast<const int8_t*>(codes);
}

template <WeightFormat Format>
void read_packed_row(const Weight& weight, int64_t index, float* __restrict row) {
  constexpr bool kFourBit = Format == WeightFormat::uint4;
  const int64_t panel = index / kPanel, lane = index % kPanel;
  const int8_t* const codes = gathered_codes<Format>(weight, index);
  for (int64_t b = 0; b < weight.block_count; ++b) {
    const int32_t* word =
        weight.blocks + (panel * weight.block_count + b) * weight.block_words * kPanel + lane;
    const int zero_point = kFourBit ? *word & 15 : *word >> 16;
    float scale = weight.scale[index];
    if (weight.scale_per_block) {
      scale *= float_from_bits(kFourBit ? *word & 0xffff0000u : word[kPanel]);
    }
    const int64_t end = std::min(weight.in_features, (b + 1) * weight.block_size);
    for (int64_t k = b * weight.block_size; k < end; ++k) {
      row[k] = float(codes[k] - zero_point) * scale;
    }
  }
}

void read_two_level_row(const Weight& weight, int64_t index, float* __restrict row) {
  const int64_t panel = index / kPanel, lane = index % kPanel;
  const int8_t* const codes = gathered_codes<WeightFormat::uint4>(weight, index);
  const int32_t* words = weight.blocks + panel * weight.panel_words + kPanel + lane;
  for (int64_t b = 0; b < weight.block_count; ++b) {
    const int32_t byte = words[b / 4 * kPanel] >> b % 4 * 8;
    for (int64_t k = b * kTwoLevelBlock; k < (b + 1) * kTwoLevelBlock; ++k) {
      const int code = codes[k] - (byte & 15);
      row[k] = float(code * (byte >> 4 & 15)) * weight.scale[index];
    }
  }
}

void read_plain_row(const Weight& weight, int64_t index, float* __restrict row) {
  const int64_t width = weight.in_features;
  const auto* codes = reinterpret_cast<const int8_t*>(weight.codes) + index * width;
  const float scale = weight.scale[index];
  for (int64_t k = 0; k < width; ++k) row[k] = codes[k] * scale;
}

auto row_reader(const Weight& weight) {
  if (!weight.blocks) return read_plain_row;
  switch (weight.format) {
    case WeightFormat::int8:
      return read_packed_row<WeightFormat::int8>;
    case WeightFormat::uint8:
      return read_packed_row<WeightFormat::uint8>;
    case WeightFormat::uint4:
      return read_packed_row<WeightFormat::uint4>;
    default:
      return read_two_level_row;
  }
}

}  // namespace

void embedding(const int64_t* indices, int64_t count, const Weight& weight, Rotation rotation,
               float* rows) {
  const auto read_row = row_reader(weight);
  const Path& kernels = path();
  const int64_t width = weight.in_features;
  for_rows(count, width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      float* const row = rows + i * width;
      read_row(weight, indices[i], row);
      if (!rotation.block) continue;
      kernels.rotate(row, width, {nullptr, rotation.block}, row);
      for (int64_t k = 0; k < width; ++k) row[k] *= rotation.factors[k];
    }
  });
}

}  // namespace gq
