// With GQ_SIMDE, SIMDe's plain C stands in for the instructions, to test a path on any x86.
#pragma once

#ifdef GQ_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/fma.h>
// SIMDe 0.7.4 declares this alias with the wrong arguments.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#else
#include <immintrin.h>
#endif
