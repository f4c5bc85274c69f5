// The block product on Intel's AMX. A panel's 16 steps are a tile as they lie, so only the rows are
// packed. Every other kernel is avx512_vnni's.
#include <string.h>

#include "../path.h"
#include "tiled_rows.h"

// The tests put a software model of these instructions in their place.
#ifdef GQ_AMX_MODEL
#include GQ_AMX_MODEL
#else
// In assembly, since GCC's intrinsics do not tell it which memory they touch.
#define GQ_TILE_CONFIGURE(config) asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory")
#define GQ_TILE_RELEASE() asm volatile("tilerelease")
#define GQ_TILE_ZERO(tile) asm volatile("tilezero %%tmm" #tile : :)
#define GQ_TILE_LOAD(tile, from, stride) \
  asm volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(from), "r"(stride) : "memory")
#define GQ_TILE_STORE(tile, to, stride) \
  asm volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(to), "r"(stride) : "memory")
#define GQ_TILE_DOT(sums, unsigned_rows, signed_columns) \
  asm volatile("tdpbusd %%tmm" #signed_columns ", %%tmm" #unsigned_rows ", %%tmm" #sums : :)
#endif

namespace gq {
namespace {

constexpr int64_t kTileRows = 16, kRowBytes = 64, kTileBytes = kTileRows * kRowBytes;

struct TileConfig {
  uint8_t palette, first_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static_assert(sizeof(TileConfig) == 64);

alignas(64) constexpr TileConfig kEightFullTiles{
    1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

int64_t tiles_in_a_row(int64_t width) { return (width + kRowBytes - 1) / kRowBytes; }

// A panel whose last tile may be short.
class PanelTiles {
 public:
  PanelTiles(const uint8_t* codes, int64_t bytes) : codes_(codes), whole_(bytes / kTileBytes) {
    if (bytes % kTileBytes == 0) return;
    memset(last_, 0, sizeof last_);
    memcpy(last_, codes + whole_ * kTileBytes, bytes % kTileBytes);
  }

  const uint8_t* at(int64_t k) const { return k < whole_ ? codes_ + k * kTileBytes : last_; }

 private:
  const uint8_t* const codes_;
  const int64_t whole_;
  alignas(64) uint8_t last_[kTileBytes];
};

// Tiles 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the weights.
template <bool TwoRowTiles, bool TwoPanels>
void multiply_tiles(const uint8_t* rows, int64_t depth, const PanelTiles& left,
                    const PanelTiles& right, int32_t* sums, int64_t of_a_panel) {
  const uint8_t* const lower_rows = TwoRowTiles ? rows + depth * kTileBytes : nullptr;
  GQ_TILE_ZERO(0);
  GQ_TILE_ZERO(1);
  GQ_TILE_ZERO(2);
  GQ_TILE_ZERO(3);
  for (int64_t k = 0; k < depth; ++k) {
    GQ_TILE_LOAD(4, rows + k * kTileBytes, kRowBytes);
    GQ_TILE_LOAD(6, left.at(k), kRowBytes);
    GQ_TILE_DOT(0, 4, 6);
    if (TwoPanels) GQ_TILE_LOAD(7, right.at(k), kRowBytes);
    if (TwoPanels) GQ_TILE_DOT(1, 4, 7);
    if (TwoRowTiles) GQ_TILE_LOAD(5, lower_rows + k * kTileBytes, kRowBytes);
    if (TwoRowTiles) GQ_TILE_DOT(2, 5, 6);
    if (TwoRowTiles && TwoPanels) GQ_TILE_DOT(3, 5, 7);
  }
  constexpr int64_t kLower = kTileRows * kPanel;
  GQ_TILE_STORE(0, sums, kRowBytes);
  if (TwoPanels) GQ_TILE_STORE(1, sums + of_a_panel, kRowBytes);
  if (TwoRowTiles) GQ_TILE_STORE(2, sums + kLower, kRowBytes);
  if (TwoRowTiles && TwoPanels) GQ_TILE_STORE(3, sums + of_a_panel + kLower, kRowBytes);
}

template <bool TwoPanels>
void multiply_panels(const PackedBlock& block, const uint8_t* codes, int64_t panel_bytes,
                     int32_t* sums) {
  const PanelTiles left(codes, panel_bytes);
  const PanelTiles right(codes + panel_bytes, TwoPanels ? panel_bytes : 0);
  const int64_t depth = tiles_in_a_row(block.width),
                of_a_panel = block_sums_of_a_panel(block.count);
  for (int64_t row = 0; row < block.count; row += 2 * kTileRows) {
    const bool has_two = block.count - row > kTileRows;
    (has_two ? multiply_tiles<true, TwoPanels>
             : multiply_tiles<false, TwoPanels>)(block.codes + row * depth * kRowBytes, depth, left,
                                                 right, sums + row * kPanel, of_a_panel);
  }
}

void multiply_block(const PackedBlock& block, const BlockWeights& weights, int32_t* sums) {
  // Each time, since another library may have configured this thread's tiles meanwhile.
  GQ_TILE_CONFIGURE(&kEightFullTiles);
  for (int64_t p = 0; p < weights.panels; p += 2) {
    (p + 1 < weights.panels
         ? multiply_panels<true>
         : multiply_panels<false>)(block, weights.codes + p * weights.panel_bytes,
                                   weights.panel_bytes,
                                   sums + p * block_sums_of_a_panel(block.count));
  }
  GQ_TILE_RELEASE();
}

}  // namespace

extern const BlockProduct amx_blocks;
const BlockProduct amx_blocks = {kTileRows, kRowBytes, pack_tiles<kTileRows, kRowBytes>,
                                 multiply_block};

}  // namespace gq
