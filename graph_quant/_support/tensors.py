"""Telling tensors apart by their memory."""

from typing import Any

import torch
from torch import Tensor


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tied tensors, and for equal views of one tensor."""
    is_plain = tensor.layout == torch.strided and type(tensor.detach()) is Tensor
    if not is_plain or tensor.is_meta or tensor.numel() == 0:
        return (id(tensor),)
    return tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()


def storage_of(tensor: Tensor) -> int:
    """Equal for all the views of one tensor."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)
