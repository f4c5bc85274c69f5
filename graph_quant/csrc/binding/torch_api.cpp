#include "torch_api.h"

#include <atomic>
#include <cstring>
#include <exception>
#include <stdexcept>
#include <string>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif
#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

#include "../drivers/forks.h"
#include "../drivers/runtime.h"
#include "../drivers/thread_pool.h"

namespace gq {
namespace {

std::atomic<bool> is_resolved{false};
// A forked child lacks its parent's OpenMP threads, and would wait for them for ever.
std::atomic<bool> threads_started{false}, threads_lost{false};
// OpenMP 5 can end them. Parent and child then start new ones when they next need any.
int (*pause_openmp)(int kind) = nullptr;
thread_local bool threads_ended = false;

void before_fork() {
  constexpr int kSoftPause = 1;
  threads_ended = pause_openmp && pause_openmp(kSoftPause) == 0;
}

void in_forked_child() { threads_lost = threads_lost || (threads_started && !threads_ended); }

// Python loads libtorch privately, so its symbols are not in the global scope.
void* loaded_libtorch() {
#if defined(_WIN32)
  return GetModuleHandleW(L"torch_cpu.dll");
#elif defined(__APPLE__)
  for (uint32_t i = 0; i < _dyld_image_count(); ++i) {
    const char* name = _dyld_get_image_name(i);
    if (std::strstr(name, "/libtorch_cpu.dylib")) return dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
  }
  return nullptr;
#else
  return dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
#endif
}

template <class Function>
bool find(void* library, const char* name, Function& function) {
#ifdef _WIN32
  void* const address = reinterpret_cast<void*>(GetProcAddress(HMODULE(library), name));
#else
  void* const address = dlsym(library ? library : RTLD_DEFAULT, name);
#endif
  function = reinterpret_cast<Function>(address);
  return function != nullptr;
}

}  // namespace

TorchApi api;

void resolve_torch_api() {
  void* library = loaded_libtorch();
#define GQ_RESOLVE(name, ...)                                                                 \
  if (!find(library, #name, api.name)) {                                                      \
    throw std::runtime_error("the process has no " #name "; load torch 2.10 or newer first"); \
  }
  GQ_TORCH_FUNCTIONS(GQ_RESOLVE)
  GQ_RESOLVE(aoti_torch_check)
#undef GQ_RESOLVE
  find(library, "torch_delete_stable_ivalue", api.torch_delete_stable_ivalue);
  find(library, "omp_pause_resource_all", pause_openmp);
  around_fork(before_fork, nullptr, in_forked_child);
  is_resolved = true;
}

bool has_torch() { return is_resolved; }

void throw_torch_failure(const char* doing) {
  throw std::runtime_error(std::string("torch failed to ") + doing);
}

int host_thread_count() {
  if (const ThreadPool* pool = ThreadPool::current()) return pool->size();
  if (threads_lost) return 1;
  uint32_t count = 1;
  succeed(api.torch_get_num_threads(&count), "count its threads");
  return int(count);
}

void host_parallel_for(int64_t count, void (*body)(int64_t, int64_t, void*), void* context) {
  if (ThreadPool* pool = ThreadPool::current()) return pool->parallel_for(count, body, context);
  if (!threads_started) threads_started = true;
  // Torch may have been built with another C++ runtime, and so cannot catch our exceptions.
  std::atomic<bool> has_failed{false};
  auto guarded = [&](int64_t begin, int64_t end) {
    try {
      body(begin, end, context);
    } catch (const std::exception&) {
      has_failed = true;
    }
  };
  const auto call = [](int64_t begin, int64_t end, void* work) {
    (*static_cast<decltype(guarded)*>(work))(begin, end);
  };
  const int32_t status = api.torch_parallel_for(0, count, 1, call, &guarded);
  succeed(status || has_failed, "run the kernel (out of memory?)");
}

}  // namespace gq
