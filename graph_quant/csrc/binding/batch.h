// The rows of one step of `decode`, and the steps that only such a program has.
#pragma once

#include "../drivers/pages.h"
#include "boxing.h"

namespace gq {

struct PagedRows {
  std::vector<Past> pasts;
  // Every page has at least so many bytes.
  int64_t page_bytes = INT64_MAX;
};

struct Batch {
  // The rows' own texts, and what an encoder made of their sources.
  PagedRows own, source;
  bool is_narrow;
  // For each row. A text with a memory has only one row.
  std::vector<const Tensor*> memories = {};
};

PagedLayer read_paged_layer(int64_t offset, int64_t heads, int64_t head_size, bool is_narrow);

namespace steps {

// The tensors are (rows, 1, heads * head_size). A key and a value, if given, are stored first.
Tensor paged_attention(const Batch*& batch, Tensor& query, OptionalTensor& key,
                       OptionalTensor& value, bool reads_source, int64_t offset, int64_t key_heads,
                       int64_t head_size, double scale, OptionalTensor& first_keys, int64_t column,
                       OptionalTensor& bias, double cap, OptionalTensor& sinks);

// Of `count` values from `offset` on, in the memory of each row's text. The second returns `x`.
Tensor read_memory(const Batch*& batch, int64_t offset, int64_t count);
Tensor write_memory(const Batch*& batch, Tensor& x, int64_t offset);

}  // namespace steps
}  // namespace gq
