// Compiles every kernel over the including file's primitives and exports them as GQ_PATH.
#pragma once

#include "attention.h"
#include "cell.h"
#include "convolution.h"
#include "norm.h"

namespace gq {

extern const Path GQ_PATH;
const Path GQ_PATH = {kSignedCodes,  scan,           quantize,         rotate,
                      quantize_rows, sum_blocks,     linear_strip,     convolution_strip,
                      normalize,     transpose_keys, attend<InFloats>, GQ_PAIR_KERNELS,
                      step_cell};

}  // namespace gq
