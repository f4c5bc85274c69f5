"""Runs `torch.export` on a flat view of the model, whose state is among its inputs and outputs."""

import contextlib
import functools
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graph_quant._support.calls import Args, Function, Kwargs, leaves_of
from graph_quant._support.compat import torch_export, torch_ops, torch_shapes, torch_trees
from graph_quant._support.copying import copy_model
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.capture.call import Call, flatten_output
from graph_quant.capture.state import Snapshot, State, Unreadable, cannot_keep
from graph_quant.graph.effects import drop_unseen_writes, may_write
from graph_quant.graph.nodes import aten, is_op

# What export puts before the source model's own names.
PREFIX = "model"
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])

_NAMESPACE = "graph_quant_capture"
_library = torch.library.Library(_NAMESPACE, "FRAGMENT")
# Export sees stand-ins for the recurrent and packing ops, whose fake kernels keep sizes dynamic.
# Each has its ATen op's schema, and the op replaces it again after export.
REAL_OPS: dict[Any, Any] = {}
_stand_ins: dict[Any, Any] = {}


def _declare_stand_in(op: torch_ops.OpOverload, fake: Function) -> None:
    name = str(op).replace(".", "_")
    signature = str(torch_ops.schema(op)).replace("int total_length", "SymInt total_length")
    _library.define(name + signature[signature.index("(") :])
    torch.library.register_fake(f"{_NAMESPACE}::{name}", fake, lib=_library)
    _stand_ins[op] = getattr(getattr(torch.ops, _NAMESPACE), name).default
    REAL_OPS[_stand_ins[op]] = op


def _fake_recurrent(x: Tensor, state: Tensor | Sequence[Tensor], bidirectional: bool) -> Any:
    states = [state] if isinstance(state, Tensor) else state
    directions = 2 if bidirectional else 1
    output = x.new_empty((*x.shape[:-1], states[0].shape[-1] * directions))
    return output, *(one.new_empty(one.shape) for one in states)


def _fake_pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    unknown = torch.library.get_ctx().new_dynamic_size
    return x.new_empty((unknown(), *x.shape[2:])), lengths.new_empty(unknown())


def _fake_pad(data: Tensor, sizes: Tensor, batch_first: bool, _: float, total: int) -> object:
    unknown = torch.library.get_ctx().new_dynamic_size
    steps = unknown() if isinstance(total, int) and total == 0 else total
    batch = unknown()
    leading = (batch, steps) if batch_first else (steps, batch)
    return data.new_empty((*leading, *data.shape[1:])), sizes.new_empty(batch)


_RECURRENT = {
    torch_ops.sequence_function(name): getattr(aten, name)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}
for _layer in _RECURRENT.values():
    _declare_stand_in(_layer.input, lambda *args: _fake_recurrent(args[0], args[1], args[7]))
    _declare_stand_in(_layer.data, lambda *args: _fake_recurrent(args[0], args[2], args[8]))
_PACKING = {
    torch_ops.sequence_function(name): getattr(aten, name).default
    for name in ("_pack_padded_sequence", "_pad_packed_sequence")
}
_declare_stand_in(aten._pack_padded_sequence.default, _fake_pack)
_declare_stand_in(aten._pad_packed_sequence.default, _fake_pad)


def _flat_bags(ids: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Runs `embedding_bag` on flat ids. Torch's own flattening fixes the bags' length."""
    offsets = torch.arange(ids.shape[0], dtype=ids.dtype) * ids.shape[1]
    if options.get("per_sample_weights") is not None:
        options["per_sample_weights"] = options["per_sample_weights"].flatten()
    options.update(offsets=offsets, include_last_offset=False)
    return nn.functional.embedding_bag(ids.flatten(), weight, **options)


def _depends_on_values(size: object) -> bool:
    return torch_shapes.depends_on_values(torch_shapes.symbol_of(size))


def _guard_squeezed_axes(x: Tensor, *dims: Any, dim: Any = None, **_: object) -> None:
    """Compares each size that a squeeze may drop with 1, since export records no guard for it."""
    if not x.dim():
        return
    named = leaves_of(dims or dim)
    for axis in range(x.dim()) if named == [None] else named:
        if not _depends_on_values(x.shape[axis]):
            bool(x.shape[axis] == 1)


def _with_plain_ones(result: Tensor) -> Tensor:
    """Turns a size of min(1, length), as in `x[:, :1]`, into a 1 that export broadcasts."""
    if not isinstance(result, Tensor) or result.is_nested:
        return result
    for axis, size in enumerate(result.shape):
        formula = torch_shapes.symbol_of(size)
        if isinstance(formula, int) or torch_shapes.depends_on_values(formula):
            continue
        extremes = (formula.subs(dict.fromkeys(formula.free_symbols, n)) for n in (1, 2**20))
        # The last comparison records a guard.
        if torch_shapes.example_size(size) == 1 and all(x == 1 for x in extremes) and size == 1:
            result = result.select(axis, 0).unsqueeze(axis)
    return result


class _ExportedCalls(TorchFunctionMode):
    """A mode that respells the calls at which export would fix a size or miss a guard."""

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in ("squeeze", "squeeze_") and args:
            _guard_squeezed_axes(*args, **kwargs)
        if func is nn.functional.embedding_bag and len(args) == 2 and args[0].dim() == 2:
            return _flat_bags(*args, **kwargs)
        if func in _RECURRENT:
            is_padded = isinstance(args[3], bool)
            func = _RECURRENT[func].input if is_padded else _RECURRENT[func].data
        func = _PACKING.get(func, func)
        if func is aten._pad_packed_sequence.default and _depends_on_values(args[4]):
            # Padding to the longest sequence, as a length of 0 asks too.
            args = (*args[:4], 0)
        result = _stand_ins.get(func, func)(*args, **kwargs)
        if name in ("__getitem__", "slice", "slice.Tensor"):
            return _with_plain_ones(result)
        if func is aten._pack_padded_sequence.default:
            # What `total_length=x.shape[1]` is checked against.
            torch_ops.assume(result[1].shape[0] <= args[0].shape[int(args[2])])
        return result


@contextlib.contextmanager
def _deciding_flags() -> Iterator[None]:
    """Makes `is_causal=length > 1` a bool, as attention refuses it before any mode sees it."""
    stock = nn.functional.scaled_dot_product_attention

    def decided(value: object) -> Any:
        return bool(value) if isinstance(value, torch.SymBool) else value

    @functools.wraps(stock)
    def attention(*args: object, **kwargs: object) -> Tensor:
        return stock(*map(decided, args), **{k: decided(x) for k, x in kwargs.items()})

    with mock.patch.object(nn.functional, "scaled_dot_product_attention", attention):
        yield


def _check_unless_packed(check: Function, x: object, state: object, sizes: Tensor | None) -> None:
    """Skips a layer's check of a packed batch, which needs values. The op checks it too."""
    if sizes is None:
        check(x, state, sizes)


@dataclass
class Exported:
    """An exported program, and what tracing found out about the model.

    The program's inputs are the call's tensors, then the state's. Its outputs are the model's, then
    a new value for each tensor of the state that the model replaces.
    """

    state: State
    program: Any = None
    output_structure: object = None
    # Which tensor of the state each of those last outputs is for.
    replaced: list[int] = field(default_factory=list)
    # What else the model changed in itself.
    also_changed: set[str] = field(default_factory=set)
    # The conditions on sizes that chose which ops the graph has.
    branches: list[Any] = field(default_factory=list)
    # Whether it wrote in place. Then layouts matter too, as views decide what a write reaches.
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
    """Runs the model on export's fake tensors, and notes in `result` what it changed."""
    state = result.state
    count = len(call.tensors)
    given = tensors[count:]
    indices = {id(leaf): index for index, (_, leaf) in enumerate(state.leaves())}
    original = Snapshot(model)
    hidden = state.hidden & original.parts.keys()
    for name in hidden:
        original.put(name, Unreadable(name))
    for name, first in state.tensors.items():
        original.put(name, torch_trees.tree_map(lambda x: given[indices[id(x)]], first))
    before = Snapshot(model)
    try:
        branches = torch_shapes.recording_branches(tensors, result.branches)
        with _ExportedCalls(), _deciding_flags(), branches:
            outputs, result.output_structure = flatten_output(call.run(model, tensors[:count]))
        after = Snapshot(model)
    finally:
        for name in hidden | state.tensors.keys():
            original.put(name, original.value(name))
    result.also_changed = after.changed_since(before) - state.hidden - state.tensors.keys()
    for name, first in state.tensors.items():
        old, structure = torch_trees.tree_flatten(first)
        new, new_structure = torch_trees.tree_flatten(after.value(name))
        if new_structure != structure or not all(isinstance(x, Tensor) for x in new):
            raise cannot_keep(name)
        for leaf, value in zip(old, new, strict=True):
            if value is not given[indices[id(leaf)]]:
                result.replaced.append(indices[id(leaf)])
                outputs.append(value)
    return tuple(outputs)


def dynamic_sizes(tensor: Tensor) -> dict[int, Any]:
    return {axis: torch.export.Dim.AUTO for axis, size in enumerate(tensor.shape) if size > 1}


def cannot_capture(cause: str, where: str = "") -> GraphQuantError:
    return GraphQuantError(
        f"cannot capture the model as a graph{where}: {cause}. "
        "Use graph_quant.quantize_dynamic, which needs no capture."
    )


def _users_line(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames):
        path = Path(frame.filename)
        is_library = any(map(path.is_relative_to, _LIBRARIES)) or "sympy" in path.parts
        if frame.line and path.name not in ("contextlib.py", "functools.py") and not is_library:
            return f" at {frame.filename}, line {frame.lineno} (`{frame.line}`)"
    return ""


def export(model: nn.Module, call: Call, tensors: Sequence[Tensor], state: State) -> Exported:
    """Exports the call as a functional program. `tensors` must be dense."""
    result = Exported(state)
    model = copy_model(model)
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            check = functools.partial(_check_unless_packed, layer.check_forward_args)
            vars(layer)["check_forward_args"] = check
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
                result.program = result.program.run_decompositions({})
                result.had_writes = True
    except GraphQuantError:
        raise
    except Exception as error:
        cause = first_line(error)[:200]
        if "data-dependent" in cause or "DataDependent" in type(error).__name__:
            cause = "its control flow depends on a tensor's values"
        if Unreadable.__name__ in str(error):
            raise cannot_keep(" or ".join(sorted(state.hidden))) from error
        raise cannot_capture(cause, _users_line(error)) from error
    return result
