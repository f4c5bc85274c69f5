// Between a path's block product, which gives integer sums for all rows at once, and the output
// stage, which takes a tile's floats. path.h has the contract.
#pragma once

#include "one_sum_tile.h"

namespace gq {
namespace {

// What the register tile gives for one row and a vector of channels.
GQ_INLINE Floats scaled_block_sums(const int32_t* sums, Words weight_sums, int32_t centre,
                                   const BlockTerm& term) {
  const Words offsets = weight_sums * uint32_t(centre + term.minus_zero_point);
  return to_floats(Ints(load<Words>(sums) + offsets)) * term.scale;
}

// Of `count` rows from `row` on.
GQ_INLINE void totals_from_block(const Rows& rows, const int32_t* sums, const int32_t* weight_sums,
                                 int64_t panels, int64_t row, int64_t count, float* totals) {
  const int32_t centre = rows.blocks->centre;
  const int64_t of_a_panel = block_sums_of_a_panel(rows.count);
  for (int64_t r = 0; r < count; ++r) {
    const BlockTerm term = rows.terms[row + r];
    for (int64_t p = 0; p < panels; ++p) {
      GQ_UNROLL for (int at = 0; at < kPanel; at += kLanes) {
        const int32_t* const own = sums + p * of_a_panel + (row + r) * kPanel + at;
        store(totals + r * kSumsStride + p * kPanel + at,
              scaled_block_sums(own, load<Words>(weight_sums + p * kPanel + at), centre, term));
      }
    }
  }
}

}  // namespace
}  // namespace gq
