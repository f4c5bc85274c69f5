// The arguments that `adjust_scores` and `decode` share.
#pragma once

#include "../drivers/sampling.h"
#include "tensor.h"

namespace gq {

// The result points into `hidden`.
ScoreRules read_score_rules(Tensor& settings, Tensor& hidden);

}  // namespace gq
