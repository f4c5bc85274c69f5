#include "head_sketch.h"

#include <cmath>
#include <numeric>
#include <queue>

#include "dispatch.h"
#include "runtime.h"

namespace gq {
namespace {

constexpr int kDirections = kBoundTerms - 1;
// Both factors of the bound grow by this share of the lengths, which covers 64 float roundings.
constexpr float kSlack = 1.0f / 512;
constexpr int64_t kPanelsInATask = 32;

int64_t block_words_of_a_panel(int64_t width) { return (1 + ceil_div(width, 128)) * kPanel; }

float length_of(const float* x, int64_t count) {
  return std::sqrt(path().dot_product(x, x, count));
}

// Takes the part along `direction` out of `x`, and returns its size in units of that.
float remove_part(const float* direction, int64_t count, float* x) {
  const Path& kernels = path();
  const float square = kernels.dot_product(direction, direction, count);
  const float share = square > 0 ? kernels.dot_product(direction, x, count) / square : 0;
  kernels.scale_and_add(direction, count, -share, x, x);
  return share;
}

// By power iteration, one after another. Each is scaled and rounded to whole numbers up to 127.
std::vector<float> principal_directions(std::vector<float> samples, int64_t width) {
  constexpr int kIterations = 6;
  const Path& kernels = path();
  const int64_t count = samples.size() / width;
  std::vector<float> directions, next(width);
  for (int d = 0; d < kDirections; ++d) {
    std::vector<float> direction(&samples[d % count * width], &samples[d % count * width] + width);
    for (int turn = 0; turn < kIterations; ++turn) {
      std::fill(next.begin(), next.end(), 0.0f);
      for (const float* x = samples.data(); x != samples.data() + count * width; x += width) {
        const float share = kernels.dot_product(x, direction.data(), width);
        kernels.scale_and_add(x, width, share, next.data(), next.data());
      }
      const Range range = kernels.scan(next.data(), width);
      const float factor = 127 / std::max({range.high, -range.low, 1.0f});
      for (int64_t k = 0; k < width; ++k) direction[k] = std::nearbyint(next[k] * factor);
    }
    for (int64_t i = 0; i < count; ++i) remove_part(direction.data(), width, &samples[i * width]);
    directions.insert(directions.end(), direction.begin(), direction.end());
  }
  return directions;
}

// Of some channels that are spread over the head.
std::vector<float> mean_channel(const Weight& head, int64_t first) {
  constexpr int64_t kSamples = 512;
  std::vector<float> mean(head.in_features);
  for (int64_t i = 0; i < kSamples; ++i) {
    const int64_t n = first + (head.out_features - first) * i / kSamples;
    const uint8_t* const codes = head.codes + n / kPanel * head.panel_bytes + n % kPanel * 4;
    for (int64_t k = 0; k < head.in_features; ++k) {
      mean[k] += int8_t(codes[k / 4 * 4 * kPanel + k % 4]) * (head.scale[n] / kSamples);
    }
  }
  return mean;
}

std::vector<int64_t> numbers(int64_t first, int64_t end) {
  std::vector<int64_t> all(end - first);
  std::iota(all.begin(), all.end(), first);
  return all;
}

// The panels with the highest bounds, which are likely to have the best tokens.
void mark_likeliest(const float* highest, int64_t first, int64_t end, int64_t count,
                    std::vector<uint8_t>& marks) {
  std::vector<int64_t> panels = numbers(first, end);
  const auto last = panels.begin() + std::min(count, end - first);
  std::partial_sort(panels.begin(), last, panels.end(),
                    [&](int64_t a, int64_t b) { return highest[a] > highest[b]; });
  std::for_each(panels.begin(), last, [&](int64_t panel) { marks[panel] = true; });
}

// A score that the wanted number of tokens have passed, among those of these panels.
float floor_of(const BestTokens& wanted, const std::vector<int64_t>& panels, const float* scores,
               int64_t vocabulary) {
  std::priority_queue<float, std::vector<float>, std::greater<>> best;
  for (int64_t i = 0; i < wanted.count; ++i) best.push(-INFINITY);
  const Path& kernels = path();
  for (const int64_t panel : panels) {
    const int64_t first = panel * kPanel, end = std::min(first + kPanel, vocabulary);
    if (kernels.highest_score(scores + first, end - first) <= best.top()) continue;
    for (int64_t token = first; token < end; ++token) {
      if (!(scores[token] > best.top()) || wanted.may_lower(token)) continue;
      best.pop();
      best.push(scores[token]);
    }
  }
  // Scores this close could round to one under a temperature, or beside a large bias.
  return best.top() - std::abs(best.top()) * 1e-4f - 1e-20f;
}

}  // namespace

bool HeadSketch::takes(const Weight& head) {
  return head.format == WeightFormat::int8 && !head.scale_per_block &&
         head.in_features % kTwoLevelBlock == 0 && head.in_features <= kMaxSpan;
}

int64_t HeadSketch::bytes_of_a_panel(const Weight& head) {
  const int64_t words = block_words_of_a_panel(head.in_features) + (1 + kBoundTerms) * kPanel;
  return head.panel_bytes / 2 + 4 * words;
}

HeadSketch::HeadSketch(const Weight& head, int64_t first_panel, std::vector<float> samples)
    : width_(head.in_features),
      first_channel_(first_panel * kPanel),
      channels_(head.out_features - first_channel_),
      panels_(ceil_div(channels_, kPanel)),
      mean_(mean_channel(head, first_channel_)),
      directions_(principal_directions(std::move(samples), width_)),
      mean_length_(length_of(mean_.data(), width_)) {
  codes_.reserve(panels_ * head.panel_bytes / 2);
  blocks_.reserve(panels_ * block_words_of_a_panel(width_));
  scale_.reserve(panels_ * kPanel);
  terms_.reserve(panels_ * kPanel * kBoundTerms);
  quantize(head);
  project_errors(head);
}

// Also gives each channel its last term, which is at least its error's length.
void HeadSketch::quantize(const Weight& head) {
  const Weight copy = as_weight(nullptr);
  for_rows(panels_, head.panel_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t p = begin; p < end; ++p) {
      float errors[kPanel] = {}, lengths[kPanel] = {};
      const SketchPanel panel{codes_.data() + p * copy.panel_bytes,
                              blocks_.data() + p * copy.panel_words, scale_.data() + p * kPanel,
                              errors, lengths};
      // The last panel may be short.
      std::fill_n(panel.codes, copy.panel_bytes, 0);
      std::fill_n(panel.blocks, copy.panel_words, 0);
      path().sketch_panel(head, first_channel_ / kPanel + p, mean_.data(), panel);
      float* const terms = terms_.data() + p * kBoundTerms * kPanel;
      std::fill_n(terms, kDirections * kPanel, 0.0f);
      for (int64_t i = 0; i < kPanel; ++i) {
        const float lengths_in_all = std::sqrt(lengths[i]) + mean_length_;
        // A square under 1e-38 is lost.
        terms[kDirections * kPanel + i] =
            std::sqrt(errors[i]) * (1 + kSlack) + lengths_in_all * kSlack + 1e-16f;
      }
    }
  });
}

// A channel's other terms are what the copy misses of its product with each direction.
void HeadSketch::project_errors(const Weight& head) {
  std::vector<uint8_t> codes(directions_.size());
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = uint8_t(directions_[i] + 128);
  const float scale = 1;
  const int32_t zero_point = 128;
  const LinearInput input{kDirections, width_, nullptr, nullptr, codes.data(), &scale, &zero_point};
  Weight unbiased = head;
  unbiased.bias = nullptr;
  std::vector<float> exact(kDirections * head.out_features), rough(kDirections * channels_);
  const auto into = [](std::vector<float>& values) {
    Output out{int64_t(values.size()) / kDirections};
    out.values = values.data();
    return out;
  };
  linear(input, unbiased, into(exact));
  linear(input, as_weight(nullptr), into(rough));
  for (int d = 0; d < kDirections; ++d) {
    for (int64_t n = 0; n < channels_; ++n) {
      terms_.data()[(n / kPanel * kBoundTerms + d) * kPanel + n % kPanel] =
          exact[d * head.out_features + first_channel_ + n] - rough[d * channels_ + n];
    }
  }
}

Weight HeadSketch::as_weight(const float* bias) const {
  Weight copy{codes_.data(),
              blocks_.data(),
              scale_.data(),
              bias ? bias + first_channel_ : nullptr,
              WeightFormat::two_level,
              width_,
              channels_};
  copy.panel_bytes = width_ * kPanel / 2;
  copy.panel_words = block_words_of_a_panel(width_);
  copy.block_size = kTwoLevelBlock;
  copy.block_count = width_ / kTwoLevelBlock;
  copy.block_words = 1;
  return copy;
}

BoundTerms HeadSketch::terms_of(const LinearInput& input, int64_t row) const {
  const int64_t at = row * input.qparams_stride;
  const float scale = input.scale[at];
  std::vector<float> rest(width_);
  for (int64_t k = 0; k < width_; ++k) {
    rest[k] = float(input.codes[row * width_ + k] - input.zero_point[at]);
  }
  BoundTerms terms{};
  float lengths = length_of(rest.data(), width_);
  for (int d = 0; d < kDirections; ++d) {
    const float* const direction = &directions_[d * width_];
    const float share = remove_part(direction, width_, rest.data());
    terms.factors[d] = share * scale;
    lengths += std::abs(share) * length_of(direction, width_);
  }
  terms.factors[kDirections] = (length_of(rest.data(), width_) + lengths * kSlack) * scale;
  const auto exact_product = [](float a, float b) { return double(a) * b; };
  terms.shift = float(scale * std::inner_product(rest.begin(), rest.end(), mean_.begin(), 0.0,
                                                 std::plus<>(), exact_product));
  return terms;
}

std::vector<float> HeadSketch::bound(const LinearInput& input, const Weight& head,
                                     float* scores) const {
  const int64_t vocabulary = head.out_features, all_panels = ceil_div(vocabulary, kPanel);
  Output out{vocabulary};
  out.values = scores + first_channel_;
  linear_panels(input, as_weight(head.bias), numbers(0, panels_), out);

  std::vector<BoundTerms> rows;
  for (int64_t r = 0; r < input.rows; ++r) rows.push_back(terms_of(input, r));
  std::vector<float> highest(input.rows * all_panels, INFINITY);
  const int64_t task_channels = kPanelsInATask * kPanel;
  for_rows(ceil_div(panels_, kPanelsInATask), task_channels * kBoundTerms * input.rows,
           [&](int64_t begin, int64_t end) {
             const int64_t first = begin * task_channels, at = first_channel_ + first;
             const int64_t count = std::min(end * task_channels, channels_) - first;
             for (int64_t r = 0; r < input.rows; ++r) {
               path().bound_scores(terms_.data() + first * kBoundTerms, rows[r], count,
                                   scores + r * vocabulary + at,
                                   &highest[r * all_panels + at / kPanel]);
             }
           });
  return highest;
}

int64_t HeadSketch::score(const LinearInput& input, const Weight& head,
                          const std::vector<BestTokens>& wanted, float* scores) const {
  constexpr int64_t kSparePanels = 3;
  const int64_t vocabulary = head.out_features, all_panels = ceil_div(vocabulary, kPanel);
  const int64_t first_panel = first_channel_ / kPanel;
  const std::vector<float> highest = bound(input, head, scores);
  std::vector<uint8_t> is_needed(all_panels), is_scored(all_panels);
  Output out{vocabulary};
  out.values = scores;
  const auto score_needed = [&] {
    std::vector<int64_t> panels;
    for (int64_t p = 0; p < all_panels; ++p) {
      if (is_needed[p] && !is_scored[p]) panels.push_back(p);
    }
    linear_panels(input, head, panels, out);
    is_scored = is_needed;
    return panels;
  };

  std::fill_n(is_needed.begin(), first_panel, true);
  for (int64_t r = 0; r < input.rows; ++r) {
    mark_likeliest(&highest[r * all_panels], first_panel, all_panels,
                   wanted[r].count + kSparePanels, is_needed);
  }
  const std::vector<int64_t> likeliest = score_needed();
  for (int64_t r = 0; r < input.rows; ++r) {
    const float floor = floor_of(wanted[r], likeliest, scores + r * vocabulary, vocabulary);
    const float* const bounds = &highest[r * all_panels];
    for (int64_t p = first_panel; p < all_panels; ++p) is_needed[p] |= !(bounds[p] < floor);
  }
  return likeliest.size() + score_needed().size();
}

}  // namespace gq
