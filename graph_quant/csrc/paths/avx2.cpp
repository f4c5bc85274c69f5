#include "../simd/avx2.h"

namespace gq {
namespace {

constexpr int kTileRows = 5;
constexpr int kAccumulators = 10;

// vpmaddubsw adds two products in a saturating int16. Weights that are not pair-safe go
// through it one product at a time.
template <bool PairSafe>
GQ_INLINE Ints dot(Ints sums, Ints codes, Ints weights) {
  if constexpr (PairSafe) {
    // In assembly, or the compiler gathers the products first and spills the sums.
    Ints products;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+x"(sums), "=&x"(products)
        : "x"(codes), "x"(weights), "x"(splat(0x10001)));
    return sums;
  } else {
    const Ints even = codes & 0x00ff00ff;
    return dot<true>(dot<true>(sums, even, weights), codes ^ even, weights);
  }
}

}  // namespace
}  // namespace gq

#define GQ_PATH avx2_path
#include "../kernels/all.h"
