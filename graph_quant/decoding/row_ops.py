"""Turns each op on one token's tensors into steps that do the same to every row."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from graph_quant._support.calls import map_leaves
from graph_quant._support.compat import torch_dispatch, torch_ops
from graph_quant.decoding.aten_ops import AtenOps, Given
from graph_quant.decoding.dependence import (
    Cached,
    Constant,
    OfPosition,
    OfSource,
    OfToken,
    Value,
    tensors_in,
)
from graph_quant.decoding.histories import MIXES_POSITIONS, history_of, is_history, newest_of
from graph_quant.decoding.positions import hidden_keys, is_bias
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.decoding.rows import ATTENTION, FIRST_KEYS, TOKENS, Rows
from graph_quant.ops.pages import LARGEST_HEAD, PagedLayer
from graph_quant.ops.spec import SPECS
from graph_quant.program.program import Slot

_CONVOLUTION = "it has a convolution that has no native step"
_ODD_CACHE = "its attention does not read its cache as it is"
_FOLDS = [getattr(torch.ops.aten, x).default for x in ("view", "reshape", "unsqueeze")]


class Layers(NamedTuple):
    """The paged layers of the sequence's own KV cache, and of the encoder's output."""

    own: list[PagedLayer]
    source: list[PagedLayer]
    is_int8: bool
    # Whether the pages hold what the model expands its cache to, and not that cache itself.
    are_expanded: bool


def _is_upright_cache(value: Value) -> TypeGuard[Cached]:
    return isinstance(value, Cached) and not value.is_transposed


class _Attention:
    """The lowering of attention, and of the ops on the KV cache that lead to it."""

    def __init__(self, rows: Rows, layers: Layers) -> None:
        self._rows, self._layers = rows, layers
        self._dependence = rows.dependence
        # For each attention: any mask that hides its early keys, and the layer that it reads.
        self.windows: list[Slot | None] = []
        self.attended_layers: list[int] = []
        self.stored_layers: set[int] = set()
        # The compressed caches that have grown by the token, and their length.
        self.histories: list[Tensor] = []
        self.history_length = 0
        # For each attention to the source, the positions that it does not see.
        self.hidden_sources: list[Tensor] = []

    def append(self, given: Given, result: Tensor) -> None:
        cache = self._dependence[given["cache"]]
        if not _is_upright_cache(cache) or cache.added or cache.is_source:
            raise Refusal("it grows a cache twice")
        added = self._rows.columns(given["added"]).clone()
        if self._layers.are_expanded:
            self.histories.append(result)
            self.history_length = result.shape[2]
            self._rows.define(result, history_of(added, self.history_length))
        else:
            self._dependence[result] = replace(cache, added=OfToken(added))

    def grows_a_history(self, op: torch_ops.OpOverload, given: Given) -> bool:
        if not (self._layers.are_expanded and op is torch.ops.aten.cat.default):
            return False
        cache, *added = given["tensors"]
        is_one_position = [x.shape[2:-1] for x in added] == [(1,)] and given["dim"] in (2, -2)
        return is_one_position and isinstance(self._dependence[cache], Cached)

    def attend_to_history(self, given: Given, result: Tensor) -> None:
        """Lowers ATen's attention to expanded keys and values, which get pages of their own."""
        rows, own = self._rows, self._layers.own
        keys, values = (
            newest_of(rows.columns(given[x]), self.history_length) for x in ("key", "value")
        )
        query, size, value_size = rows.columns(given["query"]), keys.shape[-1], values.shape[-1]
        is_plain = query.dim() == 4 and query.shape[::2] == (1, 1) and not given["is_causal"]
        fits = keys.shape[:3] == values.shape[:3] and value_size <= size <= LARGEST_HEAD
        refuse_unless(is_plain and fits and not given["dropout_p"], _ODD_CACHE)
        # A page's values are as wide as its keys. What the further ones give is dropped.
        values = torch.cat([values, keys[..., value_size:]], -1)
        self.stored_layers.add(len(own))
        mask = self._own_mask(given["attn_mask"], len(own))
        layer = PagedLayer(own[-1].end if own else 0, keys.shape[1], size, self._layers.is_int8)
        own.append(layer)
        scale = 1 / math.sqrt(size) if given["scale"] is None else float(given["scale"])
        tensors = map(rows.gathered, (query, keys, values))
        pages = False, layer.offset, layer.heads, size
        columns = rows.step(query.shape, ATTENTION, None, *tensors, *pages, scale, *mask, 0.0, None)
        rows.define(result, columns[..., :value_size])

    def turns_a_cache(self, op: torch_ops.OpOverload, given: Given) -> bool:
        if op is not torch.ops.aten.transpose.int:
            return False
        is_cache = isinstance(self._dependence[given["self"]], Cached)
        rank = given["self"].dim()
        return is_cache and {given["dim0"] % rank, given["dim1"] % rank} == {rank - 2, rank - 1}

    def folds_a_cache(self, op: torch_ops.OpOverload, given: Given, result: Tensor) -> bool:
        """Whether the op only drops a cache's batch axis, as for `bmm`, or puts it back."""
        if op not in _FOLDS or not isinstance(self._dependence[given["self"]], Cached):
            return False
        return bool(result.shape[-3:] == given["self"].shape[-3:] and result.dim() in (3, 4))

    def turn(self, x: Tensor, result: Tensor) -> None:
        cache = self._dependence[x]
        assert isinstance(cache, Cached)
        self._dependence[result] = replace(cache, is_transposed=not cache.is_transposed)

    def attend(self, given: Given, result: Tensor) -> None:
        keys, values = self._dependence[given["key"]], self._dependence[given["value"]]
        if not (_is_upright_cache(keys) and _is_upright_cache(values)):
            raise Refusal(_ODD_CACHE)
        is_one_layer = (keys.layer, keys.is_source) == (values.layer, values.is_source)
        is_grown = keys.is_source or (keys.added and values.added)
        are_in_order = keys.is_keys and not values.is_keys
        is_plain = is_one_layer and is_grown and are_in_order and not given["causal"]
        refuse_unless(is_plain, _ODD_CACHE)
        layer = (self._layers.source if keys.is_source else self._layers.own)[keys.layer]
        added: list[Slot | None] = [None, None]
        if keys.added and values.added and keys.layer not in self.stored_layers:
            self.stored_layers.add(keys.layer)
            added = [self._rows.gathered(x.columns) for x in (keys.added, values.added)]
        if keys.is_source:
            self._note_source_mask(given["mask"], given["key"].shape[2])
        mask = (None, 0, None) if keys.is_source else self._own_mask(given["mask"], keys.layer)
        pages = keys.is_source, layer.offset, layer.heads, layer.head_size
        # One token may have several queries in each head. Each then counts as a head of its own.
        queries = self._rows.columns(given["query"])
        by_head = queries.unflatten(2, (-1, layer.head_size)).transpose(1, 2)
        query = self._rows.gathered(by_head)
        sinks = self._sinks(given["sinks"], by_head.shape)
        # A bias is stored but for a shift, which a sink would notice.
        refuse_unless(sinks is None or mask[2] is None, "its attention has both sinks and a bias")
        scale, cap = float(given["scale"]), float(given["cap"])
        operands = None, query, *added, *pages, scale, *mask, cap, sinks
        columns = self._rows.step(by_head.shape, ATTENTION, *operands)
        self._rows.define(result, columns.transpose(1, 2).flatten(2))

    def _sinks(self, sinks: Tensor | None, queries: torch.Size) -> Slot | None:
        if sinks is None:
            return None
        refuse_unless(self._rows.is_constant(sinks), "its attention's sinks are not fixed")
        return self._rows.held(sinks, sinks.expand(*queries[:3], 1).flatten())

    def _own_mask(self, mask: Tensor | None, layer: int) -> tuple[Slot, int, Slot | None]:
        """Returns the table of first keys, this attention's column in it, and its bias."""
        window = bias = None
        if mask is not None:
            value = self._dependence[mask]
            if not isinstance(value, OfPosition):
                raise Refusal("its mask depends on more than the position")
            if is_bias(mask):
                bias = self._rows.table(value.slot, is_bias=True)
            else:
                window = value.slot
        self._dependence.has_tables = True
        self.windows.append(window)
        self.attended_layers.append(layer)
        return FIRST_KEYS, len(self.windows) - 1, bias

    def _note_source_mask(self, mask: Tensor | None, length: int) -> None:
        if mask is None:
            mask = torch.ones(length, dtype=torch.bool, device="cpu")
        else:
            is_fixed = isinstance(self._dependence[mask], OfSource | Constant)
            refuse_unless(is_fixed and not is_bias(mask), "it biases its attention to the source")
        self.hidden_sources += hidden_keys(mask).reshape(-1, length)


def _is_view(results: Sequence[Tensor], source: object) -> bool:
    return isinstance(source, Tensor) and all(
        x.dtype == source.dtype and torch_dispatch.shares_memory(x, source) for x in results
    )


class RowOps:
    def __init__(self, rows: Rows, layers: Layers) -> None:
        self._rows, self._aten_ops = rows, AtenOps(rows)
        self.attention = _Attention(rows, layers)
        # How many tokens each of the embeddings has.
        self.vocabularies: list[int] = []

    def lower(self, op: torch_ops.OpOverload, given: Given, results: Sequence[Tensor]) -> None:
        """Adds the steps for one op, and gives its results their columns."""
        namespace, name = torch_ops.overload_packet_name(op)
        source = next(iter(given.values()))
        if torch_ops.schema(op).is_mutable:
            is_plain = namespace == "aten" and name.endswith("_")
            refuse_unless(is_plain, "it writes to a tensor in place")
            self._rows.overwrite(source, self._aten_ops.lower(op, given, source)[0])
        elif self.attention.folds_a_cache(op, given, results[0]):
            self._rows.dependence[results[0]] = self._rows.dependence[given["self"]]
        elif self.attention.turns_a_cache(op, given):
            self.attention.turn(source, results[0])
        elif self.attention.grows_a_history(op, given):
            self.attention.append(dict(zip(("cache", "added"), source, strict=True)), results[0])
        elif namespace == "aten" and _is_view(results, source):
            for x in results:
                self._rows.define_view(x, source)
        elif namespace == "aten" and name == "embedding":
            self._define(results, [self._float_embedding(given, results[0].shape)])
        elif namespace == "aten":
            self._define(results, self._aten_ops.lower(op, given, results[0]))
        elif namespace == "graph_quant" and name == "append":
            self.attention.append(given, results[0])
        elif namespace == "graph_quant" and name == "attention":
            self.attention.attend(given, results[0])
        elif namespace == "graph_quant":
            self._define(results, self._our_op(name, given, [x.shape for x in results]))
        else:
            raise Refusal(f"it has no native step for {name}")

    def _define(self, results: Sequence[Tensor], columns: Sequence[Tensor]) -> None:
        for x, own in zip(results, columns, strict=False):
            self._rows.define(x, own)

    def _our_op(self, name: str, given: Given, shapes: list[torch.Size]) -> list[Tensor]:
        if name == "embedding":
            return [self._embedding(given, shapes[0])]
        if name == "experts":
            picks = self._rows.columns(given["indices"])
            indices = self._rows.writer.add("to", self._rows.gathered(picks), torch.int64)
            given = given | {"indices": self._rows.writer.add("select", indices, 1, 0)}
            refuse_unless(len(picks) == 1, "its experts take several rows of one token")
        elif name == "float_convolution":
            is_usual = len(shapes[0]) == 3 and shapes[0][0] == 1
            refuse_unless(is_usual and self._rows.is_constant(given["weight"]), _CONVOLUTION)
        else:
            refuse_unless(SPECS[name].row_arguments, f"it has no native step for {name}")
            if reason := SPECS[name](**given).why_rows_mix():
                raise Refusal(reason)
            if any(map(self.is_history, tensors_in(given))):
                return self._op_on_history(name, given, shapes)
        return self._rows.op(name, [*given.values()], shapes)

    def is_history(self, x: Tensor) -> bool:
        value = self._rows.dependence[x]
        return isinstance(value, OfToken) and is_history(value.columns)

    def _op_on_history(self, name: str, given: Given, shapes: list[torch.Size]) -> list[Tensor]:
        """Lowers an op that has a row for each position, for the new token's row alone."""
        rows, length = self._rows, self.attention.history_length

        def newest_row(x: object) -> object:
            if not isinstance(x, Tensor) or rows.is_constant(x):
                return x
            row = x.new_empty(1, x.shape[-1])
            rows.define(row, newest_of(rows.columns(x).flatten(0, -2), length))
            return row

        refuse_unless(all(x.numel() == length * x[-1] for x in shapes), MIXES_POSITIONS)
        newest = rows.op(name, map_leaves(newest_row, [*given.values()]), [x[-1:] for x in shapes])
        return [history_of(y, length).view(x) for y, x in zip(newest, shapes, strict=True)]

    def _note_lookup(self, indices: Tensor, vocabulary: int) -> None:
        refuse_unless(self._rows.is_token(indices), "it computes with the tokens' numbers")
        self.vocabularies.append(vocabulary)

    def _embedding(self, given: Given, shape: torch.Size) -> Tensor:
        self._note_lookup(given["indices"], len(given["weight_scale"]))
        _indices, *table = (given | {"dtype": None}).values()
        return self._rows.step(shape, "embedding", TOKENS, *map_leaves(self._rows.operand, table))

    def _float_embedding(self, given: Given, shape: torch.Size) -> Tensor:
        rows, table = self._rows, given["weight"]
        is_stored = rows.is_constant(table) and table.is_contiguous()
        refuse_unless(is_stored, "it looks rows up in a table that it computes")
        self._note_lookup(given["indices"], len(table))
        # In its own dtype, since it is too large to copy.
        held = rows.writer.hold(rows.dependence.kept(table, table))
        found = rows.writer.take_rows(held, rows.writer.add("select", TOKENS, 1, 0))
        return rows.step(shape, "to", rows.writer.add("unsqueeze", found, 1), torch.float32)
