#include "../simd/avx2.h"

namespace gq {
namespace {

constexpr int kTileRows = 6;
constexpr int kAccumulators = 12;

template <bool PairSafe>
GQ_INLINE Ints dot(Ints sums, Ints codes, Ints weights) {
#ifdef GQ_SIMDE
  return emulated_dpbusd(sums, codes, weights);
#else
  // In assembly, since GCC copies the sums around its intrinsic.
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(codes), "x"(weights));
  return sums;
#endif
}

}  // namespace
}  // namespace gq

#define GQ_PATH avx_vnni_path
#include "../kernels/all.h"
