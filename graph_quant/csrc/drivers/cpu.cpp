#include "cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace gq::cpu {

#if defined(__x86_64__)
namespace {

#ifdef GQ_SIMDE
constexpr bool kIsEmulated = true;
#else
constexpr bool kIsEmulated = false;
#endif

struct Features {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit Features(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// Whether the system keeps those registers when it switches between threads.
bool system_saves(unsigned registers) {
  if (!has_all(Features(1).ecx, bit_OSXSAVE)) return false;
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return has_all(low, registers);
}

bool may_use_tiles() {
#ifdef __linux__
  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which older headers lack.
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace

bool has_avx2() {
  constexpr unsigned kYmmRegisters = 0x6;
  return system_saves(kYmmRegisters) && has_all(Features(1).ecx, bit_AVX | bit_FMA) &&
         has_all(Features(7).ebx, bit_AVX2);
}

bool has_avx_vnni() { return has_avx2() && (kIsEmulated || Features(7, 1).eax >> 4 & 1); }

bool has_avx512_vnni() {
  constexpr unsigned kZmmRegisters = 0xe0;
  constexpr unsigned kParts = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  if (!has_avx2()) return false;
  const Features found(7);
  return kIsEmulated || (system_saves(kZmmRegisters) && has_all(found.ebx, kParts) &&
                         has_all(found.ecx, bit_AVX512VNNI));
}

bool has_avx512_bfloat16() { return Features(7, 1).eax >> 5 & 1; }

bool has_amx() {
  constexpr unsigned kTilesAndInt8 = 3u << 24;
  if (!has_avx512_vnni()) return false;
  return kIsEmulated || (has_all(Features(7).edx, kTilesAndInt8) && may_use_tiles());
}
#else
bool has_avx2() { return false; }
bool has_avx_vnni() { return false; }
bool has_avx512_vnni() { return false; }
bool has_avx512_bfloat16() { return false; }
bool has_amx() { return false; }
#endif

#if defined(__aarch64__) && defined(__APPLE__)
static bool has_feature(const char* name) {
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname(name, &present, &size, nullptr, 0) == 0 && present;
}

bool has_neon_dot() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
bool has_neon_i8mm() { return has_neon_dot() && has_feature("hw.optional.arm.FEAT_I8MM"); }
#elif defined(__aarch64__) && defined(__linux__)
bool has_neon_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }

bool has_neon_i8mm() {
  // HWCAP2_I8MM, which older headers lack.
  constexpr unsigned long kI8mm = 1 << 13;
  return has_neon_dot() && getauxval(AT_HWCAP2) & kI8mm;
}
#else
bool has_neon_dot() { return false; }
bool has_neon_i8mm() { return false; }
#endif

}  // namespace gq::cpu
