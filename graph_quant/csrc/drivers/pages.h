// The decoding loop's keys and values, in pages that texts can share.
#pragma once

#include <vector>

#include "drivers.h"

namespace gq {

// Where one layer lies in each page.
struct PagedLayer {
  PagedLayer(int64_t offset, int64_t heads, int64_t head_size, bool is_narrow);

  int64_t end() const { return head_offset(heads); }
  int64_t head_offset(int64_t head) const { return offset + head * head_bytes; }

  const int64_t offset, heads, head_size;
  const HeadFormat format;
  const int64_t head_bytes;
  // Eight-bit heads are stored rotated.
  const Rotation rotation;
};

// The first `length` positions of some pages. Neighbouring rows with the same `pages` read them
// together.
struct Past {
  uint8_t* const* pages;
  int64_t length;
};

// Heads of floats, with a last stride of 1.
struct HeadRows {
  const float* values;
  int64_t row_stride, head_stride;

  const float* at(int64_t row, int64_t head) const {
    return values + row * row_stride + head * head_stride;
  }
};

// Writes each row to the last position of its past.
void store_in_pages(const PagedLayer&, const std::vector<Past>&, HeadRows keys, HeadRows values);

struct PagedAttention {
  HeadRows queries;
  int64_t heads;
  float scale;
  // May be null. The first key that the query at each position sees.
  const int32_t* first_keys;
  int64_t first_keys_stride;
  // May be null. For each head, the end of a row that is added to the scores of the last keys.
  const float* bias_end;
  int64_t bias_stride;
  // As in `Attention`.
  float cap;
  const float* sinks;
};

// The output is (rows, heads * head_size).
void paged_attention(const PagedLayer&, const std::vector<Past>&, const PagedAttention&,
                     float* output);

}  // namespace gq
