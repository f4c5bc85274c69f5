"""Compiles a graph's source into a ScriptModule."""

import contextlib
import itertools
import linecache
import re
from typing import Any

import torch
from torch import Tensor, fx, nn

from graph_quant._support import compat
from graph_quant._support.errors import first_line
from graph_quant.export.source import Source, cannot_lower
from graph_quant.graph.module import Branch
from graph_quant.record import attach_summary, own_summary

_serial = itertools.count()


def _scriptable(module: fx.GraphModule) -> tuple[nn.Module, Source, str]:
    source, serial = Source(module), next(_serial)
    # TorchScript caches classes by name, and reads their source through linecache.
    name, file = f"QuantizedModel{serial}", f"<graph_quant source {serial}>"
    lines = [f"class {name}(torch.nn.Module):\n", *(f"    {line}\n" for line, _ in source.lines)]
    linecache.cache[file] = (0, None, lines, file)
    scope = {**source.names, "__name__": "graph_quant_lowered"}
    exec(compile("".join(lines), file, "exec"), scope)
    holder: nn.Module = scope[name]()
    for attribute, member in compat.members(module).items():
        if isinstance(member, Branch):
            sides = {side: script_graph(graph) for side, graph in member.named_children()}  # type: ignore[arg-type]
            holder.add_module(attribute, nn.ModuleDict(sides))
        elif isinstance(member, nn.Module):
            holder.add_module(attribute, member)
        else:
            holder.register_buffer(attribute, member.detach())
    attach_summary(holder, own_summary(module))
    return holder.train(module.training), source, file


def script_graph(module: fx.GraphModule) -> torch.jit.ScriptModule:
    holder, source, file = _scriptable(module)
    try:
        return compat.jit_script(holder)
    except Exception as error:
        place = re.search(rf'{re.escape(file)}", line (\d+)', str(error))
        node = source.lines[int(place[1]) - 2][1] if place else None
        target: Any = node and node.target
        what = "the graph" if node is None else getattr(target, "__qualname__", target)
        raise cannot_lower(
            target if isinstance(target, compat.OpOverload) else what,
            first_line(error).rstrip(":."),
        ) from error
    finally:
        del linecache.cache[file]


def _refused_value(kind: Any) -> Any:
    """A value of a TorchScript type that the input guards refuse."""
    if isinstance(kind, torch.TupleType):
        return tuple(map(_refused_value, kind.elements()))
    empty: dict[str, Any] = {"ListType": [], "DictType": {}}
    unusual: Tensor = torch.empty([0] * 16)
    return unusual if isinstance(kind, torch.TensorType) else empty.get(kind.kind())


def skip_warm_up(module: torch.jit.ScriptModule) -> None:
    """Fixes the module's execution plan now, by a call that its first guard stops.

    Left alone, the JIT spends the first calls profiling and optimizing, and gains nothing.
    """
    if own_summary(module).example is None:
        return
    forward: Any = module.forward
    values = [_refused_value(argument.type) for argument in forward.schema.arguments[1:]]
    with compat.jit_without_profiling(), contextlib.suppress(torch.jit.Error, RuntimeError):
        forward(*values)
