"""Argument checks that several reference ops share. They word errors as the kernels do."""

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, require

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


def check_in_features(x: Tensor, in_features: int) -> None:
    if x.dim() == 0 or not in_features or x.shape[-1] != in_features:
        raise GraphQuantError(
            f"the input has shape {list(x.shape)}, "
            f"but the layer takes a last dimension (in_features) of {in_features}"
        )


def check_qparams_dtypes(scale: Tensor, zero_point: Tensor) -> None:
    check_float(scale.dtype, "scale")
    dtype = zero_point.dtype
    is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    require(is_integer, f"zero_point must have an integer dtype, not {dtype}")


def check_zero_points(zero_point: Tensor, low: int, high: int) -> None:
    wide = zero_point.long()
    require(
        bool(((wide >= low) & (wide <= high)).all()), f"zero_point must lie within [{low}, {high}]"
    )
