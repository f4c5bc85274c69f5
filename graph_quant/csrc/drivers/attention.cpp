#include <tuple>

#include "dispatch.h"
#include "drivers.h"
#include "mask_rows.h"
#include "paged_tile.h"
#include "runtime.h"

namespace gq {
namespace {

constexpr int64_t kLeastProductsPerWorker = 40'000;

// With fewer keys, rounding them takes longer than integer products save.
constexpr int64_t kLeastIntegerKeys = 256;
constexpr int64_t kRowsAhead = 12;

struct FloatHead {
  const float* rows;
  int64_t stride;
};

// One thread's view of the problem. It keeps the last head and mask rows that it prepared.
class Worker {
 public:
  Worker(const Attention& problem, int64_t chunks, bool is_regrouped, float* output)
      : kernels_(path()),
        problem_(problem),
        size_(problem.head_size),
        padded_size_(round_up(size_, kKeyAlign)),
        chunks_(chunks),
        output_(output),
        is_regrouped_(is_regrouped),
        paged_(0, 1, size_, false),
        in_pairs_(problem.may_narrow && problem.query.length > kQueryTile && size_ % 2 == 0 &&
                  has_pair_product()) {
    thread_local Scratch<float> float_scratch;
    thread_local Scratch<MaskRow> mask_scratch;
    const int64_t keys = round_up(problem.key.length, kKeyBlock);
    // An odd number of cache lines, so that rows do not fall on the same cache sets.
    padded_keys_ = keys + kKeyAlign;
    const int64_t head = padded_size_ * padded_keys_;
    // The pages of the parts that go unused are never touched.
    keys_ = float_scratch.reserve(5 * head + kQueryTile * (padded_keys_ + size_));
    values_ = keys_ + head;
    paired_keys_ = values_ + head;
    widened_[0] = paired_keys_ + head;
    widened_[1] = widened_[0] + head;
    scores_ = widened_[1] + head;
    masks_ = mask_scratch.reserve(problem.query.length);
  }

  void operator()(int64_t task) {
    const Sequence& query = problem_.query;
    const int64_t head = task / chunks_ % query.heads, batch = task / chunks_ / query.heads;
    const Span* const span = problem_.spans ? problem_.spans + batch : nullptr;
    const int64_t length = span ? span->count : query.length, chunk = task % chunks_;
    const int64_t first = length * chunk / chunks_, count = length * (chunk + 1) / chunks_ - first;
    if (!count) return;
    prepare_masks(batch, head, span);
    prepare_head(batch, head / (query.heads / problem_.key.heads));
    const auto* queries = static_cast<const float*>(start_of(query, batch, head));
    const int64_t width = query.heads * size_, row = span ? span->row : batch * length;
    const int64_t column = head * size_ * (is_regrouped_ ? length : 1);
    const int64_t output_stride = is_regrouped_ ? size_ : width;
    const AttentionMask& sinks = problem_.sinks;
    const int64_t first_sink = batch * sinks.batch_stride + head * sinks.head_stride +
                               (first + (span ? span->first : 0)) * sinks.query_stride;
    const Queries own{queries + first * query.stride,
                      output_ + row * width + first * output_stride + column,
                      masks_ + first,
                      count,
                      query.stride,
                      output_stride,
                      sinks.add ? sinks.add + first_sink : nullptr,
                      sinks.query_stride};
    if (in_integers()) return attend_to_pages(own);
    (in_pairs_ ? kernels_.attend_pairs : kernels_.attend)(head_, own, scores_);
  }

 private:
  // By the keys that are seen, so that padding does not decide it.
  bool in_integers() const {
    return problem_.may_use_integers && problem_.query.length > kQueryTile &&
           size_ <= kLargestPagedHead && end_ - begin_ >= kLeastIntegerKeys;
  }

  // One head, which may lie past the tensor's end. The hardware does not follow such long strides.
  void prefetch(const float* rows, int64_t offset) const {
    for (int64_t at = offset; at < offset + size_; at += 16) {
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(rows) + at * sizeof *rows));
    }
  }

  void prepare_pages(FloatHead keys, FloatHead values) {
    thread_local Scratch<uint8_t> memory;
    const int64_t count = ceil_div(end_, kPage), bytes = paged_.end();
    uint8_t* const start = memory.reserve(count * bytes);
    pages_.resize(count);
    for (int64_t p = 0; p < count; ++p) pages_[p] = start + p * bytes;
    if (end_ % kPage) std::memset(pages_.back(), 0, bytes);
    for (int64_t k = begin_; k < end_; ++k) {
      prefetch(keys.rows, (k + kRowsAhead) * keys.stride);
      prefetch(values.rows, (k + kRowsAhead) * values.stride);
      const PreparedHead key(paged_, keys.rows + k * keys.stride);
      const PreparedHead value(paged_, values.rows + k * values.stride);
      kernels_.store_in_page(key.values(), value.values(), paged_.format, k % kPage,
                             pages_[k / kPage]);
    }
  }

  void attend_to_pages(const Queries& queries) const {
    thread_local Scratch<float> scratch;
    const int64_t tiles = ceil_div(queries.count, kQueryTile), floats = tile_floats(paged_);
    for (int64_t index = 0; index < tiles; ++index) {
      const int64_t first = queries.count * index / tiles,
                    end = queries.count * (index + 1) / tiles;
      PagedTile tile(kernels_, paged_, problem_.cap);
      KeyRange keys;
      for (int64_t q = first; q < end; ++q) {
        prefetch(queries.values, (q + kQueryTile) * queries.stride);
        tile.add_query(queries.values + q * queries.stride, problem_.scale, queries.masks[q]);
        keys.include(queries.masks[q]);
      }
      const int64_t segments = keys.segment_count();
      float* const partials = scratch.reserve((segments + 1) * floats);
      for (int64_t i = 0; i < segments; ++i)
        tile.attend(pages_.data(), 0, keys, i, partials + i * floats);
      for (int64_t q = first; q < end; ++q) {
        const float* const sink = queries.sinks ? queries.sinks + q * queries.sink_stride : nullptr;
        merge_segments(paged_, partials, segments, q - first, sink,
                       queries.output + q * queries.output_stride);
      }
    }
  }

  const void* start_of(const Sequence& sequence, int64_t batch, int64_t head) const {
    const int64_t before = problem_.spans ? problem_.spans[batch].row * sequence.stride
                                          : batch * sequence.batch_stride;
    return static_cast<const char*>(sequence.data) +
           (before + head * sequence.head_stride) * bytes_of(sequence.element);
  }

  FloatHead in_floats(const Sequence& sequence, int64_t batch, int64_t head, float* room) const {
    const auto* rows = static_cast<const char*>(start_of(sequence, batch, head));
    if (sequence.element == Element::float32)
      return {reinterpret_cast<const float*>(rows), sequence.stride};
    const int64_t at_once = sequence.stride == size_ ? std::max<int64_t>(end_ - begin_, 1) : 1;
    for (int64_t k = begin_; k < end_; k += at_once) {
      widen(rows + k * sequence.stride * bytes_of(sequence.element), sequence.element,
            at_once * size_, room + k * size_);
    }
    return {room, size_};
  }

  void prepare_head(int64_t batch, int64_t head) {
    const std::tuple wanted(batch, head, begin_, end_);
    if (std::exchange(prepared_head_, wanted) == wanted) return;
    const FloatHead keys = in_floats(problem_.key, batch, head, widened_[0]);
    const FloatHead values = in_floats(problem_.value, batch, head, widened_[1]);
    if (in_integers()) return prepare_pages(keys, values);
    head_ = {keys_, values_, size_, padded_keys_, 0, padded_size_, problem_.scale, problem_.cap};
    if (in_pairs_) return prepare_pairs(keys, values);
    // What is read only a few times is not worth copying.
    const int64_t tiles =
        padded_size_ == size_ ? ceil_div(problem_.query.length, kQueryTile) : INT64_MAX;
    if (tiles == 1 && keys.stride) {
      std::tie(head_.keys, head_.key_stride) = std::tie(keys.rows, keys.stride);
    } else {
      transpose(keys, size_);
    }
    if (tiles <= 4 || (padded_size_ == size_ && values.stride == size_)) {
      std::tie(head_.values, head_.value_stride) = std::tie(values.rows, values.stride);
      return;
    }
    for (int64_t k = begin_; k < end_; ++k) {
      float* row = values_ + k * padded_size_;
      std::fill(std::copy_n(values.rows + k * values.stride, size_, row), row + padded_size_, 0.0f);
    }
  }

  void transpose(FloatHead keys, int64_t size) {
    kernels_.transpose_keys(keys.rows + begin_ * keys.stride, end_ - begin_, size, keys.stride,
                            padded_keys_, keys_ + begin_);
  }

  void prepare_pairs(FloatHead keys, FloatHead values) {
    constexpr int64_t kHalf = kKeyBlock / 2;
    const int64_t half = size_ / 2;
    for (int64_t k = begin_; k < end_; ++k) {
      const float* key = keys.rows + k * keys.stride;
      kernels_.pair_up(key, key + half, half, paired_keys_ + k * half);
    }
    transpose({paired_keys_, half}, half);
    for (int64_t word = begin_ / 2; word < round_up(end_, kKeyBlock) / 2; ++word) {
      const int64_t k = word / kHalf * kKeyBlock + word % kHalf, filled = k < end_ ? size_ : 0;
      const auto row = [&](int64_t k) {
        return k < end_ ? values.rows + k * values.stride : nullptr;
      };
      float* const to = values_ + word * padded_size_;
      kernels_.pair_up(row(k), row(k + kHalf), filled, to);
      std::fill(to + filled, to + padded_size_, 0.0f);
    }
  }

  void prepare_masks(int64_t batch, int64_t head, const Span* span) {
    const AttentionMask& mask = problem_.mask;
    int64_t offset = batch * mask.batch_stride + head * mask.head_stride;
    const std::pair wanted(offset, span);
    if (std::exchange(prepared_mask_, wanted) == wanted) return;
    if (span) offset += span->first * (mask.query_stride + 1);
    const int64_t keys = span ? span->count : problem_.key.length;
    begin_ = keys;
    end_ = 0;
    for (int64_t q = 0; q < (span ? keys : problem_.query.length); ++q) {
      const bool repeats = q && !mask.query_stride && !mask.causal;
      masks_[q] =
          repeats ? masks_[0] : read_mask_row(mask, offset + q * mask.query_stride, q, keys);
      if (masks_[q].end) begin_ = std::min(begin_, masks_[q].begin);
      end_ = std::max(end_, masks_[q].end);
    }
    begin_ = std::min(begin_, end_) / kKeyBlock * kKeyBlock;
  }

  const Path& kernels_;
  const Attention& problem_;
  const int64_t size_, padded_size_, chunks_;
  float* const output_;
  const bool is_regrouped_;
  const PagedLayer paged_;
  std::vector<uint8_t*> pages_;
  const bool in_pairs_;
  float *keys_, *values_, *paired_keys_, *widened_[2], *scores_;
  MaskRow* masks_;
  Head head_;
  // The keys that any query of the prepared mask sees.
  int64_t padded_keys_, begin_ = 0, end_ = 0;
  std::tuple<int64_t, int64_t, int64_t, int64_t> prepared_head_{-1, 0, 0, 0};
  std::pair<int64_t, const Span*> prepared_mask_{-1, nullptr};
};

// With one position, the heads that share keys act as the queries of one, and read them once.
Attention with_heads_as_queries(Attention problem) {
  const int64_t group = problem.query.heads / problem.key.heads;
  problem.query.length = group;
  problem.query.heads = problem.key.heads;
  problem.query.stride = problem.query.head_stride;
  problem.query.head_stride *= group;
  for (AttentionMask* scores : {&problem.mask, &problem.sinks}) {
    scores->query_stride = scores->head_stride;
    scores->head_stride *= group;
  }
  problem.may_narrow = problem.may_use_integers = false;
  return problem;
}

}  // namespace

void attention(const Attention& given, float* output) {
  if (given.batch == 0 || given.query.length == 0) return;
  const bool regroups = given.query.length == 1 && !given.mask.causal && !given.spans;
  const Attention problem = regroups ? with_heads_as_queries(given) : given;
  const int64_t heads = problem.batch * problem.query.heads, queries = problem.query.length;
  const int64_t products =
      heads * std::max(queries, kQueryTile) * problem.key.length * problem.head_size;
  const int workers = workers_for(products, kLeastProductsPerWorker);
  // Few heads are cut by query, so that every worker has several tasks.
  const int64_t chunks = std::min(ceil_div(4 * workers, heads), ceil_div(queries, 8 * kQueryTile));
  run_tasks(heads * chunks, workers, [&] { return Worker(problem, chunks, regroups, output); });
}

}  // namespace gq
