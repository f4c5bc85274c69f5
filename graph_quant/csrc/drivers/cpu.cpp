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

  explicit Features(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
};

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
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx_vnni() { return has_avx2() && (kIsEmulated || Features(1).eax >> 4 & 1); }

bool has_avx512_vnni() {
  if (!has_avx2()) return false;
  return kIsEmulated || (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                         __builtin_cpu_supports("avx512vnni"));
}

bool has_avx512_bfloat16() { return Features(1).eax >> 5 & 1; }

bool has_amx() {
  constexpr unsigned kTilesAndInt8 = 3u << 24;
  if (!has_avx512_vnni()) return false;
  return kIsEmulated || ((Features(0).edx & kTilesAndInt8) == kTilesAndInt8 && may_use_tiles());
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
