#include "sampling.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <queue>
#include <vector>

#include "dispatch.h"
#include "runtime.h"

namespace gq {
namespace {

// The scores are searched a block at a time, since most blocks hold nothing of interest.
constexpr int64_t kBlock = 256;

void penalize(float penalty, Tokens text, float* scores, int64_t count) {
  // Read first, so that a token which repeats is penalized once.
  std::vector<std::pair<int64_t, float>> seen;
  for (int64_t i = 0; i < text.count; ++i) {
    const int64_t token = text.values[i];
    if (token >= 0 && token < count) seen.emplace_back(token, scores[token]);
  }
  for (const auto& [token, score] : seen) {
    scores[token] = score < 0 ? score * penalty : score / penalty;
  }
}

void hide_under(float floor, float* scores, int64_t count) {
  for (int64_t i = 0; i < count; ++i) scores[i] = scores[i] < floor ? -INFINITY : scores[i];
}

// Calls `visit(score)` for each one that is over `floor()` when its turn comes.
template <class Floor, class Visit>
void for_scores_over(const float* scores, int64_t count, Floor floor, Visit visit) {
  const Path& kernels = path();
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t size = std::min(kBlock, count - first);
    if (kernels.highest_score(scores + first, size) <= floor()) continue;
    for (int64_t i = first; i < first + size; ++i) {
      if (scores[i] > floor()) visit(scores[i]);
    }
  }
}

float kth_highest(const float* scores, int64_t count, int64_t k) {
  std::priority_queue<float, std::vector<float>, std::greater<>> best(scores, scores + k);
  const auto replace_lowest = [&](float score) {
    best.pop();
    best.push(score);
  };
  for_scores_over(scores + k, count - k, [&] { return best.top(); }, replace_lowest);
  return best.top();
}

// Of each block's softmax numerators, and of all the blocks before it.
std::vector<double> running_totals(const float* scores, int64_t count, float highest) {
  const Path& kernels = path();
  std::vector<double> totals(ceil_div(count, kBlock));
  alignas(64) float numerators[kBlock];
  double total = 0;
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t size = std::min(kBlock, count - first);
    total += kernels.softmax_numerators(scores + first, size, highest, numerators);
    totals[first / kBlock] = total;
  }
  return totals;
}

// The lowest of the fewest scores whose probabilities reach `share`.
float nucleus_floor(const float* scores, int64_t count, float highest, double share) {
  const double total = running_totals(scores, count, highest).back();
  // All the scores under this one cannot make up the rest, even together.
  const float too_low = highest + float(std::log(total * (1 - share) / double(count))) - 0.1f;
  std::vector<float> open;
  for_scores_over(
      scores, count, [&] { return too_low; }, [&](float score) { open.push_back(score); });
  if (open.empty()) return highest;

  // Halves the candidates again and again, which takes less than sorting them.
  std::vector<float> numerators(open.size());
  auto first = open.begin(), end = open.end();
  for (double missing = share * total; end - first > 1;) {
    const auto middle = first + (end - first) / 2;
    std::nth_element(first, middle, end, std::greater<>());
    const double upper =
        path().softmax_numerators(&*first, middle - first, highest, numerators.data());
    if (upper >= missing) {
      end = middle;
    } else {
      missing -= upper;
      first = middle;
    }
  }
  return *first;
}

// In [0, 1). It is SplitMix64's output at that position.
double uniform_at(uint64_t seed, uint64_t position) {
  uint64_t bits = seed + position * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return double((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

}  // namespace

bool BestTokens::may_lower(int64_t token) const {
  const auto is_it = [&](const HiddenToken& hidden) { return hidden.token == token; };
  const int64_t penalized = rules->repetition_penalty == 1 ? 0 : text.count;
  return std::any_of(rules->hidden, rules->hidden + rules->hidden_count, is_it) ||
         std::count(text.values, text.values + penalized, token);
}

BestTokens deciding_tokens(const ScoreRules& rules, Tokens text, int64_t seed) {
  // Otherwise a low score could rise, or all could round to one.
  const bool keeps_order =
      rules.repetition_penalty >= 1 && rules.temperature > 1e-6f && rules.temperature < 1e6f;
  const int64_t count = seed < 0 ? 1 : std::max<int64_t>(rules.top_k, 0);
  return {keeps_order ? count : 0, &rules, text};
}

void adjust_scores(const ScoreRules& rules, Tokens text, float* scores, int64_t count) {
  if (rules.repetition_penalty != 1) penalize(rules.repetition_penalty, text, scores, count);
  for (int64_t i = 0; i < rules.hidden_count; ++i) {
    const auto [token, from, until] = rules.hidden[i];
    if (token >= 0 && token < count && text.count >= from && text.count < until) {
      scores[token] = -INFINITY;
    }
  }
  if (const float temperature = rules.temperature; temperature != 1) {
    for (int64_t i = 0; i < count; ++i) scores[i] /= temperature;
  }
  const bool has_top_k = rules.top_k > 0 && rules.top_k < count;
  if (!has_top_k && rules.top_p >= 1 && rules.min_p <= 0) return;
  const float highest = path().highest_score(scores, count);
  if (!std::isfinite(highest)) return;
  if (has_top_k) hide_under(kth_highest(scores, count, rules.top_k), scores, count);
  float floor = rules.min_p > 0 ? highest + float(std::log(rules.min_p)) : -INFINITY;
  if (rules.top_p < 1) floor = std::max(floor, nucleus_floor(scores, count, highest, rules.top_p));
  if (floor > -INFINITY) hide_under(floor, scores, count);
}

int64_t best_token(const float* scores, int64_t count) {
  const Path& kernels = path();
  int64_t best_block = 0;
  float best = -INFINITY;
  for (int64_t first = 0; first < count && !std::isnan(best); first += kBlock) {
    const float highest = kernels.highest_score(scores + first, std::min(kBlock, count - first));
    if (!(highest <= best)) best = highest, best_block = first;
  }
  const auto is_best = [&](float score) { return score == best || std::isnan(score); };
  return std::find_if(scores + best_block, scores + count, is_best) - scores;
}

int64_t draw_token(const float* scores, int64_t count, int64_t seed, int64_t position) {
  const float highest = path().highest_score(scores, count);
  if (!std::isfinite(highest)) return -1;
  const std::vector<double> totals = running_totals(scores, count, highest);
  const double wanted = uniform_at(seed, position) * totals.back();
  const int64_t block = std::upper_bound(totals.begin(), totals.end(), wanted) - totals.begin();

  const int64_t first = block * kBlock, size = std::min(kBlock, count - first);
  alignas(64) float numerators[kBlock];
  path().softmax_numerators(scores + first, size, highest, numerators);
  double total = block ? totals[block - 1] : 0;
  int64_t token = -1;
  for (int64_t i = 0; i < size && total <= wanted; ++i) {
    if (numerators[i] > 0) token = first + i;
    total += numerators[i];
  }
  return token;
}

int64_t pick_token(const ScoreRules& rules, Tokens text, float* scores, int64_t count,
                   int64_t seed) {
  adjust_scores(rules, text, scores, count);
  return seed < 0 ? best_token(scores, count) : draw_token(scores, count, seed, text.count);
}

}  // namespace gq
