"""Every private or version-dependent torch name that graph-quant uses."""

import contextlib
import functools
import importlib
import inspect
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import prune

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.quiet import quietly
from graph_quant._support.turns import export_turn, turn

OLDEST_TORCH = (2, 10)
_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

if _VERSION < OLDEST_TORCH:
    raise GraphQuantError(
        f"graph-quant needs torch {'.'.join(map(str, OLDEST_TORCH))} or newer, "
        f"and this is torch {torch.__version__}; upgrade torch"
    )


def _find(purpose: str, *candidates: str) -> Any:
    """The first of the `module:name` candidates that this torch has."""
    for candidate in candidates:
        module, _, name = candidate.partition(":")
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(module), name)
    raise GraphQuantError(
        f"torch {torch.__version__} lacks {candidates[0].replace(':', '.')}, which graph-quant "
        f"needs for {purpose}; install a torch version listed in its docs"
    )


OpOverload: Any = _find("its ops", "torch._ops:OpOverload")


def schema(op: Any) -> Any:
    return op._schema


def overload_packet_name(op: Any) -> tuple[str, str]:
    namespace, _, name = op._schema.name.partition("::")
    return namespace, name


def written_arguments(op: Any, given: Callable[[], dict[str, Any]]) -> list[Any]:
    if not schema(op).is_mutable:
        return []
    names = [x.name for x in schema(op).arguments if x.alias_info and x.alias_info.is_write]
    return list(tree_flatten([given().get(name) for name in names])[0])


def draws_random_numbers(op: Any, given: Callable[[], dict[str, Any]]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    values = given()
    switches = [values[name] for name in ("train", "training", "dropout_p") if name in values]
    return all(switch is None or bool(switch) for switch in switches)


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return {
        parameter.name: args[index]
        if index < len(args)
        else kwargs.get(parameter.name, parameter.default_value)
        for index, parameter in enumerate(schema(op).arguments)
    }


class OpWatcher(_find("capture", "torch.utils._python_dispatch:TorchDispatchMode")):  # type: ignore[misc]
    """Shows each op to `see` before it runs."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or the first op would import it."""
        return False

    def see(self, op: Any, given: Callable[[], dict[str, Any]]) -> None:
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, OpOverload):
            self.see(op, lambda: named_arguments(op, args, kwargs or {}))
        return op(*args, **kwargs or {})


# TorchScript


def _jit(name: str, private_module: str, *args: Any, **kwargs: Any) -> Any:
    function = _find("TorchScript", f"torch.jit:{name}", f"torch.jit.{private_module}:{name}")
    with quietly():
        return function(*args, **kwargs)


def jit_script(module: nn.Module) -> torch.jit.ScriptModule:
    scripted: torch.jit.ScriptModule = _jit("script", "_script", module)
    return scripted


def jit_save(module: nn.Module, file: Any, extra_files: dict[str, str] | None = None) -> None:
    _jit("save", "_serialization", module, file, _extra_files=extra_files)


def jit_load(file: Any) -> torch.jit.ScriptModule:
    module: torch.jit.ScriptModule = _jit("load", "_serialization", file, map_location="cpu")
    return module


def archive_writer(stream: Any) -> Any:
    return _find("TorchScript", "torch._C:PyTorchFileWriter")(stream)


def archive_reader(stream: Any) -> Any:
    return _find("TorchScript", "torch._C:PyTorchFileReader")(stream)


def serialize_code(module: Any, storages: list[Any], stream: Any) -> dict[str, Any]:
    """Writes all of a ScriptModule but those storages. Returns them, by the names that it gave."""
    writer = archive_writer(stream)
    serializer = _find("TorchScript", "torch._C:ScriptModuleSerializer")(writer)
    number_of = serializer.storage_context().get_or_add_storage
    named = {f"{number_of(storage)}.storage": storage for storage in storages}
    serializer.serialize(module._c, 0)
    serializer.write_files("code/")
    writer.write_end_of_file()
    return named


def newest_operator_version() -> int:
    return int(_find("TorchScript", "torch._C:_get_max_operator_version")())


def jit_unoptimized() -> Any:
    return torch.jit.optimized_execution(False)


_profiling_lock = threading.Lock()


@contextlib.contextmanager
def jit_without_profiling() -> Iterator[None]:
    """A method first called in here keeps a plain, unoptimized plan for good."""
    set_profiling = getattr(torch._C, "_jit_set_profiling_mode", lambda enabled: enabled)
    with _profiling_lock, torch.jit.optimized_execution(False):
        previous = set_profiling(False)
        try:
            yield
        finally:
            set_profiling(previous)


# Export


SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _exact_slice(
    _: Any, op: Any, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    """A fake kernel, for a torch whose own takes a length that it cannot bound for data."""
    holds = _find("export", "torch.fx.experimental.symbolic_shapes:statically_known_true")
    sizes, strides = list(x.shape), list(x.stride())
    size = sizes[dim]

    def at_least_zero(value: Any) -> Any:
        return value if holds(value >= 0) else torch.sym_max(value, 0)

    def position(index: Any) -> Any:
        if index < 0:
            return at_least_zero(index + size)
        return index if holds(index <= size) else torch.sym_min(index, size)

    first = 0 if start is None else position(start)
    last = size if end is None or holds(end == sys.maxsize) else position(end)
    offset = x.storage_offset() + first * strides[dim]
    sizes[dim], strides[dim] = (at_least_zero(last - first) + step - 1) // step, strides[dim] * step
    return x.as_strided(sizes, strides, offset)


def _exact_slices() -> Any:
    if _VERSION >= (2, 13):
        return contextlib.nullcontext()
    kernels = _find("export", "torch._subclasses.fake_impls:op_implementations_dict")
    stock = kernels[torch.ops.aten.slice.Tensor]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        bounds = map(symbol_of, (*args[3:], *kwargs.values()))
        return (stock if any(map(depends_on_values, bounds)) else _exact_slice)(*args, **kwargs)

    return mock.patch.dict(kernels, {torch.ops.aten.slice.Tensor: kernel})


@contextlib.contextmanager
def exact_guards() -> Iterator[None]:
    """Otherwise export assumes, with no guard, that no size is 0 or 1."""
    shapes = "torch.fx.experimental.symbolic_shapes"
    make = _find("export", f"{shapes}:make_symbol")

    def may_be_zero(*args: Any, positive: bool | None = None, **facts: Any) -> Any:
        return make(*args, **facts, **{"nonnegative": True} if positive else {"positive": positive})

    oblivious = _find("export", "torch.fx.experimental._config:patch")(backed_size_oblivious=True)
    with oblivious, mock.patch(f"{shapes}.make_symbol", may_be_zero), _exact_slices():
        yield


@contextlib.contextmanager
def _no_change() -> Iterator[None]:
    yield


def _annotating_on_this_thread_only() -> Any:
    """While any thread exports, each compiled call would edit that export's node metadata."""
    annotate, exporter = _find("export", "torch.fx.traceback:annotate"), threading.get_ident()
    return mock.patch(
        "torch.fx.traceback.annotate",
        lambda notes: annotate(notes) if threading.get_ident() == exporter else _no_change(),
    )


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Without two steps of export's that only do harm here."""
    harmful = {
        # It switches mkldnn off for every thread.
        "torch.export._trace._ignore_backend_decomps": _no_change,
        # It only words hints about sizes, and sympy fails on those of strided slices.
        "torch.fx.experimental.symbolic_shapes.DimConstraints.solve": lambda _: None,
    }
    with export_turn(), quietly(), torch.no_grad(), contextlib.ExitStack() as patches:
        for name, stand_in in harmful.items():
            with contextlib.suppress(AttributeError):
                patches.enter_context(mock.patch(name, stand_in))
        patches.enter_context(_annotating_on_this_thread_only())
        yield


def drop_layout_guards(program: Any) -> None:
    """Of a graph with no Python branches, where `!=` only ever chose the strides of a fake."""
    guards = getattr(program, "_guards_code", [])
    guards[:] = [x for x in guards if not (" != " in x and " == " not in x)]


def _shape_env(tensors: Any) -> Any:
    return next((mode.shape_env for x in tensors if (mode := fake_mode_of(x))), None)


def shape_guards(fake_inputs: list[Tensor]) -> list[Any]:
    """Sympy conditions."""
    return [guard.expr for guard in _shape_env(fake_inputs).guards]


@contextlib.contextmanager
def recording_branches(fake_inputs: Any, conditions: list[Any]) -> Iterator[None]:
    """Notes each question about sizes that is asked between ops, and not inside one.

    The guards alone would not do: they leave out what an earlier guard implies.
    """
    env = _shape_env(fake_inputs)
    tracer = _find("export", "torch.fx.experimental.proxy_tensor:get_proxy_mode")
    evaluate = env.evaluate_sym_node

    def evaluate_and_note(node: Any, *args: Any, **kwargs: Any) -> Any:
        asked, answer = node.expr, evaluate(node, *args, **kwargs)
        if node.is_bool() and asked.free_symbols and tracer() is not None:
            conditions.append(asked if answer else ~asked)
        return answer

    env.evaluate_sym_node = evaluate_and_note
    try:
        yield
    finally:
        del env.evaluate_sym_node


def interpret(analysis: Any, symbols: dict[Any, Any], expression: Any) -> Any:
    return _find("export", "torch.utils._sympy.interp:sympy_interp")(analysis, symbols, expression)


def equality(a: Any, b: Any) -> Any:
    return _find("export", "sympy:Eq")(a, b)


def symbol_of(size: Any) -> Any:
    """A sympy expression, or the plain number."""
    if not isinstance(size, SYMBOLIC):
        return size
    expression = size.node.expr
    return size.node.pytype(expression) if not expression.free_symbols else expression


def first_symbol(size: Any) -> Any:
    """As it was before any guard made it equal to something else."""
    return size.node._expr if isinstance(size, SYMBOLIC) else size


def depends_on_values(size: Any) -> bool:
    """Of a sympy expression or a plain number."""
    return any(symbol.name.startswith("u") for symbol in getattr(size, "free_symbols", ()))


def example_size(size: Any) -> Any:
    return size.node.hint if isinstance(size, SYMBOLIC) else size


def real_tensors() -> Any:
    return _find("export", "torch._subclasses.fake_tensor:unset_fake_temporarily")()


def is_export_guard(layer: nn.Module) -> bool:
    return type(layer).__name__ == "GuardsFn"


def is_graph_attribute(node: fx.Node) -> bool:
    is_attribute = node.op == "get_attr" and "." not in str(node.target)
    return is_attribute and isinstance(
        getattr(node.graph.owning_module, str(node.target), None), fx.GraphModule
    )


tree_flatten: Any = _find("capture", "torch.utils._pytree:tree_flatten")
tree_unflatten: Any = _find("capture", "torch.utils._pytree:tree_unflatten")


def tree_clone(tree: Any) -> Any:
    return tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, tree)


def unflatten_inputs(module: fx.GraphModule, leaves: list[Any]) -> tuple[Any, Any]:
    """The (args, kwargs) of an exported module, from its placeholders' values."""
    spec = getattr(module, "_in_spec", None)
    if spec is None:
        return tuple(leaves), {}
    args, kwargs = tree_unflatten(leaves, spec)
    return args, kwargs


def fake_mode_of(value: Any) -> Any:
    return getattr(value, "fake_mode", None)


@contextlib.contextmanager
def shape_inference(fake_mode: Any) -> Iterator[None]:
    """Runs ops on fake tensors, without narrowing what the symbolic sizes may be."""
    shape_env = fake_mode.shape_env
    guards = shape_env.suppress_guards() if shape_env else contextlib.nullcontext()
    # Some of the kernels in C++ take no symbolic sizes.
    with turn(), fake_mode, guards, torch._C._EnablePythonDispatcher():
        yield


def depends_on_data(op: Any) -> Exception:
    """For a fake kernel to raise: `torch.compile` then runs the op outside its graph."""
    error: Exception = _find(
        "fake kernels", "torch._subclasses.fake_tensor:DataDependentOutputException"
    )(op)
    return error


def assume(condition: Any) -> None:
    torch._check(condition)


def assert_tensor(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def sequence_function(name: str) -> Any:
    """What `nn.LSTM` and `nn.utils.rnn` call, as a torch function mode sees it."""
    return getattr(_find("recurrent layers", "torch:_VF"), name)


# Eager modules


def make_storageless(cls: type[Tensor], shape: Any, dtype: torch.dtype, strides: Any = None) -> Any:
    return Tensor._make_wrapper_subclass(
        cls, shape, strides, dtype=dtype, device=torch.device("cpu")
    )


def without_subclass_functions() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


def weight_hooks(module: nn.Module) -> list[tuple[Any, Callable[[], Any]]]:
    """The pre-hooks of the older weight_norm, spectral_norm and prune, each with its remover."""
    found: list[tuple[Any, Callable[[], Any]]] = []
    hook: Any
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, prune.BasePruningMethod):
            found.append((hook, functools.partial(prune.remove, module, hook._tensor_name)))
        elif type(hook).__module__ in (
            "torch.nn.utils.weight_norm",
            "torch.nn.utils.spectral_norm",
        ):
            remove = getattr(nn.utils, f"remove_{type(hook).__module__.rpartition('.')[2]}")
            found.append((hook, functools.partial(remove, module, hook.name)))
    return found


def forget_flat_weights(layer: nn.Module) -> None:
    """A recurrent layer keeps its parameters in lists too."""
    if isinstance(layer, nn.RNNBase):
        lists = ("_flat_weights", "_flat_weights_names", "_flat_weight_refs", "_all_weights")
        vars(layer).update({name: [] for name in lists})


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def members(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters, buffers and children, those that are None or repeated too."""
    return {**module._parameters, **module._buffers, **module._modules}


def buffers(module: nn.Module) -> Any:
    """The module's own buffers, in the order of their registration."""
    return module._buffers.values()


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The dict itself, so that a write goes around the module's `__setattr__`."""
    return module._parameters


def load_is_strict() -> bool:
    """Of the `load_state_dict` call that is running. Its hooks are always told True."""
    code = nn.Module.load_state_dict.__code__
    calls = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is code)
    return next((bool(frame.f_locals["strict"]) for frame in calls), False)


def load_assigns(metadata: dict[str, Any]) -> bool:
    """Whether the call had `assign=True`, from what its hooks are given."""
    return bool(metadata.get("assign_to_params_buffers"))


def remember_flat_weights(layer: nn.Module, names: list[list[str]]) -> None:
    """Undoes `forget_flat_weights`, given the parameters' names in each direction."""
    if isinstance(layer, nn.RNNBase):
        layer._all_weights = names
        layer._flat_weights_names = [name for direction in names for name in direction]
        layer._init_flat_weights()


def rewrites_states(model: nn.Module, ours: Any) -> bool:
    """Whether the model's own code may add, drop or rename keys while a state loads."""

    def does(module: nn.Module) -> bool:
        hooks = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
        home = type(module)._load_from_state_dict.__module__
        return (
            any(hook is not ours for hook in hooks)
            or bool(module._load_state_dict_post_hooks)
            or not home.startswith(("torch.", "graph_quant."))
        )

    return any(map(does, model.modules()))


def add_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """TorchScript modules refuse their own method for this."""
    nn.Module._register_load_state_dict_pre_hook(module, hook, with_module=True)


def replace_graph(module: fx.GraphModule, graph: fx.Graph) -> None:
    """Keeps the way that the module takes and returns its values."""
    graph._codegen = module.graph._codegen
    module.graph = graph


def tensor_holders(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts of the module's own parameters, buffers and plain attributes."""
    return [module._parameters, module._buffers, vars(module)]


def refresh_flat_weights(layer: nn.Module) -> None:
    if isinstance(layer, nn.RNNBase):
        layer._init_flat_weights()


_BOOKKEEPING = frozenset(vars(nn.Module()))


def is_bookkeeping(module: nn.Module, key: str) -> bool:
    """Whether the attribute is torch's own, and no part of the model's state."""
    is_graphs = isinstance(module, fx.GraphModule) and key in ("_graph", "meta")
    return key in _BOOKKEEPING or key.startswith("_flat_weight") or is_graphs


def _is_compiled_wrapper(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def copyable_state(module: nn.Module) -> dict[str, Any]:
    """Without what is compiled for the module, and so bound to it."""
    bound = ("forward", "_forward", "dynamo_ctx") if _is_compiled_wrapper(module) else ()
    return {k: x for k, x in vars(module).items() if k not in ("_compiled_call_impl", *bound)}


def finish_copy(duplicate: Any, original: Any) -> None:
    if _is_compiled_wrapper(original):
        vars(duplicate)["dynamo_ctx"] = original.dynamo_ctx
        duplicate._initialize()
    elif isinstance(original, fx.GraphModule):
        duplicate.graph = duplicate.graph


def uncompile(model: nn.Module) -> None:
    """Capture wants the model's own code."""
    for module in model.modules():
        forward = vars(module).get("forward")
        if _is_compiled_wrapper(module):
            object.__setattr__(module, "__class__", Uncompiled)
            del vars(module)["forward"], vars(module)["dynamo_ctx"]
        elif forward is not None and hasattr(forward, "_torchdynamo_orig_callable"):
            vars(module)["forward"] = forward._torchdynamo_orig_callable
        elif hasattr(forward, "graph_quant_remove"):
            forward.graph_quant_remove()  # type: ignore[union-attr]


class Uncompiled(nn.Module):
    """Keeps the names that the wrapper of `torch.compile` gives to the layers."""

    _orig_mod: nn.Module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod(*args, **kwargs)


def signature_of(model: nn.Module) -> inspect.Signature:
    if isinstance(model, Uncompiled):
        return signature_of(model._orig_mod)
    if not isinstance(model.forward, torch.ScriptMethod):
        return inspect.signature(model.forward)
    parameter = inspect.Parameter
    return inspect.Signature(
        [
            parameter(
                x.name,
                parameter.KEYWORD_ONLY if x.kwarg_only else parameter.POSITIONAL_OR_KEYWORD,
                default=x.default_value if x.has_default_value() else parameter.empty,
            )
            for x in model.forward.schema.arguments[1:]
        ]
    )


def constant_to_dynamo(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True
    return function


# Dynamo


def is_watched() -> bool:
    """Whether something traces the ops that this thread runs, or has a mode over them."""
    return bool(
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
    )


def is_traced() -> bool:
    """On this thread: torch's own flag is up while any thread compiles or exports."""
    return torch.compiler.is_compiling() and is_watched()


def with_whole_ops() -> Any:
    """A dispatch mode then sees `linear` and the like, and not what they are made of."""
    return torch._C._AutoDispatchBelowAutograd()


def example_value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def break_reason(module: fx.GraphModule) -> str | None:
    """Why Dynamo ended the graph before its function's end, and where."""
    why: Any = getattr(module, "compile_subgraph_reason", None)
    if not (why and why.graph_break):
        return None
    places = [f"{frame.filename}:{frame.lineno}: " for frame in why.user_stack[-1:]]
    return "".join([*places, str(why.reason).strip().partition("\n")[0]])


def mode_switch(node: fx.Node) -> tuple[str, bool] | None:
    """Which mode a node of Dynamo's sets, and whether it turns it on."""
    name = getattr(node.target, "__name__", "")
    if name == "_enter_autocast":
        return "autocast", len(node.args) < 3 or bool(node.args[2])
    if name == "_set_grad_enabled":
        return "grad", bool(node.args[0])
    return ("none", False) if name in ("_exit_autocast", "_log_api_usage_once") else None


def dynamo_compile(function: Any, backend: Any, settings: dict[str, Any], **options: Any) -> Any:
    """As `torch.compile`, with those settings that this torch has. They hold only while Dynamo
    compiles, under its lock: on an older torch they are the whole process's."""
    dynamo = importlib.import_module("torch._dynamo")
    known = {name: value for name, value in settings.items() if hasattr(dynamo.config, name)}
    context = dynamo.optimize(backend, disable=dynamo.config.disable, **options)
    # It has none where the user has turned Dynamo off.
    if callback := getattr(context, "callback", None):
        convert = callback._torchdynamo_orig_backend

        @functools.wraps(convert)
        def with_settings(*args: Any, **kwargs: Any) -> Any:
            with dynamo.config.patch(**known):
                return convert(*args, **kwargs)

        callback._torchdynamo_orig_backend = with_settings
    return context(function)


def dynamo_refusals() -> tuple[type[Exception], ...]:
    errors = importlib.import_module("torch._dynamo.exc")
    names = ("TorchDynamoException", "FailOnRecompileLimitHit")
    return tuple(getattr(errors, name) for name in names if hasattr(errors, name))


def dict_version() -> Callable[[dict[Any, Any]], int]:
    version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version
    return version


MODULE_DICTS = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
# These matter only with a gradient, or change with the dicts above.
HOOK_DETAILS = (
    "_backward_hooks",
    "_backward_pre_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


# A patch may have copied a stock method's name and module, but not its globals.
_STOCK_CONVOLUTIONS = tuple(
    kind._conv_forward
    for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.modules.conv._ConvNd)
    if getattr(kind._conv_forward, "__globals__", None) is vars(nn.modules.conv)
)


def overrides_convolution(layer: Any) -> bool:
    """Whether a subclass or a patch has replaced the method that the stock `forward` calls."""
    method = getattr(type(layer), "_conv_forward", None)
    is_stock = method is None or method in _STOCK_CONVOLUTIONS
    return not is_stock or "_conv_forward" in layer.__dict__


def stock_convolution_forward(layer: Any, x: Tensor) -> Tensor:
    result: Tensor = layer._conv_forward(x, layer.weight, layer.bias)
    return result


def jit_freeze(module: Any, keeps_methods: bool = True) -> tuple[Any, dict[str, Any]]:
    """A module with graphs of its own over the same tensors, and its methods."""
    names = module._c._method_names() if keeps_methods else []
    frozen = _find("TorchScript", "torch._C:_freeze_module")(module._c, names)
    methods = {name: frozen._get_method(name) for name in frozen._method_names()}
    return _find("TorchScript", "torch.jit._recursive:wrap_cpp_module")(frozen), methods


def script_has_hooks(module: Any) -> bool:
    return has_forward_hooks(module) or bool(
        module._c._get_forward_hooks() or module._c._get_forward_pre_hooks()
    )


def methods_called_by_forward(module: Any) -> set[str]:
    found: set[str] = set()
    waiting = {"forward"} & set(module._c._method_names())
    while waiting:
        graph = module._c._get_method(waiting.pop()).graph
        calls = (
            x
            for x in graph.findAllNodes("prim::CallMethod")
            if x.inputsAt(0).unique() == next(graph.inputs()).unique()
        )
        waiting |= (new := {node.s("name") for node in calls} - found)
        found |= new
    return found


def script_field_names(kind: Any) -> list[str]:
    """Those of a TorchScript tuple type, which may have none."""
    return (
        re.findall(r"(?:^NamedTuple\(|, )(\w+) : ", kind.str())
        if kind.annotation_str[:6] != "Tuple["
        else []
    )


def op_of(node: Any) -> Any:
    """The overload that a TorchScript node calls."""
    found = torch._C.parse_schema(node.schema())
    space, name = found.name.split("::")
    return getattr(getattr(getattr(torch.ops, space), name), found.overload_name or "default")


def inline_in_place_of(node: Any, graph: Any, method: Any, places: list[int]) -> None:
    """`method` is a frozen module's graph. It takes those of the node's inputs, and then None."""
    body, inputs = method.copy(), [*map(node.inputsAt, places)]
    body.eraseInput(0)
    with graph.insert_point_guard(node):
        absent = [graph.insertConstant(None) for _ in [*body.inputs()][len(inputs) :]]
        results = graph.insertGraph(body, [*inputs, *absent])
    if node.outputsSize() > 1:
        results = [*results[0].node().inputs()]
    for old, new in zip(node.outputs(), results, strict=True):
        old.replaceAllUsesWith(new)
    node.destroy()


def clean_script_graph(graph: Any) -> None:
    torch._C._jit_pass_dce(graph)
    torch._C._jit_pass_lint(graph)


def add_script_attribute(module: Any, name: str, text: str) -> None:
    if module._c.hasattr(name):
        module._c.setattr(name, text)
    else:
        module._c._register_attribute(name, torch._C.StringType.get(), text)


def tree_map(change: Callable[[Any], Any], value: Any) -> Any:
    leaves, structure = tree_flatten(value)
    return tree_unflatten([*map(change, leaves)], structure)


def has_other_views(views: list[Tensor]) -> bool:
    """Whether any tensor but these, and those that they were cut from, uses their one storage."""
    known = {id(x) for view in views for x in (view, view._base) if x is not None}
    storage = views[0].untyped_storage()
    # The Python object of the storage counts too.
    return bool(torch._C._storage_Use_Count(storage._cdata) > len(known) + 1)
