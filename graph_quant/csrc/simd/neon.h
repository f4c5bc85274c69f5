// 128-bit primitives for Arm. The portable forms of these compile to several times the
// instructions.
#pragma once

#include <arm_neon.h>

#define GQ_LANES 4
#include "portable.h"

namespace gq {
namespace {

// The portable pair products are the shorter in a tile, where each operand is unpacked only once.
using portable::add_pair_products;
using portable::load_first;
using portable::multiply_pairs;
using portable::store_first;

GQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

GQ_INLINE int16x8_t rounded_shorts(Floats a, Floats b) {
  return vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(a)), vcvtnq_s32_f32(b));
}

GQ_INLINE void store_shorts(int16_t* to, Floats a, Floats b) { store(to, rounded_shorts(a, b)); }

GQ_INLINE void store_low_bytes(uint8_t* to, Ints v) {
  const uint8x8_t bytes = vqtbl1_u8(uint8x16_t(v), vcreate_u8(0x0c080400));
  store(to, vget_lane_u32(uint32x2_t(bytes), 0));
}

GQ_INLINE void store_codes(uint8_t* to, const Floats (&steps)[4], int32_t zero_point) {
  // NaN must give the code 0, as on the other paths.
  const auto number = [&](int i) { return vmaxnmq_f32(steps[i], splat(-0x1p14f)); };
  const auto shifted = [&](int i) {
    return vaddq_s16(rounded_shorts(number(i), number(i + 1)), vdupq_n_s16(int16_t(zero_point)));
  };
  store(to, vqmovun_high_s16(vqmovun_s16(shifted(0)), shifted(2)));
}

GQ_INLINE Ints load_bytes_as_shorts(const int8_t* from) { return Ints(vmovl_s8(vld1_s8(from))); }

}  // namespace
}  // namespace gq
