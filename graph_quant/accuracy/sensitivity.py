"""Estimates how much noise each layer adds to the outputs, under each scheme that it could take.

One backward pass from a random direction gives every layer's reach. The square of a layer's
error along that gradient is, on average, the noise that the error leaves in the outputs.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor, nn

from graph_quant.accuracy.metrics import Padding, may_be_logits
from graph_quant.accuracy.watching import Lookup, Product, WeightUse, WeightWatcher
from graph_quant.capture.call import Arguments, named_tensors
from graph_quant.config import Scheme
from graph_quant.quant.weight import QuantizedWeight

Key = TypeVar("Key", bound=Hashable)
# Maps a model's outputs, by name, to their sums along random directions.
_Objective = Callable[[dict[str, Tensor]], list[Tensor]]


@dataclass
class Trial:
    """One way to store a layer's weight."""

    scheme: Scheme
    rotation: Tensor | None = field(default=None, repr=False)
    stored: QuantizedWeight | None = field(default=None, repr=False)
    is_table: bool = False
    noise: float = 0.0

    def error_in(self, use: Product | Lookup, expected: Tensor) -> Tensor:
        matrix = use.matrix()
        if self.stored is None or self.stored.form.shape != matrix.shape:
            self.stored = QuantizedWeight.of(matrix, self.scheme, self.rotation)
        return use.result_with(self.stored).float() - expected


def relative_projection(y: Tensor, generator: torch.Generator) -> Tensor:
    """Sums `y` along a random direction, so that the sum's noise is that of `y` over its signal."""
    direction = torch.randn(y.shape, generator=generator)
    return (y * direction).sum() / y.detach().norm().clamp(min=1e-30)


def _logit_projection(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Sums logits along a random direction, so that the sum's noise is twice the KL divergence.

    The direction has the Fisher matrix as its covariance.
    """
    shares = logits.detach().float().softmax(-1)
    direction = torch.randn(shares.shape, generator=generator).mul_(shares.sqrt())
    direction -= shares * direction.sum(-1, keepdim=True)
    return (logits.where(shares > 0, 0) * direction).sum()


def divergence_of(padding: Padding, seed: int) -> _Objective:
    """Returns an objective on the first float output: KL for logits, else the relative error."""

    def objective(outputs: dict[str, Tensor]) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        for name, y in outputs.items():
            if y.is_floating_point() and y.dim():
                # A map of features may have no name either.
                is_logits = may_be_logits(name) and y.dim() in (2, 3) and y.shape[-1] > 1
                project = _logit_projection if is_logits else relative_projection
                return [project(padding.leave_out(name, y), generator)]
        return []

    return objective


@dataclass
class _Tap(Generic[Key]):
    keys: list[Key]
    use: Product | Lookup
    expected: Tensor
    # Zeros that are added to the result, for their gradient.
    probe: Tensor


def _tapped(keys: list[Key], use: Product | Lookup) -> _Tap[Key] | None:
    if use.call is None or not use.call.result.numel():
        return None
    result = use.call.result
    probe = result.new_zeros(()).expand(result.shape).requires_grad_()
    use.call.result = result + probe
    return _Tap(keys, use.detached(), result.detach(), probe)


def _noise_along(gradient: Tensor, error: Tensor, *, is_convolution: bool) -> Tensor:
    """Returns the squared error along the gradient.

    Tokens err independently. Over a picture's flat areas, a channel's errors add up.
    """
    along = error * gradient
    if is_convolution and along.dim() > 2:
        return along.flatten(1, -2).sum(1).square().sum()
    return along.sum(-1).square().sum()


def add_noise_estimates(
    model: nn.Module,
    call: Arguments,
    watched: Iterable[tuple[Key, Tensor]],
    trials: Mapping[Key, Sequence[Trial]],
    objective: _Objective,
) -> None:
    """Makes one call, and adds to the `noise` of each trial. `watched` has the float weights."""
    taps: list[_Tap[Key]] = []

    def see(keys: list[Key], use: WeightUse) -> None:
        keys = [key for key in keys if key in trials]
        if keys and isinstance(use, Product | Lookup) and (tap := _tapped(keys, use)):
            taps.append(tap)

    with torch.inference_mode(mode=False), torch.enable_grad():
        with WeightWatcher(model, watched, see):
            outputs = named_tensors(call.run(model))
        sums = [x for x in objective(outputs) if x.requires_grad]
        gradients: Sequence[Tensor | None] = [None] * len(taps)
        # Some graphs have no gradient; there a layer's own relative error stands in.
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            probes = [tap.probe for tap in taps]
            gradients = torch.autograd.grad(sums, probes, materialize_grads=True)

    for tap, gradient in zip(taps, gradients, strict=True):
        use = tap.use
        expected = use.with_features_last(tap.expected).float()
        # A graph spells a convolution over patches as a linear.
        is_convolution = isinstance(use, Product) and (bool(use.window) or expected.dim() > 3)
        for trial in (trial for key in tap.keys for trial in trials[key]):
            # A tied weight has trials as a table and as a product.
            if trial.is_table != isinstance(use, Lookup):
                continue
            error = trial.error_in(use, expected)
            if gradient is not None and gradient.isfinite().all():
                direction = use.with_features_last(gradient)
                noise = _noise_along(direction, error, is_convolution=is_convolution)
            else:
                noise = error.square().sum() / expected.square().sum()
            trial.noise += float(noise.nan_to_num(0))
