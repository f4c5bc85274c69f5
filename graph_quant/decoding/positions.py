"""The tables of what depends on the position alone: rotary angles, position embeddings and masks.

The model's own small ops compute these, one position at a time.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from graph_quant.decoding.refusal import refuse_unless
from graph_quant.program.program import Program, Slot

_ODD_MASK = "its mask is neither a window nor a bias by distance"
_ROUNDING = 4 * torch.finfo(torch.float32).eps


def hidden_keys(mask: Tensor) -> Tensor:
    return ~mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min / 2


def is_bias(mask: Tensor) -> bool:
    """Whether a mask does more than hide keys."""
    return mask.dtype != torch.bool and bool(mask[~hidden_keys(mask)].any())


def _first_key(mask: Tensor, length: int) -> int:
    hidden = hidden_keys(mask)
    first = int(hidden.sum()) // (mask.numel() // mask.shape[-1])
    is_window = mask.shape[-1] == length > first and bool(hidden[..., :first].all())
    refuse_unless(is_window and not is_bias(mask) and not hidden[..., first:].any(), _ODD_MASK)
    return first


def position_ids(position: int) -> Tensor:
    return torch.full((1, 1), position, device="cpu")


def mask_of_ones(position: int) -> Tensor:
    return torch.ones(1, position + 1, dtype=torch.int64, device="cpu")


class TableSource(NamedTuple):
    """The value of a position program that fills one table."""

    slot: Slot
    # A bias has a value for each head and distance. Any other table has a row for each position.
    is_bias: bool


class PositionProgram(NamedTuple):
    """The part of a step that depends on the position alone, which is its program's one input.

    The outputs are a list with each attention's window mask or None, and one with a value for each
    table.
    """

    program: Program
    weights: list[Tensor]
    tables: list[TableSource]
    # The first position at which it is no longer right.
    end: int


def _with_row(table: Tensor | None, index: int, row: Tensor) -> Tensor:
    if table is None:
        return row[None].clone()
    if index == len(table):
        table = torch.cat([table, torch.zeros_like(table)])
    table[index] = row
    return table


def _longer_bias(known: Tensor | None, longer: Tensor) -> Tensor:
    """Returns the longer bias, once it has checked that only the distance decides it."""
    if known is None:
        return longer
    # ALiBi may count from the first key. A softmax ignores what is added to all its scores.
    shift = known[:, -1:] - longer[:, -1:]
    shifted = longer + shift
    is_within_rounding = (shifted[:, 1:] - known).abs() <= _ROUNDING * shift.abs()
    refuse_unless((is_within_rounding | (shifted[:, 1:] == known)).all(), _ODD_MASK)
    return torch.cat([shifted[:, :1], known], 1)


class Tables:
    """The tables of the first `count` positions. A step may read those while more are added."""

    def __init__(self) -> None:
        self.count = 0
        # In the order of the decoding program's inputs. The first has the first key that each
        # attention reads, as (positions, attentions).
        self.tensors: list[Tensor] = []

    def first(self, count: int, source: PositionProgram) -> list[Tensor]:
        """Returns the tables for no more than that many positions."""
        are_biases = [False, *(table.is_bias for table in source.tables)]
        pairs = zip(self.tensors, are_biases, strict=True)
        return [table[:, -count:] if is_bias else table[:count] for table, is_bias in pairs]

    def add_position(self, source: PositionProgram) -> None:
        position = self.count
        masks, values = source.program.run(position, *source.weights)
        # Many layers share a mask.
        firsts = {mask: _first_key(mask, position + 1) for mask in set(masks) - {None}}
        first_keys = torch.tensor(
            [firsts.get(mask, 0) for mask in masks], dtype=torch.int32, device="cpu"
        )
        known = iter(self.tensors)
        tables = [_with_row(next(known, None), position, first_keys)]
        for value, table_source in zip(values, source.tables, strict=True):
            table = next(known, None)
            if table_source.is_bias:
                tables.append(_longer_bias(table, value.reshape(-1, position + 1).float()))
            else:
                tables.append(_with_row(table, position, value.reshape(1, -1).float()))
        self.tensors, self.count = tables, position + 1
