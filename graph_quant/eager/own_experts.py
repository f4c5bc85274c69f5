"""Experts that a transformers model multiplies in a way of its own, as Llama 4 and JetMoE do.

Such a module keeps its `forward`, whose products reach the kernels through `LazyExperts`.
"""

import contextlib
import copy
import inspect
import weakref

import torch
from torch import Tensor, nn

from graph_quant._support.compat import torch_modules
from graph_quant.eager.experts import LazyExperts, StackedWeights
from graph_quant.eager.own_linear import TrialMatrix


class QuantizedOwnExperts(StackedWeights):
    """The base that such a module gains if its weights are (experts, out_features, in_features)."""

    @classmethod
    def replaces(cls, kind: type) -> bool:
        """No class as a whole is replaced, since `own_experts_class` tries each module."""
        return False

    @classmethod
    def weight_names(cls, layer: nn.Module) -> list[str]:
        return [*(layer.matrices() if isinstance(layer, cls) else _stacks_of(layer))]


class QuantizedOwnTransposedExperts(QuantizedOwnExperts):
    weights_are_transposed = True


def _stacks_of(layer: nn.Module) -> dict[str, Tensor]:
    parameters = torch_modules.own_parameters(layer).items()
    return {name: x for name, x in parameters if type(x) is nn.Parameter and x.dim() == 3}


def _only_multiplies(layer: nn.Module, count: int, *, transposed: bool) -> bool:
    """Calls a copy with a row for each expert, and returns whether it only made products."""
    matrices = {}
    for name, weight in _stacks_of(layer).items():
        _, rows, width = (weight.mT if transposed else weight).shape
        matrices[name] = TrialMatrix((count * rows, width), weight.dtype, most_products=count)
    trial, first = copy.copy(layer), next(iter(matrices.values()))
    vars(trial).update(
        {k: LazyExperts(x, count, transposed=transposed) for k, x in matrices.items()}
    )
    with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
        # A second argument says how many rows each expert has.
        _, _, *others = inspect.signature(type(layer).forward).parameters
        x = first.like.new_zeros(count, first.in_features)
        type(layer).forward(trial, x, *([1] * count for _ in others))
    return all(x.was_only_multiplied for x in matrices.values())


_verdicts: weakref.WeakKeyDictionary[nn.Module, type[QuantizedOwnExperts] | None]
_verdicts = weakref.WeakKeyDictionary()


def own_experts_class(layer: nn.Module) -> type[QuantizedOwnExperts] | None:
    """Returns the quantized class for a module with such experts, or None if it has none."""
    counts = {len(x) for x in _stacks_of(layer).values()}
    is_of_the_library = type(layer).forward.__module__.startswith("transformers")
    if len(counts) != 1 or min(counts) < 2 or not is_of_the_library:
        return None
    if layer not in _verdicts:
        fitting = (
            kind
            for kind in (QuantizedOwnExperts, QuantizedOwnTransposedExperts)
            if _only_multiplies(layer, min(counts), transposed=kind.weights_are_transposed)
        )
        has_other_layers = any(any(True for _ in x.parameters()) for x in layer.children())
        _verdicts[layer] = None if has_other_layers else next(fitting, None)
    return _verdicts[layer]
