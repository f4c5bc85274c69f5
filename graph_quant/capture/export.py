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

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_export, torch_ops, torch_shapes, torch_trees
from graph_quant._support.copying import copy_model
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.capture.call import Call, flatten_output
from graph_quant.capture.state import Snapshot, State, Unreadable, cannot_keep
from graph_quant.graph.effects import drop_unseen_writes, may_write
from graph_quant.graph.nodes import aten, is_op

_NAMESPACE = "graph_quant_capture"
_library = torch.library.Library(_NAMESPACE, "FRAGMENT")
# Each stand-in has its ATen op's schema, and the op takes its place again after export.
REAL_OPS: dict[Any, Any] = {}
_stand_ins: dict[Any, Any] = {}


def _declare(op: torch_ops.OpOverload, fake: Function) -> None:
    name = str(op).replace(".", "_")
    signature = str(torch_ops.schema(op)).replace("int total_length", "SymInt total_length")
    _library.define(name + signature[signature.index("(") :])
    torch.library.register_fake(f"{_NAMESPACE}::{name}", fake, lib=_library)
    _stand_ins[op] = getattr(getattr(torch.ops, _NAMESPACE), name).default
    REAL_OPS[_stand_ins[op]] = op


def _layer_outputs(x: Tensor, state: Tensor | Sequence[Tensor], bidirectional: bool) -> Any:
    states = [state] if isinstance(state, Tensor) else state
    output = x.new_empty((*x.shape[:-1], states[0].shape[-1] * (2 if bidirectional else 1)))
    return output, *(one.new_empty(one.shape) for one in states)


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    unknown = torch.library.get_ctx().new_dynamic_size
    return x.new_empty((unknown(), *x.shape[2:])), lengths.new_empty(unknown())


def _pad(data: Tensor, sizes: Tensor, batch_first: bool, _: float, total: int) -> object:
    unknown = torch.library.get_ctx().new_dynamic_size
    steps, batch = unknown() if isinstance(total, int) and total == 0 else total, unknown()
    leading = (batch, steps) if batch_first else (steps, batch)
    return data.new_empty((*leading, *data.shape[1:])), sizes.new_empty(batch)


_LAYERS = {
    torch_ops.sequence_function(name): getattr(aten, name)
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}
for _layer in _LAYERS.values():
    _declare(_layer.input, lambda *args: _layer_outputs(args[0], args[1], args[7]))
    _declare(_layer.data, lambda *args: _layer_outputs(args[0], args[2], args[8]))
_PACKING = {
    torch_ops.sequence_function(name): getattr(aten, name).default
    for name in ("_pack_padded_sequence", "_pad_packed_sequence")
}
_declare(aten._pack_padded_sequence.default, _pack)
_declare(aten._pad_packed_sequence.default, _pad)


def _flat_bags(ids: Tensor, weight: Tensor, **options: Any) -> Tensor:
    """Torch's own way to flatten bags of one length fixes that length."""
    offsets = torch.arange(ids.shape[0], dtype=ids.dtype) * ids.shape[1]
    if options.get("per_sample_weights") is not None:
        options["per_sample_weights"] = options["per_sample_weights"].flatten()
    options.update(offsets=offsets, include_last_offset=False)
    return nn.functional.embedding_bag(ids.flatten(), weight, **options)


def _ask_which_axes_go(x: Tensor, dim: Any = None) -> None:
    """A squeeze branches on sizes, and export does not ask."""
    for axis in range(x.dim()) if dim is None else [dim] if isinstance(dim, int) else dim:
        if x.dim() and not torch_shapes.depends_on_values(torch_shapes.symbol_of(x.shape[axis])):
            bool(x.shape[axis] == 1)


def _with_plain_ones(result: Tensor) -> Tensor:
    """`x[:, :1]` has size min(1, length), which export would not broadcast."""
    is_plain = isinstance(result, Tensor) and not result.is_nested
    for axis, size in enumerate(result.shape if is_plain else ()):
        formula = torch_shapes.symbol_of(size)
        if isinstance(formula, int) or torch_shapes.depends_on_values(formula):
            continue
        values = (formula.subs(dict.fromkeys(formula.free_symbols, n)) for n in (1, 2**20))
        if (
            torch_shapes.example_size(size) == 1
            and all(value == 1 for value in values)
            and size == 1
        ):
            result = result.select(axis, 0).unsqueeze(axis)
    return result


def _decided(value: object) -> Any:
    """Torch's functions take no symbolic flag, as in `is_causal=length > 1`."""
    return bool(value) if isinstance(value, torch.SymBool) else value


class ExportedCalls(TorchFunctionMode):
    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if getattr(func, "__name__", "") in ("squeeze", "squeeze_") and args:
            _ask_which_axes_go(
                args[0], args[1:] if len(args) > 2 else [*args, (kwargs or {}).get("dim")][1]
            )
        if func is nn.functional.embedding_bag and len(args) == 2 and args[0].dim() == 2:
            return _flat_bags(*args, **kwargs or {})
        if func in _LAYERS:
            func = _LAYERS[func].input if isinstance(args[3], bool) else _LAYERS[func].data
        func = _PACKING.get(func, func)
        if func is aten._pad_packed_sequence.default and torch_shapes.depends_on_values(
            torch_shapes.symbol_of(args[4])
        ):
            # Padding to the longest sequence, as a length of 0 asks too.
            args = (*args[:4], 0)
        result = _stand_ins.get(func, func)(*args, **kwargs or {})
        if getattr(func, "__name__", "") in ("__getitem__", "slice", "slice.Tensor"):
            return _with_plain_ones(result)
        if func is aten._pack_padded_sequence.default:
            # What `total_length=x.shape[1]` is checked against.
            torch_ops.assume(result[1].shape[0] <= args[0].shape[int(args[2])])
        return result


@contextlib.contextmanager
def deciding_flags() -> Iterator[None]:
    """Attention refuses a symbolic `is_causal` before any mode sees the call."""
    stock = nn.functional.scaled_dot_product_attention

    @functools.wraps(stock)
    def attention(*args: object, **kwargs: object) -> Tensor:
        return stock(*map(_decided, args), **{k: _decided(x) for k, x in kwargs.items()})

    with mock.patch.object(nn.functional, "scaled_dot_product_attention", attention):
        yield


def skip_packed_checks(model: nn.Module) -> None:
    """A layer checks a packed batch by its values, which export lacks. The op checks it too."""
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):

            def check(
                x: object,
                state: object,
                sizes: Tensor | None,
                full: Function = layer.check_forward_args,
            ) -> None:
                if sizes is None:
                    full(x, state, sizes)

            vars(layer)["check_forward_args"] = check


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
