// What `run` and `decode` share.
#pragma once

#include "program.h"

namespace gq {

// Each thread remembers the programs that it has read.
const Program& parsed(const std::string& text);

void run_step(const Step&, Frame&);

}  // namespace gq
