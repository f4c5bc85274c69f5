"""Joins quantized linears that read the same input into one."""

from collections import defaultdict
from typing import Any

import torch
from torch.fx import GraphModule, Node

from graph_quant.graph.constants import constant_of, source_of
from graph_quant.graph.editing import Builder
from graph_quant.graph.nodes import arguments, calls
from graph_quant.ops import ops
from graph_quant.quant.layout import PANEL, PackedWeight, concatenate
from graph_quant.record import attach_summary, own_summary

_WEIGHT_PARTS = ("weight", "weight_scale", "weight_blocks")


def _packed(linear: Node) -> Any:
    return PackedWeight(*(constant_of(arguments(linear)[part]) for part in _WEIGHT_PARTS))  # type: ignore[arg-type]


def out_features(linear: Node) -> int:
    return len(_packed(linear).scale)


def is_plain_linear(node: Any) -> bool:
    """A quantized linear with nothing in its output stage yet."""
    if not calls(node, ops.linear.default):
        return False
    return arguments(node)["activation"] == "none" and arguments(node)["residual"] is None


def merge_key(node: Node) -> tuple[Any, ...] | None:
    """Equal for linears that can be joined; None for one that cannot."""
    if not is_plain_linear(node):
        return None
    given, packed = arguments(node), _packed(node)
    biased_at_run_time = given["bias"] is not None and constant_of(given["bias"]) is None
    if any(part is None for part in packed) or biased_at_run_time or out_features(node) % PANEL:
        return None
    layout = (packed.codes.dtype, packed.codes.shape[1:], packed.blocks.shape[1:])
    return *(
        given[name] for name in ("codes", "scale", "zero_point", "group_size", "dtype")
    ), layout


class Merger:
    """Joins groups of linears, unless that would store a weight twice."""

    def __init__(self, module: GraphModule, groups: list[list[Node]]) -> None:
        self._module = module
        self._joined: dict[Any, list[str | None]] = {}
        self._moves: dict[Any, tuple[str, int]] = {}
        self._company = {linear: self._weights(group) for group in groups for linear in group}
        self._uses: dict[Any, set[Any]] = defaultdict(set)
        for node in module.graph.find_nodes(op="get_attr"):
            self._uses[node.target].update(self._company.get(user) for user in node.users)

    @staticmethod
    def _weights(group: list[Node]) -> tuple[Any, ...]:
        given = [arguments(linear) for linear in group]
        return tuple((one["weight"].target, one["bias"] and one["bias"].target) for one in given)

    def can_join(self, group: list[Node]) -> bool:
        weights = self._weights(group)
        distinct = len({weight for weight, _ in weights}) == len(group) > 1
        return distinct and all(self._uses[weight] == {weights} for weight, _ in weights)

    def _store(self, group: list[Node], builder: Builder) -> list[str | None]:
        stem = source_of(arguments(group[0])["weight"]).removesuffix(".codes")
        tensors = concatenate([_packed(linear) for linear in group])._asdict()
        biases = [constant_of(arguments(linear)["bias"]) for linear in group]
        if any(bias is not None for bias in biases):
            sizes = map(out_features, group)
            filled = [
                torch.zeros(n) if b is None else b for b, n in zip(biases, sizes, strict=True)
            ]
            tensors["bias"] = torch.cat(filled)
        nodes = [builder.constant(x, f"{stem}.merged.{part}") for part, x in tensors.items()]
        first = 0
        for linear in group:
            self._moves[arguments(linear)["weight"].target] = (str(nodes[0].target), first)
            first += out_features(linear)
        return [*(str(node.target) for node in nodes), None][:4]

    def join(self, group: list[Node], builder: Builder, activation: str = "none") -> Node:
        key = self._weights(group)
        if key not in self._joined:
            self._joined[key] = self._store(group, builder)
        stored = [name and builder.attribute(name) for name in self._joined[key]]
        given = arguments(group[0]) | dict(zip((*_WEIGHT_PARTS, "bias"), stored, strict=True))
        return builder.call(ops.linear.default, *(given | {"activation": activation}).values())

    def update_summary(self) -> None:
        record = own_summary(self._module)
        for layer in record.layers:
            if layer.stored_in in self._moves:
                layer.stored_in, first = self._moves[layer.stored_in]
                layer.first_channel += first
        attach_summary(self._module, record)
