"""A tensor that a compiled call has not computed yet. It turns into a plain one when it has."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from graph_quant._support.calls import Args, Function, Kwargs, leaves_of, map_leaves
from graph_quant._support.compat import torch_dispatch, torch_ops
from graph_quant.eager.lazy_weight import ReadOnly
from graph_quant.engine.layouts import Layout

# What `note` gives for a call that must run now. None may be a call's own result.
NOT_NOTED: Any = object()


class Computes(Protocol):
    def run(self, reason: object = None) -> None: ...


class _Thread(threading.local):
    # Takes a function and its arguments, as `Recording.note` does.
    note: Callable[[Function, Args, Kwargs | None], Any] | None = None


thread = _Thread()


def _described(name: str, read: Callable[["Pending"], object]) -> property:
    """Returns a property that is answered without torch, which takes ten times as long."""
    descriptor = getattr(Tensor, name)

    def get(x: "Pending") -> object:
        if x.recording is None or torch_dispatch.function_mode_count():
            return descriptor.__get__(x)
        return read(x)

    return property(get, descriptor.__set__)


class Pending(Tensor):
    # None once it is computed. It then stays a Pending only while native code holds it, and
    # passes every call on to its `value`.
    recording: Computes | None
    number: int
    known: Layout
    value: Tensor

    shape = _described("shape", lambda x: x.known.shape)
    dtype = _described("dtype", lambda x: x.known.dtype)
    layout = _described("layout", lambda x: torch.strided)
    is_nested = _described("is_nested", lambda x: False)
    requires_grad = _described("requires_grad", lambda x: False)

    def as_subclass(self, cls: type) -> Any:
        """Computes the tensor first. Torch does not hand this method to `__torch_function__`."""
        return call_now(Tensor.as_subclass, (self, cls), {})

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if (note := thread.note) is not None:
            result = note(func, args, kwargs)
            if result is not NOT_NOTED:
                return result
        if any(issubclass(kind, ReadOnly) for kind in types):
            # A product with a quantized layer's weight comes back through that layer.
            return NotImplemented
        return call_now(torch_dispatch.unpatched(func), args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch_ops.OpOverload,
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        return dispatch_now(func, args, kwargs or {})


def _noted_directly(name: str) -> Function:
    """Returns a method that notes its call without torch's parsing of the arguments."""
    stock = getattr(Tensor, name)

    def method(*args: object, **kwargs: object) -> object:
        note, function = thread.note, getattr(Tensor, name)
        if note is not None and function is stock and not torch_dispatch.function_mode_count():
            result = note(function, args, kwargs)
            if result is not NOT_NOTED:
                return result
        return function(*args, **kwargs)

    return method


for _name in "__add__ __getitem__ __mul__ contiguous dim reshape size to transpose view".split():
    setattr(Pending, _name, _noted_directly(_name))


def has_gradient(x: Tensor) -> bool:
    """Whether a tensor requires a gradient. A custom autograd function can give a `Pending` one."""
    with torch_dispatch.without_function_modes():
        return bool(Tensor.requires_grad.__get__(x))  # type: ignore[attr-defined]


def settle(x: Pending) -> None:
    """Turns a computed `Pending` into a plain tensor, unless native code or autograd holds it."""
    value = x.value
    with torch_dispatch.without_function_modes(), torch_dispatch.without_dispatch_modes():
        if torch_dispatch.is_held_by_native_code(x) or has_gradient(x) or value.requires_grad:
            return
        torch_dispatch.become(x, value.detach())
    for name in ("recording", "number", "known", "value"):
        delattr(x, name)


def deliver(x: Pending, value: Tensor) -> None:
    x.value, x.recording = value, None
    settle(x)
    if type(x) is Pending:
        # Native code may read its memory next.
        x.data = value


def _compute(arguments: object, reason: object) -> list[Pending]:
    """Computes the pending tensors among the arguments. Returns those that could not be settled."""
    found = [x for x in leaves_of(arguments) if type(x) is Pending]
    for x in found:
        if type(x) is Pending and x.recording is not None:
            x.recording.run(reason)
    return [x for x in found if type(x) is Pending]


def call_now(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Computes the pending arguments, and then calls the function."""
    unsettled = _compute((args, kwargs), function)
    if not any(map(has_gradient, unsettled)):
        if unsettled:
            args, kwargs = map_leaves(_value_of, (args, kwargs))
        if not _hides_one(args, kwargs):
            return function(*args, **kwargs)
    # The ops then reach `dispatch_now`, below autograd.
    with torch_dispatch.without_subclass_functions():
        return function(*args, **kwargs)


def _hides_one(args: Args, kwargs: Kwargs) -> bool:
    """Whether a pending tensor lies where only torch would find it, as in a named tuple."""
    containers = (x for x in (*args, *kwargs.values()) if isinstance(x, tuple))
    return any(type(item) is Pending for container in containers for item in container)


def dispatch_now(op: torch_ops.OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Computes the pending arguments of an op that native code has called, and runs the op."""
    _compute((args, kwargs), op)
    given, named = map_leaves(_value_of, (args, kwargs))
    result = op(*given, **named)
    return args[0] if given and result is given[0] else result


def _value_of(x: object) -> object:
    return x.value if type(x) is Pending else x
