// What the linear and the convolution share about their input rows.
#pragma once

#include <cfloat>
#include <cstring>

#include "runtime.h"

namespace gq {

// A block of input rows stays in L2 while the weights stream past it.
constexpr int64_t kRowBlockBytes = 160 * 1024;
constexpr int64_t kMaxBlockRows = 132;
// With fewer rows each, workers share the rows and split the weights.
constexpr int64_t kLeastRowsPerWorker = 48;
constexpr int64_t kLeastProductsPerWorker = 400'000;
// A row or two cost what it takes to read the weights, which is as much as four rows.
constexpr int64_t kLeastCountedRows = 4;

inline int64_t row_block_count(int64_t rows, int64_t in_features, int64_t strips, int workers) {
  const int64_t most_rows = std::clamp<int64_t>(kRowBlockBytes / in_features, 12, kMaxBlockRows);
  const int64_t for_cache = ceil_div(rows, most_rows);
  // A worker with rows of its own prepares only those.
  if (rows >= workers * kLeastRowsPerWorker) return round_up(for_cache, workers);
  const int64_t for_workers = std::max(rows / kLeastRowsPerWorker, ceil_div(workers, strips));
  return std::min(rows, std::max(for_cache, for_workers));
}

// For a few bytes, a call of `memcpy` costs more than the copy.
inline void copy_short(void* to, const void* from, int64_t bytes) {
  const auto move = [&](int64_t at, size_t size) {
    std::memcpy(static_cast<char*>(to) + at, static_cast<const char*>(from) + at, size);
  };
  if (bytes < 8 || bytes > 64) return move(0, bytes);
  if (bytes <= 16) return move(0, 8), move(bytes - 8, 8);
  if (bytes <= 32) return move(0, 16), move(bytes - 16, 16);
  move(0, 32), move(bytes - 32, 32);
}

// Zeros have a denormal scale, which some CPUs multiply very slowly.
inline float usable_scale(float scale, const uint8_t* codes, int64_t count, int32_t zero_point) {
  const auto is_zero = [&](uint8_t code) { return code == zero_point; };
  return scale < FLT_MIN && std::all_of(codes, codes + count, is_zero) ? 0 : scale;
}

}  // namespace gq
