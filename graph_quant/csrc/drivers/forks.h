// What the library needs to know of `fork`, which Windows does not have.
#pragma once

#ifndef _WIN32
#include <pthread.h>
#include <unistd.h>
#endif

namespace gq {

using ForkHook = void (*)();

#ifdef _WIN32
inline int around_fork(ForkHook, ForkHook, ForkHook) { return 0; }
inline int fork_identity() { return 0; }
#else
inline int around_fork(ForkHook before, ForkHook in_parent, ForkHook in_child) {
  return pthread_atfork(before, in_parent, in_child);
}

// It differs between a process and its forked child.
inline int fork_identity() { return getpid(); }
#endif

}  // namespace gq
