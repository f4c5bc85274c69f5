// From one row of logits to a token, on the calling thread.
#pragma once

#include <cstdint>

namespace gq {

struct Tokens {
  const int64_t* values;
  int64_t count;
};

// It is hidden while the text's length is at least `from` and under `until`.
struct HiddenToken {
  int64_t token, from, until;
};

// transformers' logits processors of these names, in the order that they apply.
struct ScoreRules {
  float repetition_penalty = 1;
  const HiddenToken* hidden = nullptr;
  int64_t hidden_count = 0;
  float temperature = 1;
  int64_t top_k = 0;
  double top_p = 1, min_p = 0;
};

// All that a pick depends on: the highest scores, apart from those that the rules may lower.
struct BestTokens {
  bool may_lower(int64_t token) const;

  int64_t count;
  const ScoreRules* rules;
  Tokens text;
};

// The count is zero if any score may matter.
BestTokens deciding_tokens(const ScoreRules&, Tokens text, int64_t seed);

// Tokens outside the vocabulary are ignored.
void adjust_scores(const ScoreRules&, Tokens text, float* scores, int64_t count);

// The first of the highest, where NaN is highest, as in torch.
int64_t best_token(const float* scores, int64_t count);

// From the scores' softmax, by a number that only the seed and the position decide.
// Returns -1 if the scores give no distribution.
int64_t draw_token(const float* scores, int64_t count, int64_t seed, int64_t position);

// Adjusts the scores, and returns their best token, or with a seed that is not negative a drawn
// one.
int64_t pick_token(const ScoreRules&, Tokens text, float* scores, int64_t count, int64_t seed);

}  // namespace gq
