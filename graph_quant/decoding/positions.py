"""What a step takes from its position alone: rotary angles, position embeddings and masks.

The model's own small ops compute these, one position at a time, and tables keep them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from graph_quant.decoding.refusal import refuse_unless
from graph_quant.engine.replay.call_state import CallState
from graph_quant.engine.replay.journal import Frame

_ODD_MASK = "its mask is neither a window nor a bias by distance"


def hidden_keys(mask: Tensor) -> Tensor:
    return ~mask if mask.dtype == torch.bool else mask <= torch.finfo(mask.dtype).min / 2


def is_bias(mask: Tensor) -> bool:
    """Whether it does more than hide keys."""
    return mask.dtype != torch.bool and bool(mask[~hidden_keys(mask)].any())


def _first_key(mask: Tensor, length: int) -> int:
    hidden = hidden_keys(mask)
    first = int(hidden.sum()) // (mask.numel() // mask.shape[-1])
    is_window = mask.shape[-1] == length > first and bool(hidden[..., :first].all())
    refuse_unless(is_window and not is_bias(mask) and not hidden[..., first:].any(), _ODD_MASK)
    return first


class AtPosition(NamedTuple):
    rows: list[Tensor]
    # For each attention.
    first_keys: list[int]
    # Each is (heads, position + 1).
    biases: list[Tensor]


@dataclass
class Recipe:
    """The part of a journal that depends on the position. Tensors go by their slots there."""

    # Where the journal was made, and the first position at which it is no longer right.
    position: int
    end: int
    position_ids: int | None = None
    mask: int | None = None
    fixed: dict[int, Tensor] = field(default_factory=dict)
    actions: list[Callable[[Frame], None]] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    # For each attention, the mask that hides its early keys, if it has one.
    windows: list[int | None] = field(default_factory=list)
    # For each attention, the layer of the cache that it reads.
    attended_layers: list[int] = field(default_factory=list)
    biases: list[int] = field(default_factory=list)

    def at(self, position: int) -> AtPosition:
        frame = Frame(CallState(()), position - self.position)
        tensors = frame.tensors
        tensors.update(self.fixed)
        if self.position_ids is not None:
            tensors[self.position_ids] = torch.full((1, 1), position, device="cpu")
        if self.mask is not None:
            tensors[self.mask] = torch.ones(1, position + 1, dtype=torch.int64, device="cpu")
        for action in self.actions:
            action(frame)
        masks = {x for x in self.windows if x is not None}
        firsts: dict[int | None, int] = {x: _first_key(tensors[x], position + 1) for x in masks}
        return AtPosition(
            [tensors[slot].reshape(1, -1) for slot in self.rows],
            [firsts.get(slot, 0) for slot in self.windows],
            [tensors[slot].reshape(-1, position + 1).float() for slot in self.biases],
        )


def _with_row(table: Tensor, index: int, row: Tensor) -> Tensor:
    if index == len(table):
        table = torch.cat([table, torch.zeros_like(table)])
    table[index] = row
    return table


class Tables:
    """Of the first `count` positions. A step may read those while later ones are added."""

    def __init__(self, recipe: Recipe) -> None:
        first = recipe.at(0)
        self.count = 1
        self._rows = [x[None].to(torch.float32, copy=True) for x in first.rows]
        self._first_keys = torch.tensor([first.first_keys], dtype=torch.int32, device="cpu")
        self._biases = first.biases

    def add_position(self, recipe: Recipe) -> None:
        index, found = self.count, recipe.at(self.count)
        for known, longer in zip(self._biases, found.biases, strict=True):
            refuse_unless(torch.equal(longer[:, -index:], known[:, -index:]), _ODD_MASK)
        pairs = zip(self._rows, found.rows, strict=True)
        self._rows = [_with_row(table, index, row) for table, row in pairs]
        first_keys = self._first_keys.new_tensor(found.first_keys)
        self._first_keys = _with_row(self._first_keys, index, first_keys)
        self._biases, self.count = found.biases, index + 1

    def first_keys(self) -> Tensor:
        """The first key that each attention reads, as (positions, attentions)."""
        return self._first_keys

    def tensors(self) -> list[Tensor]:
        """In the order of the program's inputs."""
        return [self._first_keys, *self._rows, *self._biases]
