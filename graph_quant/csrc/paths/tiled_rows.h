// Packs a block's rows for the paths whose instructions multiply whole tiles.
#pragma once

#include <string.h>

#include "../path.h"

namespace gq {
namespace {

// As (rows / Rows, width / Depth) tiles of Rows x Depth codes, padded with zeros.
template <int64_t Rows, int64_t Depth>
PackedBlock pack_tiles(const BlockSource& rows, uint8_t* room) {
  static_assert(kBlockRowAlign % Rows == 0);
  const int64_t tiles_in_a_row = (rows.width + Depth - 1) / Depth;
  for (int64_t r = 0; r < padded_block_rows(rows.count); ++r) {
    uint8_t* to = room + (r / Rows * tiles_in_a_row * Rows + r % Rows) * Depth;
    const int64_t index = r < rows.count ? index_of(rows, r) : kPaddingRow;
    for (int64_t at = 0; at < rows.width; at += Depth, to += Rows * Depth) {
      const int64_t left = index == kPaddingRow ? 0 : rows.width - at;
      if (left >= Depth) {
        memcpy(to, rows.codes + index * rows.stride + at, Depth);
        continue;
      }
      memset(to, 0, Depth);
      if (left) memcpy(to, rows.codes + index * rows.stride + at, left);
    }
  }
  return {room, rows.count, rows.width, 0};
}

}  // namespace
}  // namespace gq
