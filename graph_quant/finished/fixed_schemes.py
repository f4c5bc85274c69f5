"""Protects a module whose code is fixed from states and casts that do not fit that code."""

from torch import Tensor, nn

from graph_quant._support.compat import torch_modules
from graph_quant._support.placement import guard_placement
from graph_quant.quant.state import refusal
from graph_quant.record import summary


def check_dtypes(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, own in module.state_dict().items():
        given = state.get(prefix + name, own)
        if not own.is_floating_point() and (given.dtype, given.shape) != (own.dtype, own.shape):
            why = "it has another scheme, which a module of this kind cannot adopt"
            raise refusal(prefix + name, f"{why}; load it into a result of quantize")


def fix_schemes(module: nn.Module) -> None:
    """For lowered modules and graphs of format 1, whose tensors torch would cast to anything."""
    torch_modules.add_load_hook(module, check_dtypes)
    guard_placement(module, summary(module).dtype)
