// One tile of queries on one head's pages, for the decoding loop and for integer attention.
#pragma once

#include <cmath>

#include "dispatch.h"
#include "pages.h"
#include "runtime.h"

namespace gq {

// One head as the kernels take it: rotated if need be, and padded with zeros.
class PreparedHead {
 public:
  PreparedHead(const PagedLayer& layer, const float* values) : values_(values) {
    if (!layer.rotation.block && layer.format.size == layer.head_size) return;
    std::fill(std::copy_n(values_, layer.head_size, room_), room_ + layer.format.size, 0.0f);
    if (layer.rotation.block)
      path().rotate({room_, 1, layer.format.size, 0}, layer.rotation, room_);
    values_ = room_;
  }

  const float* values() const { return values_; }

 private:
  const float* values_;
  alignas(64) float room_[kLargestPagedHead];
};

// The keys that any of a tile's queries sees.
struct KeyRange {
  static constexpr int64_t kSegmentKeys = kSegmentPages * kPage;
  int64_t begin = INT64_MAX, end = 0;

  void include(const MaskRow& mask) {
    if (mask.end) begin = std::min(begin, mask.begin), end = std::max(end, mask.end);
  }
  int64_t first_segment() const { return begin / kSegmentKeys; }
  int64_t segment_count() const { return end ? ceil_div(end, kSegmentKeys) - first_segment() : 0; }
};

// Of one segment's results.
inline int64_t tile_floats(const PagedLayer& layer) {
  return kQueryTile * partial_floats(layer.format.size);
}

class PagedTile {
 public:
  PagedTile(const Path& kernels, const PagedLayer& layer, float cap)
      : kernels_(kernels), layer_(layer), cap_(cap) {}

  void add_query(const float* values, float scale, const MaskRow& mask) {
    const PreparedHead query(layer_, values);
    const int64_t size = layer_.format.size;
    // Each rotation makes a vector longer by the root of its block.
    if (layer_.rotation.block) scale /= float(layer_.rotation.block);
    scale *= kernels_.round_query(query.values(), size, codes_ + count_ * size);
    queries_[count_++] = {scale, mask};
  }

  // To one of the range's segments, counted from its first.
  void attend(uint8_t* const* pages, int64_t head, KeyRange keys, int64_t index,
              float* partials) const {
    const int64_t start = (keys.first_segment() + index) * kSegmentPages;
    const int64_t first = std::max(start, keys.begin / kPage), last = (keys.end - 1) / kPage;
    Segment segment{layer_.format, first * kPage,
                    std::min(start + kSegmentPages, last + 1) - first};
    for (int64_t p = 0; p <= segment.page_count; ++p) {
      segment.pages[p] = pages[std::min(first + p, last)] + layer_.head_offset(head);
    }
    kernels_.attend_to_segment(segment, {queries_, codes_, count_, cap_}, partials);
  }

 private:
  const Path& kernels_;
  const PagedLayer& layer_;
  const float cap_;
  int64_t count_ = 0;
  PagedQuery queries_[kQueryTile];
  alignas(64) int16_t codes_[kQueryTile * kLargestPagedHead];
};

// Joins what the segments gave one of a tile's queries. One that it does not see adds exactly zero.
// `sink` may be null.
inline void merge_segments(const PagedLayer& layer, const float* partials, int64_t segments,
                           int64_t query, const float* sink, float* result) {
  const int64_t size = layer.format.size, stride = tile_floats(layer), end = segments * stride;
  partials += query * partial_floats(size);
  float highest = -INFINITY, total = 0;
  for (int64_t at = 0; at < end; at += stride) highest = std::max(highest, partials[at + size]);
  alignas(64) float sums[kLargestPagedHead];
  const Path& kernels = path();
  if (!segments) std::fill_n(sums, size, 0.0f);
  for (int64_t at = 0; at < end; at += stride) {
    const float own = partials[at + size], factor = own == highest ? 1 : std::exp(own - highest);
    total += factor * partials[at + size + 1];
    kernels.scale_and_add(partials + at, size, factor, at ? sums : nullptr, sums);
  }
  if (sink && highest != -INFINITY) total += std::exp(*sink - highest) * (1 << kWeightBits);
  if (layer.rotation.block) {
    kernels.rotate({sums, 1, size, 0}, layer.rotation, sums);
    total *= float(layer.rotation.block);
  }
  // A query that may see nothing gives zeros, as in torch.
  const float share = total == 0 ? 0 : 1 / total;
  kernels.scale_and_add(sums, layer.head_size, share, nullptr, result);
}

}  // namespace gq
