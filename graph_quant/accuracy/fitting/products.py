"""Watches a running model for its products with given weights."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graph_quant._support.tensors import storage_of
from graph_quant.capture.padding import Padding

aten = torch.ops.aten
_LINEARS = {functional.linear, aten.linear.default}
# By each function, the position of its left operand.
_PRODUCTS = {
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__, aten.matmul.default), 0),
    **dict.fromkeys((torch.mm, Tensor.mm, aten.mm.default), 0),
    **dict.fromkeys((torch.addmm, Tensor.addmm, aten.addmm.default), 1),
}


def _are_rows_of(part: Tensor, whole: Tensor) -> bool:
    if (part.dtype, part.shape[1], part.stride()) != (whole.dtype, whole.shape[1], whole.stride()):
        return False
    first, rest = divmod(int(part.storage_offset() - whole.storage_offset()), whole.stride(0) or 1)
    return not rest and 0 <= first <= len(whole) - len(part)


def _attention_products(args: Any, kwargs: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """torch hides the calls inside this function from a mode."""
    attend: Any = functional.multi_head_attention_forward
    given = inspect.signature(attend).bind(*args, **kwargs).arguments
    is_apart, weight = given.get("use_separate_proj_weight"), given["out_proj_weight"]
    # With this projection, its output is the real projection's input.
    plain = {"out_proj_weight": torch.eye(len(weight), dtype=weight.dtype), "out_proj_bias": None}
    pairs = [
        (given[name], given[f"{name[0]}_proj_weight" if is_apart else "in_proj_weight"])
        for name in ("query", "key", "value")
    ]
    for x, its_weight in (*pairs, (attend(**given | plain)[0], weight)):
        yield x.transpose(0, 1) if x.dim() == 3 else x, its_weight


def _products(func: Any, args: Any, kwargs: Any) -> Iterator[tuple[Any, Any]]:
    """Each input, with the weight as (out_features, in_features)."""
    if func in _LINEARS:
        given = dict(zip(("input", "weight"), args, strict=False)) | kwargs
        yield given["input"], given["weight"]
    elif func is functional.multi_head_attention_forward:
        yield from _attention_products(args, kwargs)
    elif func in _PRODUCTS and len(pair := args[_PRODUCTS[func] :]) == 2:
        left, right = pair
        if isinstance(right, Tensor) and right.dim() == 2:
            yield left, right.T


class ProductWatcher(TorchFunctionMode):
    """Calls `see` with the keys of the weights that a product reads, and its real input rows."""

    def __init__(
        self,
        weights: Mapping[Any, Tensor],
        padding: Padding,
        see: Callable[[list[Any], Tensor], None],
    ) -> None:
        super().__init__()
        self._padding, self._see = padding, see
        self._by_storage = defaultdict(list)
        for key, weight in weights.items():
            self._by_storage[storage_of(weight)].append((key, weight))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x, weight in _products(func, args, kwargs or {}):
            if weight.dim() != 2 or x.is_nested or x.shape[-1:] != weight.shape[1:]:
                continue
            candidates = self._by_storage.get(storage_of(weight), ())
            if keys := [key for key, whole in candidates if _are_rows_of(weight, whole)]:
                self._see(keys, self._padding.real_rows(x))
        return func(*args, **kwargs or {})
