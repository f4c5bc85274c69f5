// Prints the seconds that two threads need to read some bytes once, by the fastest of several ways.
// Arguments: the number of bytes, and how often to read them.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>

namespace {

typedef long Line __attribute__((vector_size(64)));

template <int Streams>
void read_lines(const Line* lines, long count, long lead, int repeats) {
  const long length = count / Streams;
  Line sum{};
  for (int turn = 0; turn < repeats; ++turn) {
    for (long i = 0; i < length; ++i) {
      for (int stream = 0; stream < Streams; ++stream) {
        if (lead) __builtin_prefetch(lines + stream * length + i + lead / Streams);
        sum += lines[stream * length + i];
      }
    }
    asm volatile("" : "+m"(sum) : : "memory");
  }
}

}  // namespace

int main(int, char** arguments) {
  const long bytes = std::atol(arguments[1]), half = bytes / sizeof(Line) / 2;
  const int repeats = std::atoi(arguments[2]);
  // The second half is for the prefetches to run into.
  void* const memory =
      mmap(nullptr, 2 * bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  const Line* const lines = static_cast<Line*>(std::memset(memory, 1, bytes));
  double best = 1e9;
  for (const auto read : {read_lines<1>, read_lines<2>, read_lines<4>}) {
    for (const long lead : {0, 128}) {
      const auto start = std::chrono::steady_clock::now();
      std::thread other(read, lines + half, half, lead, repeats);
      read(lines, half, lead, repeats);
      other.join();
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      best = std::min(best, taken.count());
    }
  }
  std::printf("%.9f\n", best / repeats);
}
