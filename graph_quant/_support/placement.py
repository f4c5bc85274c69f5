"""Refuses, before anything has changed, a move or a cast that a quantized module cannot follow."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.pickling import Reduced, pickled_as

Change = Callable[[Tensor], Tensor]


def check_device(change: Change) -> None:
    device = change(torch.empty(0, device="cpu")).device
    if device.type != "cpu":
        raise GraphQuantError(
            f"a quantized model runs on the CPU, and cannot move to '{device}'; "
            'pass device="cpu" to whatever moves it'
        )


def without_casts(change: Change, dtype: torch.dtype) -> Change:
    """Refuses a change that casts from `dtype`, and returns one that keeps every dtype.

    This is for a module whose dtypes are written into its code.
    """
    check_device(change)
    if (wanted := change(torch.empty(0, dtype=dtype, device="cpu")).dtype) != dtype:
        raise GraphQuantError(
            f"this module was quantized in {dtype}, and cannot be cast to {wanted}; "
            "cast the float model and quantize that"
        )

    def guarded(x: Tensor) -> Tensor:
        changed = change(x)
        # A memory format would reorder packed codes, and each call would copy them back.
        keeps_order = x.is_floating_point() or changed.stride() == x.stride()
        return changed if changed.dtype == x.dtype and keeps_order else x

    return guarded


class Owner:
    """A weak reference that follows its module through copies."""

    def __init__(self, module: nn.Module) -> None:
        self.get: Callable[[], Any] = weakref.ref(module)

    def __reduce__(self) -> Reduced:
        return _owner, (self.get(),)


_owner = pickled_as("owner")(Owner)


@pickled_as("guarded_apply")
def guarded_apply(
    owner: Owner, dtype: torch.dtype | None, change: Change, *args: object, **kwargs: object
) -> nn.Module:
    check_device(change)
    module = owner.get()
    change = without_casts(change, dtype) if dtype else change
    return type(module)._apply(module, change, *args, **kwargs)


def guard_placement(module: nn.Module, fixed_dtype: torch.dtype | None = None) -> None:
    vars(module)["_apply"] = functools.partial(guarded_apply, Owner(module), fixed_dtype)
