"""Tensors' memory: who shares it, how it is laid out, and when the system gets it back."""

import contextlib
import ctypes
import gc
import threading
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from graph_quant_runtime.heap import trim_heap
from graph_quant_runtime.locks import Lock, around_fork

_WEIGHTS_TO_A_RELEASE = 10_000_000


def identity(tensor: Tensor) -> Hashable:
    """Returns a key that is equal for tied tensors, and for equal views of one tensor."""
    is_plain = tensor.layout == torch.strided and type(tensor.detach()) is Tensor
    if not is_plain or tensor.is_meta or tensor.numel() == 0:
        return (id(tensor),)
    return tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()


def storage_of(tensor: Tensor) -> int:
    """Returns a key that is equal for all the views of one tensor."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def is_mapped(tensor: Tensor) -> bool:
    """Whether the tensor's memory is not torch's own, as for a mapped file."""
    return not tensor.untyped_storage().resizable()


def order_of(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """Returns the axes from outermost in memory to innermost, in their own order if it fits."""
    real = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    by_stride = sorted(real, key=lambda axis: -strides[axis])
    if by_stride == real:
        return list(range(len(shape)))
    return sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] > 1))


def axis_order(tensor: Tensor) -> list[int]:
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return order_of(tensor.shape, tensor.stride()) if is_strided else list(range(tensor.dim()))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Returns a dense copy whose axes lie in memory in that order."""
    dense = tensor.permute([*order]).clone(memory_format=torch.contiguous_format)
    return dense.permute(inverse(order)) if list(order) != sorted(order) else dense


def is_dense(tensor: Tensor, order: Sequence[int] | None = None) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    return tensor.permute(axis_order(tensor) if order is None else [*order]).is_contiguous()


def span_of(x: Tensor) -> range:
    """Returns the addresses from the tensor's first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return range(x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size())


def memory_of(x: Tensor) -> memoryview:
    """Returns a tensor's bytes, valid while it lives. `numpy()` would forbid resizing it."""
    span = span_of(x)
    return memoryview((ctypes.c_char * len(span)).from_address(span.start))


def overlap(a: Tensor, b: Tensor) -> bool:
    """Whether the two tensors' spans of memory meet."""
    if not (a.numel() and b.numel()):
        return False
    first, second = span_of(a), span_of(b)
    return first.start < second.stop and second.start < first.stop


class HeapTrimmer:
    """A count of weights processed, which now and then returns freed memory to the system.

    glibc holds on to the gaps that temporary tensors leave between the lasting ones.
    """

    def __init__(self) -> None:
        self._weights = 0

    def after(self, weights: int) -> None:
        self._weights += weights
        if self._weights >= _WEIGHTS_TO_A_RELEASE:
            trim_heap()
            self._weights = 0


class _Pauses:
    """The blocks, on any thread, for which the garbage collector is off."""

    def __init__(self) -> None:
        self._lock = Lock()
        # By a token for each block, its thread.
        self._threads: dict[object, int] = {}
        self._was_enabled = False

    def begin(self, token: object) -> None:
        with self._lock:
            if not self._threads:
                self._was_enabled = gc.isenabled()
            self._threads[token] = threading.get_ident()
            gc.disable()

    def end(self, token: object) -> None:
        with self._lock:
            if token in self._threads and len(self._threads) == 1 and self._was_enabled:
                gc.enable()
            self._threads.pop(token, None)

    def end_those_of_other_threads(self) -> None:
        for token, thread in [*self._threads.items()]:
            if thread != threading.get_ident():
                self.end(token)


_pauses = _Pauses()
around_fork(after_in_child=_pauses.end_those_of_other_threads)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the garbage collector off for short work that makes many objects.

    They would set off a full collection, which takes half a second once transformers is imported.
    Reference counts still free all but cycles.
    """
    token = object()
    try:
        _pauses.begin(token)
        yield
    finally:
        _pauses.end(token)
