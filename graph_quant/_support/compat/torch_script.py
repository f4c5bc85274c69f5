"""TorchScript: compiling, archives, and editing its graphs."""

import contextlib
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import IO, Any

import torch
from torch import nn

from graph_quant._support.compat.torch_modules import has_forward_hooks
from graph_quant._support.compat.torch_ops import OpOverload
from graph_quant._support.compat.versions import find
from graph_quant._support.quiet import quietly
from graph_quant_runtime.locks import Lock

_profiling_lock = Lock()


def _jit(name: str, private_module: str, *args: object, **kwargs: object) -> Any:
    function = find("TorchScript", f"torch.jit:{name}", f"torch.jit.{private_module}:{name}")
    with quietly():
        return function(*args, **kwargs)


def jit_script(module: nn.Module) -> torch.jit.ScriptModule:
    scripted: torch.jit.ScriptModule = _jit("script", "_script", module)
    return scripted


def jit_save(
    module: nn.Module,
    file: str | os.PathLike[str] | IO[bytes],
    extra_files: dict[str, str] | None = None,
) -> None:
    _jit("save", "_serialization", module, file, _extra_files=extra_files)


def jit_load(file: str | os.PathLike[str] | IO[bytes]) -> torch.jit.ScriptModule:
    module: torch.jit.ScriptModule = _jit("load", "_serialization", file, map_location="cpu")
    return module


def archive_writer(stream: IO[bytes]) -> Any:
    return find("TorchScript", "torch._C:PyTorchFileWriter")(stream)


def archive_reader(stream: IO[bytes]) -> Any:
    return find("TorchScript", "torch._C:PyTorchFileReader")(stream)


def serialize_code(
    module: torch.jit.ScriptModule, storages: list[torch.UntypedStorage], stream: IO[bytes]
) -> dict[str, torch.UntypedStorage]:
    """Writes all of a ScriptModule but those storages. Returns them, by the names that it gave."""
    writer = archive_writer(stream)
    serializer = find("TorchScript", "torch._C:ScriptModuleSerializer")(writer)
    number_of = serializer.storage_context().get_or_add_storage
    named = {f"{number_of(storage)}.storage": storage for storage in storages}
    serializer.serialize(module._c, 0)
    serializer.write_files("code/")
    writer.write_end_of_file()
    return named


def newest_operator_version() -> int:
    return int(find("TorchScript", "torch._C:_get_max_operator_version")())


def jit_unoptimized() -> AbstractContextManager[object]:
    return torch.jit.optimized_execution(False)


@contextlib.contextmanager
def jit_without_profiling() -> Iterator[None]:
    """Gives each method that is first called in here a plain, unoptimized plan for good."""
    set_profiling = getattr(torch._C, "_jit_set_profiling_mode", lambda enabled: enabled)
    with _profiling_lock, jit_unoptimized():
        previous = set_profiling(False)
        try:
            yield
        finally:
            set_profiling(previous)


def jit_freeze(
    module: torch.jit.ScriptModule, *, keeps_methods: bool = True
) -> tuple[Any, dict[str, Any]]:
    """Returns a frozen module over the same tensors, and its methods by name."""
    names = module._c._method_names() if keeps_methods else []
    frozen = find("TorchScript", "torch._C:_freeze_module")(module._c, names)
    methods = {name: frozen._get_method(name) for name in frozen._method_names()}
    return find("TorchScript", "torch.jit._recursive:wrap_cpp_module")(frozen), methods


def script_has_hooks(module: torch.jit.ScriptModule) -> bool:
    return has_forward_hooks(module) or bool(
        module._c._get_forward_hooks() or module._c._get_forward_pre_hooks()
    )


def methods_called_by_forward(module: torch.jit.ScriptModule) -> set[str]:
    found: set[str] = set()
    waiting = {"forward"} & set(module._c._method_names())
    while waiting:
        graph = module._c._get_method(waiting.pop()).graph
        own = next(graph.inputs()).unique()
        calls = graph.findAllNodes("prim::CallMethod")
        names = {node.s("name") for node in calls if node.inputsAt(0).unique() == own}
        waiting |= names - found
        found |= names
    return found


def script_field_names(kind: Any) -> list[str]:
    """Returns the field names of a TorchScript tuple type, which may have none."""
    if kind.annotation_str.startswith("Tuple["):
        return []
    return re.findall(r"(?:^NamedTuple\(|, )(\w+) : ", kind.str())


def op_of(node: "torch.Node") -> OpOverload:
    """Returns the overload that a TorchScript node calls."""
    found = torch._C.parse_schema(node.schema())
    space, name = found.name.split("::")
    return getattr(getattr(getattr(torch.ops, space), name), found.overload_name or "default")


def inline_in_place_of(
    node: "torch.Node", graph: Any, method: "torch.Graph", indices: list[int]
) -> None:
    """Replaces a node by a frozen method, which gets its inputs at `indices` and then None."""
    inputs = [*map(node.inputsAt, indices)]
    body = method.copy()
    body.eraseInput(0)
    with graph.insert_point_guard(node):
        absent = [graph.insertConstant(None) for _ in [*body.inputs()][len(inputs) :]]
        results = graph.insertGraph(body, [*inputs, *absent])
    if node.outputsSize() > 1:
        results = [*results[0].node().inputs()]
    for old, new in zip(node.outputs(), results, strict=True):
        old.replaceAllUsesWith(new)
    node.destroy()


def clean_script_graph(graph: "torch.Graph") -> None:
    torch._C._jit_pass_dce(graph)
    torch._C._jit_pass_lint(graph)


def add_script_attribute(module: torch.jit.ScriptModule, name: str, text: str) -> None:
    if module._c.hasattr(name):
        module._c.setattr(name, text)
    else:
        module._c._register_attribute(name, torch._C.StringType.get(), text)


def is_compiling() -> bool:
    """Whether this thread is inside TorchScript's compiler."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch.jit.") for name in callers)
