// The kernels that are compiled for each instruction set, and so are members of `Path`.
// Whoever includes this file defines GQ_KERNEL. It is undefined at the file's end.

GQ_KERNEL(Range, scan, (const float* x, int64_t count))
GQ_KERNEL(void, quantize, (const float* x, int64_t count, QParams qparams, int32_t quant_min,
                   int32_t quant_max, uint8_t* codes))
// `y` has the stride of the rows, and may be those. The factors may be null.
GQ_KERNEL(void, rotate, (const FloatRows&, Rotation, float* y))
GQ_KERNEL(void, quantize_rows, (const FloatRows&, int64_t group_size, const CodeRows&))
GQ_KERNEL(void, sum_blocks, (const uint8_t* codes, int64_t count, int64_t block_size, BlockTerm* terms,
                     int64_t terms_stride))
GQ_KERNEL(void, linear_strip, (const Rows&, const Output&, const Strip&))
// The strip's weight gives only a last scale and a bias for each channel.
GQ_KERNEL(void, convolution_strip, (const Rows&, const Taps&, const Output&, const Strip&))
GQ_KERNEL(void, normalize, (const float* x, int64_t count, const Norm&, float* y))
GQ_KERNEL(void, transpose_keys, (const float* keys, int64_t count, int64_t size, int64_t stride,
                         int64_t padded_keys, float* transposed))
GQ_KERNEL(void, step_cell, (Cell, const float* input_gates, const float* hidden_gates, int64_t size,
                    float* hidden, float* cell))
GQ_KERNEL(void, activate, (Activation, float slope, const float* x, int64_t count, float* y))
// Returns the codes' scale.
GQ_KERNEL(float, round_query, (const float* x, int64_t size, int16_t* codes))
GQ_KERNEL(void, store_in_page, (const float* key, const float* value, HeadFormat, int64_t slot,
                        uint8_t* head))
GQ_KERNEL(void, attend_to_segment, (const Segment&, const QueryTile&, float* partials))
// factor * x + y, where `y` may be null.
GQ_KERNEL(void, scale_and_add, (const float* x, int64_t count, float factor, const float* y, float* result))
// NaN if any is.
GQ_KERNEL(float, highest_score, (const float* scores, int64_t count))
// Returns their sum.
GQ_KERNEL(float, softmax_numerators, (const float* scores, int64_t count, float highest, float* numerators))
// Copies one panel of int8 weights, less the mean channel, as two-level ones.
GQ_KERNEL(void, sketch_panel, (const Weight&, int64_t panel, const float* mean, const SketchPanel&))
// Adds the terms to the scores, and gives each panel's highest, with NaN as infinity.
// `of_channels` is (panels, kBoundTerms, 16).
GQ_KERNEL(void, bound_scores, (const float* of_channels, const BoundTerms&, int64_t count,
                               float* scores, float* highest))
// As `convolution_strip`.
GQ_KERNEL(void, float_strip, (const Stencil&, const Output&, const Strip&))
GQ_KERNEL(void, pool, (const PoolWindow&, float* result))
GQ_KERNEL(float, sum, (const float* x, int64_t count))
// The function must be one that the lane's type has.
GQ_KERNEL(void, map_tile, (Function, Lane, const Tile&))
GQ_KERNEL(float, dot_product, (const float* x, const float* y, int64_t count))
// Multiplies the rows by (channels, rank) weights, and then by the factor.
GQ_KERNEL(void, expand_low_rank, (const FloatRows&, const float* weights, int64_t channels, float factor,
                                  float* y, int64_t stride))
GQ_KERNEL(void, add_scaled_codes, (const int8_t* codes, float scale, int64_t count, float* sums))

#undef GQ_KERNEL
