// Linked into a copy of the library with --wrap. It claims any number of threads, does all of their
// work on the calling one, and notes how many threads each job could have used.
#include <chrono>
#include <cstdint>
#include <vector>

#include "../../graph_quant/csrc/drivers/team.h"

namespace {

int threads = 1;
// For each job, its workers and its seconds.
std::vector<double> jobs;

}  // namespace

extern "C" {

int __wrap__ZN2gq17host_thread_countEv() { return threads; }

void __wrap__ZN2gq17host_parallel_forElPFvllPvES0_(int64_t, gq::Team::Job body, void* context) {
  body(0, 1, context);
}

void __wrap__ZN2gq4Team5shareEiPFvllPvES1_(gq::Team*, int workers, gq::Team::Job job,
                                           void* context) {
  const auto start = std::chrono::steady_clock::now();
  job(0, 1, context);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  jobs.insert(jobs.end(), {double(workers), seconds.count()});
}

__attribute__((visibility("default"))) void start_counting(int count) {
  threads = count;
  jobs.clear();
}

__attribute__((visibility("default"))) int64_t counted(const double** values) {
  *values = jobs.data();
  return jobs.size();
}
}
