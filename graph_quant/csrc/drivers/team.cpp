#include "team.h"

#include <exception>
#include <utility>

#include "runtime.h"
#include "waiting.h"

namespace gq {
namespace {

thread_local Team* led = nullptr;
thread_local Solo* solo = nullptr;

}  // namespace

Team* Team::current() { return led; }

void Team::lead(const std::function<void()>& work) {
  const int size = std::min(host_thread_count(), kMaxWorkers);
  if (size == 1 || led) return work();
  Team team(size);
  std::exception_ptr error;
  auto member = [&](int worker) {
    if (worker) return team.follow(worker);
    led = &team;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    led = nullptr;
    team.open_job_ = kDismissed;
  };
  host_parallel_for(size, call_with_worker<decltype(member)>, &member);
  if (error) std::rethrow_exception(error);
}

void Team::share(int workers, Job job, void* context) {
  job_ = job;
  context_ = context;
  workers_ = workers;
  open_job_ = ++jobs_;
  try {
    job(0, 1, context);
  } catch (const std::bad_alloc&) {
    has_failed_ = true;
  }
  open_job_ = kClosed;
  wait_until([&] { return busy_ == 0; });
  if (has_failed_) throw std::bad_alloc();
}

void Team::follow(int worker) {
  // As much as stays in L2.
  constexpr int64_t kMostFetched = 256 << 10;
  uintptr_t memory = 0, next = 0, end = 0;
  for (uint64_t done = kClosed, job = kClosed;; done = job) {
    const auto has_job = [&] { return (job = open_job_) != kClosed && job != done; };
    if (const uintptr_t expected = expected_.load(std::memory_order_relaxed); expected != memory) {
      const int64_t share = expected_bytes_.load(std::memory_order_relaxed) / size_;
      next = (memory = expected) + share * worker;
      end = next + std::min(share, kMostFetched);
    }
    while (next < end && !has_job()) {
      for (int i = 0; i < 8; ++i, next += 64)
        __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    }
    wait_until(has_job);
    if (job == kDismissed) return;
    ++busy_;
    try {
      // The leader may have closed it before it could see this worker.
      if (open_job_ == job && worker < workers_) job_(worker, worker + 1, context_);
    } catch (const std::bad_alloc&) {
      has_failed_ = true;
    }
    --busy_;
  }
}

Solo::Solo(double workers) : workers_left_(workers), outer_(std::exchange(solo, this)) {}
Solo::~Solo() { solo = outer_; }
bool Solo::takes(double workers) { return solo && (solo->workers_left_ -= workers) > 0; }

}  // namespace gq
