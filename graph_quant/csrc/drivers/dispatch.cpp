#include "dispatch.h"

#include <atomic>

#include "cpu.h"
#include "self_check.h"

namespace gq {

extern const Path scalar_path, avx2_path, avx_vnni_path, avx512_vnni_path, neon_dot_path;
extern const BlockProduct amx_blocks, neon_i8mm_blocks;

namespace {

struct NamedPath {
  const char* name;
  Path kernels;
  bool was_only_emulated = false;
};

[[maybe_unused]] Path with_blocks(Path kernels, const BlockProduct& blocks) {
  kernels.block_product = &blocks;
  return kernels;
}

std::vector<NamedPath> candidates() {
  std::vector<NamedPath> found{{"scalar", scalar_path}};
#ifdef GQ_HAS_AVX2
  if (cpu::has_avx2()) found.push_back({"avx2", avx2_path});
#endif
#ifdef GQ_HAS_AVX_VNNI
  if (cpu::has_avx_vnni()) found.push_back({"avx_vnni", avx_vnni_path});
#endif
#ifdef GQ_HAS_AVX512_VNNI
  if (cpu::has_avx512_vnni()) found.push_back({"avx512_vnni", avx512_vnni_path});
#ifdef GQ_HAS_AMX
  if (cpu::has_amx()) found.push_back({"amx", with_blocks(avx512_vnni_path, amx_blocks), true});
#endif
#endif
#ifdef GQ_HAS_NEON_DOT
  if (cpu::has_neon_dot()) found.push_back({"neon_dot", neon_dot_path, true});
#ifdef GQ_HAS_NEON_I8MM
  if (cpu::has_neon_i8mm()) {
    found.push_back({"neon_i8mm", with_blocks(neon_dot_path, neon_i8mm_blocks), true});
  }
#endif
#endif
  return found;
}

std::atomic<const NamedPath*> selected{nullptr};

std::vector<float> self_check_on(const NamedPath& candidate) {
  selected = &candidate;
  return self_check_results();
}

// Selects the last of them.
const std::vector<NamedPath>* usable_paths() {
  const std::vector<NamedPath> all = candidates();
  auto* usable = new std::vector<NamedPath>;
  for (const NamedPath& candidate : all) {
    const bool is_right =
        !candidate.was_only_emulated || self_check_on(candidate) == self_check_on(all[0]);
    if (is_right) usable->push_back(candidate);
  }
  selected = &usable->back();
  return usable;
}

// The library asks for these as it loads, so no op can meet a path that is being checked.
const std::vector<NamedPath>& detected() {
  // Never destroyed: a daemon thread may still be in a kernel at exit.
  static const auto* paths = usable_paths();
  return *paths;
}

const NamedPath& current() {
  if (!selected) detected();
  return *selected;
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
    selected = &candidate;
    return true;
  }
  return false;
}

bool has_pair_product() {
  static const bool has_bfloat16 = cpu::has_avx512_bfloat16();
  return has_bfloat16 && path().attend_pairs;
}

const Path& path() { return current().kernels; }
const char* path_name() { return current().name; }

}  // namespace gq
