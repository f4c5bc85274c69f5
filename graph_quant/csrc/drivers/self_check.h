// A small fixed problem, for a path that has only ever run under emulation.
#pragma once

#include <vector>

namespace gq {

// Its results on the selected path, from the calling thread alone.
std::vector<float> self_check_results();

}  // namespace gq
