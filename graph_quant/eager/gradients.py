"""Gradients through quantized layers, for inputs and adapters that ask for them.

A model's own norms and biases require gradients too, though few who quantize it mean to train
them. For their sake alone no gradient is passed on, so an output takes `.numpy()` as torch.ao's
does. A backward pass that would then be partial gives a warning.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

_LEFT_OVER = "graph_quant_is_left_over"
_IS_WANTED = "graph_quant_is_wanted"


class LeftOvers:
    """Marks the parameters that quantizing left in float, in copies too. Saved pickles name it."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = [*map(weakref.ref, parameters)]
        for parameter in self._alive():
            vars(parameter)[_LEFT_OVER] = True

    def _alive(self) -> list[nn.Parameter]:
        return [x for reference in self._parameters if (x := reference()) is not None]

    def __reduce__(self) -> Any:
        return LeftOvers, (self._alive(),)


def _is_wanted(x: Tensor) -> bool:
    """Whether `x` comes from any leaf but those. Each step of its history is visited only once."""
    if x.grad_fn is None:
        return _LEFT_OVER not in vars(x)
    waiting: list[Any] = [x.grad_fn]
    seen = {x.grad_fn: None}
    while waiting:
        step = waiting.pop()
        known = step.metadata.get(_IS_WANTED)
        if known or (hasattr(step, "variable") and _LEFT_OVER not in vars(step.variable)):
            x.grad_fn.metadata[_IS_WANTED] = True  # type: ignore[index]
            return True
        for source, _ in step.next_functions if known is None else ():
            if source is not None and source not in seen:
                seen[source] = None
                waiting.append(source)
    x.grad_fn.metadata[_IS_WANTED] = False  # type: ignore[index]
    return False


def _warn(_: Tensor) -> None:
    warnings.warn(
        "this gradient is partial: a quantized recurrent layer passes none on, and a quantized "
        "linear only for the sake of an input or of a parameter that was added after quantizing",
        stacklevel=1,
    )


def warn_if_reached(x: Tensor) -> None:
    """`x` is about to enter a layer that will cut its history."""
    if x.requires_grad and x.grad_fn is not None and not torch.compiler.is_dynamo_compiling():
        x.register_hook(_warn)
    elif x.requires_grad and not torch.compiler.is_dynamo_compiling() and _is_wanted(x):
        _warn(x)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, bias: Any, product: Any, weight: Any) -> Any:
        context.weight, context.dtypes = weight, (x.dtype, None if bias is None else bias.dtype)
        return product(x, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        gradient = gradient.float()
        rows = gradient.reshape(-1, gradient.shape[-1])
        of_bias = rows.sum(0).to(context.dtypes[1]) if context.needs_input_grad[1] else None
        return (gradient @ context.weight()).to(context.dtypes[0]), of_bias, None, None


def with_gradient(
    product: Callable[[Tensor, Any], Tensor], weight: Callable[[], Tensor], x: Tensor, bias: Any
) -> Tensor:
    """For an `x` that requires a gradient. `weight` gives the dequantized one."""
    if torch.compiler.is_dynamo_compiling() or _is_wanted(x):
        result: Tensor = _Product.apply(x, bias, product, weight)
        return result
    warn_if_reached(x)
    return product(x, bias)
