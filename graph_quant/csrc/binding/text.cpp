#include "text.h"

#include "../drivers/runtime.h"

namespace gq {
namespace {

void check_vector(const Tensor& x, DType dtype, const char* name) {
  GQ_CHECK(x.dtype() == dtype && x.dim() == 1 && x.is_contiguous(), name, " must be a contiguous ",
           dtype, " vector, not ", x.dtype(), " ", x.shape());
}

bool is_aligned(const void* memory) { return reinterpret_cast<uintptr_t>(memory) % 4 == 0; }

}  // namespace

Text::Text(Tensor* tensors, int64_t page_count) : logits_(tensors[5]), memory_(tensors[7]) {
  const Tensor &state = tensors[0], &tokens = tensors[1], &stops = tensors[4];
  check_vector(state, DType::int64, "a state");
  check_vector(tokens, DType::int64, "tokens");
  check_vector(stops, DType::int64, "stops");
  check_vector(logits_, DType::float32, "logits");
  check_vector(memory_, DType::float32, "a memory");
  GQ_CHECK(state.numel() * sizeof(int64_t) == sizeof(State), "a state has ", state.numel(),
           " values");
  state_ = *(stored_state_ = state.data<State>());
  tokens_ = tokens.data<int64_t>();
  rules_ = read_score_rules(tensors[2], tensors[3]);
  stops_ = {stops.data<int64_t>(), stops.numel()};

  const bool is_in_order = 0 <= state_.cached && state_.cached <= state_.length &&
                           state_.length <= state_.end && state_.pause <= state_.end;
  GQ_CHECK(is_in_order && state_.end <= tokens.numel() && state_.most_drafted >= 0 &&
               (logits_.numel() || pending()),
           "a state does not fit its tokens");
  read_pages(tensors + kFixedTensors, page_count);
  read_source(tensors[6]);
}

void Text::read_pages(const Tensor* pages, int64_t count) {
  // The last token that it picks is not fed.
  const int64_t positions = std::max(state_.length, state_.end - 1);
  GQ_CHECK(count * kPage >= positions, count, " pages cannot hold ", positions, " positions");
  for (const Tensor* page = pages; page != pages + count; ++page) {
    check_vector(*page, DType::uint8, "a page");
    GQ_CHECK(is_aligned(page->data<void>()), "a page is not aligned");
    pages_.push_back(page->data<uint8_t>());
    page_bytes_ = std::min(page_bytes_, page->numel());
  }
}

void Text::read_source(const Tensor& source) {
  GQ_CHECK(source.dtype() == DType::uint8 && source.dim() == 2 && source.is_contiguous() &&
               is_aligned(source.data<void>()) && source.size(1) % 4 == 0,
           "a source must be contiguous pages of uint8");
  if (state_.source_length <= 0 || !source.numel()) return;
  GQ_CHECK(source.size(0) * kPage >= state_.source_length, "a source is shorter than its length");
  source_page_bytes_ = source.size(1);
  for (int64_t p = 0; p < source.size(0); ++p) {
    source_pages_.push_back(source.data<uint8_t>() + p * source_page_bytes_);
  }
  source_ = source_pages_.data();
}

void Text::share_source_with(const Text& earlier) {
  if (source_pages_ == earlier.source_pages_) source_ = earlier.source_;
}

bool Text::wants_a_step() const {
  if (logits_.numel()) return pending() > 0;
  return state_.status == kRunning && state_.length < state_.pause;
}

void Text::begin_step(int64_t most) {
  // Each token must see what the one before has left in the memory.
  fed_ = std::min(pending(), memory_.numel() ? 1 : most);
  drafted_ = 0;
  draft_.clear();
  length_before_step_ = state_.length;
}

const Draft& Text::make_draft(const Drafter& drafter, const DraftTable& table) {
  // No draft can be undone in a memory.
  if (logits_.numel() || memory_.numel()) return draft_;
  const int64_t room = std::min(state_.most_drafted, state_.end - state_.length - 1);
  return draft_ = drafter.draft(table, tokens_, state_.length, room, state_.seed >= 0);
}

void Text::report_draft(Drafter& drafter) const {
  drafter.learn_chances(draft_,
                        {tokens_ + length_before_step_, state_.length - length_before_step_});
}

void Text::add_rows_to(Batch& batch) const {
  for (int64_t row = 0; row < row_count(); ++row) {
    batch.own.pasts.push_back({pages_.data(), position(row) + 1});
    batch.source.pasts.push_back({source_, state_.source_length});
    batch.memories.push_back(&memory_);
  }
  batch.own.page_bytes = std::min(batch.own.page_bytes, page_bytes_);
  batch.source.page_bytes = std::min(batch.source.page_bytes, source_page_bytes_);
}

bool Text::add_wanted_to(std::vector<BestTokens>& wanted) const {
  for (int64_t row = 0; row < scored_count(); ++row) {
    wanted.push_back(deciding_tokens(rules_, {tokens_, state_.length + row}, state_.seed));
    if (logits_.numel() || !wanted.back().count) return false;
  }
  return true;
}

void Text::check_vocabulary(int64_t size) const {
  GQ_CHECK(!logits_.numel() || logits_.numel() == size, "logits must hold ", size, " values");
}

// Returns whether the text goes on with the token that was drafted.
bool Text::add_token(float* scores, int64_t vocabulary) {
  const int64_t token =
      pick_token(rules_, {tokens_, state_.length}, scores, vocabulary, state_.seed);
  if (token < 0) {
    state_.status = kNoDistribution;
    return false;
  }
  const int64_t drafted = std::exchange(tokens_[state_.length++], token);
  if (std::count(stops_.values, stops_.values + stops_.count, token)) state_.status = kStopped;
  return token == drafted && state_.status == kRunning;
}

void Text::end_step(float* logits, int64_t vocabulary) {
  const int64_t scored = scored_count();
  if (!scored || logits_.numel()) {
    if (scored) std::copy_n(logits, vocabulary, logits_.data<float>());
    state_.cached += fed_;
  } else {
    for (int64_t row = 0; row < scored && add_token(logits + row * vocabulary, vocabulary);) ++row;
    state_.cached = state_.length - 1;
  }
  *stored_state_ = state_;
}

}  // namespace gq
