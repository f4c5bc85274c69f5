// With GQ_SIMDE, SIMDe's plain C stands in for the instructions, to test a path on any x86.
#pragma once

#ifdef GQ_SIMDE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/fma.h>
#else
#include <immintrin.h>
#endif
