"""The experts of a mixture, for any module that has transformers' interface for them."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from graph_quant._support.compat import torch_ops
from graph_quant._support.errors import GraphQuantError
from graph_quant.config import Scheme
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.lazy_weight import READ_ONLY, ReadOnly
from graph_quant.eager.matrices import Matrix
from graph_quant.ops.experts import reason_to_stay_float
from graph_quant.quant.weight import Form

_FLAGS = ("has_gate", "has_bias", "is_transposed")
_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


class LazyExperts(ReadOnly):
    """The experts' weight as the model's own code sees it. Each use dequantizes it."""

    matrix: Matrix
    transposed: bool
    _is_param = True

    def __new__(cls, matrix: Matrix, *, transposed: bool) -> "LazyExperts":
        form = matrix.quantized_weight(transposed=transposed).form
        self = torch_ops.make_storageless(cls, form.source_shape, form.dtype)
        self.matrix, self.transposed = matrix, transposed
        return self

    def dense(self) -> Tensor:
        weight = self.matrix.quantized_weight(transposed=self.transposed)
        return weight.as_source(weight.form.source_shape).to(weight.form.dtype).contiguous()


def has_experts_interface(layer: nn.Module) -> bool:
    if not all(isinstance(vars(layer).get(name), bool) for name in _FLAGS):
        return False
    weights = [getattr(layer, name, None) for name in _Experts.weight_names(layer)]
    return all(isinstance(x, Tensor) and x.dim() == 3 for x in weights)


class _Experts(QuantizedLayer):
    stored: nn.ModuleDict
    expert_count: int

    @classmethod
    def replaces(cls, kind: type) -> bool:
        """Whether transformers has wrapped the class's `forward` and given it `_apply_gate`."""
        return hasattr(kind, "_apply_gate") and hasattr(vars(kind).get("forward"), "__wrapped__")

    @classmethod
    def weight_names(cls, layer: nn.Module) -> list[str]:
        return ["gate_up_proj" if layer.has_gate else "up_proj", "down_proj"]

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
        vars(module)["expert_count"] = len(cast(Tensor, module.down_proj))

    def adopt(self, matrices: dict[str, Matrix]) -> None:
        self.stored = nn.ModuleDict(matrices).train(self.training)

    def release(self) -> None:
        del self.stored

    def matrices(self) -> dict[str, Matrix]:
        return {name: x for name, x in self.stored.items() if isinstance(x, Matrix)}

    def __getattr__(self, name: str) -> Tensor | nn.Module:
        if name in _WEIGHTS and name in self.stored:
            return LazyExperts(self.matrices()[name], transposed=self.weights_are_transposed)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        if name in _WEIGHTS:
            raise GraphQuantError(READ_ONLY)
        super().__setattr__(name, value)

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
