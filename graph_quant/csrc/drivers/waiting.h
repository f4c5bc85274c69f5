#pragma once

#include <chrono>
#include <thread>

namespace gq {

// Spins for as long as a step between two jobs takes, and then gives the core to others.
template <class Condition>
void wait_until(Condition is_met) {
  constexpr int kSpins = 400, kYields = 2000;
#ifdef _WIN32
  // Its shortest sleep may last 15 ms.
  constexpr bool kMaySleep = false;
#else
  constexpr bool kMaySleep = true;
#endif
  for (int turn = 0; !is_met(); turn += turn < kSpins + kYields) {
    if (turn < kSpins) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      // Most cores do nothing for `yield`, and this takes about as long as x86's pause.
      asm volatile("isb");
#endif
    } else if (turn < kSpins + kYields || !kMaySleep) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

}  // namespace gq
