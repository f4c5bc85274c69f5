#include <algorithm>
#include <cmath>
#include <fstream>
#include <set>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <sched.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(_WIN32)
#include <windows.h>
#endif

#include "thread_pool.h"

namespace gq {

#ifdef __linux__
namespace {

// Hyperthreads count once, since the kernels fill a core's vector units with one.
int allowed_cores(const std::string& root) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) return std::thread::hardware_concurrency();
  std::set<int> cores;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    std::ifstream siblings(root + "/sys/devices/system/cpu/cpu" + std::to_string(cpu) +
                           "/topology/thread_siblings_list");
    int first_sibling = 0;
    cores.insert(siblings >> first_sibling ? first_sibling : cpu);
  }
  return int(cores.size());
}

// In cores. Version 2 of control groups has both numbers in one file, and "max" for no limit.
double quota_of(const std::string& group) {
  double quota = 0, period = 0;
  if (!(std::ifstream(group + "/cpu.max") >> quota >> period)) {
    std::ifstream(group + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(group + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : HUGE_VAL;
}

// The least quota of the process's control group and of those above it.
double container_quota(const std::string& root) {
  double least = HUGE_VAL;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(groups, number, ':') &&
                                              std::getline(groups, controllers, ':') &&
                                              std::getline(groups, path);) {
    const bool is_version_2 = controllers.empty();
    if (!is_version_2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount = root + (is_version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    // A container may see its own group at the mount itself, whatever the path says.
    for (path += '/'; path.find('/') != std::string::npos;) {
      path.resize(path.rfind('/'));
      least = std::min(least, quota_of(mount + path));
    }
  }
  return least;
}

}  // namespace

int usable_cores(const std::string& root) {
  // Rounded down, since a throttled thread stalls the others.
  return std::max(1, int(std::min<double>(allowed_cores(root), container_quota(root))));
}
#elif defined(__APPLE__)
// The performance cores, as torch takes: a step would wait for an efficiency core's share.
int usable_cores(const std::string&) {
  for (const char* name : {"hw.perflevel0.physicalcpu", "hw.physicalcpu"}) {
    int count = 0;
    size_t size = sizeof count;
    if (sysctlbyname(name, &count, &size, nullptr, 0) == 0 && count > 0) return count;
  }
  return 1;
}
#elif defined(_WIN32)
// Of the process's group of up to 64 processors.
int usable_cores(const std::string&) {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  using Entry = SYSTEM_LOGICAL_PROCESSOR_INFORMATION;
  std::vector<Entry> entries(bytes / sizeof(Entry));
  DWORD_PTR allowed = 0, all = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  if (!GetLogicalProcessorInformation(entries.data(), &bytes)) entries.clear();
  const auto is_usable_core = [&](const Entry& entry) {
    return entry.Relationship == RelationProcessorCore && entry.ProcessorMask & allowed;
  };
  const int count = int(std::count_if(entries.begin(), entries.end(), is_usable_core));
  return count ? count : std::max(1u, std::thread::hardware_concurrency());
}
#else
int usable_cores(const std::string&) { return std::max(1u, std::thread::hardware_concurrency()); }
#endif

}  // namespace gq
