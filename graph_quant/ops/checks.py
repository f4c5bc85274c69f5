"""Argument checks that several reference ops share. They word errors as the kernels do."""

import torch
from torch import Tensor

from graph_quant._support.errors import require

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_float(dtype: torch.dtype | None, name: str) -> None:
    require(
        dtype is None or dtype in FLOAT_DTYPES,
        f"{name} must have a floating-point dtype, not {dtype}",
    )


def check_vector(tensor: Tensor | None, length: int, name: str) -> None:
    if tensor is not None:
        check_float(tensor.dtype, name)
        require(
            tensor.shape == (length,),
            f"{name} must have shape [{length}], not {list(tensor.shape)}",
        )


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def check_qparams_dtypes(scale: Tensor, zero_point: Tensor) -> None:
    check_float(scale.dtype, "scale")
    require(
        is_integer(zero_point.dtype),
        f"zero_point must have an integer dtype, not {zero_point.dtype}",
    )


def check_zero_points(zero_point: Tensor, low: int, high: int) -> None:
    wide = zero_point.long()
    require(
        bool(((wide >= low) & (wide <= high)).all()), f"zero_point must lie within [{low}, {high}]"
    )
