// For code that recognizes a `dynamic_linear` among a program's steps.
#pragma once

#include "program.h"

namespace gq::linear_step {

// The places of its operands.
enum {
  kInput,
  kCodes,
  kScale,
  kBlocks,
  kBias,
  kInFeatures,
  kGroupSize,
  kActivation,
  kResidual,
  kMore,
  kRotation,
  kNorm,
  kEps,
  kWindow,
  kCount
};

// Whether it multiplies rows by one weight, and adds nothing but a bias.
inline bool is_plain(const Step& step) {
  const Operands& given = step.operands;
  return step.kind->name == "dynamic_linear" && step.result_count == 1 && given.size() == kCount &&
         given[kInput].kind == Operand::Kind::tensor && given[kActivation].word == "none" &&
         given[kResidual].kind == Operand::Kind::none && given[kMore].items.empty() &&
         given[kNorm].items.empty() && given[kWindow].items.empty();
}

}  // namespace gq::linear_step
