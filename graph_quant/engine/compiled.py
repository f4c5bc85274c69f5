"""`compile_in_place`, and the `forward` and `generate` methods that it gives a quantized model."""

import functools
import inspect
import logging
import types
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_dispatch, torch_modules, torch_script
from graph_quant._support.hooks import Hook
from graph_quant._support.pickling import Reduced, class_pickled_as, pickled_as, reduced
from graph_quant.config import Config
from graph_quant.eager import deferral
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.libraries import is_embedder
from graph_quant.engine import pending
from graph_quant.engine.costs import size_class
from graph_quant.engine.plans import Plans
from graph_quant.engine.recorder import (
    DECLINING,
    NEEDS_GRADIENT,
    Recorder,
    call_eagerly,
    can_record,
    is_inside_a_call,
    may_be_trained,
    record_watching_gradients,
    without_unwanted_gradients,
)
from graph_quant.engine.replay import call_state
from graph_quant.engine.replay.call_state import CacheGrowth, CallState, cache_addresses
from graph_quant.engine.replay.journal import Journal
from graph_quant.engine.replay.journal_recorder import JournaledCall, JournalRecorder
from graph_quant.engine.replay.replays import NOT_MADE, ForwardCall, Replays
from graph_quant.engine.strategy import Strategy, strategy_for

Attachment = TypeVar("Attachment")
# The attributes of a method that libraries read.
_READ_FROM_METHODS = (
    "__annotations__ __closure__ __code__ __defaults__ __func__ __globals__ __name__ __qualname__ "
    "__self__"
).split()
_QUANTIZE_IS_FASTER = "gq.quantize would be faster"


# Gives the object to call `generate` on: the model, or a twin of it that has the native loop.
with_native_loop: Hook[[nn.Module], nn.Module] = Hook()
# Gives the model's `generate_batch` function, on the native loop where there is one.
batch_generator: Hook[[nn.Module], Function] = Hook()


@pickled_as("generate_batch")
def generate_batch(model: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Replaces the `generate_batch` method of a compiled model."""
    return batch_generator(model)(model, *args, **kwargs)


@pickled_as("eval_if_training")
def eval_if_training(model: nn.Module) -> nn.Module:
    """Replaces the `eval` of a compiled embedder, whose `encode` calls it before each query."""
    return type(model).eval(model) if torch_modules.has_part_in_training(model) else model


def note_own_loop(model: nn.Module, reason: object) -> None:
    """Says in a compiled model's summary why `generate` does not take the native loop."""
    vars(model)["forward"].plans.note(f"the library's own loop in generate, because {reason}")


def note_unknown_release(model: nn.Module, error: Exception) -> None:
    """Says in the summary that transformers lacks a name which the native loop needs."""
    logging.getLogger("graph_quant").debug("transformers lacks a name here:", exc_info=error)
    note_own_loop(model, f"this transformers lacks a name that the native one needs ({error})")


@functools.lru_cache(256)
def _method_signature(function: Function) -> inspect.Signature:
    """Returns a method's signature, cached because `generate` asks for it at each token."""
    return inspect.signature(types.MethodType(function, object()))


def _restoring_on_error(function: Function, *args: object) -> object:
    """Calls the function, and puts back the thread's modes and recorder if it raises."""
    state = torch_dispatch.ThreadState()
    try:
        return function(*args)
    except BaseException as error:
        deferral.thread.recorder = pending.thread.note = None
        state.restore(error)
        raise


class _Method:
    """A stand-in for one of a module's methods, which lies in the module's own dict."""

    _module: nn.Module
    __wrapped__: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class for `isinstance`. TorchScript compiles only what passes for a method."""
        return types.MethodType if torch_script.is_compiling() else type(self)

    def __getattr__(self, name: str) -> Any:
        if name not in _READ_FROM_METHODS:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)


@class_pickled_as("CompiledGenerate")
class CompiledGenerate(_Method):
    """The `generate` of a compiled model, which takes the native loop where it can."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __reduce__(self) -> Reduced:
        return reduced(self, vars(self))

    @property
    def __wrapped__(self) -> types.MethodType:
        return types.MethodType(type(self._module).generate, self._module)  # type: ignore[attr-defined]

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if torch_dispatch.reason_not_to_compile():
            return self.__wrapped__(*args, **kwargs)
        with call_state.decoding(call_state.Loop(self._module, args[1:], kwargs)):
            return self.__wrapped__.__func__(with_native_loop(self._module), *args, **kwargs)


@class_pickled_as("CompiledForward")
class CompiledForward(_Method):
    """The `forward` of a compiled module, which replays or records each call."""

    def __init__(
        self,
        module: nn.Module,
        config: Config,
        own_forward: Function | None = None,
        returns_to_caller: bool = False,
    ) -> None:
        self._returns_to_caller = returns_to_caller
        self._module, self._own_forward = module, own_forward
        self.plans = Plans(config)
        if reason := torch_dispatch.reason_not_to_compile():
            self.plans.note(f"every call, because {reason}")
        self._replays = Replays(module, self.plans)
        # None until the first call.
        self._strategy: Strategy | None = None
        # By their size class, whether calls run uncompiled. The first of each class decides.
        self._is_uncompiled: dict[int, bool] = {}
        # The native loop lowers these plans' ops in its own way.
        self._step_plans = Plans(config, native_steps=False)
        self._attachments: dict[type, Any] = {}
        if any(kind.__name__ == "GenerationMixin" for kind in type(module).__mro__):
            vars(module).setdefault("generate", CompiledGenerate(module))
            vars(module).setdefault("generate_batch", functools.partial(generate_batch, module))
        if is_embedder(module):
            vars(module).setdefault("eval", functools.partial(eval_if_training, module))

    def __reduce__(self) -> Reduced:
        state = self._module, self.plans.config, self._own_forward, self._returns_to_caller
        return reduced(self, state)

    def __setstate__(self, state: object) -> None:
        self.__init__(*state)  # type: ignore[misc]

    @property
    def __wrapped__(self) -> Function:
        return self._own_forward or types.MethodType(type(self._module).forward, self._module)

    @property
    def __signature__(self) -> inspect.Signature:
        if self._own_forward or torch.compiler.is_compiling():
            return inspect.signature(self.__wrapped__)
        return _method_signature(type(self._module).forward)

    @property
    def graph_quant_notes(self) -> list[str]:
        return list(self.plans.notes)

    @property
    def module(self) -> nn.Module:
        return self._module

    def graph_quant_remove(self) -> None:
        members = vars(self._module)
        del members["forward"]
        if self._own_forward:
            members["forward"] = self._own_forward
        if isinstance(members.get("generate"), CompiledGenerate):
            del members["generate"]
        for name, function in (("generate_batch", generate_batch), ("eval", eval_if_training)):
            if getattr(members.get(name), "func", None) is function:
                del members[name]

    def attachment(self, kind: type[Attachment]) -> Attachment:
        """Returns this object's one instance of that class. A copy of the model gets its own."""
        attached: Attachment = self._attachments.setdefault(kind, kind())
        return attached

    def journal(self, kwargs: Kwargs, farthest: int) -> tuple[JournaledCall, Journal | None]:
        """Journals a call that has a KV cache, for at most `farthest` more tokens."""
        growth = CacheGrowth(kwargs, farthest)
        recorder = JournalRecorder(
            self._step_plans, growth.horizon(), has_cache=True, owned_cache=cache_addresses(kwargs)
        )
        call = JournaledCall(recorder, CallState(((), kwargs)), growth)
        record = functools.partial(recorder.call, functools.partial(self.__wrapped__, **kwargs))
        result = _restoring_on_error(call.run, self._module, record)
        return call, call.as_journal(result)

    def _may_zero_padding(self) -> bool:
        """Whether no module around this one may read the padded positions, as a ColBERT's does."""
        is_wanted = self._returns_to_caller and self.plans.config.skip_padding
        return is_wanted and not torch_modules.is_called_by_another(self._module)

    def _needs_gradient(self, arguments: object) -> bool:
        needs_it = torch.is_grad_enabled() and may_be_trained(self._module, arguments)
        if needs_it:
            self.plans.note(NEEDS_GRADIENT)
        return needs_it

    def _recorded(self, request: ForwardCall) -> object:
        """Makes a call that is not replayed, and records it unless it may need a gradient."""
        call = functools.partial(request.forward, *request.args, **request.kwargs)
        try:
            runs_eagerly = self._needs_gradient((request.args, request.kwargs))
        except RecursionError:
            # An argument nests very deeply or contains itself, and pytree takes no depth limit.
            runs_eagerly = True
        if runs_eagerly:
            return call_eagerly(call)
        recorder = Recorder(
            self.plans, returns_to_caller=request.returns_to_caller, owned_cache=request.owned_cache
        )
        if self._strategy is Strategy.FUSE:
            return self._replays.observe(lambda: record_watching_gradients(recorder, call))
        result = record_watching_gradients(recorder, call)
        size = size_class(request.args, request.kwargs)
        if self._is_uncompiled.setdefault(size, not recorder.has_fused):
            why = "they cost more to record than fusing saves"
            self.plans.note(f"small calls, because {why}; {_QUANTIZE_IS_FASTER}")
        else:
            self.plans.note(f"the model's Python at each call; {_QUANTIZE_IS_FASTER}")
        return result

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        # An uncompiled call may take only microseconds, so its way through here calls little.
        module, thread = self._module, deferral.thread
        forward = self._own_forward or types.MethodType(type(module).forward, module)
        if torch.compiler.is_dynamo_compiling() or thread.recorder is not None:
            return forward(*args, **kwargs)
        if not (self._is_uncompiled and self._is_uncompiled.get(size_class(args, kwargs))):
            return self._outermost_call(forward, args, kwargs)
        try:
            thread.recorder = DECLINING
            result = forward(*args, **kwargs)
        finally:
            thread.recorder = None
        return without_unwanted_gradients(module, result) if torch.is_grad_enabled() else result

    def _decide(self) -> None:
        strategy = strategy_for(self._module, self.plans.config)
        self.plans.has_float_convolutions = _has_float_convolutions(self._module)
        self.plans.weighs_costs = strategy is Strategy.WEIGH
        self._strategy = strategy

    def _outermost_call(self, forward: Function, args: Args, kwargs: Kwargs) -> object:
        if torch_dispatch.reason_not_to_compile() or is_inside_a_call():
            return forward(*args, **kwargs)
        if self._strategy is None:
            self._decide()
        if self._strategy is not Strategy.STEP_ASIDE:
            return _restoring_on_error(self._compiled_call, forward, args, kwargs)
        result = forward(*args, **kwargs)
        is_attached = torch.is_grad_enabled()
        return without_unwanted_gradients(self._module, result) if is_attached else result

    def _compiled_call(self, forward: Function, args: Args, kwargs: Kwargs) -> object:
        if not can_record(self.plans):
            return call_eagerly(functools.partial(forward, *args, **kwargs))
        outer = call_state.thread.loop
        own_loop = outer if outer is not None and outer.model is self._module else None
        request = ForwardCall(
            forward, args, kwargs, own_loop, returns_to_caller=self._may_zero_padding()
        )
        result = self._replays.call(request) if self._strategy is Strategy.FUSE else NOT_MADE
        return self._recorded(request) if result is NOT_MADE else result


def _has_float_convolutions(module: nn.Module) -> bool:
    """Whether the module mixes float and quantized `Conv2d` layers."""
    layers = (x for x in module.modules() if isinstance(x, nn.Conv2d))
    return {isinstance(x, QuantizedLayer) for x in layers} == {False, True}


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the parts that a method such as `generate` may call, down to a stack's blocks."""
    if sum(isinstance(x, QuantizedLayer) for x in module.modules()) < 2:
        return
    if isinstance(module, nn.ModuleList):
        blocks = (x for x in module if not isinstance(x, QuantizedLayer | nn.ModuleList))
        yield from (x for x in blocks if any(x.children()))
        return
    if type(module).forward is not nn.Module.forward:
        yield module
    for child in module.children():
        if not isinstance(child, QuantizedLayer):
            yield from _callable_parts(child)


def compile_in_place(model: nn.Module, config: Config) -> None:
    """Gives the model and its larger parts a `CompiledForward`.

    Whichever of them is called first records, together with all that it calls.
    """
    if reason := torch_dispatch.reason_not_to_compile():
        logging.getLogger("graph_quant").warning("This model runs uncompiled, because %s.", reason)
    # A ColBERT of sentence-transformers scores the masked tokens that it pads each query with.
    reads_padding = any(getattr(part, "query_expansion", None) for part in model.modules())
    for module in dict.fromkeys([model, *_callable_parts(model)]):
        if isinstance(known := vars(module).get("forward"), CompiledForward):
            known.graph_quant_remove()
        returns_to_caller = module is model and not reads_padding
        own_forward = vars(module).get("forward")
        vars(module)["forward"] = CompiledForward(
            module, config, own_forward, returns_to_caller=returns_to_caller
        )


def is_compiled(model: nn.Module) -> bool:
    return any(isinstance(vars(x).get("forward"), CompiledForward) for x in model.modules())
