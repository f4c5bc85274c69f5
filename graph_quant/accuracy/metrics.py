"""Errors of one tensor against another, summed over batches."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant._support.calls import Args, Kwargs
from graph_quant._support.compat import torch_dynamo
from graph_quant._support.errors import GraphQuantError
from graph_quant.capture.call import named_tensors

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


_ROWS_AT_ONCE = 64

# By an output's name, its values from the float model and from the quantized one.
OutputPairs = dict[str, tuple[Tensor, Tensor]]


@dataclass
class Error:
    signal: float = 0.0
    noise: float = 0.0
    found_power: float = 0.0
    rows: int = 0
    agreeing_rows: int = 0
    divergence: float = 0.0
    # How many values were compared, and how many were left out since both models gave NaN.
    values: int = 0
    nans: int = 0
    is_float: bool = True

    def add_logits(self, expected: Tensor, found: Tensor) -> None:
        if not (expected.is_floating_point() and expected.numel() and expected.shape[-1:] > (1,)):
            return
        pair = (x.detach().reshape(-1, x.shape[-1]).split(_ROWS_AT_ONCE) for x in (expected, found))
        for wanted, given in zip(*pair, strict=True):
            self.rows += len(wanted)
            self.agreeing_rows += int((wanted.argmax(-1) == given.argmax(-1)).sum())
            p, q = (x.double().log_softmax(-1) for x in (wanted, given))
            self.divergence += float((p.exp() * (p - q)).where(p.exp() > 0, 0).sum())

    @property
    def kl(self) -> float | None:
        """The KL divergence from the float model's distribution, in nats a row."""
        if not self.rows:
            return None
        return math.inf if math.isnan(self.divergence) else max(self.divergence, 0.0) / self.rows

    def add(self, expected: Tensor, found: Tensor) -> None:
        self.is_float = expected.is_floating_point()
        if not self.is_float:
            expected, found = expected.double(), found.double()
        # Masked logits are huge or infinite in both, and say nothing about the error.
        masked = (expected.abs() >= torch.finfo(expected.dtype).max / 2) & (expected == found)
        are_nan = expected.isnan() & found.isnan()
        masked |= are_nan
        if masked.any():
            expected, found = expected[~masked], found[~masked]
        self.values += expected.numel()
        self.nans += int(are_nan.sum())
        self.signal += _power(expected)
        self.found_power += _power(found)
        self.noise += _power(expected - found)

    @property
    def sqnr_db(self) -> float:
        if self.noise == 0:
            return math.inf
        ratio = self.signal / self.noise
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf

    @property
    def cosine(self) -> float:
        norms = math.sqrt(self.signal * self.found_power)
        if not norms:
            return float(not self.noise)
        return (self.signal + self.found_power - self.noise) / 2 / norms


def _power(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.detach(), dtype=torch.float64)) ** 2


def may_be_logits(name: str) -> bool:
    """Whether an output may be logits, as one without a name of its own may well be."""
    return "logit" in name or name.startswith("output")


def paired(expected: Mapping[str, Tensor], output: object) -> OutputPairs:
    """Pairs the outputs by position, since a saved file may have lost their names."""
    found = list(named_tensors(output).values())
    if [x.shape for x in found] != [x.shape for x in expected.values()]:
        raise GraphQuantError("the two models' outputs differ in shape; is q made from this model?")
    return {name: (expected[name], y) for name, y in zip(expected, found, strict=True)}


def add_output_errors(errors: dict[str, Error], outputs: OutputPairs, padding: Padding) -> None:
    for name, padded in outputs.items():
        pair = [padding.leave_out(name, x) for x in padded]
        errors.setdefault(name, Error()).add(*pair)
        if may_be_logits(name):
            errors[name].add_logits(*pair)


def check_something_was_compared(errors: Mapping[str, Error]) -> None:
    for name, error in errors.items():
        if error.nans and not error.values:
            raise GraphQuantError(
                f"on these inputs the float model's {name} is all NaN, so there is nothing to "
                "compare with; give inputs without NaN or infinities"
            )
