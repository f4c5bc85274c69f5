"""Our ops' work in stock ATen ops, for portable files. All of it compiles as TorchScript."""

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_variadic


def decode(codes: Tensor, scale: Tensor, zero_point: Tensor | None, width: int) -> Tensor:
    """Dequantizes (..., blocks, codes) to (..., width) floats. A uint8 byte holds two nibbles."""
    if codes.dtype == torch.uint8:
        high = torch.bitwise_right_shift(codes, 4)
        codes = torch.cat([torch.bitwise_and(codes, 15), high], -1)
    values = codes.to(torch.float32)
    if zero_point is not None:
        values.sub_(zero_point.to(torch.float32))
    return values.mul_(scale.to(torch.float32)).flatten(-2).narrow(-1, 0, width)


def hadamard(x: Tensor, block: int) -> Tensor:
    """Multiplies each block of the last axis by a Hadamard matrix, in the kernels' order."""
    for stage in range(7):
        distance = 1 << stage
        if distance < block:
            pairs = x.unflatten(-1, [-1, 2, distance])
            a, b = pairs.select(-2, 0), pairs.select(-2, 1)
            x = torch.cat([a + b, a - b], -1).flatten(-2)
    return x


def hadamard_matrix(size: int) -> Tensor:
    return hadamard(torch.eye(size, dtype=torch.float32, device="cpu"), size)


def hadamard_factors(block: int, inner: int = 16) -> list[Tensor]:
    """Returns the one or two matrices whose Kronecker product is the block's Hadamard matrix."""
    # Two small products are quicker than a large one.
    sizes = [block] if block <= 32 else [block // inner, inner]
    return [hadamard_matrix(size) for size in sizes]


def _mixed(x: Tensor, block: int, matrices: list[Tensor] | None) -> Tensor:
    """Does the work of `hadamard` in matrix products, which stock ops run much faster.

    `matrices` are the block's `hadamard_factors`, if the caller keeps those. The first of two may
    have a third axis, which makes it a convolution's kernel.
    """
    if block == 1:
        return x
    if matrices is None:
        matrices = hadamard_factors(block)
    size = matrices[-1].size(0)
    mixed = x.reshape(-1, size) @ matrices[-1]
    if len(matrices) == 2:
        outer, parts = matrices[0], mixed.reshape(-1, block // size, size)
        mixed = outer @ parts if outer.dim() == 2 else torch.conv1d(parts, outer)
    return mixed.reshape(x.shape)


def rotate(x: Tensor, rotation: Tensor | None, matrices: list[Tensor] | None = None) -> Tensor:
    x = x.to(torch.float32)
    return x if rotation is None else _mixed(x * rotation.flatten(), rotation.size(1), matrices)


def unrotate_weight(
    rows: Tensor, rotation: Tensor | None, matrices: list[Tensor] | None = None
) -> Tensor:
    """Returns the rows that multiply an input which is not rotated."""
    if rotation is None:
        return rows
    return _mixed(rows, rotation.size(1), matrices) * rotation.flatten()


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, rotation: Tensor | None = None
) -> Tensor:
    if not x.is_floating_point():
        raise RuntimeError("the input must have a floating-point dtype")
    if bias is not None:
        bias = bias.to(torch.float32)
    y = functional.linear(rotate(x, rotation), weight, bias)
    return y if x.dtype == torch.float32 else y.to(x.dtype)


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def experts(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    count: int,
    indices: Tensor,
) -> Tensor:
    """Computes the `experts` op. `weight` is (count, out, in), or (count * out, in)."""
    # A mode that watches the weight sees one product, as it does in the model's own code.
    if has_torch_function_variadic(input):
        y: Tensor = handle_torch_function(experts, (input,), input, weight, bias, count, indices)
        return y
    matrices = weight if weight.dim() == 3 else weight.unflatten(0, [count, -1])
    rows = input.to(torch.float32).expand(-1, indices.size(1), -1).flatten(0, 1)
    result = rows.new_zeros([rows.size(0), matrices.size(1)])
    for index in range(count):
        picked = torch.nonzero(indices.flatten() == index).flatten()
        y = functional.linear(rows.index_select(0, picked), matrices[index].to(torch.float32))
        result = result.index_put([picked], y if bias is None else y + bias[index].to(y.dtype))
    return result.unflatten(0, [indices.size(0), indices.size(1)]).to(input.dtype)


def pool(
    x: Tensor, kind: str, kernel: list[int], stride: list[int], padding: list[int], ceil_mode: bool
) -> Tensor:
    """Computes the `pool` op, on values with their channels last."""
    picture = x.movedim(-1, 1)
    if len(kernel) == 0:
        y = picture.amax([2, 3], True) if kind == "max" else picture.mean([2, 3], True)
    elif kind == "max":
        y = torch.max_pool2d(picture, kernel, stride, padding, [1, 1], ceil_mode)
    else:
        y = functional.avg_pool2d(picture, kernel, stride, padding, ceil_mode, kind != "mean")
    return y.movedim(1, -1).contiguous()


def patches(x: Tensor, window: list[int]) -> Tensor:
    """Returns each patch of a channels-first `x` as a row. `window` comes from `by_axis`."""
    rank = len(window) // 5
    padding: list[int] = []
    for axis in range(rank):
        padding = window[5 * axis + 2 : 5 * axis + 4] + padding
    if max(padding) > 0:
        x = functional.pad(x, padding)
    for axis in range(rank):
        kernel, stride, _, _, dilation = window[5 * axis : 5 * axis + 5]
        # Each unfold appends an axis, so the next spatial one is always `rank` from the end.
        x = x.unfold(-rank, dilation * (kernel - 1) + 1, stride)
        x = x if dilation == 1 else x[..., ::dilation]
    return x.movedim(-2 * rank - 1, -rank - 1).flatten(-rank - 1).contiguous()


def by_axis(
    kernel: list[int], stride: list[int], padding: list[int], dilation: list[int]
) -> list[int]:
    window: list[int] = []
    for axis in range(len(kernel)):
        before, after = padding[2 * axis], padding[2 * axis + 1]
        window += [kernel[axis], stride[axis], before, after, dilation[axis]]
    return window


def kernel_of(rows: Tensor, kernel: list[int], groups: int, transposed: bool) -> Tensor:
    """Rebuilds a weight as torch holds it, from a row for each tap and output channel."""
    taps = 1
    for size in kernel:
        taps *= size
    weight = rows.unflatten(0, [taps, -1]).permute(1, 2, 0)
    if transposed:
        weight = weight.unflatten(0, [groups, -1]).transpose(1, 2).flatten(0, 1)
    return weight.unflatten(2, kernel)


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    transposed: bool,
) -> Tensor:
    """Convolves channels-last values with a matrix, as the `convolution` op takes them."""
    rank = len(kernel)
    x = (input.flatten(-2) if groups > 1 else input).movedim(-1, -rank - 1)
    has_batch = x.dim() > rank + 1
    x = x if has_batch else x.unsqueeze(0)
    before = padding[0::2]
    extra, uneven = [0] * rank, [0] * (2 * rank)
    for axis in range(rank):
        after = padding[2 * axis + 1]
        if transposed:
            extra[axis] = before[axis] - after
        else:
            uneven[2 * (rank - axis) - 1] = after - before[axis]
    if max(uneven) > 0:
        x = functional.pad(x, uneven)
    weight = kernel_of(weight, kernel, groups, transposed)
    y = torch.convolution(x, weight, bias, stride, before, dilation, transposed, extra, groups)
    return (y if has_batch else y.squeeze(0)).movedim(-rank - 1, -1).contiguous()


def rotated_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    transposed: bool,
    rotation: Tensor | None,
) -> Tensor:
    if bias is not None:
        bias = bias.to(torch.float32)
    values = rotate(x, rotation)
    return convolution(
        values, weight, bias, kernel, stride, padding, dilation, groups, transposed
    ).to(x.dtype)


def channel_terms(
    width: int,
    mean: Tensor | None,
    variance: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Returns the factor and the offset of a BatchNorm, or of the part of it that is given."""
    factor = torch.ones(width, dtype=torch.float32) if gain is None else gain.flatten().float()
    offset = torch.zeros_like(factor) if shift is None else shift.flatten().float()
    if variance is not None:
        factor = factor / torch.sqrt(variance.flatten().float() + eps)
    if mean is not None:
        offset = offset - mean.flatten().float() * factor
    return factor, offset


def channel_norm(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float,
) -> Tensor:
    """Applies a BatchNorm over the last axis."""
    factor, offset = channel_terms(x.size(-1), mean, variance, gain, shift, eps)
    return torch.addcmul(offset, x, factor).to(x.dtype)


# In the order of ATen's numbers for them.
BAG_MODES = ("sum", "mean", "max")


def bag(
    rows: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    mode: str,
    per_sample_weights: Tensor | None,
    padding_index: int | None,
    include_last_offset: bool,
) -> Tensor:
    """Pools the rows that were looked up for `indices`, as `nn.EmbeddingBag` does."""
    rows = rows.flatten(0, -2)
    positions = torch.ones_like(indices).flatten().cumsum(0, dtype=indices.dtype)
    positions = positions.reshape_as(indices)
    padding_position: int | None = None
    if padding_index is None:
        positions = positions - 1
    else:
        rows = functional.pad(rows, [0, 0, 1, 0])
        positions, padding_position = positions * (indices != padding_index), 0
    return functional.embedding_bag(
        positions,
        rows,
        offsets,
        mode=mode,
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
        padding_idx=padding_position,
    )


def lookup(
    indices: Tensor, codes: Tensor, scale: Tensor, zero_point: Tensor | None, width: int
) -> Tensor:
    flat = indices.reshape(-1)
    if zero_point is not None:
        zero_point = zero_point.index_select(0, flat)
    rows = decode(codes.index_select(0, flat), scale.index_select(0, flat), zero_point, width)
    return rows.reshape(list(indices.shape) + [width])  # noqa: RUF005


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    y = x.float().contiguous()
    if center:
        y = y - y.mean(-1, keepdim=True)
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        y = y * weight.float()
    if bias is not None:
        y = y + bias.float()
    return y.to(x.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    heads = x.float().unflatten(2, [x.size(2) // cos.size(2), cos.size(2)])
    low, high = heads.chunk(2, 3)
    swapped = torch.cat([-high, low], 3)
    turned = heads * cos.float().unsqueeze(2) + swapped * sin.float().unsqueeze(2)
    return turned.flatten(2).to(x.dtype).contiguous()


def split_heads(x: Tensor, head_size: int) -> Tensor:
    return x if x.dim() == 4 else x.unflatten(2, [-1, head_size]).transpose(1, 2)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    head_size: int,
    scale: float,
    causal: bool,
) -> Tensor:
    q = split_heads(query, head_size)
    k, v = split_heads(key, head_size), split_heads(value, head_size)
    grouped = q.size(1) != k.size(1)
    heads = functional.scaled_dot_product_attention(
        q, k, v, mask, 0.0, causal, scale=scale, enable_gqa=grouped
    )
    return heads.transpose(1, 2).flatten(2)


def attention_weights(
    scores: Tensor, mask: Tensor | None, cap: float, sinks: Tensor | None
) -> Tensor:
    """Turns scaled (batch, heads, queries, keys) scores into attention weights."""
    if cap != 0:
        scores = torch.tanh(scores / cap) * cap
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.masked_fill(~mask, float("-inf"))
    elif mask is not None:
        scores = scores + mask.to(scores.dtype)
    keys = scores.size(3)
    if sinks is not None:
        column = sinks.to(scores.dtype).expand(scores.size(0), scores.size(1), scores.size(2), 1)
        scores = torch.cat([scores, column], 3)
    sees_nothing = (scores == float("-inf")).all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(sees_nothing, 0.0).narrow(3, 0, keys)


def spelled_out_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    head_size: int,
    scale: float,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Attends in float32, with the cap and sinks that `scaled_dot_product_attention` lacks."""
    q = split_heads(query.float(), head_size)
    k, v = split_heads(key.float(), head_size), split_heads(value.float(), head_size)
    repeats = q.size(1) // k.size(1)
    scores = q @ k.repeat_interleave(repeats, 1).transpose(2, 3) * scale
    heads = attention_weights(scores, mask, cap, sinks) @ v.repeat_interleave(repeats, 1)
    return heads.transpose(1, 2).flatten(2).to(query.dtype).contiguous()


def step_cell(
    mode: str, input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor, cell: Tensor
) -> tuple[Tensor, Tensor]:
    if mode == "lstm":
        write, keep, candidate, show = (input_gates + hidden_gates).chunk(4, 1)
        cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
        return show.sigmoid() * cell.tanh(), cell
    if mode == "gru":
        x, h = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
        fresh = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
        return fresh + (x[1] + h[1]).sigmoid() * (hidden - fresh), cell
    total = input_gates + hidden_gates
    return total.tanh() if mode == "rnn_tanh" else total.relu(), cell


def recurrent(
    gates: Tensor,
    batch_sizes: Tensor | None,
    hidden: Tensor,
    cell: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    mode: str,
    reverse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if batch_sizes is None:
        steps = list(gates.unbind(0))
    else:
        sizes: list[int] = batch_sizes.tolist()
        steps = list(gates.split(sizes))
    h = hidden.to(gates.dtype)
    c = torch.zeros_like(h) if cell is None else cell.to(gates.dtype)
    outputs: list[Tensor] = []
    for index in range(len(steps)):
        step = steps[len(steps) - 1 - index if reverse else index]
        n = step.size(0)
        new_h, new_c = step_cell(mode, step, linear(h[:n], weight, bias), h[:n], c[:n])
        h, c = torch.cat([new_h, h[n:]]), torch.cat([new_c, c[n:]])
        outputs.append(new_h)
    if reverse:
        outputs.reverse()
    return torch.stack(outputs) if batch_sizes is None else torch.cat(outputs), h, c


def direction(
    x: Tensor,
    batch_sizes: Tensor | None,
    hidden: Tensor,
    cell: Tensor | None,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    mode: str,
    reverse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs one direction of one recurrent layer."""
    gates = linear(x, w_ih.to(torch.float32), b_ih)
    return recurrent(gates, batch_sizes, hidden, cell, w_hh.to(torch.float32), b_hh, mode, reverse)
