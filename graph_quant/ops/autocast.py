"""Under CPU autocast, the ops return the dtype that the float ops they replace would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graph_quant._support.compat import torch_ops


def _cast_result(op: torch_ops.OpOverload, *arguments: Any) -> Tensor:
    names = [argument.name for argument in torch_ops.schema(op).arguments]
    residual = dict(zip(names, arguments, strict=True)).get("residual")
    dtype = torch.get_autocast_dtype("cpu")
    if residual is not None:
        dtype = torch.promote_types(dtype, residual.dtype)
        if names[0] == "x":
            arguments = (
                arguments[0].to(torch.promote_types(dtype, arguments[0].dtype)),
                *arguments[1:],
            )
    with torch.autocast("cpu", enabled=False):
        result: Tensor = op(*arguments)
    # Autocast leaves doubles alone.
    return result if result.dtype == torch.float64 else result.to(dtype)


AUTOCAST_KERNELS: dict[str, Callable[..., Any]] = dict.fromkeys(
    (
        "linear",
        "dynamic_linear",
        "static_linear",
        "convolution",
        "dynamic_convolution",
        "float_convolution",
        "attention",
    ),
    _cast_result,
)
