"""`forbid_gradient`, which makes a backward pass fail where it would give a partial gradient."""

from typing import NoReturn

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from graph_quant._support.errors import GraphQuantError
from graph_quant.ops.spec import OpSpec

_NO_GRADIENT = (
    "no gradient can pass a quantized graph, a saved model or a quantized recurrent layer, so "
    "this one would be wrong. Detach that input; or use quantize_dynamic, whose linears and "
    "convolutions pass gradients on"
)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: FunctionCtx, result: Tensor, *inputs: Tensor) -> Tensor:
        # A view would refuse the caller's writes in place.
        return result.clone()

    @staticmethod
    def backward(context: FunctionCtx, gradient: Tensor) -> NoReturn:
        raise GraphQuantError(_NO_GRADIENT)


def forbid_gradient(result: Tensor, inputs: list[Tensor]) -> Tensor:
    """Returns `result`, with an error in place of its gradient towards any of the inputs."""
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
        return result
    guarded: Tensor = _WithoutGradient.apply(result, *inputs)
    return guarded


class ForbidGradient(OpSpec, op="forbid_gradient"):
    """The form of `forbid_gradient` that exported and scripted graphs call."""

    result: Tensor
    inputs: list[Tensor]

    @classmethod
    def register(cls) -> None:
        cls.implement("CompositeImplicitAutograd", lambda call: forbid_gradient(**vars(call)))
