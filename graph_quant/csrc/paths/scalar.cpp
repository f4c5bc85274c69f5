// Plain C++ with no intrinsics: runs on every CPU.
#define GQ_LANES 4
#include "../simd/portable.h"

namespace gq {
namespace {

using namespace portable;

constexpr bool kSignedCodes = false;
constexpr int kTileRows = 2;
constexpr int kAccumulators = 8;
constexpr int kFloatAccumulators = 12;

GQ_INLINE float fma(float a, float b, float c) {
#if defined(__x86_64__) && !defined(__FMA__)
  // The C library's software fmaf is slow. Rounding twice, through double, differs from it
  // only at a float's midpoint or among the denormals.
  const double sum = double(a) * b + c;
  const bool midpoint = (load<uint64_t>(&sum) & 0x1fffffff) == 0x10000000;
  if (!midpoint && (__builtin_fabs(sum) >= 0x1p-126 || sum == 0)) return float(sum);
#endif
  return __builtin_fmaf(a, b, c);
}

#if defined(__x86_64__) && !defined(__FMA__)
// Inlined everywhere, its branches would take minutes to compile.
__attribute__((noinline))
#endif
Floats fma(Floats a, Floats b, Floats c) {
  return Floats{fma(a[0], b[0], c[0]), fma(a[1], b[1], c[1]), fma(a[2], b[2], c[2]),
                fma(a[3], b[3], c[3])};
}

template <bool PairSafe>
GQ_INLINE Ints dot(Ints sums, Ints codes, Ints weights) {
  typedef int16_t Shorts __attribute__((vector_size(16)));
  // One u8 x s8 product always fits in 16 bits.
  const Ints even = Ints(Shorts(Halves(codes) & 255) * (Shorts(Halves(weights) << 8) >> 8));
  const Ints odd = Ints(Shorts(Halves(codes) >> 8) * (Shorts(weights) >> 8));
  return sums + multiply_pairs(even, splat(0x10001)) + multiply_pairs(odd, splat(0x10001));
}

}  // namespace
}  // namespace gq

#define GQ_PATH scalar_path
#include "../kernels/all.h"
