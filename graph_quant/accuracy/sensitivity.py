"""Estimates how much noise each layer adds to the outputs, under each scheme that it could take.

One backward pass from a random direction gives every layer's reach. The square of a layer's
error along that gradient is, on average, the noise that the error leaves in the outputs.
"""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graph_quant.config import TABLE, Scheme
from graph_quant.ops import ops
from graph_quant.quant.weight import QuantizedWeight

# From a layer's name, result, (out, in) weight, input, and any bias and window: the result to go
# on with.
Tap = Callable[..., Tensor]


@dataclass
class Level:
    """One way to run a layer. Without a scheme it stays in float."""

    scheme: Scheme | None
    cost: float
    # The override that gives the scheme.
    changes: dict[str, Any] = field(default_factory=dict)
    noise: float = 0.0
    stored: Any = field(default=None, repr=False)


def _quantized_result(
    level: Level, weight: Tensor, x: Tensor, bias: Any = None, *window: Any
) -> Any:
    assert level.scheme is not None
    stored = level.stored = level.stored or QuantizedWeight.of(weight, level.scheme)
    width, group = weight.shape[1], level.scheme.activation_group
    if level.scheme == TABLE:
        return ops.embedding(x, *stored.packed, width)
    if window:
        return ops.dynamic_convolution(
            x, *stored.packed, bias, width, *window, rotation=stored.rotation
        )
    return ops.dynamic_linear(x, *stored.packed, bias, width, group, rotation=stored.rotation)


def add_noise_estimates(
    run: Callable[[Tap], Iterable[Tensor]], ladders: dict[str, list[Level]]
) -> None:
    """`run` makes one call with its layers tapped, and gives the output values that count."""
    taps: list[tuple[str, Any, Tensor, Tensor]] = []

    def tap(name: str, result: Tensor, weight: Tensor, x: Tensor, *rest: Any) -> Tensor:
        if name not in ladders or result.numel() == 0:
            return result
        inputs = (weight.detach(), x.detach().clone(), *rest)
        probe = result.new_zeros(()).expand(result.shape).requires_grad_()
        taps.append((name, inputs, result.detach(), probe))
        return result + probe

    with torch.inference_mode(False), torch.enable_grad():
        outputs = [y for y in run(tap) if y.numel()]
        generator = torch.Generator().manual_seed(len(taps))
        reach: Any = sum(
            (y * torch.randn(y.shape, generator=generator)).sum()
            / y.detach().norm().clamp(min=1e-30)
            for y in outputs
            if y.requires_grad
        )
        gradients: Any = [None] * len(taps)
        # Some graphs have no gradient; there a layer's own relative error stands in.
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            gradients = torch.autograd.grad(reach, [tap[3] for tap in taps], materialize_grads=True)

    for (name, inputs, expected, _), gradient in (
        zip(taps, gradients, strict=True) if outputs else ()
    ):
        for level in ladders[name]:
            if level.scheme is None:
                continue
            error = _quantized_result(level, *inputs).float() - expected
            if gradient is not None and gradient.isfinite().all():
                noise = (error * gradient).sum(-1).square().sum()
            else:
                noise = error.square().sum() / expected.float().square().sum()
            level.noise += float(noise.nan_to_num(0))
