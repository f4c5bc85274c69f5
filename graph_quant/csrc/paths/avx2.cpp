#include "../simd/avx2.h"

#include "avx2_blocks.h"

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

// Four pairs of products with nibbles fit in int16, and widening them multiplies for free.
// Both halves of a lane have the multiplier.
#define GQ_HAS_NIBBLE_PRODUCTS
GQ_INLINE Ints nibble_products(const uint8_t* codes, const Ints (&nibbles)[4], Ints multiplier) {
  Halves sums{};
  GQ_UNROLL for (int i = 0; i < 4; ++i) {
    sums += pair_products(splat(load<int32_t>(codes + 4 * i)), nibbles[i]);
    asm("" : "+x"(sums));
  }
  return multiply_pairs(Ints(sums), multiplier);
}

}  // namespace
}  // namespace gq

#define GQ_BLOCK_PRODUCT &kAvx2Blocks
#define GQ_PATH avx2_path
#include "../kernels/all.h"
