// Weights that stay described between runs. Passing a model's hundreds costs a tenth of a token.
#pragma once

#include "boxing.h"

namespace gq {

struct Experience;

// Adds the tensors that `hold` keeps under that number.
void append_held(int64_t number, Tensors&);

// Of the model whose tensors those are. It lasts as long as they are held.
std::shared_ptr<Experience> experience_of_held(int64_t number);

// Whether or not the kernels are selected.
void release_held(int64_t number);

}  // namespace gq
