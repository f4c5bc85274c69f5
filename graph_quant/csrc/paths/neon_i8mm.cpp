// The block product on Arm's i8mm, which multiplies 2 x 8 codes by 8 x 2 weights. Two of a panel's
// steps are zipped into that form as they are read. Every other kernel is neon_dot's.
#include <arm_neon.h>

#include "../path.h"
#include "tiled_rows.h"

#define GQ_UNROLL _Pragma("GCC unroll 8")

namespace gq {
namespace {

constexpr int64_t kTileRows = 8, kTileChannels = 8, kDepth = 8, kStepBytes = 4 * kPanel;

int64_t groups_in_a_row(int64_t width) { return (width + kDepth - 1) / kDepth; }

// For each pair of rows and each pair of channels.
using TileSums = int32x4_t[kTileRows / 2][kTileChannels / 2];

inline int32x4_t load_words(const uint8_t* from) { return vreinterpretq_s32_u8(vld1q_u8(from)); }

template <bool HasSecondStep>
inline void multiply_group(TileSums& sums, const uint8_t* rows, const uint8_t* weights) {
  int8x16_t channels[kTileChannels / 2];
  GQ_UNROLL for (int v = 0; v < kTileChannels / 4; ++v) {
    const int32x4_t first = load_words(weights + 16 * v);
    const int32x4_t second =
        HasSecondStep ? load_words(weights + kStepBytes + 16 * v) : int32x4_t{};
    channels[2 * v] = vreinterpretq_s8_s32(vzip1q_s32(first, second));
    channels[2 * v + 1] = vreinterpretq_s8_s32(vzip2q_s32(first, second));
  }
  GQ_UNROLL for (int r = 0; r < kTileRows / 2; ++r) {
    const int8x16_t two_rows = vreinterpretq_s8_u8(vld1q_u8(rows + 16 * r));
    GQ_UNROLL for (int c = 0; c < kTileChannels / 2; ++c) {
      sums[r][c] = vmmlaq_s32(sums[r][c], two_rows, channels[c]);
    }
  }
}

void multiply_tile(const uint8_t* rows, const uint8_t* weights, int64_t steps, int32_t* result) {
  TileSums sums = {};
  for (int64_t group = 0; group < steps / 2; ++group) {
    multiply_group<true>(sums, rows + group * kTileRows * kDepth, weights + 2 * group * kStepBytes);
  }
  if (steps % 2) {
    multiply_group<false>(sums, rows + steps / 2 * kTileRows * kDepth,
                          weights + (steps - 1) * kStepBytes);
  }
  GQ_UNROLL for (int r = 0; r < kTileRows / 2; ++r) {
    GQ_UNROLL for (int c = 0; c < kTileChannels / 2; c += 2) {
      const int32x4_t a = sums[r][c], b = sums[r][c + 1];
      int32_t* const upper = result + 2 * r * kPanel + 2 * c;
      vst1q_s32(upper, vcombine_s32(vget_low_s32(a), vget_low_s32(b)));
      vst1q_s32(upper + kPanel, vcombine_s32(vget_high_s32(a), vget_high_s32(b)));
    }
  }
}

void multiply_block(const PackedBlock& block, const BlockWeights& weights, int32_t* sums) {
  const int64_t row_bytes = groups_in_a_row(block.width) * kDepth;
  for (int64_t p = 0; p < weights.panels; ++p, sums += block_sums_of_a_panel(block.count)) {
    for (int64_t row = 0; row < block.count; row += kTileRows) {
      for (int64_t channel = 0; channel < kPanel; channel += kTileChannels) {
        multiply_tile(block.codes + row * row_bytes,
                      weights.codes + p * weights.panel_bytes + 4 * channel,
                      weights.panel_bytes / kStepBytes, sums + row * kPanel + channel);
      }
    }
  }
}

}  // namespace

extern const BlockProduct neon_i8mm_blocks;
const BlockProduct neon_i8mm_blocks = {kTileRows, 64, pack_tiles<kTileRows, kDepth>,
                                       multiply_block};

}  // namespace gq
