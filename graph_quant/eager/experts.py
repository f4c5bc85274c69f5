"""The experts of a mixture: their stacked weights, and layers with transformers' interface."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from graph_quant._support.calls import Args, Kwargs
from graph_quant._support.compat import torch_ops
from graph_quant._support.errors import GraphQuantError
from graph_quant.config import Scheme
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.lazy_weight import READ_ONLY, ReadOnly, is_traced
from graph_quant.eager.matrices import Matrix
from graph_quant.ops.experts import reason_to_stay_float
from graph_quant.quant.weight import Form

_FLAGS = ("has_gate", "has_bias", "is_transposed")


class LazyExperts(ReadOnly):
    """The weight of all the experts, or of one, as the model's own code sees it.

    Products run on the kernels. Any other use dequantizes it for that call.
    """

    matrix: Matrix
    expert_count: int
    transposed: bool
    expert: int | None
    _is_param = True

    def __new__(
        cls, matrix: Matrix, count: int, *, transposed: bool, expert: int | None = None
    ) -> "LazyExperts":
        shape = [matrix.out_features // count, matrix.in_features]
        shape = shape[::-1] if transposed else shape
        shape = [count, *shape] if expert is None else shape
        self = torch_ops.make_storageless(cls, shape, matrix.like.dtype)
        self.matrix, self.expert_count = matrix, count
        self.transposed, self.expert = transposed, expert
        return self

    def dense(self) -> Tensor:
        weights = self.matrix.dequantized().unflatten(0, (self.expert_count, -1))
        weights = weights.mT.contiguous() if self.transposed else weights
        return weights if self.expert is None else weights[self.expert]

    def _multiply(self, x: Tensor, experts: Tensor) -> Tensor:
        """Multiplies each row by an expert's weight. `experts` broadcasts to the rows."""
        indices = experts.expand(x.shape[:-1])
        if not x.requires_grad:
            # Llama 4 gives a token to the experts that it has not picked too, as zeros.
            indices = indices.where(x.any(-1), self.expert_count)
        rows, indices = x.reshape(-1, 1, x.shape[-1]), indices.reshape(-1, 1)
        y = self.matrix.of_experts(rows, None, self.expert_count, indices)
        return y.view(*x.shape[:-1], y.shape[-1])

    def _product(self, func: object, x: Tensor) -> Tensor | None:
        if func is functional.linear and self.expert is not None and not self.transposed:
            return self._multiply(x, torch.tensor(self.expert, device="cpu"))
        has_all = self.expert is None and x.dim() == 3 and len(x) == self.expert_count
        if func is torch.bmm and self.transposed and has_all:
            return self._multiply(x, torch.arange(self.expert_count, device="cpu")[:, None])
        return None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        a, b = args if len(args) == 2 and not kwargs else (None, None)
        picks_one = func is Tensor.__getitem__ and type(b) is int
        if picks_one and isinstance(a, cls) and a.expert is None and b in range(a.expert_count):
            return cls(a.matrix, a.expert_count, transposed=a.transposed, expert=cast(int, b))
        if isinstance(b, cls) and isinstance(a, Tensor) and not isinstance(a, ReadOnly):
            product = b._product(func, a)
            if product is not None:
                return product
        return super().__torch_function__(func, types, args, kwargs)


def has_experts_interface(layer: nn.Module) -> bool:
    if not all(isinstance(vars(layer).get(name), bool) for name in _FLAGS):
        return False
    weights = [getattr(layer, name, None) for name in _Experts.weight_names(layer)]
    return all(isinstance(x, Tensor) and x.dim() == 3 for x in weights)


class StackedWeights(QuantizedLayer):
    """A layer each of whose weights has a matrix for every expert."""

    stored: nn.ModuleDict
    expert_count: int

    @classmethod
    def reason_to_stay_float(cls, layer: nn.Module) -> str | None:
        if getattr(layer, "_is_expert_parallel", False):
            return "its experts are spread over several processes"
        axis = 2 if cls.weights_are_transposed else 1
        widths = (getattr(layer, name).shape[axis] for name in cls.weight_names(layer))
        return next(filter(None, map(reason_to_stay_float, widths)), None)

    @classmethod
    def as_matrix(cls, layer: nn.Module, weight: Tensor) -> Tensor:
        return (weight.mT if cls.weights_are_transposed else weight).flatten(0, 1)

    @classmethod
    def form_of(cls, layer: nn.Module, weight: Tensor) -> Form:
        transposed = cls.weights_are_transposed
        count, rows, width = (weight.mT if transposed else weight).shape
        return Form(
            Scheme(), count * rows, width, weight.dtype, transposed=transposed, experts=count
        )

    @classmethod
    def note_layout(cls, module: nn.Module) -> None:
        vars(module)["expert_count"] = cls.count_of(module)

    @classmethod
    def count_of(cls, layer: nn.Module) -> int:
        return len(getattr(layer, cls.weight_names(layer)[0]))

    def adopt(self, matrices: dict[str, Matrix]) -> None:
        self.stored = nn.ModuleDict(matrices).train(self.training)

    def release(self) -> None:
        del self.stored

    def matrices(self) -> dict[str, Matrix]:
        return {name: x for name, x in self.stored.items() if isinstance(x, Matrix)}

    def _is_stored(self, name: str) -> bool:
        return name != "stored" and name in getattr(self, "stored", ())

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        if not self._is_stored(name):
            return super().__getattr__(name)
        matrix = self.matrices()[name]
        weight = LazyExperts(matrix, self.expert_count, transposed=self.weights_are_transposed)
        return weight.dense() if is_traced(matrix.like) else weight

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        if self._is_stored(name):
            raise GraphQuantError(READ_ONLY)
        nn.Module.__setattr__(self, name, value)


class _Experts(StackedWeights):
    @classmethod
    def replaces(cls, kind: type) -> bool:
        """Whether transformers has wrapped the class's `forward` and given it `_apply_gate`."""
        return hasattr(kind, "_apply_gate") and hasattr(vars(kind).get("forward"), "__wrapped__")

    @classmethod
    def weight_names(cls, layer: nn.Module) -> list[str]:
        return ["gate_up_proj" if layer.has_gate else "up_proj", "down_proj"]

    def _product(self, name: str, x: Tensor, indices: Tensor) -> Tensor:
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        return self.matrices()[name].of_experts(x, bias, self.expert_count, indices)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        own: Any = self
        first, second = self.weight_names(self)
        indices = top_k_index.to(torch.int64)
        y = self._product(first, hidden_states.unsqueeze(1), indices)
        y = own._apply_gate(y) if own.has_gate else own.act_fn(y)
        y = self._product(second, y, indices)
        if getattr(self, "has_post_expert_norm", False):
            y = own._apply_post_expert_norm(y.flatten(0, 1), indices.flatten()).view_as(y)
        return (y * top_k_weights.unsqueeze(2)).sum(1).to(hidden_states.dtype)


class QuantizedExperts(_Experts):
    """Experts whose weights are (experts, out_features, in_features)."""


class QuantizedTransposedExperts(_Experts):
    weights_are_transposed = True
