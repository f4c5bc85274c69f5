// Walks a tensor that is cut into blocks.
#pragma once

#include <functional>
#include <numeric>

#include "drivers.h"
#include "runtime.h"

namespace gq {

inline int64_t product(const std::vector<int64_t>& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

// Calls `visit(offset, length, block)` for each run of consecutive values within one block.
// With `exclusive`, no two threads visit the same block.
template <class Visit>
void for_runs(const Blocks& blocks, bool exclusive, Visit visit) {
  const int64_t count = product(blocks.shape);
  if (count == 0) return;
  if (product(blocks.counts) == 1 && !exclusive) {
    return for_rows(count, 1, [&](int64_t begin, int64_t end) { visit(begin, end - begin, 0); });
  }
  const int64_t width = blocks.shape.back(), run = blocks.size.back(), rows = count / width;
  const auto visit_rows = [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      int64_t block = 0, stride = blocks.counts.back(), rest = row;
      for (int axis = int(blocks.shape.size()) - 2; axis >= 0; --axis) {
        block += rest % blocks.shape[axis] / blocks.size[axis] * stride;
        stride *= blocks.counts[axis];
        rest /= blocks.shape[axis];
      }
      for (int64_t at = 0; at < width; at += run) {
        visit(row * width + at, std::min(run, width - at), block++);
      }
    }
  };
  const bool rows_share_blocks = product(blocks.counts) / blocks.counts.back() != rows;
  if (exclusive && rows_share_blocks) return visit_rows(0, rows);
  for_rows(rows, width, visit_rows);
}

}  // namespace gq
