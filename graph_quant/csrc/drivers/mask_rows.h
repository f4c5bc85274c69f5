// Finds the stretch of keys that a mask leaves a query. The rest are never computed.
#pragma once

#include <algorithm>
#include <cstring>

#include "drivers.h"

namespace gq {

inline MaskRow read_kept_keys(const uint8_t* keep, int64_t end) {
  const auto* hidden = static_cast<const uint8_t*>(std::memchr(keep, 0, end));
  if (!hidden) return {0, end, nullptr, nullptr};
  const auto* later = static_cast<const uint8_t*>(std::memchr(hidden, 1, keep + end - hidden));
  if (!later) return {0, hidden - keep, nullptr, nullptr};
  while (!keep[end - 1]) --end;
  return {hidden == keep ? later - keep : 0, end, keep, nullptr};
}

inline MaskRow read_added_scores(const float* add, int64_t keys) {
  // Beside a score that is not as low, its weight is exactly zero.
  constexpr float kHidden = -1e30f, kOrdinary = -1e20f;
  int64_t begin = 0, end = keys;
  while (end > 0 && add[end - 1] < kHidden) --end;
  while (begin < end && add[begin] < kHidden) ++begin;
  const bool has_ordinary = begin < end && add[begin] > kOrdinary;
  return {has_ordinary ? begin : 0, has_ordinary ? end : keys, nullptr, add};
}

inline MaskRow read_mask_row(const AttentionMask& mask, int64_t offset, int64_t query,
                             int64_t keys) {
  const int64_t end = mask.causal ? std::min(keys, query + 1) : keys;
  if (mask.keep) return read_kept_keys(mask.keep + offset, end);
  return mask.add ? read_added_scores(mask.add + offset, end) : MaskRow{0, end, nullptr, nullptr};
}

}  // namespace gq
