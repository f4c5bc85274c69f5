// The memory of a run's inner values. Each thread keeps its own between runs, so they cost no
// page faults and mostly lie in cache.
#pragma once

#include <cstddef>

namespace gq {

struct Block {
  void* data = nullptr;
  // Pages past the most that was ever asked of it have never been touched.
  size_t capacity = 0, most_used = 0;
};

// Asks for huge pages under a large new tensor, whose small pages would each take a fault.
void ask_for_huge_pages(void* data, size_t bytes);

Block take_block(size_t bytes);
void give_back(Block);

// Frees the blocks that were used longest ago, down to what a thread may keep.
void trim_arena();

// While one exists, it says whether this thread's new tensors go in the arena.
class ArenaUse {
 public:
  explicit ArenaUse(bool is_on);
  ~ArenaUse();
  static bool is_on();

 private:
  const bool was_on_;
};

}  // namespace gq
