"""Runs `torch.export` on a flat view of the model, whose state is among its inputs and outputs."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant._support.compat import torch_export, torch_shapes, torch_trees
from graph_quant._support.copying import copy_model
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.capture.call import Call, flatten_output
from graph_quant.capture.export_repairs import ExportedCalls, deciding_flags, skip_packed_checks
from graph_quant.capture.state import Snapshot, State, Unreadable, cannot_keep
from graph_quant.graph.effects import may_write
from graph_quant.graph.nodes import is_op
from graph_quant.graph.writes import drop_unseen_writes

# What export puts before the source model's own names.
PREFIX = "model"
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])


@dataclass
class Exported:
    """The program's inputs are the call's tensors, then the state's. Its outputs are the model's,
    then a new value for each tensor of the state that the model replaces."""

    state: State
    program: Any = None
    output_structure: object = None
    # Which tensor of the state each of those last outputs is for.
    replaced: list[int] = field(default_factory=list)
    # What else the model changed in itself.
    also_changed: set[str] = field(default_factory=set)
    # The conditions on sizes that chose which ops the graph has.
    branches: list[Any] = field(default_factory=list)
    # Whether any condition may have: which ops give views decides what a write reaches.
    had_writes: bool = False


class _FlatModel(nn.Module):
    def __init__(self, model: nn.Module, call: Call, result: Exported) -> None:
        super().__init__()
        self.model = model
        # Behind a function, where export does not look for tensors.
        self.run = lambda *tensors: _trace(self.model, call, result, tensors)

    def forward(self, *tensors: Tensor) -> object:
        return self.run(*tensors)


def _trace(model: nn.Module, call: Call, result: Exported, tensors: Sequence[Tensor]) -> Any:
    state, original, count = result.state, Snapshot(model), len(call.tensors)
    indices = {id(leaf): index for index, (_, leaf) in enumerate(state.leaves())}
    given = tensors[count:]
    for name in state.hidden & original.parts.keys():
        original.put(name, Unreadable(name))
    for name, first in state.tensors.items():
        leaves, structure = torch_trees.tree_flatten(first)
        original.put(
            name, torch_trees.tree_unflatten([given[indices[id(x)]] for x in leaves], structure)
        )
    before = Snapshot(model)
    try:
        with (
            ExportedCalls(),
            deciding_flags(),
            torch_shapes.recording_branches(tensors, result.branches),
        ):
            outputs, result.output_structure = flatten_output(call.run(model, tensors[:count]))
        after = Snapshot(model)
    finally:
        for name in state.hidden & original.parts.keys() | state.tensors.keys():
            original.put(name, original.value(name))
    result.also_changed = after.changed_since(before) - state.hidden - state.tensors.keys()
    for name, first in state.tensors.items():
        (old, structure), (new, new_structure) = map(
            torch_trees.tree_flatten, (first, after.value(name))
        )
        if new_structure != structure or not all(isinstance(x, Tensor) for x in new):
            raise cannot_keep(name)
        for leaf, value in zip(old, new, strict=True):
            if value is not given[indices[id(leaf)]]:
                result.replaced.append(indices[id(leaf)])
                outputs.append(value)
    return tuple(outputs)


def dynamic_sizes(tensor: Tensor) -> dict[int, Any]:
    return {axis: torch.export.Dim.AUTO for axis, size in enumerate(tensor.shape) if size > 1}


def _users_line(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames):
        path = Path(frame.filename)
        is_library = any(map(path.is_relative_to, _LIBRARIES)) or "sympy" in path.parts
        if frame.line and path.name not in ("contextlib.py", "functools.py") and not is_library:
            return f" at {frame.filename}, line {frame.lineno} (`{frame.line}`)"
    return ""


def export(model: nn.Module, call: Call, tensors: Sequence[Tensor], state: State) -> Exported:
    """Gives a functional program. `tensors` are dense."""
    result, model = Exported(state), copy_model(model)
    skip_packed_checks(model)
    # Fresh copies: one tensor passed twice would become one input.
    inputs = tuple(x.clone() for x in (*tensors, *(leaf for _, leaf in state.leaves())))
    sizes = [dynamic_sizes(x) if index < len(tensors) else {} for index, x in enumerate(inputs)]
    try:
        with torch_export.exporting(), torch_export.exact_guards():
            result.program = torch.export.export(
                _FlatModel(model, call, result),
                inputs,
                dynamic_shapes=(tuple(sizes),),
                strict=False,
            )
            parts = [x for x in result.program.graph_module.modules() if hasattr(x, "graph")]
            for part in parts:
                drop_unseen_writes(part.graph)
                part.recompile()
            if any(is_op(x) and may_write(x) for part in parts for x in part.graph.nodes):
                result.program, result.had_writes = result.program.run_decompositions({}), True
    except GraphQuantError:
        raise
    except Exception as error:
        cause = first_line(error)[:200]
        if "data-dependent" in cause or "DataDependent" in type(error).__name__:
            cause = "its control flow depends on a tensor's values"
        if Unreadable.__name__ in str(error):
            raise cannot_keep(" or ".join(sorted(state.hidden))) from error
        raise GraphQuantError(
            f"cannot capture the model as a graph{_users_line(error)}: {cause}. "
            "Use graph_quant.quantize_dynamic, which needs no capture."
        ) from error
    return result
