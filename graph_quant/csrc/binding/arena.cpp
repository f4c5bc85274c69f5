#include "arena.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <new>
#include <utility>
#include <vector>

namespace gq {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr size_t kMostKeptBytes = size_t{128} << 20;

struct FreeBlocks : std::vector<Block> {
  void keep_at_most(size_t bytes) {
    auto kept = end();
    for (; kept != begin() && kept[-1].most_used <= bytes; --kept) bytes -= kept[-1].most_used;
    std::for_each(begin(), kept, [](Block block) { ::operator delete(block.data, kAlignment); });
    erase(begin(), kept);
  }
  ~FreeBlocks() { keep_at_most(0); }
};

thread_local FreeBlocks free_blocks;
thread_local bool is_in_use = false;

}  // namespace

void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 2 * kHugePage) return;
  // Only those that lie wholly inside it, so that it takes no more memory.
  const uintptr_t first = (uintptr_t(data) + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (uintptr_t(data) + bytes) / kHugePage * kHugePage;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

Block take_block(size_t bytes) {
  size_t capacity = 256;
  while (capacity < bytes && capacity << 1) capacity <<= 1;
  FreeBlocks& blocks = free_blocks;
  const auto found = std::find_if(blocks.rbegin(), blocks.rend(),
                                  [&](Block block) { return block.capacity == capacity; });
  if (found == blocks.rend()) {
    // The form that throws would end the process under the address sanitizer.
    void* const data = ::operator new(capacity, kAlignment, std::nothrow);
    if (!data) throw std::bad_alloc();
    ask_for_huge_pages(data, bytes);
    return {data, capacity, bytes};
  }
  const Block block{found->data, capacity, std::max(found->most_used, bytes)};
  blocks.erase(std::next(found).base());
  return block;
}

void give_back(Block block) try { free_blocks.push_back(block); } catch (const std::bad_alloc&) {
  ::operator delete(block.data, kAlignment);
}

void trim_arena() { free_blocks.keep_at_most(kMostKeptBytes); }

ArenaUse::ArenaUse(bool is_on) : was_on_(std::exchange(is_in_use, is_on)) {}
ArenaUse::~ArenaUse() { is_in_use = was_on_; }
bool ArenaUse::is_on() { return is_in_use; }

}  // namespace gq
