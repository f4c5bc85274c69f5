#include <cstring>

#include "dispatch.h"
#include "drivers.h"
#include "runtime.h"

namespace gq {
namespace {

constexpr int64_t kLeastProductsPerWorker = 40'000;

// Padding and causal masks hide only a row's tail, which is then never computed.
MaskRow read_mask_row(const AttentionMask& mask, int64_t offset, int64_t query, int64_t keys) {
  int64_t end = mask.causal ? std::min(keys, query + 1) : keys;
  if (!mask.keep) return {end, nullptr, mask.add ? mask.add + offset : nullptr};
  const uint8_t* keep = mask.keep + offset;
  const auto* hidden = static_cast<const uint8_t*>(std::memchr(keep, 0, end));
  if (!hidden) return {end, nullptr, nullptr};
  if (!std::memchr(hidden, 1, keep + end - hidden)) return {hidden - keep, nullptr, nullptr};
  while (!keep[end - 1]) --end;
  return {end, keep, nullptr};
}

// One thread's view of the problem. It keeps the last head and mask rows that it prepared.
class Worker {
 public:
  Worker(const Path& kernels, const Attention& problem, int64_t chunks, float* output)
      : kernels_(kernels), problem_(problem), chunks_(chunks), output_(output) {
    thread_local Scratch<float> float_scratch;
    thread_local Scratch<MaskRow> mask_scratch;
    const int64_t size = problem.head_size, keys = problem.key.length;
    // An odd number of cache lines, so that rows do not fall on the same cache sets.
    const int64_t padded_keys = (ceil_div(keys, kKeyAlign) | 1) * kKeyAlign;
    padded_size_ = round_up(size, kKeyAlign);
    keys_ = float_scratch.reserve((size + kQueryTile) * padded_keys + keys * padded_size_);
    scores_ = keys_ + size * padded_keys;
    values_ = scores_ + kQueryTile * padded_keys;
    masks_ = mask_scratch.reserve(problem.query.length);
    head_ = {keys_, values_, size, padded_keys, padded_size_, problem.scale};
  }

  void operator()(int64_t task) {
    const Sequence& query = problem_.query;
    const int64_t chunk = task % chunks_, head = task / chunks_ % query.heads;
    const int64_t batch = task / chunks_ / query.heads;
    prepare_head(batch, head / (query.heads / problem_.key.heads));
    prepare_masks(batch * problem_.mask.batch_stride + head * problem_.mask.head_stride);
    const int64_t first = query.length * chunk / chunks_;
    const int64_t count = query.length * (chunk + 1) / chunks_ - first;
    const int64_t width = query.heads * head_.size;
    float* output = output_ + (batch * query.length + first) * width + head * head_.size;
    kernels_.attend(head_,
                    {start_of(query, batch, head) + first * query.stride, output, masks_ + first,
                     count, query.stride, width},
                    scores_);
  }

 private:
  const float* start_of(const Sequence& sequence, int64_t batch, int64_t head) const {
    return sequence.data + batch * sequence.batch_stride + head * head_.size;
  }

  void prepare_head(int64_t batch, int64_t head) {
    const Sequence &key = problem_.key, &value = problem_.value;
    if (std::exchange(prepared_head_, batch * key.heads + head) == batch * key.heads + head) return;
    kernels_.transpose_keys(start_of(key, batch, head), key.length, head_.size, key.stride,
                            head_.padded_keys, keys_);
    const float* values = start_of(value, batch, head);
    // Values that are read only a few times are not worth copying.
    if (padded_size_ == head_.size && problem_.query.length <= 4 * kQueryTile) {
      head_.values = values;
      head_.value_stride = value.stride;
      return;
    }
    for (int64_t k = 0; k < key.length; ++k) {
      float* row = values_ + k * padded_size_;
      std::fill(std::copy_n(values + k * value.stride, head_.size, row), row + padded_size_, 0.0f);
    }
  }

  void prepare_masks(int64_t offset) {
    if (std::exchange(prepared_mask_, offset) == offset) return;
    for (int64_t q = 0; q < problem_.query.length; ++q) {
      masks_[q] = read_mask_row(problem_.mask, offset + q * problem_.mask.query_stride, q,
                                problem_.key.length);
    }
  }

  const Path& kernels_;
  const Attention& problem_;
  const int64_t chunks_;
  float* const output_;
  float *keys_, *values_, *scores_;
  MaskRow* masks_;
  Head head_;
  int64_t padded_size_, prepared_head_ = -1, prepared_mask_ = -1;
};

}  // namespace

void attention(const Attention& problem, float* output) {
  const int64_t heads = problem.batch * problem.query.heads, queries = problem.query.length;
  if (heads == 0 || queries == 0) return;
  const Path& kernels = path();
  const int64_t products =
      heads * std::max(queries, kQueryTile) * problem.key.length * problem.head_size;
  const int workers = workers_for(products, kLeastProductsPerWorker);
  // Few heads are cut by query, so that every worker has several tasks.
  const int64_t chunks = std::min(ceil_div(4 * workers, heads), ceil_div(queries, 8 * kQueryTile));
  run_tasks(heads * chunks, workers, [&] { return Worker(kernels, problem, chunks, output); });
}

}  // namespace gq
