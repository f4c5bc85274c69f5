// Guesses a text's next tokens, so that one step can check several. No guess can change a token.
#pragma once

#include <array>
#include <vector>

#include "sampling.h"

namespace gq {

// A step with more rows than this gains nothing by drafts.
constexpr int64_t kMostDraftingRows = 16;

// What a model usually writes after a few tokens. docs/format.md describes the entries.
struct DraftTable {
  const uint64_t* entries = nullptr;
  int64_t count = 0;
};

struct Guess {
  int64_t token;
  // Guesses of one kind are taken to be equally reliable.
  int kind;
  // That it is right, and so are the guesses before it.
  float chance;
};

using Draft = std::vector<Guess>;

// What one model's drafts have gained and cost so far. It holds no token of any text.
class Drafter {
 public:
  Drafter();

  // Guesses up to `most` tokens, and writes them after the first `length` of `text`.
  Draft draft(const DraftTable&, int64_t* text, int64_t length, int64_t most, bool samples) const;

  // Returns how many of each draft's guesses are worth a row in one step for all of them.
  std::vector<int64_t> worthwhile_lengths(const std::vector<const Draft*>&) const;

  // Takes the tokens that were picked where the draft had guessed, whether or not it had rows.
  void learn_chances(const Draft&, Tokens picked);
  void learn_cost(int64_t rows, double seconds);
  void set_vocabulary(int64_t size) { vocabulary_ = size; }

 private:
  // A moving mean, which leaves its first value quickly.
  struct Estimate {
    void move_by(float error, float least_rate);
    float value = 0, samples = 0;
  };

  Guess guess(const DraftTable&, Tokens text, bool samples) const;

  static constexpr int kKinds = 32;
  // For greedy search, and then for sampling.
  std::array<Estimate, 2 * kKinds> chances_;
  // The logarithm of how much longer a step takes with that many rows than with one fewer.
  std::array<Estimate, kMostDraftingRows + 1> row_costs_;
  int64_t last_rows_ = 0, vocabulary_ = 0;
  double last_seconds_ = 0;
};

}  // namespace gq
