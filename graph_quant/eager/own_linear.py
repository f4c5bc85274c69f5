"""A module of the user's own that multiplies by its one matrix, as a graph convolution does.

It keeps its own `forward`, whose products reach the kernels through a `LazyWeight`.
"""

import contextlib
import inspect
import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from graph_quant._support.compat import torch_modules
from graph_quant._support.copying import copy_model
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.lazy_weight import LazyWeight, weight_of
from graph_quant.eager.matrices import Matrix

# Their layers that multiply have quantized classes of their own.
_LIBRARIES = ("graph_quant", "peft", "torch", "transformers")
_WEIGHT_NAME = "graph_quant_weight_name"
_TRIAL_ROWS, _MOST_TRIAL_PRODUCTS = 2, 8


def _matrix_names(layer: nn.Module) -> list[str]:
    parameters = torch_modules.own_parameters(layer).items()
    return [name for name, x in parameters if type(x) is nn.Parameter and x.dim() > 1]


def _weight(layer: "QuantizedOwnLinear") -> Tensor:
    if torch.jit.is_scripting():
        return layer.graph_quant_matrix.dequantized()
    else:
        return weight_of(layer.graph_quant_matrix)


def _transposed_weight(layer: "QuantizedOwnLinear") -> Tensor:
    if torch.jit.is_scripting():
        return layer.graph_quant_matrix.dequantized().t()
    else:
        return weight_of(layer.graph_quant_matrix, transposed=True)


class QuantizedOwnLinear(QuantizedLayer):
    """The base that such a module gains, if its matrix is (out_features, in_features)."""

    if TYPE_CHECKING:
        # Under a name that the user's class will not have. TorchScript finds its type itself.
        graph_quant_matrix: Matrix

    @classmethod
    def replaces(cls, kind: type) -> bool:
        """No class as a whole is replaced, since `own_linear_class` tries each module."""
        return False

    @classmethod
    def weight_names(cls, layer: nn.Module) -> list[str]:
        return [vars(layer)[_WEIGHT_NAME]] if isinstance(layer, cls) else _matrix_names(layer)

    def _show_weight(self) -> None:
        """Gives the class a property for the weight. Unlike `__getattr__`, it can be scripted."""
        getter = _transposed_weight if self.weights_are_transposed else _weight
        setattr(type(self), vars(self)[_WEIGHT_NAME], property(getter))

    def adopt(self, matrices: dict[str, Matrix]) -> None:
        ((vars(self)[_WEIGHT_NAME], self.graph_quant_matrix),) = matrices.items()
        self._show_weight()

    def release(self) -> None:
        del self.graph_quant_matrix, vars(self)[_WEIGHT_NAME]

    def matrices(self) -> dict[str, Matrix]:
        return {vars(self)[_WEIGHT_NAME]: self.graph_quant_matrix}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._show_weight()


class QuantizedOwnTransposedLinear(QuantizedOwnLinear):
    weights_are_transposed = True


class TrialMatrix(Matrix):
    """A matrix without values, which notes how it is used."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, most_products: int) -> None:
        super().__init__(shape, dtype)
        self.product_count, self.most_products, self.has_other_use = 0, most_products, False

    @property
    def was_only_multiplied(self) -> bool:
        return self.product_count > 0 and not self.has_other_use

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        self.product_count += 1
        if self.product_count > self.most_products:
            raise RuntimeError("a loop might not end on zeros")
        return x.new_zeros(*x.shape[:-1], self.out_features)

    def of_experts(self, x: Tensor, bias: Tensor | None, count: int, indices: Tensor) -> Tensor:
        return self.linear(x, bias)[..., : self.out_features // count].contiguous()

    def dense(self) -> Tensor:
        self.has_other_use = True
        raise RuntimeError("the trial has no values")

    def lookup(self, indices: Tensor) -> Tensor:
        return self.dense()


def _only_multiplies(layer: nn.Module, name: str, *, transposed: bool) -> bool:
    """Calls a copy of the layer, and returns whether all its uses of the weight are products."""
    weight = getattr(layer, name)
    shape = weight.shape[::-1] if transposed else weight.shape
    matrix = TrialMatrix(shape, weight.dtype, _MOST_TRIAL_PRODUCTS)
    like = {"dtype": weight.dtype, "device": weight.device}
    # A second argument is often a graph's adjacency.
    with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
        trial = copy_model(layer, share_parameters=False)
        torch_modules.own_parameters(trial)[name] = LazyWeight(matrix, transposed=transposed)  # type: ignore[assignment]
        _, _, *others = inspect.signature(type(layer).forward).parameters.values()
        needed = [x for x in others if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD]
        x = torch.zeros(_TRIAL_ROWS, matrix.in_features, **like)
        type(layer).forward(trial, x, *(torch.eye(_TRIAL_ROWS, **like) for _ in needed))
    return matrix.was_only_multiplied


_verdicts: weakref.WeakKeyDictionary[nn.Module, type[QuantizedOwnLinear] | None]
_verdicts = weakref.WeakKeyDictionary()


def own_linear_class(layer: nn.Module) -> type[QuantizedOwnLinear] | None:
    """Returns the quantized class for a module of the user's own, or None if it has none."""
    names = _matrix_names(layer)
    if len(names) != 1 or type(layer).forward.__module__.partition(".")[0] in _LIBRARIES:
        return None
    shape = getattr(layer, names[0]).shape
    has_other_layers = any(any(True for _ in x.parameters()) for x in layer.children())
    if len(shape) != 2 or min(shape) < 2 or has_other_layers:
        return None
    if layer not in _verdicts:
        kinds = (QuantizedOwnLinear, QuantizedOwnTransposedLinear)
        fitting = (
            kind
            for kind in kinds
            if _only_multiplies(layer, names[0], transposed=kind.weights_are_transposed)
        )
        _verdicts[layer] = next(fitting, None)
    return _verdicts[layer]
