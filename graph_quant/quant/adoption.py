"""Fills the weight table from stored weights, in the place of rounding the float ones.

Graphs, layers and folders each find a weight's key in their own way, and then come here.
"""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor

from graph_quant.config import TABLE
from graph_quant.quant.state import StateReader, Stored, is_equal
from graph_quant.quant.table import Entry, LayerWeight
from graph_quant.quant.weight import Form
from graph_quant.record import LOADED_IN_FLOAT

WAY_OUT = "load it into the kind of module that saved it"


def _mismatch(stored: Form, weight: LayerWeight) -> str | None:
    own = weight.form
    if stored.transposed != own.transposed:
        return "it was quantized along its other axis"
    if (stored.taps, stored.shape) != (own.taps, own.shape):
        return "it belongs to another kind of convolution"
    if stored.experts != own.experts:
        return "it belongs to another number of experts"
    if stored.scheme == TABLE and not weight.is_lookup:
        return "it is an embedding's table"
    return None


class Adopter:
    """Tied weights stay tied where their stored values are equal.

    Unless it is to `assign`, the weights share no memory with the state.
    """

    def __init__(self, entries: StateReader, assign: bool) -> None:
        self._entries, self._assign = entries, assign
        # By tie: each stored value, and what has become of it.
        self._adopted: dict[Hashable, list[tuple[Stored, Entry | Tensor]]] = defaultdict(list)

    def check(self, weight: LayerWeight, value: Stored) -> None:
        if not isinstance(value, Tensor) and (problem := _mismatch(value.form, weight)):
            raise self._entries.refusal(weight.source, f"{problem}; {WAY_OUT}")

    def _taken(self, weight: LayerWeight, value: Stored, dtype: torch.dtype) -> Entry | Tensor:
        known = self._adopted[weight.key]
        taken = next((taken for stored, taken in known if is_equal(stored, value)), None)
        if taken is None:
            if isinstance(value, Tensor):
                taken = value.to(dtype, copy=not self._assign)
            else:
                owned = value.map(Tensor.contiguous) if self._assign else value.clone()
                taken = Entry.of(weight, owned.with_form(dtype=dtype))
            known.append((value, taken))
        return taken

    def adopt(
        self, weight: LayerWeight, value: Stored, dtype: torch.dtype, reason: str = LOADED_IN_FLOAT
    ) -> None:
        """`dtype` is the one that the float weight is to have, or to stand for."""
        self.check(weight, value)
        taken = self._taken(weight, value, dtype)
        if isinstance(taken, Entry):
            weight.adopt(taken)
        else:
            weight.leave_in_float(reason)
            weight.loaded = taken
