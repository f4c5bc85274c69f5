"""The guard nodes as TorchScript source."""

import json
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Node

from graph_quant.graph import guards
from graph_quant.graph.nodes import arguments, aten
from graph_quant.graph.size_rules import text_of

# Each gives (failing condition, message) pairs, as source.
_Checks = list[tuple[str, str]]
_Text = Callable[[Any], str]


def _tensor_checks(
    text: _Text, node: Node, name: str, dtype: torch.dtype, sizes: list[int]
) -> _Checks:
    x, message = text(node), guards.tensor_message(name, dtype, sizes)
    wrong = [f"{x}.dim() != {len(sizes)}", f"{x}.dtype != {dtype}", f"not {x}.is_cpu"]
    wrong += [f"{x}.size({axis}) != {size}" for axis, size in enumerate(sizes) if size >= 0]
    found = f"{message + '; this one has shape '!r} + str({x}.shape) + {'. ' + guards.WAY_OUT!r}"
    return [(f"not isinstance({x}, Tensor)", repr(message)), (" or ".join(wrong), found)]


def _constant_checks(text: _Text, node: Node, name: str, expected: object) -> _Checks:
    x, message = text(node), repr(guards.constant_message(name, expected))
    if expected is None:
        # TorchScript takes `is None` for false on a value of type Any.
        return [(f"not isinstance({x}, NoneType)", message)]
    kind = {torch.dtype: "int", torch.device: "torch.device"}.get(type(expected))
    kind = kind or type(expected).__name__
    return [(f"not isinstance({x}, {kind})", message), (f"{x} != {text(expected)}", message)]


def _items_checks(text: _Text, node: Node, name: str, keys: list[Any]) -> _Checks:
    x, message = text(node), repr(guards.items_message(name, keys))
    wrong = [
        f"len({x}) != {len(keys)}",
        *(f"{key!r} not in {x}" for key in keys if isinstance(key, str)),
    ]
    return [(f"{x} is None", message), (" or ".join(wrong), message)]


def _not_all_checks(
    text: _Text, sizes: list[Node], value: int, unless: list[Node], condition: str
) -> _Checks:
    def all_equal(group: list[Node]) -> str:
        return " and ".join(f"{text(size)} == {value}" for size in group) or "False"

    fails = f"{all_equal(sizes)} and not ({all_equal(unless)})"
    return [(fails, repr(guards.shape_message(condition)))]


def _size_checks(text: _Text, inputs: list[Node], rule: str, condition: str) -> _Checks:
    # TorchScript's `%` kills the process on a zero; its `//` raises.
    holds = text_of(
        json.loads(rule),
        lambda i, axis: f"{text(inputs[i])}.size({axis})",
        mod="({0} - {0} // {1} * {1})",
    )
    return [(f"not {holds}", text(guards.shape_message(condition)))]


def _span(x: str, rank: int) -> tuple[str, str]:
    """The bytes of its storage at which a tensor starts and ends."""
    steps = "".join(f" + ({x}.size({axis}) - 1) * {x}.stride({axis})" for axis in range(rank))
    offset, size = f"{x}.storage_offset()", f"{x}.element_size()"
    return f"{offset} * {size}", f"({offset}{steps} + 1) * {size}"


def _apart_checks(text: _Text, written: Node, others: list[Node], name: str) -> _Checks:
    def overlaps(other: Node) -> str:
        pair = [(text(node), len(arguments(node)["sizes"])) for node in (written, other)]
        (start, end), (other_start, other_end) = (_span(*one) for one in pair)
        storage, other_storage = (f"{x}.as_strided([0], [1], 0)" for x, _ in pair)
        meets = f"{start} < {other_end} and {other_start} < {end}"
        return f"{pair[1][0]}.numel() > 0 and {storage}.is_set_to({other_storage}) and {meets}"

    message = text(guards.overlap_message(name))
    return [(f"{text(written)}.numel() > 0 and {overlaps(other)}", message) for other in others]


def gradient_guard(text: _Text, node: Node) -> list[str]:
    """Its statements. Only a call that wants a gradient runs the op, which needs Python."""
    result, inputs = text(node), [*map(text, arguments(node)["inputs"])]
    is_wanted = " or ".join(f"{x}.requires_grad" for x in inputs)
    call = f"torch.ops.graph_quant.forbid_gradient({result}, [{', '.join(inputs)}])"
    return [
        f"{result} = {text(node.args[0])}",
        f"if isinstance({result}, Tensor) and ({is_wanted}): {result} = {call}",
    ]


GUARD_WRITERS: dict[Hashable, Callable[..., _Checks]] = {
    guards.check_tensor: _tensor_checks,
    guards.check_constant: _constant_checks,
    guards.check_items: _items_checks,
    guards.check_sizes: _size_checks,
    guards.check_apart: _apart_checks,
    guards.check_not_all: _not_all_checks,
    guards.check_shapes: lambda text, holds, condition: [
        (f"not {text(holds)}", repr(guards.shape_message(condition)))
    ],
    aten._assert_scalar.default: lambda text, holds, message: [
        (f"not {text(holds)}", repr(message))
    ],
}
