#define GQ_LANES 16
#include "../simd/portable.h"
#include "../simd/x86.h"

namespace gq {
namespace {

constexpr bool kSignedCodes = false;
constexpr int kTileRows = 6;
constexpr int kAccumulators = 24;
constexpr int kFloatAccumulators = 24;

using portable::store_shorts;

#ifdef GQ_SIMDE
// SIMDe lacks the masked loads and stores, and rounds its 512-bit FMA twice on some hosts.
using portable::add_pair_products;
using portable::load_bytes_as_shorts;
using portable::load_first;
using portable::store_codes;
using portable::store_first;
using portable::store_low_bytes;

inline Floats fma(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
#else
GQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// Beside a constant, GCC would compare and blend.
GQ_INLINE Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }

GQ_INLINE Floats smaller(Floats a, Floats b) { return _mm512_maskz_min_ps(0xffff, a, b); }

// The driver checks that the CPU has it.
#define GQ_HAS_PAIR_PRODUCT
GQ_INLINE Floats pair_product(Floats a, Floats b, Floats sums) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

GQ_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

GQ_INLINE Ints load_bytes_as_shorts(const int8_t* from) {
  return Ints(_mm512_cvtepi8_epi16(load<__m256i>(from)));
}

GQ_INLINE Floats load_first(const float* from, int count) {
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
}

GQ_INLINE void store_first(float* to, Floats v, int count) {
  _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
}

GQ_INLINE void store_low_bytes(uint8_t* to, Ints v) {
  store(to, _mm512_maskz_cvtepi32_epi8(0xffff, __m512i(v)));
}

GQ_INLINE void store_codes(uint8_t* to, const Floats (&steps)[4], int32_t zero_point) {
  const auto rounded = [&](int i) { return _mm512_maskz_cvtps_epi32(0xffff, steps[i]); };
  const auto shifted = [&](int i) {
    return _mm512_add_epi16(_mm512_packs_epi32(rounded(i), rounded(i + 1)),
                            _mm512_set1_epi16(int16_t(zero_point)));
  };
  const Ints bytes = Ints(_mm512_packus_epi16(shifted(0), shifted(2)));
  store(to, shuffle<Unpack>(bytes, bytes));
}
#endif

GQ_INLINE Ints multiply_pairs(Ints a, Ints b) {
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

template <bool PairSafe>
GQ_INLINE Ints dot(Ints sums, Ints codes, Ints weights) {
#ifdef GQ_SIMDE
  return emulated_dpbusd(sums, codes, weights);
#else
  // In assembly, since GCC copies the sums around its intrinsic.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(weights));
  return sums;
#endif
}

}  // namespace
}  // namespace gq

#define GQ_PATH avx512_vnni_path
#include "../kernels/all.h"
