#include "dispatch.h"

#include <atomic>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace gq {

extern const Path scalar_path, avx2_path, avx_vnni_path, avx512_vnni_path, neon_dot_path;

namespace {

struct NamedPath {
  const char* name;
  const Path* kernels;
};

#if defined(__x86_64__)
#ifdef GQ_SIMDE
constexpr bool kVnniIsEmulated = true;
#else
constexpr bool kVnniIsEmulated = false;
#endif

[[maybe_unused]] bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

[[maybe_unused]] bool has_avx_vnni() {
  unsigned a, b, c, d;
  return has_avx2() && (kVnniIsEmulated || (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1));
}

[[maybe_unused]] bool has_avx512_vnni() {
  if (!has_avx2()) return false;
  return kVnniIsEmulated ||
         (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
          __builtin_cpu_supports("avx512vnni"));
}
#elif defined(GQ_HAS_NEON_DOT)
bool has_neon_dot() {
#ifdef __APPLE__
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
#else
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
}
#endif

std::vector<NamedPath> detect() {
  std::vector<NamedPath> found{{"scalar", &scalar_path}};
#ifdef GQ_HAS_AVX2
  if (has_avx2()) found.push_back({"avx2", &avx2_path});
#endif
#ifdef GQ_HAS_AVX_VNNI
  if (has_avx_vnni()) found.push_back({"avx_vnni", &avx_vnni_path});
#endif
#ifdef GQ_HAS_AVX512_VNNI
  if (has_avx512_vnni()) found.push_back({"avx512_vnni", &avx512_vnni_path});
#endif
#ifdef GQ_HAS_NEON_DOT
  if (has_neon_dot()) found.push_back({"neon_dot", &neon_dot_path});
#endif
  return found;
}

const std::vector<NamedPath>& detected() {
  // Never destroyed: a daemon thread may still be in a kernel at exit.
  static const auto* paths = new std::vector<NamedPath>(detect());
  return *paths;
}

std::atomic<const NamedPath*>& selected() {
  static std::atomic<const NamedPath*> current{&detected().back()};
  return current;
}

}  // namespace

std::vector<std::string> available_paths() {
  std::vector<std::string> names;
  for (const NamedPath& candidate : detected()) names.push_back(candidate.name);
  return names;
}

bool select_path(const std::string& name) {
  for (const NamedPath& candidate : detected()) {
    if (name != candidate.name) continue;
    selected() = &candidate;
    return true;
  }
  return false;
}

bool has_pair_product() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  static const bool has_bfloat16 = __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 5 & 1;
  return has_bfloat16 && path().attend_pairs;
#else
  return false;
#endif
}

const Path& path() { return *selected().load()->kernels; }
const char* path_name() { return selected().load()->name; }

}  // namespace gq
