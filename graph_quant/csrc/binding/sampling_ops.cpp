#include "../drivers/runtime.h"
#include "arguments.h"
#include "ops.h"
#include "score_rules.h"

namespace gq {
namespace {

void check_scores(const Tensor& scores) {
  GQ_CHECK(scores.dtype() == DType::float32 && scores.dim() == 2 && scores.size(1) > 0,
           "scores must be float32 of shape [rows, vocabulary], not ", scores.dtype(), " ",
           scores.shape());
}

}  // namespace

ScoreRules read_score_rules(Tensor& settings, Tensor& hidden) {
  GQ_CHECK(settings.dtype() == DType::float64 && settings.has_shape({5}),
           "settings must be 5 float64 values");
  GQ_CHECK(hidden.dtype() == DType::int64 && hidden.dim() == 2 && hidden.size(1) == 3,
           "hidden must be int64 of shape [count, 3]");
  const double* const given = settings.dense<double>();
  const double penalty = given[0], temperature = given[1], top_k = given[2];
  return {float(penalty),
          reinterpret_cast<const HiddenToken*>(hidden.dense<int64_t>()),
          hidden.size(0),
          float(temperature),
          top_k >= 1 && top_k < 0x1p62 ? int64_t(top_k) : 0,
          given[3],
          given[4]};
}

namespace ops {

Tensor adjust_scores(Tensor& scores, Tensor& texts, Tensor& settings, Tensor& hidden) {
  check_scores(scores);
  const int64_t rows = scores.size(0), width = scores.size(1);
  GQ_CHECK(texts.dtype() == DType::int64 && texts.dim() == 2 && texts.size(0) == rows,
           "texts must be int64 with a row for each of the scores'");
  const ScoreRules rules = read_score_rules(settings, hidden);
  const int64_t *const tokens = texts.dense<int64_t>(), length = texts.size(1);
  Tensor result = scores.copy_as(DType::float32);
  for_rows(rows, width, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      gq::adjust_scores(rules, {tokens + r * length, length}, result.data<float>() + r * width,
                        width);
    }
  });
  return result;
}
GQ_DEFINE_OP(adjust_scores)

Tensor draw_tokens(Tensor& scores, Tensor& seeds, Tensor& positions) {
  check_scores(scores);
  const int64_t rows = scores.size(0), width = scores.size(1);
  for (Tensor* numbers : {&seeds, &positions}) {
    GQ_CHECK(numbers->dtype() == DType::int64 && numbers->has_shape({rows}),
             "seeds and positions must be int64 with a value for each row");
  }
  const float* const values = scores.dense<float>();
  const int64_t *const seed = seeds.dense<int64_t>(), *const position = positions.dense<int64_t>();
  Tensor tokens = Tensor::empty({rows}, DType::int64);
  for_rows(rows, width, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      tokens.data<int64_t>()[r] = draw_token(values + r * width, width, seed[r], position[r]);
    }
  });
  return tokens;
}
GQ_DEFINE_OP(draw_tokens)

}  // namespace ops

}  // namespace gq
