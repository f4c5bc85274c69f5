"""Makes a quantized model run through the back end, and leaves it the object that it was."""

import contextlib
import functools
import inspect
import logging
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from graph_quant._support.compat import torch_dynamo, torch_modules, torch_ops, torch_trees
from graph_quant._support.turns import wait_for_export
from graph_quant.config import Config
from graph_quant.eager.gradients import is_left_over
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.libraries import library_of
from graph_quant.engine.backend import Backend
from graph_quant.engine.caches import separating_caches
from graph_quant.engine.lifting import Unfit
from graph_quant.engine.outside_state import holds_a_layer
from graph_quant.engine.structure import Structure

# Kinds of call, such as a batch of one or a call with a cache. Further kinds run eagerly.
_MOST_GRAPHS = 24
# After so many changes to its modules, a model is left to Dynamo's own guards.
_MOST_CHANGES = 2
_thread = threading.local()


def _enter(graph_quant_root: Any, forward: Any, args: Any, kwargs: Any) -> Any:
    if forward is None:
        return type(graph_quant_root).forward(graph_quant_root, *args, **kwargs)
    return forward(*args, **kwargs)


class _Entry:
    """Dynamo's work on one module. It hangs on a code object of its own, and goes with it.

    With a `structure`, the module is one graph that holds its tensors as constants, and Dynamo
    checks little before each call. That is right only while the structure is unchanged.
    """

    def __init__(
        self, backend: Backend, structure: Structure | None = None, returns_to_caller: bool = False
    ) -> None:
        self.structure, is_whole = structure, structure is not None
        settings = {
            "assume_static_by_default": False,
            "specialize_float": True,
            "skip_nnmodule_hook_guards": False,
            "record_runtime_overhead": False,
            "suppress_errors": not is_whole,
            "install_free_tensors": is_whole,
            "recompile_limit": _MOST_GRAPHS,
        }
        # Dynamo keeps its back ends for good.
        watcher = structure and weakref.proxy(structure)

        def checked(module: fx.GraphModule, inputs: Any, **_: Any) -> Any:
            held = (*module.parameters(), *module.buffers())
            if watcher and not watcher.watches(held):
                raise Unfit("it reads a tensor that is not a member of its modules")
            return backend(module, inputs, returns_to_caller)

        function = types.FunctionType(_enter.__code__.replace(), dict(globals()))
        guard_filter = structure and structure.guards_to_keep
        self._call = torch_dynamo.dynamo_compile(
            function,
            checked,
            settings,
            nopython=is_whole,
            guard_filter_fn=guard_filter,
        )

    def __call__(self, *arguments: Any) -> Any:
        with torch.no_grad():
            return self._call(*arguments)


@functools.lru_cache(256)
def _method_signature(function: Any) -> inspect.Signature:
    """`generate` asks for it at each token."""
    return inspect.signature(types.MethodType(function, object()))


def _has_users_hooks(model: nn.Module) -> bool:
    """transformers collects hidden states through hooks of its own."""
    hooks = (hook for part in model.modules() for hook in torch_modules.forward_hooks(part))
    return any(library_of(hook) != "transformers" for hook in hooks)


class CompiledForward:
    """Stands in for a module's `forward`. Saved pickles name it."""

    def __init__(
        self,
        module: nn.Module,
        config: Config,
        own_forward: Any = None,
        returns_to_caller: bool = False,
    ) -> None:
        self._returns_to_caller = returns_to_caller
        self._module, self._own_forward = module, own_forward
        self._backend = Backend(config, grows_caches=True)
        self._whole: _Entry | None = None
        self._attempts = 1 + _MOST_CHANGES

    def __reduce__(self) -> Any:
        # The module comes as state, since it holds this object.
        return (
            object.__new__,
            (type(self),),
            (self._module, self._backend.config, self._own_forward, self._returns_to_caller),
        )

    def __setstate__(self, state: Any) -> None:
        self.__init__(*state)  # type: ignore[misc]

    @property
    def __wrapped__(self) -> Any:
        return self._own_forward or types.MethodType(type(self._module).forward, self._module)

    @property
    def __signature__(self) -> inspect.Signature:
        if self._own_forward or torch.compiler.is_compiling():
            return inspect.signature(self.__wrapped__)
        return _method_signature(type(self._module).forward)

    def __getattr__(self, name: str) -> Any:
        """Libraries read these from a method."""
        if name not in (
            "__name__",
            "__qualname__",
            "__code__",
            "__func__",
            "__self__",
            "__annotations__",
        ):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @property
    def graph_quant_notes(self) -> list[str]:
        return list(self._backend.notes)

    def graph_quant_remove(self) -> None:
        del vars(self._module)["forward"]
        vars(self._module).update({"forward": self._own_forward} if self._own_forward else {})

    def _reason_to_stay_eager(self, args: Any, kwargs: Any) -> str | None:
        if self._module.training:
            return "calls in training mode"
        if torch.is_autocast_enabled("cpu"):
            return "calls under autocast; load the model in bfloat16 instead"
        if torch_modules.has_global_forward_hooks():
            return "calls under a global forward hook"
        if torch.is_grad_enabled():
            if _has_users_hooks(self._module):
                return "calls with hooks, which may add a gradient; use torch.no_grad()"
            added = (x for x in self._module.parameters() if not is_left_over(x))
            given = torch_trees.tree_flatten((args, kwargs))[0]
            if any(isinstance(x, Tensor) and x.requires_grad for x in (*given, *added)):
                return "calls that may need a gradient; use torch.no_grad()"
        return None

    def _whole_entry(self) -> _Entry | None:
        entry = self._whole
        if self._attempts and not (entry and entry.structure and entry.structure.is_unchanged()):
            self._attempts -= 1
            logging.getLogger("graph_quant").warning(
                "graph-quant is compiling %s. The first call of each kind can take a minute.",
                type(self._module).__name__,
            )
            entry = self._whole = (
                _Entry(self._backend, Structure(self._module), self._returns_to_caller)
                if self._attempts
                else None
            )
        return entry

    @functools.cached_property
    def _in_pieces(self) -> _Entry:
        return _Entry(self._backend)

    def _compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = self._module, self._own_forward, args, kwargs
        # A whole graph would keep the weights of the first layer that was passed in.
        if holds_a_layer((args, kwargs)):
            return self._in_pieces(*arguments)
        if entry := self._whole_entry():
            # Nothing has run when Dynamo refuses a whole graph.
            with contextlib.suppress(*torch_dynamo.dynamo_refusals()):
                return entry(*arguments)
        result = self._in_pieces(*arguments)
        # Only now is it clear that the call itself was not at fault.
        self._whole, self._attempts = None, 0
        return result

    def _plain(self, args: Any, kwargs: Any) -> Any:
        return _enter(self._module, self._own_forward, args, kwargs)

    def _would_zero_another_modules_input(self) -> bool:
        """That module may read the padded positions, as a ColBERT around a BERT does."""
        zeroes_outputs = self._returns_to_caller and self._backend.config.skip_padding
        return zeroes_outputs and torch_modules.is_called_by_another(self._module)

    @functools.cached_property
    def _as_a_part(self) -> "CompiledForward":
        part = CompiledForward(self._module, self._backend.config, self._own_forward)
        part._backend = self._backend
        return part

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch_ops.is_watched() or getattr(_thread, "is_inside", False):
            return self._plain(args, kwargs)
        if self._would_zero_another_modules_input():
            return self._as_a_part(*args, **kwargs)
        # Its patches to torch would fail Dynamo's guards, and cost a compilation.
        wait_for_export()
        _thread.is_inside = True
        try:
            if reason := self._reason_to_stay_eager(args, kwargs):
                self._backend.note(reason)
                return self._plain(args, kwargs)
            with separating_caches():
                return self._compiled(args, kwargs)
        finally:
            _thread.is_inside = False


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Those that a method such as `generate` may call by themselves: down to a stack's blocks."""
    if sum(isinstance(x, QuantizedLayer) for x in module.modules()) < 2:
        return
    if isinstance(module, nn.ModuleList):
        yield from (
            x
            for x in module
            if any(x.children()) and not isinstance(x, QuantizedLayer | nn.ModuleList)
        )
        return
    if type(module).forward is not nn.Module.forward:
        yield module
    for child in module.children():
        if not isinstance(child, QuantizedLayer):
            yield from _callable_parts(child)


def compile_in_place(model: nn.Module, config: Config) -> None:
    """Whichever part is called first compiles, with all that it calls."""
    # A ColBERT of sentence-transformers scores the masked tokens that it pads each query with.
    reads_padding = any(getattr(part, "query_expansion", None) for part in model.modules())
    for module in dict.fromkeys([model, *_callable_parts(model)]):
        if isinstance(known := vars(module).get("forward"), CompiledForward):
            known.graph_quant_remove()
        returns_to_caller = module is model and not reads_padding
        own_forward = vars(module).get("forward")
        vars(module)["forward"] = CompiledForward(module, config, own_forward, returns_to_caller)


def is_compiled(model: nn.Module) -> bool:
    return any(isinstance(vars(x).get("forward"), CompiledForward) for x in model.modules())
