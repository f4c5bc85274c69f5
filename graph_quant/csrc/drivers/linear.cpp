#include "dispatch.h"
#include "row_preparer.h"
#include "strips.h"

namespace gq {

void linear(const LinearInput& input, Weights weights, const Output& out) {
  if (input.rows == 0 || out.width == 0) return;
  const Path& kernels = path();
  const int64_t in_features = weights.parts->in_features;
  // Quantizing a row takes as long as about this many channels, which counts in a narrow layer.
  const int64_t preparing = input.codes ? 0 : 64 * input.rows;
  const int64_t channels =
      std::max(input.rows, kLeastCountedRows) * out.width * (out.gated ? 2 : 1);
  const int64_t products = (channels + preparing) * in_features;
  const int workers = workers_for(products, kLeastProductsPerWorker);
  const Strips strips(weights, out, input.rows < kLeastRowsPerWorker ? workers : 1);
  const RowPreparer preparer(kernels, input, *weights.parts, strips.most_channels());
  const int64_t row_blocks = row_block_count(input.rows, in_features, strips.count(), workers);
  const Team* const team = Team::current();

  run_tasks(row_blocks * strips.count(), workers, [&] {
    return [&, prepared = int64_t{-1}, rows = Rows{}](int64_t task) mutable {
      const int64_t block = task / strips.count(), first = input.rows * block / row_blocks;
      if (block != prepared) {
        rows = preparer.prepare(first, input.rows * (block + 1) / row_blocks - first);
        prepared = block;
      }
      Strip strip = strips.at(task % strips.count(), first);
      if (team && row_blocks == 1) {
        // The strip after a worker's last one is another worker's.
        const int64_t worker = owner_of_task(task, strips.count(), workers);
        const bool is_last = owner_of_task(task + 1, strips.count(), workers) != worker;
        if (is_last) strip.next_job = team->expected_share(int(worker));
      }
      kernels.linear_strip(rows, out, strip);
    };
  });
}

void linear_panels(const LinearInput& input, const Weight& weight,
                   const std::vector<int64_t>& panels, const Output& out) {
  constexpr int64_t kMostColumns = kMaxStrip / 2;
  struct Run {
    int64_t first, end;
  };
  std::vector<Run> runs;
  for (const int64_t panel : panels) {
    const int64_t first = panel * kPanel, end = std::min(first + kPanel, weight.out_features);
    const bool continues = !runs.empty() && runs.back().end == first;
    if (continues && end - runs.back().first <= kMostColumns) {
      runs.back().end = end;
    } else {
      runs.push_back({first, end});
    }
  }
  const Path& kernels = path();
  const RowPreparer preparer(kernels, input, weight, kMostColumns);
  const int64_t count = runs.size(), bytes = panels.size() * weight.panel_bytes;
  run_tasks(count, workers_for(bytes * kLeastCountedRows, kLeastProductsPerWorker), [&] {
    return [&, rows = preparer.prepare(0, input.rows)](int64_t task) {
      const auto [first, end] = runs[task];
      const Channels own{&weight, first}, next{&weight, runs[(task + 1) % count].first};
      kernels.linear_strip(rows, out, {0, first, end - first, {own, own}, {next, next}, 0});
    };
  });
}

}  // namespace gq
