"""Gradients through quantized layers, for inputs and adapters that ask for them.

A model's own norms and biases require gradients too, though few who quantize it mean to train
them. For their sake alone no gradient is passed on, so an output takes `.numpy()` as torch.ao's
does. A backward pass that would then give one of them a partial gradient is an error.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.pickling import Reduced, pickled_as
from graph_quant.graph import guards

_STAYED_IN_FLOAT = "graph_quant_is_left_over"
_IS_WANTED = "graph_quant_is_wanted"
# For each parameter that stayed in float, the layers whose last call cut its gradient off.
_cut_by = WeakIdKeyDictionary()
# Takes an input and a bias.
Product = Callable[[Tensor, Tensor | None], Tensor]
# Takes the result's gradient and the input's shape, and returns the input's gradient.
PullBack = Callable[[Tensor, torch.Size], Tensor]


class FloatParameters:
    """The parameters that quantizing left in float. It marks them, in copies of the model too."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._parameters = [*map(weakref.ref, parameters)]
        for parameter in self._alive():
            vars(parameter)[_STAYED_IN_FLOAT] = True

    def _alive(self) -> list[nn.Parameter]:
        return [x for reference in self._parameters if (x := reference()) is not None]

    def __reduce__(self) -> Reduced:
        return _float_parameters, (self._alive(),)


_float_parameters = pickled_as("float_parameters")(FloatParameters)


def stayed_in_float(x: Tensor) -> bool:
    return _STAYED_IN_FLOAT in vars(x)


def _leaves(x: Tensor) -> Iterator[Tensor | bool]:
    """Yields the leaves that `x` comes from, or `_is_wanted`'s answer for a part it has seen."""
    if x.grad_fn is None:
        yield x
        return
    waiting: list[Any] = [x.grad_fn]
    seen = set(waiting)
    while waiting:
        step = waiting.pop()
        if hasattr(step, "variable"):
            yield step.variable
        elif _IS_WANTED in step.metadata:
            yield step.metadata[_IS_WANTED]
        else:
            sources = {source for source, _ in step.next_functions if source} - seen
            seen |= sources
            waiting += sources


def _refuse_if_cut(layers: set[int], _gradient: Tensor) -> None:
    if layers:
        raise GraphQuantError(
            "a float parameter of the quantized model would get a partial gradient, as quantized "
            "layers pass one on only for an input or a parameter that was added after quantizing. "
            "Freeze the model with requires_grad_(False); to train its float parameters, make its "
            "input require a gradient, as transformers' enable_input_require_grads() does"
        )


def _note_cut(leaf: Tensor, layer: nn.Module, *, is_cut: bool) -> None:
    if is_cut and leaf not in _cut_by:
        _cut_by[leaf] = set()
        hook = functools.partial(_refuse_if_cut, _cut_by[leaf])
        leaf.register_hook(torch.utils.hooks.unserializable_hook(hook))
    if is_cut:
        _cut_by[leaf].add(id(layer))
    elif leaf in _cut_by:
        _cut_by[leaf].discard(id(layer))


def _is_wanted_leaf(leaf: Tensor | bool) -> bool:
    return leaf if isinstance(leaf, bool) else not stayed_in_float(leaf)


def has_wanted_leaf(x: Tensor) -> bool:
    """Whether `x` comes from a tensor that requires a gradient and did not just stay in float."""
    return any(map(_is_wanted_leaf, _leaves(x)))


def _is_wanted(x: Tensor, layer: nn.Module) -> bool:
    """Whether `x` has a leaf that did not stay in float. If not, its leaves refuse a gradient."""
    leaves = list(_leaves(x))
    is_wanted = any(map(_is_wanted_leaf, leaves))
    if x.grad_fn:
        x.grad_fn.metadata[_IS_WANTED] = is_wanted  # type: ignore[index]
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            _note_cut(leaf, layer, is_cut=not is_wanted)
    return is_wanted


def wants_gradient(x: Tensor, layer: nn.Module) -> bool:
    """Whether the layer that `x` is about to enter must pass a gradient back to it."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return False
    return torch.compiler.is_dynamo_compiling() or _is_wanted(x, layer)


def without_gradients(
    results: tuple[Tensor, ...], inputs: list[Tensor | None], layer: nn.Module
) -> tuple[Tensor, ...]:
    """Makes a backward pass fail at the results of a layer that cannot pass a gradient on."""
    wanted = [x for x in inputs if x is not None and wants_gradient(x, layer)]
    if not wanted:
        return results
    return tuple(guards.without_gradient(result, wanted) for result in results)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, bias: Tensor | None, product: Product, pull_back: PullBack
    ) -> Tensor:
        context.pull_back, context.shape = pull_back, x.shape
        context.dtype = x.dtype
        context.bias_dtype = None if bias is None else bias.dtype
        return product(x, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradient.float()
        rows = gradient.reshape(-1, gradient.shape[-1])
        of_bias = rows.sum(0).to(context.bias_dtype) if context.needs_input_grad[1] else None
        return context.pull_back(gradient, context.shape).to(context.dtype), of_bias, None, None


def with_gradient(
    product: Product, pull_back: PullBack, x: Tensor, bias: Tensor | None, layer: nn.Module
) -> Tensor:
    """Runs the product, with `pull_back` as its backward pass if `x` wants a gradient."""
    if torch.jit.is_tracing() or not wants_gradient(x, layer):
        return product(x, bias)
    result: Tensor = _Product.apply(x, bias, product, pull_back)
    return result
