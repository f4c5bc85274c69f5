#include "drafts.h"

#include <algorithm>
#include <cmath>

namespace gq {
namespace {

// An entry of the table has, from its high bits to its low ones, a hash, a level and a token.
constexpr int kLongestContext = 4, kLevelBits = 4, kTokenBits = 20;
constexpr int kLevels = 1 << kLevelBits, kLongestMatch = 8;
// The kinds of guess: the table's levels, and then the lengths of a match in the text itself,
// alone and where the table agrees.
constexpr int kFirstMatchKind = kLevels, kFirstAgreeingKind = kLevels + kLongestMatch;
constexpr float kChanceOfAMatch[kLongestMatch] = {0.12f, 0.3f,  0.45f, 0.55f,
                                                  0.6f,  0.65f, 0.7f,  0.85f};
constexpr float kLeastChance = 0.03f;
constexpr float kUsualRowCost = 0.06f;
// With drafts, time is worth about this many times as many tokens as without.
constexpr float kUsualGain = 1.25f;

struct Follower {
  int64_t token = -1;
  int strength = 0;
};

// The strength is the length of the latest of the longest earlier matches of the text's end.
Follower from_text(Tokens text) {
  const int64_t* const end = text.values + text.count;
  Follower best;
  for (int64_t start = text.count - 1; start > 0 && best.strength < kLongestMatch; --start) {
    int match = 0;
    while (match < std::min<int64_t>(start, kLongestMatch) &&
           text.values[start - 1 - match] == end[-1 - match]) {
      ++match;
    }
    if (match > best.strength) best = {text.values[start], match};
  }
  return best;
}

// The strength is the level of the longest context that the table has.
Follower from_table(const DraftTable& table, Tokens text) {
  constexpr int kHashShift = kLevelBits + kTokenBits;
  const uint64_t* const end = table.entries + table.count;
  Follower best;
  uint64_t hash = 0;
  for (int64_t back = 1; back <= std::min<int64_t>(kLongestContext, text.count); ++back) {
    hash = (hash + text.values[text.count - back] + 1) * 0x9e3779b97f4a7c15;
    const uint64_t* const found = std::partition_point(table.entries, end, [&](uint64_t entry) {
      return entry >> kHashShift < hash >> kHashShift;
    });
    if (found == end || *found >> kHashShift != hash >> kHashShift) continue;
    best = {int64_t(*found % (1 << kTokenBits)), int((*found >> kTokenBits) % kLevels)};
  }
  return best;
}

}  // namespace

void Drafter::Estimate::move_by(float error, float least_rate) {
  samples = std::min(samples + 1, 1 / least_rate);
  value += error / samples;
}

Drafter::Drafter() {
  // Each first value counts as so many samples.
  constexpr float kChanceSamples = 6, kCostSamples = 1;
  for (int index = 0; index < 2 * kKinds; ++index) {
    const int kind = index % kKinds;
    const float of_a_match = kChanceOfAMatch[kind % kLongestMatch];
    const float chance = kind < kFirstMatchKind      ? (kind + 0.5f) / kLevels
                         : kind < kFirstAgreeingKind ? of_a_match
                                                     : (1 + 2 * of_a_match) / 3;
    chances_[index] = {chance, kChanceSamples};
  }
  row_costs_.fill({kUsualRowCost, kCostSamples});
}

Guess Drafter::guess(const DraftTable& table, Tokens text, bool samples) const {
  const auto as_guess = [&](Follower follower, int kind) -> Guess {
    kind += samples * kKinds;
    // A damaged table must not make the step fail.
    const bool is_usable = follower.token >= 0 && follower.token < vocabulary_;
    return {follower.token, kind, is_usable ? chances_[kind].value : 0};
  };
  const Follower usual = from_table(table, text), repeated = from_text(text);
  const int first_kind = usual.token == repeated.token ? kFirstAgreeingKind : kFirstMatchKind;
  const Guess of_table = as_guess(usual, usual.strength);
  const Guess of_text = as_guess(repeated, first_kind + std::max(repeated.strength - 1, 0));
  return of_text.chance >= of_table.chance ? of_text : of_table;
}

Draft Drafter::draft(const DraftTable& table, int64_t* text, int64_t length, int64_t most,
                     bool samples) const {
  Draft guesses;
  for (float chance = 1; int64_t(guesses.size()) < std::min(most, kMostDraftingRows - 1);) {
    Guess next = guess(table, {text, length}, samples);
    // The first is kept however unlikely it is, so that its kind can earn trust again.
    const bool is_wanted = guesses.empty() ? next.chance > 0 : next.chance * chance >= kLeastChance;
    if (!is_wanted) break;
    chance = next.chance *= chance;
    text[length++] = next.token;
    guesses.push_back(next);
  }
  return guesses;
}

std::vector<int64_t> Drafter::worthwhile_lengths(const std::vector<const Draft*>& drafts) const {
  const int64_t texts = drafts.size();
  std::vector<int64_t> lengths(texts), best_lengths(texts);
  const auto next_chance = [&](int64_t i) {
    return lengths[i] < int64_t(drafts[i]->size()) ? (*drafts[i])[lengths[i]].chance : 0;
  };
  float tokens = 0, log_time = 0, best_profit = 0;
  for (int64_t rows = texts + 1; rows <= kMostDraftingRows; ++rows) {
    int64_t likeliest = 0;
    for (int64_t i = 1; i < texts; ++i) {
      if (next_chance(i) > next_chance(likeliest)) likeliest = i;
    }
    if (next_chance(likeliest) == 0) break;
    tokens += next_chance(likeliest);
    log_time += row_costs_[rows].value;
    ++lengths[likeliest];
    const float profit = tokens - kUsualGain * texts * std::expm1(log_time);
    if (profit > best_profit) best_profit = profit, best_lengths = lengths;
  }
  return best_lengths;
}

void Drafter::learn_chances(const Draft& guesses, Tokens picked) {
  constexpr float kLeastRate = 1.0f / 48, kLowest = 0.001f;
  for (int64_t i = 0; i < std::min<int64_t>(guesses.size(), picked.count); ++i) {
    Estimate& chance = chances_[guesses[i].kind];
    const bool is_right = guesses[i].token == picked.values[i];
    chance.move_by((is_right ? 1 : kLowest) - chance.value, kLeastRate);
    if (!is_right) break;
  }
}

void Drafter::learn_cost(int64_t rows, double seconds) {
  constexpr float kLeastRate = 1.0f / 32, kLargestError = 0.4f, kLeastCost = 0.005f;
  // A cost that noise has made too high is never measured again, unless it fades.
  constexpr float kFading = 0.0005f;
  // Only neighbouring steps are compared, since the machine's speed and the texts' lengths drift.
  const auto [fewer, more] = std::minmax(rows, last_rows_);
  if (fewer > 0 && fewer < more && more <= kMostDraftingRows && seconds > 0 && last_seconds_ > 0) {
    float error = float(std::log(seconds / last_seconds_)) * (rows == more ? 1 : -1);
    for (int64_t n = fewer + 1; n <= more; ++n) error -= row_costs_[n].value;
    error = std::clamp(error, -kLargestError, kLargestError) / (more - fewer);
    for (int64_t n = fewer + 1; n <= more; ++n) {
      row_costs_[n].move_by(error, kLeastRate);
      row_costs_[n].value = std::max(row_costs_[n].value, kLeastCost);
    }
  }
  for (Estimate& cost : row_costs_) cost.value += kFading * (kUsualRowCost - cost.value);
  last_rows_ = rows;
  last_seconds_ = seconds;
}

}  // namespace gq
