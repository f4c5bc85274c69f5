// Compiles every kernel over the including file's primitives and exports them as GQ_PATH.
#pragma once

#include "attention.h"
#include "cell.h"
#include "convolution.h"
#include "float_convolution.h"
#include "low_rank.h"
#include "norm.h"
#include "paged_attention.h"
#include "pointwise.h"
#include "pool.h"
#include "scores.h"
#include "sketch.h"

#ifndef GQ_BLOCK_PRODUCT
#define GQ_BLOCK_PRODUCT nullptr
#endif

namespace gq {

extern const Path GQ_PATH;
const Path GQ_PATH = {
    kSignedCodes, kStreamRows, GQ_BLOCK_PRODUCT, attend<InFloats>, GQ_PAIR_KERNELS,
#define GQ_KERNEL(result, name, parameters) name,
#include "../kernels.inc"
};

}  // namespace gq
