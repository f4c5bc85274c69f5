"""Mends the calls that export gets wrong. It would fix a sequence's length to the example's."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_ops, torch_shapes
from graph_quant.graph.nodes import aten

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
