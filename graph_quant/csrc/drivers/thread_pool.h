// The threads of a model that runs without torch.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace gq {

// The physical cores that the process may run on, and no more than its container's quota. `root`
// is where /proc and /sys lie.
int usable_cores(const std::string& root = "");

// Its threads start at their first job, start again in a forked child, and sleep when idle.
class ThreadPool {
 public:
  using Body = void (*)(int64_t begin, int64_t end, void* context);

  // `size` counts the calling thread.
  explicit ThreadPool(int size) : size_(size) {}
  ~ThreadPool();

  int size() const { return size_; }

  // Calls `body` once for each index, and for index 0 on this thread. It never waits for a thread
  // to wake, and works alone while another caller has the threads.
  void parallel_for(int64_t count, Body body, void* context);

  // The pool that this thread's work goes to. Null stands for torch's threads.
  static ThreadPool* current();

  class Use {
   public:
    explicit Use(ThreadPool*);
    ~Use();

   private:
    ThreadPool* const outer_;
  };

 private:
  class Workers;
  Workers& workers();

  const int size_;
  std::atomic<Workers*> workers_{nullptr};
};

}  // namespace gq
