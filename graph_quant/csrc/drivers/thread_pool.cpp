#include "thread_pool.h"

#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "forks.h"
#include "waiting.h"

namespace gq {
namespace {

thread_local ThreadPool* in_use = nullptr;

// Long enough for Python to prepare the next call of a loop.
constexpr std::chrono::microseconds kTimeAwake{500};

}  // namespace

class ThreadPool::Workers {
 public:
  explicit Workers(ThreadPool* pool) : pool_(pool) {}

  ~Workers() {
    is_closing_ = true;
    wake_all();
    for (std::thread& thread : threads_) thread.join();
  }

  bool is_of_this_process() const { return process_ == fork_identity(); }

  // Returns false, and does nothing, if another caller has the threads.
  bool try_to_run(int64_t count, Body body, void* context) {
    if (is_taken_.exchange(true)) return false;
    if (!std::exchange(has_started_, true)) start_threads();
    body_ = body;
    context_ = context;
    unfinished_ = count;
    unclaimed_ = count - 1;
    if (sleepers_) wake_all();
    run(0);
    while (const int64_t index = claim()) run(index);
    wait_until([&] { return unfinished_ == 0; });
    const std::exception_ptr error = std::exchange(error_, nullptr);
    is_taken_ = false;
    if (error) std::rethrow_exception(error);
    return true;
  }

 private:
  void start_threads() try {
    for (int i = 1; i < pool_->size(); ++i) threads_.emplace_back(&Workers::serve, this);
  } catch (const std::exception&) {
    // At the system's limit on threads, the caller does the others' share.
  }

  void wake_all() {
    const std::lock_guard guard(mutex_);
    has_work_.notify_all();
  }

  // Returns an index that no other thread has, or 0 if none is left.
  int64_t claim() {
    int64_t index = unclaimed_;
    while (index > 0 && !unclaimed_.compare_exchange_weak(index, index - 1)) continue;
    return index;
  }

  void run(int64_t index) {
    try {
      body_(index, index + 1, context_);
    } catch (...) {
      const std::lock_guard guard(mutex_);
      error_ = std::current_exception();
    }
    --unfinished_;
  }

  void serve() {
    const Use use(pool_);
    const auto is_needed = [&] { return unclaimed_ > 0 || is_closing_; };
    while (!is_closing_) {
      const auto bedtime = std::chrono::steady_clock::now() + kTimeAwake;
      wait_until([&] { return is_needed() || std::chrono::steady_clock::now() > bedtime; });
      if (!is_needed()) {
        std::unique_lock guard(mutex_);
        ++sleepers_;
        has_work_.wait(guard, is_needed);
        --sleepers_;
      }
      while (const int64_t index = claim()) run(index);
    }
  }

  ThreadPool* const pool_;
  const int process_ = fork_identity();
  std::vector<std::thread> threads_;
  bool has_started_ = false;
  std::atomic<bool> is_taken_{false}, is_closing_{false};
  std::mutex mutex_;
  std::condition_variable has_work_;
  std::atomic<int> sleepers_{0};
  // The job, which stays as it is while any index is unfinished.
  Body body_ = nullptr;
  void* context_ = nullptr;
  std::exception_ptr error_;
  std::atomic<int64_t> unclaimed_{0}, unfinished_{0};
};

ThreadPool::~ThreadPool() {
  Workers* const own = workers_;
  if (own && own->is_of_this_process()) delete own;
}

ThreadPool::Workers& ThreadPool::workers() {
  Workers* known = workers_;
  if (known && known->is_of_this_process()) return *known;
  // A forked child abandons its parent's, whose threads are gone and whose lock may be held.
  auto fresh = std::make_unique<Workers>(this);
  return workers_.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

void ThreadPool::parallel_for(int64_t count, Body body, void* context) {
  if (count > 1 && workers().try_to_run(count, body, context)) return;
  for (int64_t index = 0; index < count; ++index) body(index, index + 1, context);
}

ThreadPool* ThreadPool::current() { return in_use; }
ThreadPool::Use::Use(ThreadPool* pool) : outer_(std::exchange(in_use, pool)) {}
ThreadPool::Use::~Use() { in_use = outer_; }

}  // namespace gq
