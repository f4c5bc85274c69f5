// 256-bit primitives, shared by the AVX2 and AVX-VNNI paths.
#pragma once

#define GQ_LANES 8
#include "vector.h"
#include "x86.h"

namespace gq {
namespace {

constexpr bool kSignedCodes = false;
constexpr int kFloatAccumulators = 12;

GQ_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Beside a constant, GCC would compare and blend.
GQ_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }

GQ_INLINE Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }

GQ_INLINE __m256i first_lanes(int count) { return __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count); }

GQ_INLINE Floats load_first(const float* from, int count) {
  return _mm256_maskload_ps(from, first_lanes(count));
}

GQ_INLINE void store_first(float* to, Floats v, int count) {
  _mm256_maskstore_ps(to, first_lanes(count), v);
}

GQ_INLINE void store_low_bytes(uint8_t* to, Ints v) {
  const __m256i gathered = _mm256_shuffle_epi8(__m256i(v), _mm256_set1_epi32(0x0c080400));
  const __m128i low = _mm256_castsi256_si128(gathered);
  const __m128i high = _mm256_extracti128_si256(gathered, 1);
  store(to, _mm_cvtsi128_si64(_mm_unpacklo_epi32(low, high)));
}

GQ_INLINE void store_codes(uint8_t* to, const Floats (&steps)[4], int32_t zero_point) {
  const auto shifted = [&](Floats a, Floats b) {
    const __m256i shorts = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
    return _mm256_add_epi16(shorts, _mm256_set1_epi16(int16_t(zero_point)));
  };
  const __m256i bytes =
      _mm256_packus_epi16(shifted(steps[0], steps[1]), shifted(steps[2], steps[3]));
  store(to, shuffle<Unpack>(Ints(bytes), Ints(bytes)));
}

GQ_INLINE Ints multiply_pairs(Ints a, Ints b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

GQ_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
  sums += multiply_pairs(a, b);
#ifndef GQ_SIMDE
  // Or the compiler gathers the products first and spills the sums.
  asm("" : "+x"(sums));
#endif
  return sums;
}

GQ_INLINE void store_shorts(int16_t* to, Floats a, Floats b) {
  const __m256i shorts = _mm256_packs_epi32(_mm256_cvtps_epi32(a), _mm256_cvtps_epi32(b));
  store(to, _mm256_permute4x64_epi64(shorts, 0xd8));
}

GQ_INLINE Ints load_bytes_as_shorts(const int8_t* from) {
  return Ints(_mm256_cvtepi8_epi16(load<__m128i>(from)));
}

}  // namespace
}  // namespace gq
