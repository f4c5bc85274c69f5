"""The rules that respell each product with a constant as `linear`, or as a convolution.

A rule returns the node that replaces its own, the reason why none can, or None if the node
has no constant weight.
"""

import dataclasses
import math
import operator
import string
from collections.abc import Callable, Hashable

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from graph_quant._support.compat import torch_ops
from graph_quant.graph.constants import constant_of, derived_origin, origin_of
from graph_quant.graph.editing import Builder, replace
from graph_quant.graph.effects import changing_constants
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    is_op,
    order_at,
    rank_of,
    shape_of,
)
from graph_quant.ops import stock_ops
from graph_quant.ops.experts import GROUPED_PRODUCTS
from graph_quant.ops.geometry import Window
from graph_quant.passes._linears import patches_of
from graph_quant.passes._traced_layers import bag_of_rows
from graph_quant.quant.weight import reason_to_stay_float

Outcome = Node | str | None
_BATCHED = "its weight is a batch of matrices"
_CONVOLUTIONS = (
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten._convolution),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
)


def _fixed(node: Argument) -> Tensor | None:
    """Returns a node's constant, unless that is part of the model's changing state."""
    tensor = constant_of(node)
    is_fixed_tensor = isinstance(node, Node) and tensor is not None and not origin_of(node).is_state
    return tensor if is_fixed_tensor else None


def _is_plain_bias(bias: Argument, weight: Tensor) -> bool:
    stored = constant_of(bias)
    return bias is None or (stored is not None and stored.shape == weight.shape[:1])


def _linear(
    node: Node,
    x: Argument,
    base: Node,
    weight: Tensor,
    bias: Argument = None,
    *,
    is_flipped: bool = False,
    is_reshaped: bool = False,
) -> Node:
    """Builds a linear. Its (out, in) `weight` is derived from the constant `base`."""
    builder = Builder(node)
    origin = derived_origin(base, weight, is_reshaped=is_reshaped)
    was_derived = origin_of(base).is_derived
    origin = dataclasses.replace(origin, is_flipped=is_flipped, is_derived=was_derived)
    weight_node = builder.constant(weight, origin)
    if _is_plain_bias(bias, weight):
        return builder.call(aten.linear.default, x, weight_node, bias)
    return builder.call(aten.add.Tensor, builder.call(aten.linear.default, x, weight_node), bias)


def _respell_linear(node: Node) -> Outcome:
    x, weight_node, bias = arguments(node).values()
    weight = constant_of(weight_node)
    if weight is not None and weight.dim() != 2:
        return "its weight is a vector"
    if weight is None or _is_plain_bias(bias, weight):
        return None
    return _linear(node, x, weight_node, weight, bias)


def _product(
    node: Node, left: Node, right: Node, bias: Argument = None, gain: float = 1
) -> Outcome:
    on_right = _fixed(right) is not None
    origin, x = (right, left) if on_right else (left, right)
    weight = _fixed(origin)
    shape = shape_of(x)
    call = Builder(node).call
    if weight is None:
        return None
    if weight.dim() == 1:
        return "its weight is a vector"
    if math.prod(weight.shape[:-2]) != 1 or (weight.dim() > 2 and len(shape or ()) < weight.dim()):
        return _BATCHED
    weight = weight.reshape(weight.shape[-2:])
    if gain != 1:
        weight = weight * gain
    if on_right:
        return _linear(node, x, origin, weight.T, bias, is_flipped=True)
    if shape is None and node.target is aten.matmul.default:
        return "its weight is on the left, and the graph has no shapes"
    if shape is not None and len(shape) == 1:
        return _linear(node, x, origin, weight, bias)
    y = _linear(node, call(aten.transpose.int, x, -1, -2), origin, weight)
    y = Builder(node).in_order(call(aten.transpose.int, y, -1, -2), order_at(node))
    return y if bias is None else call(aten.add.Tensor, y, bias)


def _respell_matmul(node: Node) -> Outcome:
    return _product(node, *arguments(node).values())


def _respell_addmm(node: Node) -> Outcome:
    bias, left, right, beta, alpha = arguments(node).values()
    if isinstance(beta, Node) or isinstance(alpha, Node):
        return "its factors are computed while it runs"
    stored = _fixed(bias)
    if beta == 0:
        bias = None
    elif beta != 1 and stored is not None:
        bias = Builder(node).derived(stored * beta, bias)
    elif beta != 1:
        bias = Builder(node).call(aten.mul.Tensor, bias, beta)
    return _product(node, left, right, bias, alpha)


def _contract(node: Node, operands: list[Node], labels: list[str], result: str) -> Outcome:
    if _fixed(operands[0]) is not None:
        operands, labels = operands[::-1], labels[::-1]
    (x, origin), (x_axes, weight_axes) = operands, labels
    weight, shape = _fixed(origin), shape_of(x)
    if weight is None or shape is None:
        return None
    summed = [axis for axis in x_axes if axis in weight_axes]
    kept = [axis for axis in x_axes if axis not in summed]
    made = [axis for axis in weight_axes if axis not in summed]
    if any(axis in result for axis in summed):
        return _BATCHED
    sizes = dict(zip(weight_axes, weight.shape, strict=True))
    if (
        not (summed and made)
        or any(len(set(axes)) != len(axes) for axes in labels)
        or sorted(result) != sorted(kept + made)
        or any(shape[x_axes.index(axis)] != sizes[axis] for axis in summed)
    ):
        return "its equation is not a matrix product"
    call = Builder(node).call
    made_sizes = [sizes[axis] for axis in made]
    if kept + summed != list(x_axes):
        x = call(aten.permute.default, x, [x_axes.index(axis) for axis in kept + summed])
    if len(summed) > 1:
        x = call(aten.flatten.using_ints, x, len(kept))
    matrix = weight.permute([weight_axes.index(axis) for axis in made + summed])
    y = _linear(node, x, origin, matrix.reshape(math.prod(made_sizes), -1))
    if len(made) > 1:
        y = call(aten.unflatten.int, y, -1, made_sizes)
    if kept + made != list(result):
        y = call(aten.permute.default, y, [(kept + made).index(axis) for axis in result])
    order = order_at(node)
    is_in_order = kept + made == list(result) and (order is None or order == sorted(order))
    return y if is_in_order else Builder(node).in_order(y, order)


def _ranks(operands: list[Node]) -> list[int] | None:
    stored = [constant_of(operand) for operand in operands]
    shapes = [shape_of(x) if w is None else w.shape for x, w in zip(operands, stored, strict=True)]
    return None if None in shapes else [len(shape or ()) for shape in shapes]


def _respell_einsum(node: Node) -> Outcome:
    equation, operands, _ = arguments(node).values()
    ranks = _ranks(operands)
    if len(operands) != 2 or ranks is None:
        return "its equation is not a product of two operands of known rank"
    given, arrow, result = equation.replace(" ", "").partition("->")
    labels = given.split(",")
    # Digits name the axes under an ellipsis, lined up from the right.
    hidden = [
        rank - len(axes) + 3 if "..." in axes else 0
        for axes, rank in zip(labels, ranks, strict=True)
    ]
    digits = string.digits[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(a for a in given if a.isalpha() and given.count(a) == 1))
    labels = [
        axes.replace("...", digits[len(digits) - n :])
        for axes, n in zip(labels, hidden, strict=True)
    ]
    return _contract(node, list(operands), labels, result.replace("...", digits))


def _respell_tensordot(node: Node) -> Outcome:
    left, right, left_summed, right_summed = arguments(node).values()
    ranks = _ranks([left, right])
    if ranks is None:
        return None
    a, b = list(string.ascii_lowercase[: ranks[0]]), list(string.ascii_uppercase[: ranks[1]])
    for i, j in zip(left_summed, right_summed, strict=True):
        b[j] = a[i]
    result = "".join(axis for axis in a + b if (axis in a) != (axis in b))
    return _contract(node, [left, right], ["".join(a), "".join(b)], result)


def _over_patches(node: Node, window: Window, weight: Tensor) -> Node:
    given = arguments(node)
    x = patches_of(Builder(node), given["input"], window.by_axis)
    return _linear(
        node, x, given["weight"], window.matrix_of(weight), given["bias"], is_reshaped=True
    )


def _over_taps(node: Node, window: Window, weight: Tensor) -> Node:
    given, builder = arguments(node), Builder(node)
    origin = origin_of(given["weight"])
    matrix = window.matrix_of(weight).contiguous()
    place = origin.place
    if place and (place.transposed or place.shape != weight.shape):
        place = derived_origin(given["weight"], weight.clone()).place
    assert place is not None
    place = dataclasses.replace(place, transposed=window.transposed, taps=window.taps(weight.shape))
    x = builder.call(aten.movedim.int, given["input"], -len(window.kernel) - 1, -1)
    if window.groups > 1:
        x = builder.call(aten.unflatten.int, x, -1, [window.groups, matrix.shape[1]])
    constant = builder.constant(matrix, dataclasses.replace(origin, place=place))
    return builder.call(stock_ops.convolution, x, constant, given["bias"], *window)


def _with_output_padding(
    builder: Builder, y: Node, wanted: list[int | Node], most: list[int]
) -> Node:
    """Cuts `y`, which has the `most` output padding, down to the `wanted` padding."""
    first_axis = rank_of(y) - len(most)
    paddings = zip(wanted * len(most), most, strict=False)
    for axis, (extra, computed) in enumerate(paddings, first_axis):
        unpadded = builder.call(operator.sub, builder.call(aten.sym_size.int, y, axis), computed)
        length = builder.call(operator.add, unpadded, extra)
        y = builder.call(aten.slice.Tensor, y, axis, 0, length)
    return y


def _respell_convolution(node: Node) -> Outcome:
    """Respells a convolution with its channels last, and then moves them back."""
    given, builder = arguments(node), Builder(node)
    weight = _fixed(given["weight"])
    if weight is None:
        return None
    extras = given.get("output_padding") or []
    known = (given["input"], given["weight"], given["bias"], *extras)
    if any(x not in known for x in node.all_input_nodes):
        return "its stride or padding is computed while it runs"
    is_transposed = given.get("transposed", "output_padding" in given)
    window = Window.of(weight.shape[2:], given | {"output_padding": 0}, is_transposed)
    # With `output_size`, the output padding depends on the input. The most is computed, and cut.
    most = [max(pair) - 1 for pair in zip(window.stride, window.dilation, strict=True)]
    is_cut = any(isinstance(x, Node) for x in extras)
    padding = most if is_cut else extras
    window = Window.of(window.kernel, given | {"output_padding": padding}, is_transposed)
    if reason := reason_to_stay_float(weight) or window.reason_to_stay_float(weight.shape):
        return reason
    y = (_over_taps if window.taps(weight.shape) else _over_patches)(node, window, weight)
    y = builder.call(aten.movedim.int, y, -1, 1 - weight.dim())
    if is_cut:
        return builder.in_order(_with_output_padding(builder, y, extras, most), order_at(node))
    has_channels_last = order_at(node) == [0, *range(2, weight.dim()), 1]
    return y if has_channels_last else builder.in_order(y, order_at(node))


def _respell_embedding_bag(node: Node) -> Outcome:
    """Looks the rows up first, so that the table is an ordinary embedding."""
    given = arguments(node)
    table, indices, padding = given["weight"], given["indices"], given.get("padding_idx")
    stored = constant_of(table)
    is_plain = all(calls(x, operator.getitem) and x.args[1] == 0 for x in node.users)
    if stored is None or not is_plain:
        return None
    mode, factors = stock_ops.BAG_MODES[given["mode"]], given["per_sample_weights"]
    options = None if padding is None else padding % len(stored), given["include_last_offset"]
    pooled = bag_of_rows(Builder(node), table, indices, given["offsets"], mode, factors, *options)
    for item in list(node.users):
        replace(item, pooled)
    return pooled


RULES: dict[Hashable, Callable[[Node], Outcome]] = {
    aten.linear: _respell_linear,
    aten.matmul: _respell_matmul,
    aten.linalg_matmul: _respell_matmul,
    aten.mm: _respell_matmul,
    aten.bmm: _respell_matmul,
    aten.mv: _respell_matmul,
    aten.addmm: _respell_addmm,
    aten.addmv: _respell_addmm,
    aten.einsum: _respell_einsum,
    aten.tensordot: _respell_tensordot,
    **dict.fromkeys(_CONVOLUTIONS, _respell_convolution),
    aten.embedding_bag: _respell_embedding_bag,
    aten.baddbmm: lambda node: _BATCHED,
    aten.bilinear: lambda node: "bilinear layers are not quantized",
}


def _stored_weight(operand: Node) -> tuple[Node, bool]:
    """Returns a grouped product's weight before any transpose, and whether that is (in, out)."""
    if calls(operand, aten.transpose.int):
        given = arguments(operand)
        if {given["dim0"] % 3, given["dim1"] % 3} == {1, 2}:
            return operand.all_input_nodes[0], False
    return operand, True


def _respell_grouped_product(node: Node, changing: set[Node]) -> Node | None:
    x, operand, ends, *others = arguments(node).values()
    source, is_transposed = _stored_weight(operand)
    weight = constant_of(source)
    if weight is None or weight.dim() != 3 or ends is None or any(others) or source in changing:
        return None
    origin = origin_of(source)
    if origin.place is None or origin.place.shape != weight.shape:
        return None
    place = dataclasses.replace(origin.place, transposed=is_transposed, experts=len(weight))
    matrix = (weight.mT if is_transposed else weight).flatten(0, 1)
    constant = Builder(node).constant(matrix, dataclasses.replace(origin, place=place))
    call = Builder(node).call
    # The rows are sorted by expert, and `ends` says where each expert's rows end.
    rows = call(aten.arange.default, call(aten.sym_size.int, x, 0))
    is_past_end = call(aten.ge.Tensor, call(aten.unsqueeze.default, rows, 1), ends)
    indices = call(aten.sum.dim_IntList, is_past_end, [1], True)
    x = call(aten.unsqueeze.default, x, 1)
    y = call(stock_ops.experts, x, constant, None, len(weight), indices)
    return call(aten.select.int, y, 1, 0)


def respell_grouped_products(module: GraphModule) -> None:
    for node in list(filter(is_op, module.graph.nodes)):
        is_grouped = torch_ops.overload_packet_name(node.target)[1] in GROUPED_PRODUCTS
        if is_grouped and (product := _respell_grouped_product(node, changing_constants(module))):
            replace(node, product)
