"""Every private or version-dependent torch name that graph-quant uses."""

import contextlib
import functools
import importlib
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import prune

from graph_quant._support.errors import GraphQuantError

OLDEST_TORCH = (2, 10)

if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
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


# TorchScript


def _jit(name: str, private_module: str, *args: Any, **kwargs: Any) -> Any:
    function = _find("TorchScript", f"torch.jit:{name}", f"torch.jit.{private_module}:{name}")
    with ignore_warnings():
        return function(*args, **kwargs)


@contextlib.contextmanager
def ignore_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def jit_script(module: nn.Module) -> torch.jit.ScriptModule:
    scripted: torch.jit.ScriptModule = _jit("script", "_script", module)
    return scripted


def jit_save(module: nn.Module, file: Any, extra_files: dict[str, str] | None = None) -> None:
    _jit("save", "_serialization", module, file, _extra_files=extra_files)


def jit_load(file: Any) -> torch.jit.ScriptModule:
    module: torch.jit.ScriptModule = _jit("load", "_serialization", file, map_location="cpu")
    return module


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


def export_guards(program: torch.export.ExportedProgram) -> list[str]:
    """Python expressions over `L[name]`, the inputs."""
    guards = getattr(program, "_guards_code", None)
    if guards is None:
        raise GraphQuantError(
            f"torch {torch.__version__} does not give an exported program's shape guards, so a "
            "capture could be silently wrong; use quantize_dynamic or a torch listed in the docs"
        )
    return list(guards)


def symbol_of(size: int | torch.SymInt) -> Any:
    """A sympy expression, or the plain int."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else expression


def example_size(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def unflatten_inputs(module: fx.GraphModule, leaves: list[Any]) -> tuple[Any, Any]:
    """The (args, kwargs) of an exported module, from its placeholders' values."""
    spec = getattr(module, "_in_spec", None)
    if spec is None:
        return tuple(leaves), {}
    args, kwargs = _find("export", "torch.utils._pytree:tree_unflatten")(leaves, spec)
    return args, kwargs


def fake_mode_of(value: Any) -> Any:
    return getattr(value, "fake_mode", None)


@contextlib.contextmanager
def shape_inference(fake_mode: Any) -> Iterator[None]:
    """Runs ops on fake tensors, without narrowing what the symbolic sizes may be."""
    shape_env = fake_mode.shape_env
    with fake_mode, shape_env.suppress_guards() if shape_env else contextlib.nullcontext():
        yield


def depends_on_data(op: Any) -> Exception:
    """For a fake kernel to raise: `torch.compile` then runs the op outside its graph."""
    error: Exception = _find(
        "fake kernels", "torch._subclasses.fake_tensor:DataDependentOutputException"
    )(op)
    return error


def assert_tensor(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def sequence_function(name: str) -> Any:
    """What `nn.LSTM` and `nn.utils.rnn` call, as a torch function mode sees it."""
    return getattr(_find("recurrent layers", "torch:_VF"), name)


# Eager modules


def make_storageless(cls: type[Tensor], shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))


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


def disable_transformer_fast_paths(model: nn.Module) -> None:
    """They go around the layers and read the float weights."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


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


def state_hooks(module: nn.Module) -> list[Any]:
    return list(module._state_dict_hooks.values())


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
