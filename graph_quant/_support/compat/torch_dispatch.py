"""Tensors without memory, and this thread's stacks of modes."""

import contextlib
import functools
import sys
import traceback
import types
from typing import Any, TypeVar

import torch
from torch import Tensor

from graph_quant._support.calls import Function

Subclass = TypeVar("Subclass", bound=Tensor)

dispatch_mode_count = torch._C._len_torch_dispatch_stack
function_mode_count = torch._C._len_torch_function_stack
is_autocast_enabled = torch._C._is_any_autocast_enabled
shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
PASS_FUNCTIONS_ON = torch._C._disabled_torch_function_impl

# These are written in C, so an interrupt cannot leave one half entered.
without_dispatch_modes = torch._C._DisableTorchDispatch
without_function_modes = torch._C.DisableTorchFunction
without_autocast = torch._C._DisableAutocast
inference_mode = torch._C._InferenceMode

_new_wrapper = Tensor._make_wrapper_subclass
_refuse_pointer = torch._C._set_throw_on_mutable_data_ptr


def without_memory(
    cls: type[Subclass],
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    tells_of_readers: bool = True,
) -> Subclass:
    """Native code that asks for its address gets an error. But most such code first asks for its
    device. With `tells_of_readers`, that goes to `__torch_dispatch__`, which can give it memory."""
    tensor = _new_wrapper(cls, shape, strides, 0, None, dtype, dispatch_device=tells_of_readers)
    _refuse_pointer(tensor)
    return tensor


def is_pointer_refusal(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "Cannot access data pointer" in str(error)


def is_held_by_native_code(x: Tensor) -> bool:
    return bool(x._use_count() > 1)  # type: ignore[attr-defined]


def become(x: Tensor, other: Tensor) -> None:
    """`x` turns into that plain tensor, and `other` is spoilt. Native code must hold neither."""
    torch._C._swap_tensor_impl(x, other)
    x.__class__ = Tensor


def push_dispatch_mode(mode: object) -> None:
    """Entering the mode would also set flags for the whole process."""
    torch._C._push_on_torch_dispatch_stack(mode)  # type: ignore[arg-type]


def pop_dispatch_mode(mode: object) -> bool:
    """False if it is not the innermost one."""
    count = dispatch_mode_count()
    is_innermost = count > 0 and torch._C._get_dispatch_stack_at(count - 1) is mode
    if is_innermost:
        torch._C._pop_torch_dispatch_stack(None)
    return is_innermost


def push_function_mode(mode: object) -> None:
    torch._C._push_on_torch_function_stack(mode)


def pop_function_mode(mode: object) -> None:
    count = function_mode_count()
    if count and torch._C._get_function_stack_at(count - 1) is mode:
        torch._C._pop_torch_function_stack()


def is_transformed() -> bool:
    """Whether this thread runs under `torch.jit.trace`, `vmap` or the like."""
    return bool(torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active())


def has_watcher() -> bool:
    """Whether a tracer, a transform or a mode follows this thread's ops. A default device is set
    by a mode too, but that one changes only the factories."""
    modes = map(torch._C._get_function_stack_at, range(function_mode_count()))
    has_mode = any(type(mode).__name__ != "DeviceContext" for mode in modes)
    return has_mode or dispatch_mode_count() > 0 or is_transformed()


class ThreadState:
    """An interrupt can strike inside the code that would restore one of these."""

    def __init__(self) -> None:
        self._has_gradients = torch.is_grad_enabled()
        self._is_threaded = torch._C._is_multithreading_enabled()
        self._counts = dispatch_mode_count(), function_mode_count()
        self._tracer = sys.gettrace()

    def restore(self, error: BaseException) -> None:
        # A context that was left half entered would put its mode back once the error is dropped.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals is vars(contextlib):
                with contextlib.suppress(RuntimeError):
                    frame.clear()
        sys.settrace(self._tracer)
        while dispatch_mode_count() > self._counts[0]:
            torch._C._pop_torch_dispatch_stack(None)
        while function_mode_count() > self._counts[1]:
            torch._C._pop_torch_function_stack()
        torch._C._set_multithreading_enabled(self._is_threaded)
        torch._C._set_grad_enabled(self._has_gradients)


class InferenceBlocks:
    """Tells whether the thread has entered a block of `torch.inference_mode` since `mark`.

    Every such block sets the flag for a threaded backward pass, which no CPU op reads, to the
    opposite of its own mode. So the mark is to give both flags the same value.
    """

    def __init__(self) -> None:
        self._was_threaded = torch._C._is_multithreading_enabled()

    def mark(self) -> None:
        torch._C._set_multithreading_enabled(torch.is_inference_mode_enabled())

    def is_inside_one(self) -> bool:
        return bool(torch._C._is_multithreading_enabled() != torch.is_inference_mode_enabled())

    def unmark(self) -> None:
        torch._C._set_multithreading_enabled(self._was_threaded)


_NATIVE_CALLABLES = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.MethodWrapperType,
    types.WrapperDescriptorType,
    torch._ops.OpOverload,
    torch._ops.OpOverloadPacket,
)


def _is_torchs_scope(scope: dict[str, Any]) -> bool:
    return str(scope.get("__name__")).partition(".")[0] == "torch"


def is_torchs_own(function: object) -> bool:
    if isinstance(function, types.FunctionType):
        return _is_torchs_scope(function.__globals__)
    return type(function) in _NATIVE_CALLABLES or isinstance(function, torch._ops.OpOverload)


def unpatched(function: Function) -> Function:
    """For a `__torch_function__`: the function that was really called.

    Torch looks it up by name, and so finds a user's patch. That patch is running already, and a
    second call would apply it twice.
    """
    if is_torchs_own(function):
        return function
    frame: Any = sys._getframe(1)
    while frame.f_globals["__name__"].startswith("graph_quant."):
        frame = frame.f_back
    if frame.f_code is torch.overrides.handle_torch_function.__code__:
        caller = frame.f_back
        if _is_torchs_scope(caller.f_globals) and not caller.f_code.co_freevars:
            return types.FunctionType(caller.f_code, caller.f_globals)
    for name, member in vars(Tensor).items():
        if member is function:
            return getattr(torch._C.TensorBase, name, function)
    return function


@functools.cache
def size_arguments(op: torch._ops.OpOverload) -> frozenset[str]:
    """The names of those that a schema declares as `SymInt`, or as a list of them."""
    declared = str(op._schema).partition("(")[2].rpartition(") ->")[0].split(", ")
    return frozenset(x.split()[1].partition("=")[0] for x in declared if x.startswith("SymInt"))


def out_of_place(op: torch._ops.OpOverload) -> torch._ops.OpOverload | None:
    """`add` for `add_`. None if there is no such op."""
    name = op._schema.name.partition("::")[2]
    with contextlib.suppress(AttributeError):
        return getattr(getattr(torch.ops.aten, name.removesuffix("_")), op._overloadname)
    return None
