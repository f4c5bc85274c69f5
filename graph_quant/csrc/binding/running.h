// Runs programs, for the ops `run` and `decode` and for the C interface.
#pragma once

#include "program.h"

namespace gq {

struct Experience;

// Each thread remembers the programs that it has read.
const Program& parsed(const std::string& text);

void run_step(const Step&, Frame&);

// Returns the outputs. The frame has the inputs and then the weights.
Tensors run_program(const Program&, Frame);

// The decoding loop, which graph_quant/program/decode_op.py describes. `weights` begins with the
// tables, and `drafts` may be absent.
void decode_texts(const Program&, const Tensors& weights, const Tensor& drafts, Experience&,
                  Tensors& text_tensors, const Shape& page_counts, bool narrow,
                  const int64_t* signal, double seconds);

}  // namespace gq
