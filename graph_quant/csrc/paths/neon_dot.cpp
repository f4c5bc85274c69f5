#include "../simd/neon.h"

namespace gq {
namespace {

constexpr bool kSignedCodes = true;
constexpr int kTileRows = 5;
constexpr int kAccumulators = 20;
constexpr int kFloatAccumulators = 24;

template <bool PairSafe>
GQ_INLINE Ints dot(Ints sums, Ints codes, Ints weights) {
  return vdotq_s32(sums, int8x16_t(codes), int8x16_t(weights));
}

}  // namespace
}  // namespace gq

#define GQ_PATH neon_dot_path
#include "../kernels/all.h"
