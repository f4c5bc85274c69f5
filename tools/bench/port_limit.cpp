// Prints the GMAC/s of one core's multiply ports for a kernel path, with nothing else to do.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>

#define GQ_TWELVE(step) \
  step(0) step(1) step(2) step(3) step(4) step(5) step(6) step(7) step(8) step(9) step(10) step(11)

#if defined(__x86_64__)
#define GQ_AVX512(i) "vpdpbusd %%zmm14, %%zmm15, %%zmm" #i "\n"
#define GQ_AVX_VNNI(i) "%{vex%} vpdpbusd %%ymm14, %%ymm15, %%ymm" #i "\n"
#define GQ_AVX2(i) \
  "vpmaddubsw %%ymm14, %%ymm15, %%ymm" #i "\nvpmaddwd %%ymm14, %%ymm15, %%ymm" #i "\n"
#define GQ_REGISTER(i) "xmm" #i,
#else
#define GQ_NEON(i) "sdot v" #i ".4s, v14.16b, v15.16b\n"
#define GQ_REGISTER(i) "v" #i,
#endif

#define GQ_RATE(step, products)                                          \
  best_rate(12 * products, [] {                                          \
    asm volatile(GQ_TWELVE(step) : : : GQ_TWELVE(GQ_REGISTER) "memory"); \
  })

template <class Round>
double best_rate(int products_per_round, Round round) {
  constexpr int kRounds = 500'000;
  double best = 0;
  for (int attempt = 0; attempt < 50; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kRounds; ++i) round();
    const std::chrono::duration<double, std::nano> spent = std::chrono::steady_clock::now() - start;
    best = std::max(best, double(kRounds) * products_per_round / spent.count());
  }
  return best;
}

int main(int argc, char** argv) {
  const std::string path = argc > 1 ? argv[1] : "";
  double rate = 0;
#if defined(__x86_64__)
  if (path == "avx512_vnni") rate = GQ_RATE(GQ_AVX512, 64);
  if (path == "avx_vnni") rate = GQ_RATE(GQ_AVX_VNNI, 32);
  if (path == "avx2") rate = GQ_RATE(GQ_AVX2, 32);
#else
  if (path == "neon_dot") rate = GQ_RATE(GQ_NEON, 16);
#endif
  std::printf("%.1f\n", rate);
}
