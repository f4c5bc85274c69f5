"""Rotates the embedding tables that have a row with an outlier.

One scale for such a row leaves few codes for its other values. The rows of special tokens and of
token types are often like that, and they are in every input.
"""

import math

import torch
from torch import Tensor

from graph_quant.config import LARGEST_ROTATION, SMALLEST_ROTATION, Scheme
from graph_quant.ops.layout import row_chunks
from graph_quant.quant.rotation import rotation_for
from graph_quant.quant.table import Entry

# A row's largest value over its rms. In a table of normal values it stays under 6.
_OUTLIER = 8
# A lookup multiplies nothing, so its codes need not be pair-safe.
_ROTATED_TABLE = Scheme("uint8", "token", rotation=LARGEST_ROTATION)


def _has_outlier(rows: Tensor) -> bool:
    rms = torch.linalg.vector_norm(rows, dim=1) / math.sqrt(rows.shape[1])
    return bool((rows.abs().amax(1) > _OUTLIER * rms).any())


def rotate_if_it_has_outliers(entry: Entry) -> None:
    table = entry.owner.matrix()
    scheme = _ROTATED_TABLE.fitted(table.shape[1])
    if scheme.rotation >= SMALLEST_ROTATION and any(map(_has_outlier, row_chunks(table))):
        entry.scheme, entry.rotation = scheme, rotation_for(table, scheme)
        entry.check()
