"""Computes only the positions that are read, where a model picks a few of each text."""

import operator

import torch
from torch import fx
from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, find, functional_pass, replace
from graph_quant.graph.nodes import (
    Described,
    arguments,
    aten,
    calls,
    dtype_of,
    function_of,
    op_of,
    rank_of,
    shape_of,
)
from graph_quant.ops import LINEARS, ops
from graph_quant.passes._rowwise import QUANTIZING, batch_and_length, row_inputs


def _picks_positions(reader: Node) -> bool:
    """Whether a node takes whole positions of a (batch, length, width) value."""
    given = arguments(reader)
    # A finished graph cannot infer the shapes of new nodes, which the later passes need.
    if rank_of(given["self"]) != 3 or isinstance(reader.meta.get("val"), Described | None):
        return False
    if not calls(reader, aten.index.Tensor):
        return given["dim"] in (1, -2)
    are_numbers = [dtype_of(x) in (torch.int32, torch.int64) for x in given["indices"]]
    return are_numbers == [True, True] and rank_of(reader) == 2


def _is_quantizing(node: Node) -> bool:
    return calls(node.args[0] if calls(node, operator.getitem) else node, *QUANTIZING)


def _mask_rows(mask: Node) -> object:
    """Returns a mask's size along the queries, or None if it is unknown."""
    shape = shape_of(mask) or ()
    return shape[-2] if len(shape) >= 2 else None


class _Pick:
    """One reader's choice of positions, and the nodes that are computed for it alone."""

    def __init__(self, reader: Node) -> None:
        self._reader, self._builder = reader, Builder(reader)
        self._source: Node = arguments(reader)["self"]
        self._batch, self._length = batch_and_length(self._source)
        # Indices may take another position of each text. The other readers take the same of all.
        self._differs_by_text = calls(reader, aten.index.Tensor)
        self._narrowed: dict[Node, Node] = {}
        self._moved = self._find_moved()

    def gains(self) -> bool:
        if not any(calls(node, *LINEARS) for node in self._moved) or self._length == 1:
            return False
        if self._differs_by_text:
            return bool(batch_and_length(self._reader)[0] == self._batch)
        return shape_of(self._reader) != shape_of(self._source)

    def apply(self) -> None:
        for node in reversed(self._moved):
            self._narrowed[node] = self._recomputed(node, self._moved[node])
        result = self._narrowed[self._source]
        if rank_of(self._reader) == 2:
            result = self._builder.call(aten.select.int, result, 1, 0)
        replace(self._reader, result)

    def _find_moved(self) -> dict[Node, list[Node]]:
        """Returns, last first, each node that only the reader needs, with its inputs to narrow."""
        moved: dict[Node, list[Node]] = {}
        waiting, node = {self._source}, self._reader
        while waiting:
            node = node.prev
            if node not in waiting:
                continue
            waiting.remove(node)
            is_private = all(x is self._reader or node in moved.get(x, ()) for x in node.users)
            if is_private and (inputs := self._inputs_to_narrow(node)):
                moved[node] = inputs
                waiting.update(inputs)
        return moved

    def _inputs_to_narrow(self, node: Node) -> list[Node] | None:
        inputs = row_inputs(node)
        if not inputs:
            return None
        if calls(node, operator.getitem):
            # Its source gives several tensors, and so cannot be picked from, only computed again.
            return inputs if _is_quantizing(node) and self._inputs_to_narrow(inputs[0]) else None
        if calls(node, ops.attention.default):
            inputs = inputs[:1] if self._may_drop_queries(node) else []
        return inputs if all(map(self._has_every_position, inputs)) else None

    def _has_every_position(self, x: Node) -> bool:
        if rank_of(x) != 3:
            return False
        batch, length = batch_and_length(x)
        return bool(length == self._length and (not self._differs_by_text or batch == self._batch))

    def _may_drop_queries(self, attention: Node) -> bool:
        given = arguments(attention)
        counts_queries = given["causal"] or given["sinks"] is not None
        is_also_keys = given["query"] in (given["key"], given["value"])
        if counts_queries or is_also_keys or self._differs_by_text:
            return False
        return given["mask"] is None or _mask_rows(given["mask"]) in (self._length, 1)

    def _picked(self, x: Node, axis: int = 1) -> Node:
        """Takes the reader's positions of `x`, and keeps their axis."""
        given = arguments(self._reader) | {"self": x, "dim": axis}
        picked = self._builder.op(op_of(self._reader), given)
        if rank_of(self._reader) == 2:
            return self._builder.call(aten.unsqueeze.default, picked, axis)
        return picked

    def _rows_of(self, x: Node) -> Node:
        if x not in self._narrowed:
            # Quantizing a few rows again is cheap, and lets their linear fuse with it.
            inputs = self._inputs_to_narrow(x) if _is_quantizing(x) else None
            self._narrowed[x] = self._recomputed(x, inputs) if inputs else self._picked(x)
        return self._narrowed[x]

    def _recomputed(self, node: Node, inputs: list[Node]) -> Node:
        changed = {x: self._rows_of(x) for x in inputs}
        mask = arguments(node)["mask"] if calls(node, ops.attention.default) else None
        if mask is not None and _mask_rows(mask) == self._length:
            changed[mask] = self._picked(mask, axis=-2)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: changed.get(x, x))
        copy = self._builder.call(function_of(node), *args, **kwargs)
        # It still belongs to its own layer, and not to the reader's.
        copy.meta.update({key: x for key, x in node.meta.items() if key != "val"})
        return copy


@functional_pass
def skip_unread_rows(module: GraphModule) -> None:
    """Moves the choice of a few positions to before the ops that treat each position alone.

    linear(attention(q, k, v))[:, 0]  ->  linear(attention(q[:, :1], k, v))[:, 0]
    """
    for reader in find(module, aten.select.int, aten.slice.Tensor, aten.index.Tensor):
        if _picks_positions(reader) and (pick := _Pick(reader)).gains():
            pick.apply()
