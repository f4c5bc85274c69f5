"""Tensors with an entry for each position, which a model expands from a compressed cache.

DeepSeek caches one short vector for each position, and makes all its keys and values from those at
every step. Each position's are made in the same way, so the loop makes only the new token's, and
keeps them. In such a history, an entry has the new token's columns, plus `AGE` for each position
that it lies back. Views and copies carry those numbers along, and no step can read them.
"""

import torch
from torch import Tensor

from graph_quant.decoding.refusal import refuse_unless

AGE = 1 << 40
MIXES_POSITIONS = "it computes with its whole cache outside attention"


def is_history(columns: Tensor) -> bool:
    return bool((columns >= AGE).any())


def history_of(newest: Tensor, length: int) -> Tensor:
    """Returns the columns for that many positions, which lie along the axis before the last."""
    return newest + AGE * torch.arange(length - 1, -1, -1, device="cpu")[:, None]


def newest_of(history: Tensor, length: int) -> Tensor:
    """Returns the new token's columns, if each earlier position has an entry made like it."""
    newest = history[..., -1:, :] % AGE
    refuse_unless(torch.equal(history, history_of(newest, length)), MIXES_POSITIONS)
    return newest
