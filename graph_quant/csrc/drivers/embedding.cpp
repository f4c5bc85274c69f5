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

void read_float_row(const Weight& weight, int64_t index, float* __restrict row) {
  const int64_t bytes = weight.in_features * sizeof(float);
  std::memcpy(row, weight.codes + index * bytes, bytes);
}

auto row_reader(const Weight& weight) {
  if (!weight.scale) return read_float_row;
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

void read_row(const Path& kernels, const Table& table, int64_t index, float* row) {
  const auto& [weight, rotation] = table;
  row_reader(weight)(weight, index, row);
  if (!rotation.block) return;
  kernels.rotate({row, 1, weight.in_features, 0}, {nullptr, rotation.block}, row);
  for (int64_t k = 0; k < weight.in_features; ++k) row[k] *= rotation.factors[k];
}

// The rows of a large table are seldom in cache.
void prefetch_row(const Weight& weight, int64_t index) {
  if (weight.blocks) return;
  const int64_t bytes = weight.in_features * (weight.scale ? 1 : sizeof(float));
  for (int64_t at = 0; at < std::min<int64_t>(bytes, 256); at += 64)
    __builtin_prefetch(weight.codes + index * bytes + at);
  if (weight.scale) __builtin_prefetch(weight.scale + index);
}

void pool_bag(const Path& kernels, const Bags& bags, int64_t bag, const Table& table,
              float* __restrict pooled) {
  constexpr int64_t kAhead = 24;
  thread_local Scratch<float> scratch;
  const Weight& weight = table.weight;
  const int64_t width = weight.in_features, last = bags.bounds[bags.count] - 1;
  const bool adds_codes = weight.scale && !weight.blocks && !table.rotation.block &&
                          !bags.factors && bags.mode != BagMode::max;
  float* const row = adds_codes ? nullptr : scratch.reserve(width);
  std::fill_n(pooled, width, 0.0f);
  int64_t count = 0;
  for (int64_t i = bags.bounds[bag]; i < bags.bounds[bag + 1]; ++i) {
    prefetch_row(weight, bags.indices[std::min(i + kAhead, last)]);
    const int64_t index = bags.indices[i];
    if (index == bags.padding_index) continue;
    ++count;
    if (adds_codes) {
      const auto* const codes = reinterpret_cast<const int8_t*>(weight.codes) + index * width;
      kernels.add_scaled_codes(codes, weight.scale[index], width, pooled);
      continue;
    }
    read_row(kernels, table, index, row);
    if (bags.mode != BagMode::max) {
      kernels.scale_and_add(row, width, bags.factors ? bags.factors[i] : 1, pooled, pooled);
    } else {
      for (int64_t k = 0; k < width; ++k)
        pooled[k] = count == 1 || row[k] > pooled[k] ? row[k] : pooled[k];
    }
  }
  if (bags.mode != BagMode::mean || !count) return;
  for (int64_t k = 0; k < width; ++k) pooled[k] /= float(count);
}

}  // namespace

void embedding(const int64_t* indices, int64_t count, const Table& table, float* rows) {
  const Path& kernels = path();
  const int64_t width = table.weight.in_features;
  for_rows(count, width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      float* const row = rows + i * width;
      // Padding and token types come in runs.
      if (i > begin && indices[i] == indices[i - 1]) {
        std::copy_n(row - width, width, row);
      } else {
        read_row(kernels, table, indices[i], row);
      }
    }
  });
}

void embedding_bag(const Bags& bags, const Table& table, float* rows) {
  const Path& kernels = path();
  const int64_t width = table.weight.in_features;
  const int64_t mean_size = 1 + bags.bounds[bags.count] / std::max<int64_t>(bags.count, 1);
  for_rows(bags.count, mean_size * width / 2, [&](int64_t begin, int64_t end) {
    for (int64_t bag = begin; bag < end; ++bag)
      pool_bag(kernels, bags, bag, table, rows + bag * width);
  });
}

}  // namespace gq
