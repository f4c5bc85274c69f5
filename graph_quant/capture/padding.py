"""Leaves padded positions out of accuracy metrics, since nobody reads the outputs there."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant._support.calls import Args, Kwargs
from graph_quant._support.compat import torch_dynamo

# By the argument's name: whether it is true at the real positions.
_MASKS = {"attention_mask": True, "src_key_padding_mask": False, "key_padding_mask": False}
_DECODER_MASKS = {"decoder_attention_mask": True, "tgt_key_padding_mask": False}
_SCORES_OF_POSITIONS = ("start_logits", "end_logits")
_DECODER_INPUTS = {"decoder_input_ids", "decoder_inputs_embeds", "tgt"}


def _real_positions(given: dict[str, Any], names: dict[str, bool]) -> Tensor | None:
    for name, is_real in names.items():
        mask = given.get(name)
        if isinstance(mask, Tensor) and mask.dim() == 2:
            return (mask != 0) == is_real
    return None


@dataclass
class Padding:
    """The real positions of a call's source and target sequences, as (batch, length) masks."""

    source: Tensor | None = None
    target: Tensor | None = None

    @classmethod
    def of(cls, model: nn.Module, args: Args, kwargs: Kwargs) -> "Padding":
        given = dict(kwargs)
        with contextlib.suppress(TypeError, ValueError):
            given.update(torch_dynamo.signature_of(model).bind_partial(*args).arguments)
        source = _real_positions(given, _MASKS)
        has_decoder = any(given.get(name) is not None for name in _DECODER_INPUTS)
        return cls(source, _real_positions(given, _DECODER_MASKS) if has_decoder else source)

    def real_rows(self, x: Tensor) -> Tensor:
        """Returns a layer's input as a matrix of the rows that every fitting mask keeps."""
        masks = [mask for mask in (self.source, self.target) if mask is not None]
        fitting = [mask for mask in masks if x.shape[:-1] in (mask.shape, (mask.numel(),))]
        fitting = fitting or [mask.T for mask in masks if x.shape[:-1] == mask.T.shape]
        rows = x.reshape(-1, x.shape[-1])
        return rows[torch.stack([m.flatten() for m in fitting]).all(0)] if fitting else rows

    def mask_for(self, name: str, x: Tensor) -> Tensor | None:
        """Returns the mask of an output or activation, if that is (batch, length, ...)."""
        real = self.source if "encoder" in name else self.target
        fits = real is not None and isinstance(x, Tensor) and x.shape[:2] == real.shape
        return real if fits and x.dim() > 2 else None

    def leave_out(self, name: str, x: Tensor) -> Tensor:
        real = self.mask_for(name, x)
        if name in _SCORES_OF_POSITIONS and self.target is not None:
            # Each row stays whole, and the metrics ignore masked logits.
            return x.masked_fill(~self.target, torch.finfo(x.dtype).min)
        return x if real is None else x[real]
