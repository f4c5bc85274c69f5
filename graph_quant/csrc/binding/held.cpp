#include "held.h"

#include <algorithm>
#include <functional>
#include <mutex>
#include <unordered_map>

#include "../drivers/forks.h"
#include "experience.h"
#include "ops.h"

namespace gq {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_map<int64_t, std::shared_ptr<const Tensors>> lists;
  std::unordered_map<int64_t, std::shared_ptr<Experience>> experiences;
};

// Never destroyed: torch may be gone by then.
Registry& registry = *new Registry;

void lock() { registry.mutex.lock(); }
void unlock() { registry.mutex.unlock(); }
[[maybe_unused]] const int kIsForkSafe = around_fork(lock, unlock, unlock);

}  // namespace

void append_held(int64_t number, Tensors& tensors) {
  std::unique_lock guard(registry.mutex);
  const auto found = registry.lists.find(number);
  GQ_CHECK(found != registry.lists.end(), "no tensors are held under the number ", number);
  const auto list = found->second;
  guard.unlock();
  // Apart from the copies, whose atomic counts would keep these cache misses from overlapping.
  const bool has_moved = std::any_of(list->begin(), list->end(), std::mem_fn(&Tensor::has_moved));
  for (const Tensor& tensor : *list)
    tensors.push_back(has_moved && tensor.has_moved() ? tensor.described_anew() : tensor);
}

std::shared_ptr<Experience> experience_of_held(int64_t number) {
  const std::lock_guard guard(registry.mutex);
  if (!registry.lists.count(number)) return std::make_shared<Experience>();
  std::shared_ptr<Experience>& experience = registry.experiences[number];
  if (!experience) experience = std::make_shared<Experience>();
  return experience;
}

void release_held(int64_t number) {
  // Freed after the lock, since that may need Python's.
  std::shared_ptr<const Tensors> list;
  const std::lock_guard guard(registry.mutex);
  list.swap(registry.lists[number]);
  registry.lists.erase(number);
  registry.experiences.erase(number);
}

namespace ops {

Tensors hold(Tensors& tensors, int64_t number) {
  // The first only leads the dispatcher here, since the rest may be none.
  GQ_CHECK(!tensors.empty(), "it needs a tensor");
  auto list = std::make_shared<const Tensors>(tensors.begin() + 1, tensors.end());
  const std::lock_guard guard(registry.mutex);
  list.swap(registry.lists[number]);
  return {};
}
GQ_DEFINE_OP(hold)

}  // namespace ops

}  // namespace gq
