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
            x, *rest = arguments
            arguments = (x.to(torch.promote_types(dtype, x.dtype)), *rest)
    with torch.autocast("cpu", enabled=False):
        result: Tensor = op(*arguments)
    # Autocast leaves doubles alone.
    return result if result.dtype == torch.float64 else result.to(dtype)


AUTOCAST_KERNELS: dict[str, Callable[..., Tensor]] = dict.fromkeys(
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
