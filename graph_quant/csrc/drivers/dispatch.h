// Picks the instruction set.
#pragma once

#include <string>
#include <vector>

#include "../path.h"

namespace gq {

// The paths that this CPU can run, slowest first.
std::vector<std::string> available_paths();

// Returns false, and changes nothing, if the path is not available.
bool select_path(const std::string& name);

// The fastest available path, until another is selected.
const Path& path();

// Whether both the CPU and the selected path can multiply bfloat16 pairs.
bool has_pair_product();
const char* path_name();

}  // namespace gq
