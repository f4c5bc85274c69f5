// Hands a block of rows to a path that has a block product.
#pragma once

#include "../path.h"
#include "runtime.h"

namespace gq {

inline bool takes_block_product(const Path& kernels, int64_t rows, int64_t width) {
  const BlockProduct* const product = kernels.block_product;
  return product && rows >= product->least_rows && width >= product->least_width;
}

// Packs rows of one sum, or each of `parts` taps' picks of them, in this thread's scratch.
// The rows stay as they are where the path would gain nothing.
inline void add_packed_blocks(const Path& kernels, int64_t width, int64_t parts, Rows& rows) {
  if (!takes_block_product(kernels, rows.count, width)) return;
  const BlockProduct* const product = kernels.block_product;
  thread_local Scratch<uint8_t> code_scratch;
  thread_local Scratch<PackedBlock> block_scratch;
  thread_local Scratch<int32_t> sum_scratch;
  thread_local Scratch<float> total_scratch;
  const int64_t bytes = packed_block_bytes(rows.count, width);
  uint8_t* const room = code_scratch.reserve(parts * bytes);
  PackedBlock* const blocks = block_scratch.reserve(parts);
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t* const picks = rows.picks ? rows.picks + part * rows.count : nullptr;
    const BlockSource source{rows.codes, rows.terms, rows.count, width, rows.stride, picks};
    blocks[part] = product->pack(source, room + part * bytes);
  }
  const int64_t of_a_panel = block_sums_of_a_panel(rows.count);
  rows.block_product = product;
  rows.blocks = blocks;
  rows.block_sums = sum_scratch.reserve(2 * kMaxStrip / kPanel * of_a_panel);
  rows.block_totals = total_scratch.reserve(kTapStrip / kPanel * of_a_panel);
}

}  // namespace gq
