"""The native steps of ATen's views, copies, reductions and float products."""

import math

import torch
from torch import Tensor
from torch.fx import Node

from graph_quant.formats.base import ceil_div
from graph_quant.graph.constants import constant_of
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, only_user, shape_of
from graph_quant.ops import ops, stock_ops
from graph_quant.passes._patterns import KERNEL_FLOATS, SLICE_END
from graph_quant.passes._translation import RULES, Operand, Rule, Translation, need
from graph_quant.program.program import Slot

# The kernels lay a float weight out anew at each call, which torch does better for a large one.
_MOST_FLOAT_WEIGHTS = 2**18


def _view(name: str, *, needs_axes: bool = True) -> Rule:
    def rule(t: Translation) -> Slot:
        if needs_axes:
            t.need_axes()
        operands = [x for key, x in t.given.items() if key != "implicit"]
        return t.step(name, *operands)

    return rule


RULES.update({x: _view(x) for x in "flip permute select transpose unflatten".split()})
_OF_ANY_RANK = "expand expand_as flatten repeat reshape reshape_as unsqueeze"
RULES.update({name: _view(name, needs_axes=False) for name in _OF_ANY_RANK.split()})
RULES["swapaxes"] = RULES["transpose"]
RULES["mT"] = lambda t: t.step("transpose", t.x, -2, -1)
RULES["alias"] = RULES["detach"] = lambda t: t.x


@RULES.of("t")
def _t(t: Translation) -> Operand:
    t.need_axes()
    return t.step("transpose", t.x, 0, -1)


@RULES.of("movedim")
def _movedim(t: Translation) -> Slot:
    t.need_axes()
    need(isinstance(t.given["source"], int))
    return t.step("movedim", *t.given.values())


@RULES.of("narrow")
def _narrow(t: Translation) -> Slot:
    need(dtype_of(t.given["start"]) is None)
    return t.step("narrow", *t.given.values())


@RULES.of("slice")
def _slice(t: Translation) -> Slot:
    x, axis, start, end, step = t.given.values()
    return t.step("slice", x, axis, start or 0, SLICE_END if end is None else end, step)


def _as_list(axes: int | list[int] | None) -> list[int]:
    return [axes] if isinstance(axes, int) else list(axes or ())


@RULES.of("squeeze")
def _squeeze(t: Translation) -> Slot:
    axes = _as_list(t.given["dim"]) if "dim" in t.given else [*range(t.rank(t.x))]
    return t.step("squeeze", t.x, axes)


@RULES.of("contiguous")
def _contiguous(t: Translation) -> Slot:
    need(t.given["memory_format"] in (None, torch.contiguous_format, 0))
    return t.step("contiguous", t.x)


@RULES.of("chunk split split_with_sizes")
def _split(t: Translation) -> list[Slot]:
    x, how, axis = t.given.values()
    if not isinstance(how, list | tuple):
        length = t.fixed_size(x, axis)
        need(isinstance(how, int) and length)
        each = ceil_div(length, how) if "chunks" in t.given else how
        how = [min(each, length - start) for start in range(0, length, each)]
    return t.steps_giving(len(how), "split_with_sizes", x, how, axis)


@RULES.of("unbind")
def _unbind(t: Translation) -> list[Slot]:
    axis = t.given["dim"]
    return [t.step("select", t.x, axis, index) for index in range(t.fixed_size(t.x, axis))]


RULES["cat"] = RULES["concat"] = RULES["concatenate"] = lambda t: t.step("cat", *t.given.values())
RULES["stack"] = lambda t: t.step("stack", *t.given.values())


@RULES.of("constant_pad_nd pad")
def _pad(t: Translation) -> Slot:
    need(t.given.get("mode", "constant") == "constant")
    return t.step("pad", t.x, t.given["pad"], t.given["value"] or 0)


@RULES.of("tile")
def _tile(t: Translation) -> Slot:
    counts = t.given["dims"]
    return t.step("repeat", t.x, [*[1] * (t.rank(t.x) - len(counts)), *counts])


@RULES.of("roll")
def _roll(t: Translation) -> Operand:
    x, shifts, axes = t.given.values()
    need(axes and isinstance(shifts, list | tuple))
    for shift, axis in zip(shifts, _as_list(axes), strict=True):
        x = t.step("roll", x, shift, axis)
    return x


@RULES.of("diff")
def _diff(t: Translation) -> Slot:
    x, times, axis, before, after = t.given.values()
    parts = [part for part in (before, x, after) if part is not None]
    need(times == 1 and all(dtype_of(part) == t.dtype for part in parts))
    whole = t.step("cat", parts, axis)
    later = t.step("slice", whole, axis, 1, SLICE_END, 1)
    earlier = t.step("slice", whole, axis, 0, -1, 1)
    return t.step("ne" if t.dtype == torch.bool else "sub", later, earlier)


@RULES.of("arange")
def _arange(t: Translation) -> Slot:
    bounds = [t.given.get("start", 0), t.given["end"], t.given.get("step", 1)]
    has_fraction = any(isinstance(x, float) for x in bounds)
    # ATen computes a 16-bit range in pieces, and cuts the bounds of an integer one.
    need(t.dtype in (torch.float32, torch.float64) or not (has_fraction or t.dtype.itemsize < 4))
    return t.step("arange", *bounds, t.dtype)


def _triangle(comparison: str) -> Rule:
    def rule(t: Translation) -> Slot:
        rows, columns = (
            t.step("arange", 0, t.step("sym_size", t.x, axis), 1, torch.int64) for axis in (-2, -1)
        )
        diagonals = t.step("sub", columns, t.step("unsqueeze", rows, 1))
        is_kept = t.step(comparison, diagonals, t.given["diagonal"])
        return t.step("where", is_kept, t.x, t.step("full", [], 0, t.dtype))

    return rule


RULES.update(tril=_triangle("le"), triu=_triangle("ge"))


@RULES.of("gather")
def _gather(t: Translation) -> Slot:
    need(t.rank(t.x) == t.rank(t.given["index"]) > 0)
    return t.step("gather", t.x, t.given["dim"], t.given["index"])


@RULES.of("scatter")
def _scatter(t: Translation) -> Slot:
    need(t.node.target is torch.ops.aten.scatter.value)
    need(t.rank(t.x) == t.rank(t.given["index"]) > 0)
    return t.step("scatter", *t.given.values())


@RULES.of("index")
def _index(t: Translation) -> Slot:
    used = {axis: x for axis, x in enumerate(t.given["indices"]) if x is not None}
    are_neighbours = used and max(used) - min(used) == len(used) - 1
    need(are_neighbours and all(dtype_of(x) in (torch.int64, torch.int32) for x in used.values()))
    return t.step("index", t.x, min(used), [*used.values()], True)


@RULES.of("index_select")
def _index_select(t: Translation) -> Slot:
    need(t.rank(t.x) and t.rank(t.given["index"]) == 1)
    return t.step("index", t.x, t.given["dim"], [t.given["index"]], False)


RULES["embedding"] = lambda t: t.step("index", t.x, 0, [t.given["indices"]], False)


def _axes(t: Translation) -> tuple[list[int], bool]:
    """Returns the axes of a reduction, where none means all, and whether it keeps them."""
    return _as_list(t.given.get("dim")), t.given.get("keepdim", False)


def _in_result_dtype(t: Translation) -> Operand:
    return t.x if t.given.get("dtype") is None else t.step("to", t.x, t.given["dtype"])


def _reduction(name: str) -> Rule:
    def rule(t: Translation) -> Slot:
        result = t.step(name, _in_result_dtype(t), *_axes(t))
        return result if t.given.get("dtype") is None else t.step("to", result, t.dtype)

    return rule


RULES.update({name: _reduction(name) for name in "amax amin argmax argmin mean sum".split()})


def _extreme(name: str) -> Rule:
    def rule(t: Translation) -> Operand:
        if "other" in t.given:
            return t.step(f"{name}imum", *t.given.values())
        values = t.step(f"a{name}", t.x, *_axes(t))
        return [values, t.step(f"arg{name}", t.x, *_axes(t))] if "dim" in t.given else values

    return rule


RULES.update(max=_extreme("max"), min=_extreme("min"))


def _count_of(t: Translation, comparison: str) -> Slot:
    need(t.given.get("dim") not in ([], ()) and t.dtype == torch.bool)
    return t.step("sum", t.step(comparison, t.x, 0), *_axes(t))


RULES["any"] = lambda t: t.step("ne", _count_of(t, "ne"), 0)
RULES["all"] = lambda t: t.step("eq", _count_of(t, "eq"), 0)


@RULES.of("var")
def _var(t: Translation) -> Slot:
    correction = t.given.get("correction", t.given.get("unbiased"))
    need(not isinstance(correction, Node))
    return t.step("var", t.x, *_axes(t), 1.0 if correction is None else float(correction))


@RULES.of("std")
def _std(t: Translation) -> Slot:
    need(t.dtype.itemsize >= 4)
    return t.step("sqrt", _var(t))


@RULES.of("linalg_vector_norm norm")
def _vector_norm(t: Translation) -> Slot:
    order = t.given.get("ord", t.given.get("p"))
    need(order in (1, 2, math.inf) and t.dtype in KERNEL_FLOATS)
    x = t.step("to", _in_result_dtype(t), torch.float32)
    if order == 2:
        norm = t.step("sqrt", t.step("sum", t.step("mul", x, x), *_axes(t)))
    else:
        norm = t.step("sum" if order == 1 else "amax", t.step("abs", x), *_axes(t))
    return t.step("to", norm, t.dtype)


@RULES.of("adaptive_avg_pool1d adaptive_avg_pool2d")
def _whole_mean(t: Translation) -> Slot:
    sizes = _as_list(t.given["output_size"])
    is_of_lines = calls(t.node, aten.adaptive_avg_pool1d.default)
    need(set(sizes) == {1})
    return t.step("mean", t.x, [-1] if is_of_lines else [-2, -1], True)


@RULES.of("cumsum")
def _cumsum(t: Translation) -> Slot:
    return t.step("to", t.step("cumsum", _in_result_dtype(t), t.given["dim"]), t.dtype)


def _softmax(name: str) -> Rule:
    return lambda t: t.step(name, _in_result_dtype(t), t.given["dim"])


RULES["softmax"] = RULES["_softmax"] = _softmax("softmax")
RULES["log_softmax"] = RULES["_log_softmax"] = _softmax("log_softmax")


@RULES.of("topk")
def _topk(t: Translation) -> list[Slot]:
    t.need_axes()
    x, k, axis, largest, _ = t.given.values()
    indices = t.step("top_indices", x, k, axis, largest)
    return [t.step("gather", x, axis, indices), indices]


@RULES.of("layer_norm")
def _layer_norm(t: Translation) -> Slot:
    x, sizes, weight, bias, eps, _ = t.given.values()
    # The weight's size is then checked, as the given one would be.
    need(len(sizes) == 1 and (weight or shape_of(x)) and dtype_of(x) != torch.float64)
    return t.step("norm", x, weight, bias, eps, True)


def _check_factors(t: Translation, *factors: Node) -> None:
    for x in factors:
        weight = constant_of(x)
        is_small = weight is None or weight.numel() <= _MOST_FLOAT_WEIGHTS
        need((is_small or not t.has_torch) and dtype_of(x) in (torch.float32, None))


@RULES.of("bmm dot matmul mm mv")
def _matmul(t: Translation) -> Slot:
    need(len(t.given) == 2)
    _check_factors(t, *t.given.values())
    return t.step("matmul", *t.given.values())


@RULES.of("linear")
def _linear(t: Translation) -> Slot:
    x, weight, bias = t.given.values()
    _check_factors(t, x, weight)
    product = t.step("matmul", x, t.step("transpose", weight, 0, -1))
    return product if bias is None else t.step("add", product, bias)


@RULES.of("addmm baddbmm")
def _added_product(t: Translation) -> Slot:
    bias, left, right, *factors = t.given.values()
    need(factors == [1, 1])
    _check_factors(t, left, right)
    return t.step("add", t.step("matmul", left, right), bias)


def _as_matrices(t: Translation, x: Node, letters: str, groups: tuple[str, str, str]) -> Slot:
    """Returns an operand of `einsum` with its batch axes, then one axis for each other group."""
    batch, *others = groups
    matrices = t.step("permute", x, [letters.index(letter) for letter in "".join(groups)])
    for axis, group in enumerate(others, len(batch)):
        if group:
            matrices = t.step("flatten", matrices, axis, axis + len(group) - 1)
        else:
            matrices = t.step("unsqueeze", matrices, axis)
    return matrices


@RULES.of("einsum")
def _einsum(t: Translation) -> Slot:
    inputs, arrow, wanted = t.given["equation"].replace(" ", "").partition("->")
    need(arrow and "." not in inputs and len(t.given["tensors"]) == 2)
    (left, right), (a, b) = inputs.split(","), t.given["tensors"]
    _check_factors(t, a, b)

    def letters(own: str, *, in_both: bool, is_wanted: bool) -> str:
        shared = set(left) & set(right)
        return "".join(x for x in own if (x in shared, x in wanted) == (in_both, is_wanted))

    batch, summed = (letters(left, in_both=True, is_wanted=x) for x in (True, False))
    rows, columns = (letters(own, in_both=False, is_wanted=True) for own in (left, right))
    # No letter is repeated in an operand, or summed in one alone.
    need(sorted(set(left)) == sorted(left) == sorted(batch + rows + summed))
    need(sorted(set(right)) == sorted(right) == sorted(batch + summed + columns))
    need(summed and all(t.shape(a)[left.index(x)] == t.shape(b)[right.index(x)] for x in summed))
    product = t.step(
        "matmul",
        _as_matrices(t, a, left, (batch, rows, summed)),
        _as_matrices(t, b, right, (batch, summed, columns)),
    )
    sizes = [t.step("sym_size", product, axis) for axis in range(len(batch))]
    sizes += [t.step("sym_size", a, left.index(x)) for x in rows]
    sizes += [t.step("sym_size", b, right.index(x)) for x in columns]
    order = [(batch + rows + columns).index(x) for x in wanted]
    return t.step("permute", t.step("reshape", product, sizes), order)


@RULES.of("scaled_dot_product_attention")
def _attention(t: Translation) -> Slot:
    given = t.given
    need(not (given["dropout_p"] or given["enable_gqa"]) and dtype_of(t.x) != torch.float64)
    need(isinstance(given["is_causal"], bool) and not isinstance(given["scale"], Node))
    scale = None if given["scale"] is None else float(given["scale"])
    tensors = [given[name] for name in ("query", "key", "value", "attn_mask")]
    return t.step("scaled_dot_product_attention", *tensors, given["is_causal"], scale)


def _float_table(t: Translation, table: Node) -> list[Operand]:
    need(dtype_of(table) == torch.float32)
    return [table, None, None, t.fixed_size(table, 1)]


@RULES.of("embedding_bag")
def _embedding_bag(t: Translation) -> list[Slot]:
    given = t.given
    padding = given.get("padding_idx")
    padding = -1 if padding is None else padding % t.fixed_size(t.x, 0)
    bags = given["indices"], given["offsets"], stock_ops.BAG_MODES[given["mode"]]
    options = given["per_sample_weights"], padding, given["include_last_offset"]
    return [t.step("embedding_bag", *bags, *options, *_float_table(t, t.x))]


def bag(t: Translation) -> Slot:
    """Pools rows straight from their table, so that the lookup before it is not needed."""
    lookup, *operands, padding, has_last_offset = t.given.values()
    need(calls(lookup, ops.embedding.default) and only_user(lookup))
    indices, *table = arguments(lookup).values()
    need(indices is t.given["indices"])
    # In a traced graph, these may turn out to be None.
    optional = t.given["offsets"], t.given["per_sample_weights"]
    need(
        not any(
            x and x.op == "placeholder" and (x.args or x.type not in (None, Tensor))
            for x in optional
        )
    )
    padding = -1 if padding is None else padding
    return t.step("embedding_bag", *operands, padding, has_last_offset, *table)
