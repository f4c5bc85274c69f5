#include "pages.h"

#include "paged_tile.h"

namespace gq {
namespace {

constexpr int64_t kLeastProductsPerWorker = 40'000;

// Some queries that read the same keys. They are counted row by row, through the heads of a group.
struct Tile {
  int64_t key_head, first, count;
  // How many segments the earlier tiles have.
  int64_t segments_before;
  KeyRange keys;
};

class Attender {
 public:
  Attender(const PagedLayer& layer, const std::vector<Past>& pasts, const PagedAttention& problem,
           float* output)
      : kernels_(path()),
        layer_(layer),
        pasts_(pasts),
        problem_(problem),
        output_(output),
        group_(problem.heads / layer.heads),
        tile_floats_(tile_floats(layer)) {
    for (size_t first = 0, end = 0; first < pasts.size(); first = end) {
      while (end < pasts.size() && pasts[end].pages == pasts[first].pages) ++end;
      add_tiles(first * group_, (end - first) * group_);
    }
  }

  void run() const {
    const int workers = workers_for(products_, kLeastProductsPerWorker);
    const bool has_few_tiles = int64_t(tiles_.size()) < 4 * workers;
    workers > 1 && has_few_tiles ? run_by_segment(workers) : run_by_tile(workers);
  }

 private:
  void add_tiles(int64_t first, int64_t queries) {
    const int64_t count = ceil_div(queries, kQueryTile);
    for (int64_t head = 0; head < layer_.heads; ++head) {
      for (int64_t index = 0; index < count; ++index) {
        const int64_t from = first + queries * index / count;
        const int64_t to = first + queries * (index + 1) / count;
        Tile tile{head, from, to - from, segment_count_};
        for (int64_t row = from / group_; row <= (to - 1) / group_; ++row) {
          tile.keys.include(mask_of(row, 0));
        }
        tiles_.push_back(tile);
        segment_count_ += tile.keys.segment_count();
        products_ += kQueryTile * (tile.keys.end - tile.keys.begin) * layer_.head_size;
      }
    }
  }

  void run_by_tile(int workers) const {
    run_tasks(tiles_.size(), workers, [&] {
      return [&](int64_t task) {
        thread_local Scratch<float> scratch;
        const Tile& tile = tiles_[task];
        float* const partials = scratch.reserve(tile.keys.segment_count() * tile_floats_);
        attend(tile, 0, tile.keys.segment_count(), partials);
        merge(tile, partials);
      };
    });
  }

  void run_by_segment(int workers) const {
    thread_local Scratch<float> scratch;
    float* const partials = scratch.reserve(segment_count_ * tile_floats_);
    const auto is_before = [](int64_t task, const Tile& tile) {
      return task < tile.segments_before;
    };
    run_tasks(segment_count_, workers, [&] {
      return [&](int64_t task) {
        const Tile& tile = std::upper_bound(tiles_.begin(), tiles_.end(), task, is_before)[-1];
        attend(tile, task - tile.segments_before, 1, partials + task * tile_floats_);
      };
    });
    const int64_t work = segment_count_ * tile_floats_ / int64_t(tiles_.size());
    for_rows(tiles_.size(), work, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        merge(tiles_[i], partials + tiles_[i].segments_before * tile_floats_);
      }
    });
  }

  MaskRow mask_of(int64_t row, int64_t head) const {
    const int64_t length = pasts_[row].length, position = length - 1;
    MaskRow mask{0, length, nullptr, nullptr};
    if (const int32_t* table = problem_.first_keys) {
      mask.begin = std::clamp<int64_t>(table[position * problem_.first_keys_stride], 0, position);
    }
    if (problem_.bias_end) mask.add = problem_.bias_end + head * problem_.bias_stride - length;
    return mask;
  }

  int64_t row_of(const Tile& tile, int64_t i) const { return (tile.first + i) / group_; }
  int64_t head_of(const Tile& tile, int64_t i) const {
    return tile.key_head * group_ + (tile.first + i) % group_;
  }

  // To `count` of the tile's segments, after the first `skipped`.
  void attend(const Tile& tile, int64_t skipped, int64_t count, float* partials) const {
    PagedTile queries(kernels_, layer_, problem_.cap);
    for (int64_t i = 0; i < tile.count; ++i) {
      const int64_t row = row_of(tile, i), head = head_of(tile, i);
      queries.add_query(problem_.queries.at(row, head), problem_.scale, mask_of(row, head));
    }
    for (int64_t i = 0; i < count; ++i) {
      queries.attend(pasts_[row_of(tile, 0)].pages, tile.key_head, tile.keys, skipped + i,
                     partials + i * tile_floats_);
    }
  }

  void merge(const Tile& tile, const float* partials) const {
    for (int64_t i = 0; i < tile.count; ++i) {
      const int64_t head = row_of(tile, i) * problem_.heads + head_of(tile, i);
      const float* const sink = problem_.sinks ? problem_.sinks + head_of(tile, i) : nullptr;
      merge_segments(layer_, partials, tile.keys.segment_count(), i, sink,
                     output_ + head * layer_.head_size);
    }
  }

  const Path& kernels_;
  const PagedLayer& layer_;
  const std::vector<Past>& pasts_;
  const PagedAttention& problem_;
  float* const output_;
  const int64_t group_, tile_floats_;
  std::vector<Tile> tiles_;
  int64_t segment_count_ = 0, products_ = 0;
};

}  // namespace

PagedLayer::PagedLayer(int64_t offset, int64_t heads, int64_t head_size, bool is_narrow)
    : offset(offset),
      heads(heads),
      head_size(head_size),
      format{round_up(head_size, kKeyAlign), is_narrow},
      head_bytes(2 * kPage * (int64_t(sizeof(float)) + format.size * (is_narrow ? 1 : 2))),
      rotation{nullptr, is_narrow ? std::min(format.size & -format.size, kMaxStrip) : 0} {}

void store_in_pages(const PagedLayer& layer, const std::vector<Past>& pasts, HeadRows keys,
                    HeadRows values) {
  const Path& kernels = path();
  for_rows(pasts.size(), 2 * layer.heads * layer.head_size, [&](int64_t begin, int64_t end) {
    for (int64_t head = 0; head < layer.heads; ++head) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t position = pasts[row].length - 1;
        const PreparedHead key(layer, keys.at(row, head)), value(layer, values.at(row, head));
        kernels.store_in_page(key.values(), value.values(), layer.format, position % kPage,
                              pasts[row].pages[position / kPage] + layer.head_offset(head));
      }
    }
  });
}

void paged_attention(const PagedLayer& layer, const std::vector<Past>& pasts,
                     const PagedAttention& problem, float* output) {
  Attender(layer, pasts, problem, output).run();
}

}  // namespace gq
