// What the calls of `decode` have found out about one model. None of it can change a token.
#pragma once

#include <mutex>

#include "../drivers/drafts.h"
#include "two_stage_head.h"

namespace gq {

struct Experience {
  // False for a file's weights, which nothing writes to.
  const bool weights_may_change = true;
  std::mutex mutex = {};
  Drafter drafter = {};
  TwoStageHead head = {};
};

}  // namespace gq
