"""Compiles a graph's source into a ScriptModule."""

import contextlib
import functools
import itertools
import linecache
import re
import weakref
from typing import Any, cast

import torch
from torch import Tensor, fx, nn

from graph_quant._support.compat import (
    torch_export,
    torch_modules,
    torch_ops,
    torch_script,
    torch_shapes,
)
from graph_quant._support.errors import first_line
from graph_quant._support.placement import guard_placement
from graph_quant._support.quiet import quietly
from graph_quant.capture import capture
from graph_quant.graph.constants import origins
from graph_quant.graph.keywords import accept_keywords
from graph_quant.graph.module import Branch, CapturedModule
from graph_quant.passes._public import HISTORY
from graph_quant.passes.guard_gradients import guard_gradients
from graph_quant.quant.state import refusal
from graph_quant.quantized_graph.script_source import Source, cannot_lower
from graph_quant.record import attach_summary, own_summary, summary

_serial = itertools.count()
_graphs_of_stand_ins: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()


def check_dtypes(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, own in module.state_dict().items():
        given = state.get(prefix + name, own)
        if not own.is_floating_point() and (given.dtype, given.shape) != (own.dtype, own.shape):
            why = "it has another scheme, which a module of this kind cannot adopt"
            raise refusal(prefix + name, f"{why}; load it into a result of quantize")


def fix_schemes(module: nn.Module) -> None:
    """Makes a module refuse other schemes and casts, which torch would apply to any tensor.

    Lowered modules and graphs of format 1 need it.
    """
    torch_modules.add_load_hook(module, check_dtypes)
    guard_placement(module, summary(module).dtype)


def with_guards(module: fx.GraphModule) -> fx.GraphModule:
    """Returns the graph with its guards as nodes, which for an exported one means a new capture.

    A traced graph knows no shapes, and is returned as it is.
    """
    values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    if isinstance(module, CapturedModule) or not any(isinstance(x, Tensor) for x in values):
        return module
    leaves = [
        torch.ones([*map(torch_shapes.example_size, value.shape)], dtype=value.dtype)
        if isinstance(value, Tensor)
        else value
        for value in values
    ]
    captured = capture(module, *torch_export.unflatten_inputs(module, leaves))
    vars(captured)[HISTORY] = vars(module).get(HISTORY, ())
    guard_gradients(captured)
    captured.recompile()
    return captured


@functools.lru_cache(64)
def _holder_class(
    lines: tuple[str, ...], names: tuple[tuple[str, object], ...]
) -> tuple[type[nn.Module], str, list[str]]:
    """Returns a class with that source. It is cached, as torch never frees what it has compiled."""
    serial = next(_serial)
    # TorchScript caches classes by name, and reads their source through linecache.
    name = f"QuantizedModel{serial}"
    file = f"<graph_quant source {serial}>"
    text = [f"class {name}(torch.nn.Module):\n", *(f"    {line}\n" for line in lines)]
    scope: dict[str, Any] = {**dict(names), "__name__": "graph_quant_lowered"}
    exec(compile("".join(text), file, "exec"), scope)
    return scope[name], file, text


def _holder_of(module: fx.GraphModule) -> tuple[nn.Module, Source, str]:
    """Returns a scriptable module over the graph's tensors, its source, and its file's name."""
    source = Source(module)
    kind, file, text = _holder_class(tuple(x for x, _ in source.lines), tuple(source.names.items()))
    linecache.cache[file] = (0, None, text, file)
    holder = kind()
    for attribute, member in torch_modules.members(module).items():
        if isinstance(member, Branch):
            sides = {"then": script_graph(member.then), "otherwise": script_graph(member.otherwise)}
            holder.add_module(attribute, nn.ModuleDict(sides))
        elif isinstance(member, nn.Module):
            holder.add_module(attribute, member)
        elif member is not None:
            is_state = attribute in origins(module) and origins(module)[attribute].is_state
            holder.register_buffer(attribute, member.clone() if is_state else member.detach())
    attach_summary(holder, own_summary(module))
    return holder.train(module.training), source, file


@functools.lru_cache(64)
def _stand_in_class(holder_class: type) -> type:
    def getattribute(self: nn.Module, name: str) -> object:
        if torch_script.is_compiling():
            return object.__getattribute__(self, name)
        if name == "__class__":
            # `isinstance` would not believe a class that has changed while it asked.
            return type(_graphs_of_stand_ins[self])
        graph = _graphs_of_stand_ins.pop(self)
        object.__setattr__(self, "__dict__", vars(graph))
        object.__setattr__(self, "__class__", type(graph))
        return getattr(self, name)

    members = {"__getattribute__": getattribute, "__module__": holder_class.__module__}
    return type(holder_class.__name__, (holder_class,), members)


def stand_in_while_scripted(graph: fx.GraphModule) -> nn.Module:
    """Returns a scriptable module that turns into the graph at its first use after scripting.

    Torch puts it in the graph's place in the module that contains the graph, and leaves it there.
    """
    holder, _, _ = _holder_of(with_guards(graph))
    _graphs_of_stand_ins[holder] = graph
    holder.__class__ = _stand_in_class(cast(type, type(holder)))
    return holder


@quietly()
def script_graph(module: fx.GraphModule) -> torch.jit.ScriptModule:
    holder, source, file = _holder_of(module)
    try:
        return torch_script.jit_script(holder)
    except Exception as error:
        line = re.search(rf'{re.escape(file)}", line (\d+)', str(error))
        what = source.lines[int(line[1]) - 2][1] if line else None
        if not isinstance(what, torch_ops.OpOverload):
            what = "the graph" if what is None else getattr(what, "__qualname__", what)
        raise cannot_lower(what, first_line(error).rstrip(":.")) from error
    finally:
        del linecache.cache[file]


def _refused_value(kind: "torch.JitType") -> object:
    """Returns a value of a TorchScript type that the input guards refuse."""
    if isinstance(kind, torch.TupleType):
        return tuple(map(_refused_value, kind.elements()))
    empty: dict[str, object] = {"ListType": [], "DictType": {}}
    unusual: Tensor = torch.empty([0] * 16)
    return unusual if isinstance(kind, torch.TensorType) else empty.get(kind.kind())


def _skip_warm_up(module: torch.jit.ScriptModule) -> None:
    """Fixes the module's execution plan now, by a call that its first guard stops.

    Left alone, the JIT spends the first calls profiling and optimizing, and gains nothing.
    """
    if own_summary(module).example is None:
        return
    forward: Any = module.forward
    values = [_refused_value(argument.type) for argument in forward.schema.arguments[1:]]
    with torch_script.jit_without_profiling(), contextlib.suppress(torch.jit.Error, RuntimeError):
        forward(*values)


def finish_script(module: torch.jit.ScriptModule) -> torch.jit.ScriptModule:
    """Prepares a module that was just compiled or loaded for its calls and `load_state_dict`."""
    _skip_warm_up(module)
    fix_schemes(module)
    forward = getattr(module, "forward", None)
    accept_keywords(module, (x.name for x in forward.schema.arguments) if forward else ())
    return module
