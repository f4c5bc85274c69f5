"""Estimates how much noise each layer adds to the outputs, under each scheme that it could take.

One backward pass from a random direction gives every layer's reach. The square of a layer's
error along that gradient is, on average, the noise that the error leaves in the outputs.
"""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from graph_quant.analysis.metrics import named_tensors
from graph_quant.analysis.watching import copied, float_site, run_watched
from graph_quant.config import Scheme
from graph_quant.graph.layers import Site
from graph_quant.ops import ops
from graph_quant.quant.rounding import quantize_table, quantize_weight


@dataclass
class Level:
    """One way to run a layer. Without a scheme it stays in float."""

    scheme: Scheme | None
    cost: float
    noise: float = 0.0
    stored: Any = field(default=None, repr=False)


def _quantized_result(site: Site, level: Level, values: Any) -> Any:
    assert level.scheme is not None
    width = site.weight.shape[1]
    if site.node.args[0] is site.weight_node:
        level.stored = level.stored or quantize_table(site.weight)
        return ops.embedding(values[1], *level.stored, None, width)
    level.stored = level.stored or quantize_weight(site.weight, level.scheme)
    bias = values[2] if len(values) > 2 else None
    return ops.dynamic_linear(values[0], *level.stored, bias, width, level.scheme.activation_group)


def add_noise_estimates(
    module: fx.GraphModule, args: Any, kwargs: Any, ladders: dict[str, list[Level]]
) -> None:
    taps: list[tuple[Site, Any, Tensor, Tensor]] = []

    def tap(node: Node, values: Any, result: Any) -> Any:
        site = float_site(node)
        if site is None or site.name not in ladders or result.numel() == 0:
            return result
        inputs = [
            x if x is None or x is site.weight else x.detach().clone()
            for x in values[:3]
            if not isinstance(x, int)
        ]
        probe = result.new_zeros(()).expand(result.shape).requires_grad_()
        taps.append((site, inputs, result.detach(), probe))
        return result + probe

    with torch.inference_mode(False), torch.enable_grad():
        outputs = named_tensors(run_watched(module, copied(args), copied(kwargs), tap)).values()
        generator = torch.Generator().manual_seed(len(taps))
        reach: Any = sum(
            (y * torch.randn(y.shape, generator=generator)).sum()
            / y.detach().norm().clamp(min=1e-30)
            for y in outputs
            if y.requires_grad
        )
        gradients: Any = [None] * len(taps)
        # Some graphs have no gradient; there a layer's own relative error stands in.
        with contextlib.suppress(RuntimeError, TypeError):
            gradients = torch.autograd.grad(reach, [tap[3] for tap in taps], materialize_grads=True)

    for (site, inputs, expected, _), gradient in zip(taps, gradients, strict=True):
        for level in ladders[site.name]:
            if level.scheme is None:
                continue
            error = _quantized_result(site, level, inputs).float() - expected
            if gradient is not None and gradient.isfinite().all():
                noise = (error * gradient).sum(-1).square().sum()
            else:
                noise = error.square().sum() / expected.float().square().sum()
            level.noise += float(noise.nan_to_num(0))
