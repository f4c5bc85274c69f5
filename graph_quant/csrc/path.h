// What an instruction set provides to the drivers. A kernel holds no state, and neither
// allocates nor starts threads.
#pragma once

#include <stdint.h>

namespace gq {

constexpr int64_t kPanel = 16;          // output channels stored side by side
constexpr int64_t kMaxStrip = 128;      // most output channels in one call of `linear_strip`
constexpr int64_t kMaxSpan = 32768;     // most products in one int32 sum: 32768 * 255 * 255 < 2^31
constexpr int64_t kTwoLevelBlock = 32;  // weights that share a zero point and a multiplier
constexpr int64_t kKeyAlign = 16;       // attention pads keys and head sizes to this
constexpr int64_t kKeyBlock = 32;  // keys are skipped in such blocks, which keeps the sums' order
constexpr int64_t kQueryTile = 6;  // queries whose scores are held at once

// Always holds zero. A NaN or an infinity among the values shows up as one here.
struct Range {
  float low, high;
};

struct QParams {
  float scale;
  int32_t zero_point;
};

struct FloatRows {
  const float* values;
  int64_t count, width, stride;
};

struct CodeRows {
  uint8_t* codes;
  float* scale;
  int32_t* zero_point;
  int64_t stride, qparams_stride;
};

// Multiplies a row by `factors`, then each block of it by a Hadamard matrix.
struct Rotation {
  const float* factors = nullptr;
  int64_t block = 0;  // a power of two up to 128; 0 for no rotation
};

// `two_level` is 4-bit codes that stand for pair-safe int8 ones.
enum class WeightFormat { int8, uint8, uint4, two_level };

// docs/format.md describes the layout.
struct Weight {
  const uint8_t* codes;
  const int32_t* blocks;
  const float* scale;
  const float* bias;  // may be null
  WeightFormat format;
  int64_t in_features, out_features;
  int64_t panel_bytes, panel_words;  // of the codes, and of the blocks
  int64_t block_size, block_count, block_words;
  bool scale_per_block;
};

// What one block of one input row adds to the product besides its codes.
struct BlockTerm {
  float scale;
  int16_t minus_zero_point, minus_sum;
};

// A convolution reads its padding as this row. The row has a term, whose scale is zero, but no
// codes.
constexpr int64_t kPaddingRow = -1;

// Some rows, each with one term.
struct BlockSource {
  const uint8_t* codes;
  const BlockTerm* terms;
  int64_t count, width, stride;
  const int64_t* picks;  // which rows; null for the first `count`
};

// Static, so that each instruction set has its own copy.
static inline int64_t index_of(const BlockSource& rows, int64_t r) {
  return rows.picks ? rows.picks[r] : r;
}

struct PackedBlock {
  const uint8_t* codes;
  int64_t count, width;
  int32_t centre;
};

// Pair-safe int8 panels, in the stored layout.
struct BlockWeights {
  const uint8_t* codes;
  int64_t panels, panel_bytes;
  intptr_t ahead;  // from these codes to those that are multiplied next, in bytes
};

constexpr int64_t kBlockRowAlign = 16;

constexpr int64_t padded_block_rows(int64_t count) {
  return (count + kBlockRowAlign - 1) / kBlockRowAlign * kBlockRowAlign;
}

constexpr int64_t packed_block_bytes(int64_t count, int64_t width) {
  return (padded_block_rows(count) + 1) * ((width + 63) / 64 * 64);
}

constexpr int64_t block_sums_of_a_panel(int64_t count) { return padded_block_rows(count) * kPanel; }

// A path must have `dot`, from which the register tiles are built. With this it also replaces the
// whole tile, for many rows that are one sum each. Neither function reads past a row's width or a
// panel's end. The shared kernels do all the rest, so the results have the register tile's bits.
struct BlockProduct {
  // Smaller problems keep the register tile.
  int64_t least_rows, least_width;
  // Lays the rows out as it likes, in `packed_block_bytes` of room that is aligned to 64.
  PackedBlock (*pack)(const BlockSource&, uint8_t* room);
  // Writes, for each panel in turn, (rows, 16) exact sums of (code - centre) * weight. A panel has
  // room for `block_sums_of_a_panel` of them. A row whose scale is zero may get any sums.
  void (*multiply)(const PackedBlock&, const BlockWeights&, int32_t* sums);
};

// Input rows ready for the tile: readable up to a multiple of 8 codes.
struct Rows {
  const uint8_t* codes;
  const BlockTerm* terms;  // (blocks, count)
  int64_t count, stride;
  int64_t blocks_per_sum;
  // A row is one integer sum with pair-safe weights, and has one term.
  bool is_one_sum;
  // Room for a strip of two-level weights as int8. Null where there are too few rows to pay for it.
  uint8_t* unpacked;
  // Where two-level weights are not unpacked: (blocks, count) sums of the rows' codes.
  const int32_t* code_sums = nullptr;
  // For a convolution: (taps, count) indices into the codes and the terms, which are the image's.
  const int64_t* picks = nullptr;
  // For a block product, or null: the rows again, one block for each tap, and room for a strip.
  const BlockProduct* block_product = nullptr;
  const PackedBlock* blocks = nullptr;
  int32_t* block_sums = nullptr;
  float* block_totals = nullptr;
};

enum class Activation {
  none,
  relu,
  gelu,
  gelu_tanh,
  silu,
  quick_gelu,
  relu6,
  hardswish,
  hardsigmoid,
  leaky_relu,
  sigmoid,
  tanh,
};

// Holds either `values` or the quantized form.
struct Output {
  int64_t width;
  Activation activation = Activation::none;
  bool gated = false;           // activation(first half of the channels) * second half
  bool activates_last = false;  // after the residual is added
  float slope = 0;              // of leaky_relu
  const float* residual = nullptr;
  float* values = nullptr;
  uint8_t* codes = nullptr;
  float* scale = nullptr;
  int32_t* zero_point = nullptr;
  int64_t group_size = 0;
  Rotation rotation = {};  // of the quantized form
};

// Some neighbouring output channels of one weight.
struct Channels {
  const Weight* weight;
  int64_t first;
};

struct Strip {
  int64_t first_row, first_column, columns;  // in the output
  Channels channels[2];                      // the second is what a gate multiplies
  Channels next[2];                          // to prefetch
  uintptr_t next_job;                        // if not zero, codes to prefetch in place of those
};

constexpr int64_t kTapStrip = 64;  // most output channels in one call of `convolution_strip`

// A strip's weights at one place of a convolution's kernel, in whole panels.
struct Tap {
  int32_t sums[kTapStrip + kPanel];
  float scale[kTapStrip + kPanel];
  const uint8_t* codes;
  int64_t skip;  // channels before the strip's first: under two panels
};

struct Taps {
  const Tap* taps;
  int64_t count, panels, panel_bytes;
};

// The float inputs of a strip of channels, at `count` positions.
struct Stencil {
  // For each position, the first value that it reads. The others lie at `offsets` from there.
  const float* const* corners;
  const int64_t* offsets;
  int64_t count, depth;
  // (depth, stride), and readable up to a whole panel.
  const float* weights;
  int64_t stride;
  // Whether each channel reads inputs of its own, which lie side by side like its weights.
  bool is_depthwise;
};

// A rectangle of positions that is not empty, with their channels last.
struct PoolWindow {
  const float* corner;
  int64_t rows, columns, row_stride, channels;
  bool takes_largest;
  float divisor;
};

struct Norm {
  const float* weight;  // may be null
  const float* bias;    // may be null
  float eps;
  bool center;
};

// The keys that one query may see: those before `end`, less the masked ones.
struct MaskRow {
  int64_t begin, end;   // all before `begin` are masked
  const uint8_t* keep;  // may be null
  const float* add;     // may be null
};

struct Head {
  const float* keys;  // transposed, (size, padded_keys), unless they have a stride
  const float* values;
  int64_t size, padded_keys, key_stride, value_stride;
  float scale;
  float cap = 0;  // if not zero, a score is cap * tanh(score / cap)
};

struct Queries {
  const float* values;
  float* output;
  const MaskRow* masks;
  int64_t count, stride, output_stride;
  // May be null. For each query, the score of one more key, whose value is zero.
  const float* sinks = nullptr;
  int64_t sink_stride = 0;
};

constexpr int64_t kPage = 32;         // positions in a page of keys and values
constexpr int64_t kSegmentPages = 8;  // pages whose scores are held at once
constexpr int64_t kLargestPagedHead = 512;
constexpr int kWeightBits = 13;  // of the softmax's numerators on pages

// Of a head in a page. graph_quant/ops/pages.py describes the layout.
struct HeadFormat {
  int64_t size;    // a multiple of kKeyAlign
  bool is_narrow;  // int8 in place of int16
};

// One head's part of some consecutive pages, and then of one more to prefetch.
struct Segment {
  HeadFormat format;
  int64_t first_key, page_count;
  uint8_t* pages[kSegmentPages + 1];
};

struct PagedQuery {
  float scale;
  MaskRow mask;
};

struct QueryTile {
  const PagedQuery* queries;
  const int16_t* codes;
  int64_t count;
  float cap;
};

// What a segment gives one query: the weighted values, the highest score and the weights' sum.
constexpr int64_t partial_floats(int64_t size) { return size + kKeyAlign; }

// Room for one panel of two-level weights, and for what it says of each channel.
struct SketchPanel {
  uint8_t* codes;
  int32_t* blocks;
  float *scale, *squared_errors, *squared_lengths;
};

constexpr int kBoundTerms = 9;

// What one row adds to each rough score: the shift, and the channel's terms times the factors.
struct BoundTerms {
  float shift, factors[kBoundTerms];
};

enum class Cell { lstm, gru, rnn_tanh, rnn_relu };

// The types that element-wise functions compute in. A boolean is a byte that is 0 or 1.
enum class Lane { boolean, int64, float32, float64 };

// clang-format off
enum class Function {
  // For every lane. The comparisons give booleans, and the first operand of `where` is one.
  eq, ne, lt, le, gt, ge, maximum, minimum, sign, where,
  // For booleans and integers.
  bitwise_and, bitwise_or, bitwise_xor,
  // For integers and floats.
  add, sub, mul, neg, abs, pow, trunc_divide, floor_divide, fmod, remainder,
  // For floats.
  div, floor, ceil, round, trunc, sqrt, erf, exp, expm1, log, log1p, sin, cos,
};
// clang-format on

// A function with fewer operands has its last one repeated. The result overlaps none of them.
struct Tile {
  const void* operands[3];
  int64_t count;
  void* result;
};

struct Path {
  // The tile takes codes less 128, since Arm's dot product wants equal signs.
  bool signed_codes;
  // So many rows multiply by two-level weights without unpacking them.
  int stream_rows;
  const BlockProduct* block_product;  // may be null
  void (*attend)(const Head&, const Queries&, float* scores);
  // Attention on words of two bfloat16 values; null on a path that has no such product. A key
  // pairs its two halves, and a block of values its first and second half of rows.
  void (*pair_up)(const float* low, const float* high, int64_t count, float* words);
  void (*attend_pairs)(const Head&, const Queries&, float* scores);
#define GQ_KERNEL(result, name, parameters) result(*name) parameters;
#include "kernels.inc"
};

}  // namespace gq
