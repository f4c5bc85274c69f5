// A software model of the AMX instructions that paths/amx.cpp uses. It aborts where the hardware
// would fault. With AMX_MODEL_IS_WRONG in the environment, its products are off by one.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace amx_model {

struct Tile {
  int rows = 0, row_bytes = 0;
  uint8_t data[16][64] = {};
};

inline thread_local Tile tiles[8];

inline void require(bool condition) {
  if (!condition) std::abort();
}

inline Tile& configured(int index) {
  require(index < 8 && tiles[index].rows);
  return tiles[index];
}

inline void release() {
  for (Tile& tile : tiles) tile = {};
}

inline void configure(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  require(bytes[0] == 1);
  for (int at = 1; at < 16; ++at) require(bytes[at] == 0);
  for (int i = 0; i < 16; ++i) {
    const int row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, rows = bytes[48 + i];
    require(i < 8 ? row_bytes <= 64 && rows <= 16 && !rows == !row_bytes : !rows && !row_bytes);
    if (i < 8) tiles[i] = {rows, row_bytes};
  }
}

inline void zero(int index) { std::memset(configured(index).data, 0, sizeof Tile::data); }

inline void load(int index, const void* from, int64_t stride) {
  Tile& tile = configured(index);
  for (int r = 0; r < tile.rows; ++r) {
    std::memcpy(tile.data[r], static_cast<const char*>(from) + r * stride, tile.row_bytes);
  }
}

inline void store(int index, void* to, int64_t stride) {
  const Tile& tile = configured(index);
  for (int r = 0; r < tile.rows; ++r) {
    std::memcpy(static_cast<char*>(to) + r * stride, tile.data[r], tile.row_bytes);
  }
}

inline void dot_unsigned_by_signed(int sums, int left, int right) {
  static const int error = std::getenv("AMX_MODEL_IS_WRONG") != nullptr;
  Tile &c = configured(sums), &a = configured(left), &b = configured(right);
  require(sums != left && sums != right && left != right);
  require(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
  for (int m = 0; m < c.rows; ++m) {
    for (int n = 0; n < c.row_bytes; n += 4) {
      uint32_t sum;
      std::memcpy(&sum, &c.data[m][n], sizeof sum);
      for (int k = 0; k < a.row_bytes; ++k) sum += a.data[m][k] * int8_t(b.data[k / 4][n + k % 4]);
      sum += error;
      std::memcpy(&c.data[m][n], &sum, sizeof sum);
    }
  }
}

}  // namespace amx_model

#define GQ_TILE_CONFIGURE amx_model::configure
#define GQ_TILE_RELEASE amx_model::release
#define GQ_TILE_ZERO amx_model::zero
#define GQ_TILE_LOAD amx_model::load
#define GQ_TILE_STORE amx_model::store
#define GQ_TILE_DOT amx_model::dot_unsigned_by_signed
