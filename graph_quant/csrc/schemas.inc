// Every op's schema, read by the library and by Python. Saved files name these ops, so a
// released schema may only gain trailing arguments whose defaults are None, zero or false.
//
//   GQ_STEP_OP    has a native kernel, and can also be a step of `run`
//   GQ_OP         has a native kernel
//   GQ_PYTHON_OP  has none
//
// Whoever includes this file defines all three. They are undefined at its end.
GQ_STEP_OP(
    choose_qparams,
    "(Tensor x, int[] block_size=[], int quant_min=0, int quant_max=255, bool symmetric=False, "
    "float eps=0.0, ScalarType? scale_dtype=None) -> (Tensor scale, Tensor zero_point)")
GQ_OP(choose_qparams_per_tensor, "(Tensor x, bool reduce_range=False) -> (float, int)")
GQ_STEP_OP(quantize,
           "(Tensor x, Tensor scale, Tensor zero_point, int[] block_size=[], int quant_min=0, "
           "int quant_max=255, ScalarType? dtype=None) -> Tensor")
GQ_OP(dequantize,
      "(Tensor codes, Tensor scale, Tensor zero_point, int[] block_size=[], "
      "ScalarType? dtype=None) -> Tensor")
GQ_STEP_OP(rotate,
           "(Tensor x, Tensor rotation, bool inverse=False, ScalarType? dtype=None) -> Tensor")
GQ_STEP_OP(linear,
           "(Tensor codes, Tensor scale, Tensor zero_point, Tensor weight, Tensor weight_scale, "
           "Tensor weight_blocks, Tensor? bias, int in_features, int group_size=128, "
           "str activation='none', Tensor? residual=None, ScalarType? dtype=None, "
           "Tensor?[]? more=None, Tensor?[]? norm=None, float eps=0.0) -> Tensor")
GQ_STEP_OP(linear_quantize,
           "(Tensor codes, Tensor scale, Tensor zero_point, Tensor weight, Tensor weight_scale, "
           "Tensor weight_blocks, Tensor? bias, int in_features, int group_size, str activation, "
           "int out_group_size, Tensor?[]? more=None, Tensor? out_rotation=None) "
           "-> (Tensor, Tensor, Tensor)")
GQ_STEP_OP(dynamic_linear,
           "(Tensor x, Tensor weight, Tensor weight_scale, Tensor weight_blocks, Tensor? bias, "
           "int in_features, int group_size=128, str activation='none', Tensor? residual=None, "
           "Tensor?[]? more=None, Tensor? rotation=None, Tensor?[]? norm=None, float eps=0.0, "
           "int[] window=[]) -> Tensor")
GQ_STEP_OP(static_linear,
           "(Tensor x, Tensor scale, Tensor zero_point, Tensor weight, Tensor weight_scale, "
           "Tensor weight_blocks, Tensor? bias, int in_features, str activation='none', "
           "Tensor? residual=None, Tensor?[]? more=None, Tensor?[]? norm=None, float eps=0.0) "
           "-> Tensor")
GQ_STEP_OP(
    convolution,
    "(Tensor codes, Tensor scale, Tensor zero_point, "
    "Tensor weight, Tensor weight_scale, Tensor weight_blocks, Tensor? bias, int in_features, "
    "int[] kernel, int[] stride, int[] padding, int[] dilation, int groups=1, "
    "bool transposed=False, str activation='none', Tensor? residual=None, "
    "Tensor?[]? norm=None, float eps=0.0, ScalarType? dtype=None) -> Tensor")
GQ_STEP_OP(
    dynamic_convolution,
    "(Tensor x, "
    "Tensor weight, Tensor weight_scale, Tensor weight_blocks, Tensor? bias, int in_features, "
    "int[] kernel, int[] stride, int[] padding, int[] dilation, int groups=1, "
    "bool transposed=False, str activation='none', Tensor? residual=None, "
    "Tensor?[]? norm=None, float eps=0.0, Tensor? rotation=None) -> Tensor")
GQ_STEP_OP(experts,
           "(Tensor x, Tensor weight, Tensor weight_scale, Tensor weight_blocks, Tensor? bias, "
           "int in_features, int group_size, str activation, Tensor? rotation, int count, "
           "Tensor indices) -> Tensor")
GQ_STEP_OP(float_convolution,
           "(Tensor x, Tensor weight, Tensor? bias, int[] kernel, int[] stride, int[] padding, "
           "int[] dilation, int groups=1, str activation='none', Tensor? residual=None, "
           "Tensor?[]? norm=None, float eps=0.0) -> Tensor")
GQ_STEP_OP(pool,
           "(Tensor x, str kind, int[] kernel, int[] stride, int[] padding, bool ceil_mode=False) "
           "-> Tensor")
GQ_OP(activate, "(Tensor x, str activation) -> Tensor")
GQ_STEP_OP(embedding,
           "(Tensor indices, Tensor weight, Tensor weight_scale, Tensor? weight_blocks, int width, "
           "ScalarType? dtype=None, Tensor? rotation=None) -> Tensor")
GQ_STEP_OP(norm_quantize,
           "(Tensor x, Tensor? weight, Tensor? bias, float eps, bool center, int group_size, "
           "bool keep_values, Tensor? rotation=None) -> (Tensor, Tensor, Tensor, Tensor)")
GQ_STEP_OP(attention,
           "(Tensor query, Tensor key, Tensor value, Tensor? mask, int head_size, float scale, "
           "bool causal, bool bfloat16=False, Tensor? real=None, bool integers=False, "
 "float cap=0.0, Tensor? sinks=None) -> Tensor")
GQ_STEP_OP(norm, "(Tensor x, Tensor? weight, Tensor? bias, float eps, bool center) -> Tensor")
GQ_STEP_OP(rope, "(Tensor x, Tensor cos, Tensor sin) -> Tensor")
GQ_STEP_OP(append, "(Tensor cache, Tensor added) -> Tensor")
GQ_STEP_OP(pack_rows, "(Tensor x, Tensor real) -> Tensor")
GQ_STEP_OP(unpack_rows, "(Tensor x, Tensor real) -> Tensor")
GQ_OP(run, "(str steps, Tensor[] inputs, int[] sizes, int held=0, bool returns_refusal=False) -> Tensor[]")
GQ_OP(hold, "(Tensor[] tensors, int number) -> Tensor[]")
GQ_OP(decode,
      "(str steps, Tensor[] tables, int held, Tensor(a!)[] texts, int[] page_counts, bool narrow, "
      "Tensor signal, float seconds, Tensor? drafts=None) -> Tensor[]")
GQ_OP(pack_pages, "(Tensor[] keys, Tensor[] values, bool narrow) -> Tensor")
GQ_OP(adjust_scores, "(Tensor scores, Tensor texts, Tensor settings, Tensor hidden) -> Tensor")
GQ_OP(draw_tokens, "(Tensor scores, Tensor seeds, Tensor positions) -> Tensor")
// Only a call that asks for a gradient reaches it, so a file still loads and runs without Python.
GQ_PYTHON_OP(forbid_gradient, "(Tensor(a) result, Tensor[] inputs) -> Tensor(a)")
GQ_STEP_OP(recurrent,
      "(Tensor gates, Tensor? batch_sizes, Tensor hidden, Tensor? cell, Tensor weight, "
      "Tensor weight_scale, Tensor weight_blocks, Tensor? bias, str mode, bool reverse, "
      "int group_size, Tensor? rotation=None) -> (Tensor, Tensor, Tensor)")
#undef GQ_STEP_OP
#undef GQ_OP
#undef GQ_PYTHON_OP
