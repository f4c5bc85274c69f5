"""The ONNX forms of our ops. These functions only run under export."""

import json
from typing import Any

import torch
from torch import Tensor

from graph_quant.ops import stock_ops
from graph_quant.program import size_rules

# On a node, the name that it is to have, which is all that ONNX Runtime says of one that fails.
NAME = "graph_quant.name"
# For each of ONNX's gates, its index among torch's.
_GATE_ORDERS = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2)}
_MODE_ATTRIBUTES: Any = {"gru": {"linear_before_reset": 1}, "rnn_relu": {"activations": ["Relu"]}}
_EMPTY_BATCH = "a recurrent layer needs at least one sequence, of at least one step"
_ZERO_POINT = 128


def _node(name: str, inputs: Any, dtype: torch.dtype, shape: Any, **attributes: Any) -> Tensor:
    version = 1 if "::" in name else None
    return torch.onnx.ops.symbolic(
        name, inputs, attributes, dtype=dtype, shape=shape, version=version
    )


def _nan_unless_finite(rows: Tensor) -> Tensor:
    """Returns 0 for each finite row, else NaN, which codes cannot hold and a maximum may skip."""
    return rows @ torch.zeros(rows.shape[-1], 1, dtype=torch.float32)


def quantized_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns uint8 codes and each row's peak. All rows share the product's one zero point."""
    peaks = rows.abs().amax(-1, keepdim=True) + _nan_unless_finite(rows)
    inputs = (rows / peaks, *_scale_and_zero_point())
    return _node("QuantizeLinear", inputs, torch.uint8, rows.shape), peaks


def _scale_and_zero_point() -> tuple[Tensor, Tensor]:
    step = torch.full((), 1 / (_ZERO_POINT - 1), dtype=torch.float32)
    return step, torch.full((), _ZERO_POINT, dtype=torch.uint8)


def add_before_norm(x: Tensor, other: Any) -> Tensor:
    """Adds with Sum. ONNX Runtime would fuse an Add into the slower SkipLayerNormalization."""
    y: Tensor = x + other
    is_alike = isinstance(other, Tensor) and x.dtype == other.dtype == torch.float32
    return _node("Sum", (x, other), y.dtype, y.shape) if is_alike else y


def integer_product(quantized: tuple[Tensor, Tensor], codes: Tensor, scale: Tensor) -> Tensor:
    rows, peaks = quantized
    step, zero_point = _scale_and_zero_point()
    inputs = (rows, codes.flatten(1).T, step, scale.flatten(), zero_point)
    shape = (*rows.shape[:-1], len(codes))
    return _node("com.microsoft::MatMulIntegerToFloat", inputs, torch.float32, shape) * peaks


def blockwise_product(
    rows: Tensor, codes: Tensor, scale: Tensor, zero_point: Tensor, width: int, bits: int
) -> Tensor:
    sizes = {"K": width, "N": len(codes), "block_size": codes.shape[2] * 8 // bits}
    product = _node(
        "com.microsoft::MatMulNBits",
        (rows, codes, scale, zero_point),
        torch.float32,
        (*rows.shape[:-1], len(codes)),
        bits=bits,
        # Its activations go to int8, a block at a time.
        accuracy_level=4,
        **sizes,
    )
    return product + _nan_unless_finite(rows)


def as_result(y: Tensor, x: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    return (y if bias is None else y + bias.float()).to(dtype or x.dtype)


def pointwise_convolution(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Runs a linear on a channels-last image as the 1x1 convolution that it was."""
    kernel = matrix[..., None, None].to(x.dtype)
    return torch.conv2d(x.movedim(-1, -3), kernel, bias).movedim(-3, -1)


def channel_norm(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float,
) -> Tensor:
    """Scales and then shifts, the order in which ONNX Runtime folds both into a convolution."""
    factor, offset = stock_ops.channel_terms(x.shape[-1], mean, variance, gain, shift, eps)
    return (x * factor + offset).to(x.dtype)


def patch_convolution(x: Tensor, matrix: Tensor, bias: Tensor | None, window: list[int]) -> Tensor:
    kernel, stride, before, after, dilation = (window[i::5] for i in range(5))
    rank = len(kernel)
    if before != after:
        padding = [n for i in reversed(range(rank)) for n in (before[i], after[i])]
        x = torch.nn.functional.pad(x, padding)
        before = [0] * rank
    convolve = getattr(torch, f"conv{rank}d")
    weight = matrix.unflatten(1, (-1, *kernel)).to(x.dtype)
    y: Tensor = convolve(x, weight, bias, stride, before, dilation)
    return y.movedim(-rank - 1, -1)


def _as_bias(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns a mask as a finite term for the scores, and 1 for each query that sees a key."""
    is_boolean = mask.dtype == torch.bool
    sees = mask if is_boolean else mask > -torch.inf
    bias = torch.where(sees, 0.0 if is_boolean else mask, torch.finfo(dtype).min)
    return bias, sees.to(dtype).amax(-1, keepdim=True)


def _multi_head(sequences: list[Tensor], mask: Tensor | None, heads: int, scale: float) -> Tensor:
    query = sequences[0]

    def fused(*optional: Tensor | None) -> Tensor:
        name, inputs = "com.microsoft::MultiHeadAttention", (*sequences, *optional)
        return _node(name, inputs, query.dtype, query.shape, num_heads=heads, scale=scale)

    if mask is None:
        return fused()
    bias, sees_any = _as_bias(mask[(None,) * (4 - mask.dim())], query.dtype)
    y = fused(None, None, bias.expand(-1, -1, query.shape[1], -1))
    return (y.unflatten(2, (heads, -1)) * sees_any.transpose(1, 2)).flatten(2)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *rest: Any,
    **options: Any,
) -> Tensor:
    """Runs attention. A query that sees no key gives zeros, not the exporter's mean."""
    stock = torch.nn.functional.scaled_dot_product_attention
    if attn_mask is None:
        return stock(query, key, value, None, *rest, **options)
    bias, sees_any = _as_bias(attn_mask, query.dtype)
    return stock(query, key, value, bias, *rest, **options) * sees_any


def attention(*arguments: Any) -> Tensor:
    *sequences, mask, head_size, scale, causal = arguments
    width = sequences[0].shape[2]
    # The fused op has no grouped heads, and reads a scale of 0 as its default.
    are_alike = all(x.shape[2:] == (width,) and x.dtype == torch.float32 for x in sequences)
    if are_alike and scale and not causal:
        return _multi_head(sequences, mask, width // head_size, scale)
    q, k, v = (stock_ops.split_heads(x, head_size) for x in sequences)
    heads = attend(q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    return heads.transpose(1, 2).flatten(2)


def direction(
    x: Tensor, _: None, hidden: Tensor, cell: Tensor | None, *layer: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs one direction of a recurrent layer in float, like `stock_ops.direction`."""
    *tensors, mode, reverse = layer
    size = hidden.shape[-1]
    order = _GATE_ORDERS.get(mode, (0,))
    tensors[2:] = [tensors[0].new_zeros(len(order) * size) if b is None else b for b in tensors[2:]]
    w_ih, w_hh, *biases = (
        torch.cat([t[i * size : (i + 1) * size] for i in order]).float()[None] for t in tensors
    )
    states = [state.float()[None] for state in (hidden, cell) if state is not None]
    attributes = {"hidden_size": size, "direction": "reverse" if reverse else "forward"}
    y, *last = torch.onnx.ops.symbolic_multi_out(
        mode.partition("_")[0].upper(),
        (_not_empty(x.float()), w_ih, w_hh, torch.cat(biases, 1), None, *states),
        attributes | _MODE_ATTRIBUTES.get(mode, {}),
        dtypes=[torch.float32] * (1 + len(states)),
        shapes=[(x.shape[0], 1, x.shape[1], size), *(state.shape for state in states)],
    )
    return y[:, 0].to(x.dtype), last[0][0].to(x.dtype), last[-1][0].to(x.dtype)


def _one_if(holds: object, message: str, one: Tensor) -> Tensor:
    """Returns `one`, or indexes out of range if the condition fails. ONNX has no assertion."""
    index = torch.as_tensor(holds).logical_not().long()
    return torch.onnx.ops.symbolic(
        "Gather", (one, index[None]), dtype=torch.int64, shape=(1,), metadata_props={NAME: message}
    )


def never_negative(indices: Tensor) -> Tensor:
    """Moves a negative index out of range. ONNX would count it from the end, where torch raises."""
    return indices.masked_fill(indices < 0, torch.iinfo(torch.int32).max)


def _not_empty(x: Tensor) -> Tensor:
    """Refuses an empty batch, on which ONNX Runtime's recurrent ops abort the process."""
    count = torch.scalar_tensor(x.shape[0] * x.shape[1], dtype=torch.int64)
    one = _one_if(count > 0, _EMPTY_BATCH, torch.ones(1, dtype=torch.int64))
    return x * one[0].to(x.dtype)


def guarded(output: Tensor, inputs: list[Tensor], rules: list[tuple[str, str]]) -> Tensor:
    """Makes the output depend on each rule about the inputs' sizes."""

    def size(index: int, axis: int) -> Tensor:
        return torch.scalar_tensor(inputs[index].shape[axis], dtype=torch.int64)

    if not rules:
        return output
    one = torch.ones(1, dtype=torch.int64)
    for rule, message in rules:
        one = _one_if(size_rules.evaluate(json.loads(rule), size), message, one)
    factor = one[0].to(output.dtype)
    return output & factor if output.dtype == torch.bool else output * factor
