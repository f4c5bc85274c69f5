// One text of `decode`. graph_quant/program/decode_op.py describes its tensors.
#pragma once

#include "../drivers/drafts.h"
#include "batch.h"
#include "score_rules.h"

namespace gq {

class Text {
 public:
  static constexpr int64_t kFixedTensors = 8;

  // `tensors` are the fixed ones and then the pages. They must outlive it.
  Text(Tensor* tensors, int64_t page_count);

  bool wants_a_step() const;
  // The positions whose tokens are known, and whose keys are not.
  int64_t pending() const { return state_.length - state_.cached; }

  // Gives this step up to `most` of the pending tokens as rows.
  void begin_step(int64_t most);
  // Guesses what follows the one pending token. The guesses get no rows until `use_draft`.
  const Draft& make_draft(const Drafter&, const DraftTable&);
  void use_draft(int64_t length) { drafted_ = length; }
  int64_t row_count() const { return fed_ + drafted_; }
  // How many of the last rows need logits.
  int64_t scored_count() const { return fed_ == pending() ? 1 + drafted_ : 0; }
  int64_t position(int64_t row) const { return state_.cached + row; }
  int64_t token(int64_t row) const { return tokens_[position(row)]; }
  // Beams that follow one another read their source together.
  void share_source_with(const Text& earlier);
  void add_rows_to(Batch&) const;

  // Adds what each scored row's pick depends on. Returns false if that may be any score.
  bool add_wanted_to(std::vector<BestTokens>&) const;

  void check_vocabulary(int64_t size) const;
  // Takes its `scored_count` rows of logits, and may change them.
  void end_step(float* logits, int64_t vocabulary);
  // Tells the drafter how the step's guesses fared.
  void report_draft(Drafter&) const;

 private:
  enum Status : int64_t { kRunning, kStopped, kNoDistribution };
  struct State {
    int64_t cached, length, pause, end, status, seed, most_drafted, source_length;
  };

  void read_pages(const Tensor* pages, int64_t count);
  void read_source(const Tensor& source);
  bool add_token(float* scores, int64_t vocabulary);

  // A copy, so that no write through another tensor can undo the checks.
  State state_;
  State* stored_state_;
  int64_t* tokens_;
  ScoreRules rules_;
  Tokens stops_;
  Tensor logits_, memory_;
  std::vector<uint8_t*> pages_, source_pages_;
  uint8_t* const* source_ = nullptr;
  int64_t page_bytes_ = INT64_MAX, source_page_bytes_ = 0;
  int64_t fed_ = 0, drafted_ = 0, length_before_step_ = 0;
  Draft draft_;
};

}  // namespace gq
