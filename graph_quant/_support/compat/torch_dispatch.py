"""Tensors without memory, and this thread's stacks of modes."""

import contextlib
import sys
import traceback
import types
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from graph_quant._support.calls import Function
from graph_quant._support.compat.versions import PrivateNames

Subclass = TypeVar("Subclass", bound=Tensor)
if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
else:
    OpOverload, OpOverloadPacket = type(torch.ops.aten.abs.default), type(torch.ops.aten.abs)

_NATIVE_CALLABLES = (
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.MethodWrapperType,
    types.WrapperDescriptorType,
    OpOverload,
    OpOverloadPacket,
)

# The names that tell whether something follows this thread's ops.
_watching = PrivateNames("fusing")
dispatch_mode_count = _watching.bind("torch._C:_len_torch_dispatch_stack")
function_mode_count = _watching.bind("torch._C:_len_torch_function_stack")
_tracing_state = _watching.bind("torch._C:_get_tracing_state")
_has_transforms = _watching.bind("torch._C:_are_functorch_transforms_active")

recording = PrivateNames("compiling")
is_autocast_enabled = recording.bind("torch._C:_is_any_autocast_enabled")
shares_memory = recording.bind("torch._C:_is_alias_of")
PASS_FUNCTIONS_ON = recording.bind("torch._C:_disabled_torch_function_impl")
# These are written in C, so an interrupt cannot leave one half entered.
without_dispatch_modes = recording.bind("torch._C:_DisableTorchDispatch")
without_function_modes = recording.bind("torch._C:DisableTorchFunction")
without_subclass_functions = recording.bind("torch._C:DisableTorchFunctionSubclass")
without_autocast = recording.bind("torch._C:_DisableAutocast")
inference_mode = recording.bind("torch._C:_InferenceMode")
# A dispatch mode then sees `linear` and the like, and not what they are made of.
with_whole_ops = recording.bind("torch._C:_AutoDispatchBelowAutograd")
new_wrapper = recording.bind("torch:Tensor._make_wrapper_subclass")
_use_count = recording.bind("torch:Tensor._use_count")
_refuse_pointer = recording.bind("torch._C:_set_throw_on_mutable_data_ptr")
_swap_contents = recording.bind("torch._C:_swap_tensor_impl")
# Entering a mode instead would also set flags for the whole process.
push_dispatch_mode = recording.bind("torch._C:_push_on_torch_dispatch_stack")
_pop_dispatch_mode = recording.bind("torch._C:_pop_torch_dispatch_stack")
_dispatch_mode_at = recording.bind("torch._C:_get_dispatch_stack_at")
push_function_mode = recording.bind("torch._C:_push_on_torch_function_stack")
_pop_function_mode = recording.bind("torch._C:_pop_torch_function_stack")
_function_mode_at = recording.bind("torch._C:_get_function_stack_at")
_set_grad_enabled = recording.bind("torch._C:_set_grad_enabled")

_modes = PrivateNames("watching a model's ops")
TorchDispatchMode = _modes.bind("torch.utils._python_dispatch:TorchDispatchMode")


def has_dispatch_modes() -> bool:
    return _modes.problem is None


def reason_not_to_compile() -> str | None:
    return _watching.problem or recording.problem or _modes.problem


def without_memory(
    cls: type[Subclass],
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    *,
    tells_of_readers: bool = True,
) -> Subclass:
    """Returns a tensor with no memory, whose address native code is refused.

    Most such code first asks for its device. With `tells_of_readers`, that goes to
    `__torch_dispatch__`, which can give it memory.
    """
    tensor: Subclass = new_wrapper(
        cls, shape, strides, 0, None, dtype, dispatch_device=tells_of_readers
    )
    _refuse_pointer(tensor)
    return tensor


def needs_real_tensors(error: BaseException) -> bool:
    """Whether native code has failed on a tensor without memory: on its address, or its class."""
    signs = ("Cannot access data pointer", "already associated to a python object")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def is_held_by_native_code(x: Tensor) -> bool:
    return bool(_use_count(x) > 1)


def become(x: Tensor, other: Tensor) -> None:
    """Turns `x` into that plain tensor, and spoils `other`. Native code must hold neither."""
    _swap_contents(x, other)
    x.__class__ = Tensor


def pop_dispatch_mode(mode: object) -> bool:
    """Pops the mode if it is the innermost one, and returns whether it was."""
    count = dispatch_mode_count()
    is_innermost = count > 0 and _dispatch_mode_at(count - 1) is mode
    if is_innermost:
        _pop_dispatch_mode(None)
    return is_innermost


def pop_function_mode(mode: object) -> None:
    count = function_mode_count()
    if count and _function_mode_at(count - 1) is mode:
        _pop_function_mode()


def is_transformed() -> bool:
    """Whether this thread runs under `torch.jit.trace`, `vmap` or the like."""
    return bool(_tracing_state() or _has_transforms())


def is_watched() -> bool:
    """Whether something may trace the ops that this thread runs, or have a mode over them."""
    if torch.compiler.is_dynamo_compiling() or _watching.problem:
        return True
    return bool(dispatch_mode_count() or function_mode_count() or is_transformed())


def has_watcher() -> bool:
    """Whether a tracer, a transform or a mode follows this thread's ops.

    The mode that sets a default device does not count, as it changes only the factories.
    """
    modes = map(_function_mode_at, range(function_mode_count()))
    has_mode = any(type(mode).__name__ != "DeviceContext" for mode in modes)
    return has_mode or dispatch_mode_count() > 0 or is_transformed()


class ThreadState:
    """A snapshot of this thread's modes, for when an interrupt stops their own clean-up."""

    def __init__(self) -> None:
        self._has_gradients = torch.is_grad_enabled()
        self._dispatch_modes = dispatch_mode_count()
        self._function_modes = function_mode_count()
        self._tracer = sys.gettrace()

    def restore(self, error: BaseException) -> None:
        # A context that was left half entered would put its mode back once the error is dropped.
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals is vars(contextlib):
                with contextlib.suppress(RuntimeError):
                    frame.clear()
        if sys.gettrace() is not self._tracer:
            sys.settrace(self._tracer)
        while dispatch_mode_count() > self._dispatch_modes:
            _pop_dispatch_mode(None)
        while function_mode_count() > self._function_modes:
            _pop_function_mode()
        _set_grad_enabled(self._has_gradients)


def _is_torchs_scope(scope: dict[str, Any]) -> bool:
    return str(scope.get("__name__")).partition(".")[0] == "torch"


def is_torchs_own(function: object) -> bool:
    if isinstance(function, types.FunctionType):
        return _is_torchs_scope(function.__globals__)
    return type(function) in _NATIVE_CALLABLES or isinstance(function, OpOverload)


def unpatched(function: Function) -> Function:
    """Returns the function that was really called, given the one that `__torch_function__` got.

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
            return getattr(Tensor.__base__, name, function)
    return function
