// Threads and scratch memory for the drivers.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <new>
#include <utility>

#include "team.h"

namespace gq {

// Defined by the host: the torch binding, or a test program.
int host_thread_count();
void host_parallel_for(int64_t count, void (*body)(int64_t begin, int64_t end, void*), void*);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// As many rows of floats as stay in L1 between two passes.
constexpr int64_t rows_in_l1(int64_t width) { return ceil_div(3072, width); }

constexpr int kMaxWorkers = 128;

// As many workers as get `least_each` of the work; waking one costs microseconds.
inline int workers_for(int64_t work, int64_t least_each) {
  if (Solo::takes(double(work) / double(least_each))) return 1;
  const Team* team = Team::current();
  // A team is awake already.
  if (team) least_each /= 4;
  if (work < 2 * least_each) return 1;
  return int(std::min<int64_t>(
      {work / least_each, team ? team->size() : host_thread_count(), kMaxWorkers}));
}

template <class Work>
void call_with_worker(int64_t worker, int64_t, void* work) {
  (*static_cast<Work*>(work))(int(worker));
}

// Deals each worker a run of consecutive tasks. One that runs out takes from the far end of
// another's run, so a core that is slow or busy does not hold up the rest.
class Tasks {
 public:
  Tasks(int64_t count, int workers) : workers_(workers) {
    if (count >> 32) throw std::bad_alloc();
    for (int w = 0; w < workers; ++w) {
      const uint64_t begin = count * w / workers, end = count * (w + 1) / workers;
      runs_[w].bounds.store(end << 32 | begin, std::memory_order_relaxed);
    }
  }

  // Returns the first and the end of some tasks, which are equal when none is left. An atomic
  // write waits for the loads under way, so a worker takes a third of its own run at once.
  std::pair<int64_t, int64_t> take(int worker) {
    for (int i = 0; i < workers_; ++i) {
      std::atomic<uint64_t>& bounds = runs_[(worker + i) % workers_].bounds;
      uint64_t seen = bounds.load(std::memory_order_relaxed);
      while (uint32_t(seen) < seen >> 32) {
        const uint64_t begin = uint32_t(seen), end = seen >> 32;
        const uint64_t count = i == 0 ? ceil_div(end - begin, 3) : 1;
        const uint64_t rest = i == 0 ? seen + count : seen - (count << 32);
        if (bounds.compare_exchange_weak(seen, rest, std::memory_order_relaxed)) {
          return i == 0 ? std::pair(begin, begin + count) : std::pair(end - count, end);
        }
      }
    }
    return {};
  }

 private:
  struct alignas(64) Run {
    std::atomic<uint64_t> bounds;
  };
  Run runs_[kMaxWorkers];
  int workers_;
};

// The worker that `Tasks` first deals it to.
constexpr int64_t owner_of_task(int64_t task, int64_t count, int workers) {
  return ((task + 1) * workers - 1) / count;
}

// Each worker calls `make_runner()` once, then the runner with each task that it takes.
template <class MakeRunner>
void run_tasks(int64_t count, int workers, MakeRunner make_runner) {
  workers = int(std::min<int64_t>(workers, count));
  if (workers <= 1) {
    auto run = make_runner();
    for (int64_t task = 0; task < count; ++task) run(task);
    return;
  }
  Tasks tasks(count, workers);
  auto work = [&](int worker) {
    auto run = make_runner();
    while (true) {
      const auto [first, end] = tasks.take(worker);
      if (first == end) return;
      for (int64_t task = first; task < end; ++task) run(task);
    }
  };
  if (Team* team = Team::current())
    return team->share(workers, call_with_worker<decltype(work)>, &work);
  host_parallel_for(workers, call_with_worker<decltype(work)>, &work);
}

// Calls `body(begin, end)` on runs of rows that each cost about `row_work` simple operations.
template <class Body>
void for_rows(int64_t rows, int64_t row_work, Body body) {
  constexpr int64_t kTaskWork = 8192;
  const int64_t per_task = ceil_div(kTaskWork, std::max<int64_t>(row_work, 1));
  run_tasks(ceil_div(rows, per_task), workers_for(rows * row_work, 2 * kTaskWork), [&] {
    return [&](int64_t task) { body(task * per_task, std::min(rows, (task + 1) * per_task)); };
  });
}

// A buffer that only grows. Held `thread_local`, it spares each call its page faults.
template <class T>
class Scratch {
 public:
  T* reserve(int64_t count) {
    if (count > capacity_) {
      capacity_ = 0;
      data_.reset();
      data_.reset(static_cast<T*>(::operator new(count * sizeof(T), kAlignment)));
      capacity_ = count;
    }
    return data_.get();
  }

  T* data() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
  int64_t capacity_ = 0;
};

}  // namespace gq
