// The decoding loop: one program's steps, again and again, on the rows of many texts.
#include <chrono>

#include "../drivers/runtime.h"
#include "arena.h"
#include "experience.h"
#include "held.h"
#include "ops.h"
#include "running.h"
#include "text.h"

namespace gq {
namespace {

// A long prompt takes several steps, so that the other texts do not stand still meanwhile.
constexpr int64_t kMostPromptRows = 264, kLeastRowsOfTheOldest = 66;
// The tokens, their positions and the rows that need logits.
constexpr int64_t kOwnInputs = 3;

std::vector<Text> read_texts(Tensors& tensors, const Shape& page_counts) {
  std::vector<Text> texts;
  texts.reserve(page_counts.size());
  int64_t left = tensors.size();
  for (const int64_t pages : page_counts) {
    GQ_CHECK(pages >= 0 && pages <= left - Text::kFixedTensors, "texts lacks some tensors");
    Text& text = texts.emplace_back(tensors.data() + tensors.size() - left, pages);
    if (texts.size() > 1) text.share_source_with(texts[texts.size() - 2]);
    left -= Text::kFixedTensors + pages;
  }
  GQ_CHECK(left == 0, "texts has too many tensors");
  return texts;
}

bool has_prompt(const Text* text) { return text->pending() > 1; }

// Returns the texts that get rows in the next step. The shortest prompts go first, but the oldest
// always gets a share, so that none waits for all of another.
std::vector<Text*> begin_step(std::vector<Text>& texts) {
  std::vector<Text*> prompts;
  for (Text& text : texts) {
    text.begin_step(text.wants_a_step() && !has_prompt(&text));
    if (text.wants_a_step() && has_prompt(&text)) prompts.push_back(&text);
  }
  int64_t room = kMostPromptRows;
  if (!prompts.empty()) {
    prompts[0]->begin_step(kLeastRowsOfTheOldest);
    room -= prompts[0]->row_count();
  }
  std::stable_sort(prompts.begin(), prompts.end(),
                   [](const Text* a, const Text* b) { return a->pending() < b->pending(); });
  for (Text* text : prompts) {
    room += text->row_count();
    text->begin_step(room);
    room -= text->row_count();
  }
  std::vector<Text*> chosen;
  for (Text& text : texts) {
    if (text.row_count()) chosen.push_back(&text);
  }
  return chosen;
}

// Returns how many rows the step then has.
int64_t add_drafts(const std::vector<Text*>& texts, const Drafter& drafter,
                   const DraftTable& table) {
  int64_t rows = texts.size();
  if (rows >= kMostDraftingRows) return rows;
  std::vector<const Draft*> drafts;
  for (Text* text : texts) drafts.push_back(&text->make_draft(drafter, table));
  const std::vector<int64_t> lengths = drafter.worthwhile_lengths(drafts);
  for (size_t i = 0; i < texts.size(); ++i) {
    texts[i]->use_draft(lengths[i]);
    rows += lengths[i];
  }
  return rows;
}

Tensor tensor_of(const std::vector<int64_t>& values, const Shape& shape) {
  const Tensor tensor = Tensor::empty(shape, DType::int64);
  std::copy(values.begin(), values.end(), tensor.data<int64_t>());
  return tensor;
}

// Returns each text's first row among the logits.
std::vector<int64_t> fill_inputs(const std::vector<Text*>& texts, Tensors& inputs) {
  std::vector<int64_t> tokens, positions, scored, first_scored;
  for (const Text* text : texts) {
    first_scored.push_back(scored.size());
    for (int64_t row = 0; row < text->row_count(); ++row) {
      if (row >= text->row_count() - text->scored_count()) scored.push_back(tokens.size());
      tokens.push_back(text->token(row));
      positions.push_back(text->position(row));
    }
  }
  // Not every step takes an empty tensor.
  if (scored.empty()) scored.push_back(0);
  inputs[0] = tensor_of(tokens, {int64_t(tokens.size()), 1});
  inputs[1] = tensor_of(positions, {int64_t(positions.size())});
  inputs[2] = tensor_of(scored, {int64_t(scored.size())});
  return first_scored;
}

// Returns nothing if any score may matter.
std::vector<BestTokens> wanted_tokens(const Program& program, const std::vector<Text*>& texts) {
  if (program.outputs[0] != program.tensor_count - 1) return {};
  std::vector<BestTokens> wanted;
  for (const Text* text : texts) {
    if (!text->add_wanted_to(wanted)) return {};
  }
  return wanted;
}

// Returns the size of the vocabulary.
int64_t take_step(const Program& program, const std::vector<Text*>& texts, bool narrow,
                  TwoStageHead& head, Frame& frame) {
  Batch batch{{}, {}, narrow};
  for (const Text* text : texts) text->add_rows_to(batch);
  frame.batch = &batch;
  frame.tensors.resize(program.input_count);
  frame.sizes.clear();
  const std::vector<int64_t> first_rows = fill_inputs(texts, frame.tensors);
  std::for_each(program.steps.begin(), program.steps.end() - 1,
                [&](const Step& step) { run_step(step, frame); });
  head.run(program.steps.back(), frame, wanted_tokens(program, texts));

  Tensor logits = frame.tensors[program.outputs[0]];
  GQ_CHECK(logits.dim() == 3 && logits.numel() && logits.size(0) == frame.tensors[2].numel() &&
               logits.size(1) == 1,
           "the program gives no logits");
  const int64_t vocabulary = logits.size(2);
  float* const rows = logits.make_dense(DType::float32).data<float>();
  for (const Text* text : texts) text->check_vocabulary(vocabulary);
  for_rows(texts.size(), vocabulary, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      texts[i]->end_step(rows + first_rows[i] * vocabulary, vocabulary);
    }
  });
  return vocabulary;
}

}  // namespace

void decode_texts(const Program& program, const Tensors& weights, const Tensor& drafts,
                  Experience& experience, Tensors& text_tensors, const Shape& page_counts,
                  bool narrow, const int64_t* signal, double seconds) {
  Frame frame{Tensors(kOwnInputs)};
  frame.tensors.reserve(program.tensor_count);
  frame.tensors.insert(frame.tensors.end(), weights.begin(), weights.end());
  GQ_CHECK(int64_t(frame.tensors.size()) == program.input_count && program.outputs.size() == 1 &&
               !program.steps.empty(),
           "the program does not fit its tensors");
  std::vector<Text> texts = read_texts(text_tensors, page_counts);

  GQ_CHECK(!drafts || (drafts.dtype() == DType::int64 && drafts.is_contiguous()),
           "drafts must be contiguous int64 values");
  const DraftTable table{drafts.data<uint64_t>(), drafts.numel()};
  // One of two calls at once starts afresh, and what it learns is lost.
  const std::unique_lock guard(experience.mutex, std::try_to_lock);
  std::optional<Experience> spare;
  Experience& known = guard ? experience : spare.emplace();
  Drafter& drafter = known.drafter;
  if (known.weights_may_change) known.head.doubt_weights();

  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  Team::lead([&] {
    const ArenaUse arena(true);
    for (bool goes_on = true; goes_on;) {
      const std::vector<Text*> chosen = begin_step(texts);
      if (chosen.empty()) break;
      const auto start = Clock::now();
      const bool has_prompts = std::any_of(chosen.begin(), chosen.end(), has_prompt);
      const int64_t rows = has_prompts ? 0 : add_drafts(chosen, drafter, table);
      drafter.set_vocabulary(take_step(program, chosen, narrow, known.head, frame));
      for (const Text* text : chosen) text->report_draft(drafter);
      drafter.learn_cost(rows, std::chrono::duration<double>(Clock::now() - start).count());
      goes_on = std::all_of(chosen.begin(), chosen.end(), std::mem_fn(&Text::wants_a_step)) &&
                !__atomic_load_n(signal, __ATOMIC_RELAXED) && Clock::now() < deadline;
    }
  });
  frame = {};
  trim_arena();
}

namespace ops {

Tensors decode(std::string& steps, Tensors& tables, int64_t held, Tensors& text_tensors,
               Shape& page_counts, bool narrow, Tensor& signal, double seconds,
               OptionalTensor& drafts) {
  GQ_CHECK(signal.dtype() == DType::int64 && signal.numel() == 1, "signal must be one int64");
  if (held) append_held(held, tables);
  // The weights empty the caches at each step, so what describes them must lie close together.
  std::vector<int64_t> numbers;
  decode_texts(parsed(steps), borrowed(tables, numbers), drafts, *experience_of_held(held),
               text_tensors, page_counts, narrow, signal.data<int64_t>(), seconds);
  return {};
}
GQ_DEFINE_OP(decode)

}  // namespace ops
}  // namespace gq
