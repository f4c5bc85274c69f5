#include "dispatch.h"
#include "row_preparer.h"
#include "strips.h"

namespace gq {
namespace {

// The picks of one expert, which lie side by side once they are grouped.
struct Group {
  Weight weight;
  int64_t first, count;
};

struct Grouping {
  std::vector<Group> groups;
  // Where each pick lies among the grouped ones; -1 for one of no expert.
  std::vector<int64_t> places;
  int64_t count = 0;
  bool keeps_order = true;
};

Weight weight_of(int64_t expert, int64_t experts, Weight weight) {
  weight.out_features /= experts;
  const int64_t first = expert * weight.out_features;
  weight.codes += first / kPanel * weight.panel_bytes;
  weight.blocks += first / kPanel * weight.panel_words;
  weight.scale += first;
  if (weight.bias) weight.bias += first;
  return weight;
}

// The groups come in the order of their first picks, so those of one token stay where they are.
Grouping group_by_expert(const Routing& routing, const Weight& weight) {
  Grouping found;
  std::vector<int64_t> group_of(routing.experts, -1);
  for (int64_t pick = 0; pick < routing.count; ++pick) {
    const int64_t expert = routing.indices[pick];
    if (expert != routing.experts && group_of[expert] < 0) {
      group_of[expert] = found.groups.size();
      found.groups.push_back({weight_of(expert, routing.experts, weight), 0, 0});
    }
    found.places.push_back(expert == routing.experts ? -1 : found.groups[group_of[expert]].count++);
  }
  for (Group& group : found.groups) {
    group.first = found.count;
    found.count += group.count;
  }
  for (int64_t pick = 0; pick < routing.count; ++pick) {
    int64_t& place = found.places[pick];
    if (place >= 0) place += found.groups[group_of[routing.indices[pick]]].first;
    found.keeps_order &= place == pick;
  }
  return found;
}

// In this thread's scratch.
LinearInput quantize_in_groups(const LinearInput& input, int64_t width, const Routing& routing,
                               const Grouping& grouping) {
  thread_local Scratch<uint8_t> code_scratch;
  thread_local Scratch<float> scale_scratch;
  thread_local Scratch<int32_t> zero_point_scratch;
  const int64_t groups = ceil_div(width, input.group_size), count = grouping.count;
  uint8_t* const codes = code_scratch.reserve(count * width);
  float* const scale = scale_scratch.reserve(count * groups);
  int32_t* const zero_point = zero_point_scratch.reserve(count * groups);
  for_rows(input.rows, width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t* const places = grouping.places.data() + row * routing.picks_for_a_row;
      int64_t done = -1;
      for (int64_t i = 0; i < routing.picks_for_a_row; ++i) {
        if (places[i] < 0) continue;
        const CodeRows to{codes + places[i] * width, scale + places[i] * groups,
                          zero_point + places[i] * groups, width, groups};
        if (done < 0) {
          const FloatRows from{input.values + row * width, 1, width, width};
          rotate_and_quantize(from, input.rotation, input.group_size, to);
          done = places[i];
        } else {
          std::copy_n(codes + done * width, width, to.codes);
          std::copy_n(scale + done * groups, groups, to.scale);
          std::copy_n(zero_point + done * groups, groups, to.zero_point);
        }
      }
    }
  });
  return {count, input.group_size, nullptr, nullptr, codes, scale, zero_point, groups};
}

void multiply_groups(const LinearInput& input, const std::vector<Group>& groups,
                     const Output& out) {
  const Path& kernels = path();
  const Weight& any = groups[0].weight;
  std::vector<Group> blocks;
  int64_t products = 0;
  for (const Group& group : groups) {
    const int64_t count = row_block_count(group.count, any.in_features, 1, 1);
    for (int64_t b = 0; b < count; ++b) {
      const int64_t first = group.count * b / count, end = group.count * (b + 1) / count;
      blocks.push_back({group.weight, group.first + first, end - first});
    }
    products += std::max(group.count, kLeastCountedRows) * any.in_features * any.out_features;
  }
  const Strips shape(any, out, 1);
  const RowPreparer preparer(kernels, input, any, shape.most_channels());
  const int64_t strips = shape.count(), block_count = blocks.size();

  run_tasks(block_count * strips, workers_for(products, kLeastProductsPerWorker), [&] {
    return [&, prepared = int64_t{-1}, rows = Rows{}](int64_t task) mutable {
      const int64_t index = task / strips;
      const Group& block = blocks[index];
      if (index != prepared) rows = preparer.prepare(block.first, block.count);
      prepared = index;
      Strip strip = Strips(block.weight, out, 1).at(task % strips, block.first);
      if (task % strips == strips - 1 && index + 1 < block_count) {
        for (Channels& next : strip.next) next.weight = &blocks[index + 1].weight;
      }
      kernels.linear_strip(rows, out, strip);
    };
  });
}

}  // namespace

void experts(const LinearInput& input, const Routing& routing, const Weight& weight,
             const Output& out) {
  if (routing.count == 0 || out.width == 0) return;
  thread_local Scratch<float> scratch;
  const Grouping grouping = group_by_expert(routing, weight);
  Output grouped = out;
  if (!grouping.keeps_order) grouped.values = scratch.reserve(grouping.count * out.width);
  if (grouping.count) {
    multiply_groups(quantize_in_groups(input, weight.in_features, routing, grouping),
                    grouping.groups, grouped);
  }
  if (grouping.keeps_order) return;
  for_rows(routing.count, out.width / 4, [&](int64_t begin, int64_t end) {
    for (int64_t pick = begin; pick < end; ++pick) {
      float* const to = out.values + pick * out.width;
      const int64_t place = grouping.places[pick];
      place < 0 ? std::fill_n(to, out.width, 0.0f)
                : std::copy_n(grouped.values + place * out.width, out.width, to);
    }
  });
}

}  // namespace gq
