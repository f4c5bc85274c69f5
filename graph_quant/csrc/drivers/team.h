// Keeps the host's threads in one parallel region across many drivers.
#pragma once

#include <atomic>
#include <cmath>
#include <cstdint>
#include <functional>

namespace gq {

// The leader hands out one job after another. It never waits for a follower that has not begun
// the job, so one that has no core holds nothing up.
class Team {
 public:
  using Job = void (*)(int64_t worker, int64_t, void* context);

  // Runs `work` on this thread, with a team behind it.
  static void lead(const std::function<void()>& work);

  // The team that this thread leads, if any.
  static Team* current();

  int size() const { return size_; }

  // Idle followers fetch their share of this memory, which a later job will read.
  void expect(const void* memory, int64_t bytes) {
    expected_bytes_.store(bytes, std::memory_order_relaxed);
    expected_.store(reinterpret_cast<uintptr_t>(memory), std::memory_order_relaxed);
  }

  // Where it begins. It is zero if nothing is expected.
  uintptr_t expected_share(int worker) const {
    const int64_t share = expected_bytes_.load(std::memory_order_relaxed) / size_;
    return expected_.load(std::memory_order_relaxed) + share * worker;
  }

  // Worker 0's call must do all that the others leave.
  void share(int workers, Job, void* context);

 private:
  explicit Team(int size) : size_(size) {}
  void follow(int worker);

  static constexpr uint64_t kClosed = 0, kDismissed = ~uint64_t{0};
  const int size_;
  uint64_t jobs_ = 0;
  alignas(64) std::atomic<uint64_t> open_job_{kClosed};
  Job job_ = nullptr;
  void* context_ = nullptr;
  int workers_ = 0;
  std::atomic<uintptr_t> expected_{0};
  std::atomic<int64_t> expected_bytes_{0};
  alignas(64) std::atomic<int> busy_{0};
  std::atomic<bool> has_failed_{false};
};

// While one exists, this thread does its drivers' work alone, until they have asked for that many
// workers in all.
class Solo {
 public:
  explicit Solo(double workers = HUGE_VAL);
  ~Solo();

  bool is_over() const { return workers_left_ <= 0; }

  // Whether this thread is to do work for that many workers alone.
  static bool takes(double workers);

 private:
  double workers_left_;
  Solo* const outer_;
};

}  // namespace gq
