"""Turns each op on one token's tensors into steps that do the same to every row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graph_quant._support.compat import torch_dispatch, torch_ops
from graph_quant.decoding.aten_ops import AtenOps, Given
from graph_quant.decoding.attention import Attention, Layers
from graph_quant.decoding.program import TOKENS
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.decoding.rows import TOKEN_COLUMN, Rows
from graph_quant.engine.arguments import map_leaves

# These treat each stretch of the last axis alone.
_OUR_ROW_OPS = frozenset(
    "activate choose_qparams dynamic_linear linear linear_quantize norm norm_quantize quantize "
    "rope rotate static_linear".split()
)
_CONVOLUTION = "it has a convolution that has no native step"


def _is_view(results: Sequence[Tensor], source: object) -> bool:
    return isinstance(source, Tensor) and all(
        x.dtype == source.dtype and torch_dispatch.shares_memory(x, source) for x in results
    )


class RowOps:
    def __init__(self, rows: Rows, layers: Layers) -> None:
        self._rows, self._aten_ops = rows, AtenOps(rows)
        self.attention = Attention(rows, layers)
        # How many tokens each of the embeddings has.
        self.vocabularies: list[int] = []

    def lower(self, op: torch_ops.OpOverload, given: Given, results: Sequence[Tensor]) -> None:
        """Notes what its results are made of."""
        namespace, name = torch_ops.overload_packet_name(op)
        source = next(iter(given.values()))
        if torch_ops.schema(op).is_mutable:
            is_plain = namespace == "aten" and name.endswith("_")
            refuse_unless(is_plain, "it writes to a tensor in place")
            self._rows.overwrite(source, self._aten_ops.lower(op, given, source)[0])
        elif self.attention.turns_a_cache(op, given):
            self.attention.turn(source, results[0])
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
            refuse_unless(name in _OUR_ROW_OPS, f"it has no native step for {name}")
            shares_scales = given.get("group_size") == 0 or len(given.get("block_size", [0])) != 1
            refuse_unless(not shares_scales, "its activations have one scale for all tokens")
            refuse_unless(not given.get("window"), _CONVOLUTION)
        return self._rows.op(name, [*given.values()], shapes)

    def _note_lookup(self, indices: Tensor, vocabulary: int) -> None:
        is_token = self._rows.columns(indices).flatten().tolist() == [TOKEN_COLUMN]
        refuse_unless(is_token, "it computes with the tokens' numbers")
        self.vocabularies.append(vocabulary)

    def _embedding(self, given: Given, shape: torch.Size) -> Tensor:
        self._note_lookup(given["indices"], len(given["weight_scale"]))
        table = [*(given | {"dtype": None}).values()][1:]
        return self._rows.step(shape, "embedding", TOKENS, *map_leaves(self._rows.operand, table))

    def _float_embedding(self, given: Given, shape: torch.Size) -> Tensor:
        rows, table = self._rows, given["weight"]
        is_stored = rows.is_constant(table) and table.is_contiguous()
        refuse_unless(is_stored, "it looks rows up in a table that it computes")
        self._note_lookup(given["indices"], len(table))
        # In its own dtype, since it is too large to copy.
        held = rows.writer.hold(rows.dependence.kept(table, table))
        found = rows.writer.add("take_rows", held, rows.writer.add("select", TOKENS, 1, 0))
        return rows.step(shape, "to", rows.writer.add("unsqueeze", found, 1), torch.float32)
