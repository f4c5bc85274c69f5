// With GQ_SIMDE, SIMDe's plain C stands in for the instructions, to test a path on any x86.
#pragma once

#ifdef GQ_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/fma.h>
// SIMDe 0.7.4 declares this alias with the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe 0.7.2, which Ubuntu 24.04 has, lacks this instruction. To each 32-bit lane it adds the
// products of that lane's four unsigned codes and four signed weights.
template <typename Lanes>
inline Lanes emulated_dpbusd(Lanes sums, Lanes codes, Lanes weights) {
  for (unsigned lane = 0; lane < sizeof(Lanes) / 4; ++lane) {
    uint32_t sum = sums[lane];
    for (int shift = 0; shift < 32; shift += 8) {
      sum += uint8_t(codes[lane] >> shift) * int8_t(weights[lane] >> shift);
    }
    sums[lane] = int32_t(sum);
  }
  return sums;
}
#else
#include <immintrin.h>
#endif
