"""`torch.export`: the settings that capture needs, and what its programs hold."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn

from graph_quant._support.compat.torch_ops import OpOverload
from graph_quant._support.compat.torch_shapes import depends_on_values, symbol_of
from graph_quant._support.compat.torch_trees import tree_unflatten
from graph_quant._support.compat.versions import TORCH_VERSION, find
from graph_quant._support.locks import expect_tracing, turn
from graph_quant._support.quiet import quietly


def _exact_slice(
    _: object,
    op: OpOverload,
    x: Tensor,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Tensor:
    """Slices a fake tensor. Older torch takes a length that it cannot bound for data."""
    holds = find("export", "torch.fx.experimental.symbolic_shapes:statically_known_true")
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
    sizes[dim] = (at_least_zero(last - first) + step - 1) // step
    strides[dim] = strides[dim] * step
    return x.as_strided(sizes, strides, offset)


def _exact_slices() -> AbstractContextManager[object]:
    kernels = find("export", "torch._subclasses.fake_impls:op_implementations_dict")
    stock = kernels[torch.ops.aten.slice.Tensor]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        bounds = map(symbol_of, (*args[3:], *kwargs.values()))
        return (stock if any(map(depends_on_values, bounds)) else _exact_slice)(*args, **kwargs)

    return mock.patch.dict(kernels, {torch.ops.aten.slice.Tensor: kernel})


def _unguarded_convolutions() -> AbstractContextManager[object]:
    """Keeps the choice of oneDNN from limiting the batch to under 16, or to at least 16."""
    select = torch._C._select_conv_backend

    def select_unguarded(*args: Any, **kwargs: Any) -> object:
        x = args[0] if args else kwargs["input"]
        with x.fake_mode.shape_env.suppress_guards():
            return select(*args, **kwargs)

    return mock.patch.object(torch._C, "_select_conv_backend", select_unguarded)


@contextlib.contextmanager
def exact_guards() -> Iterator[None]:
    """Stops export from assuming, with no guard, that no size is 0 or 1."""
    shapes = "torch.fx.experimental.symbolic_shapes"
    make = find("export", f"{shapes}:make_symbol")

    def may_be_zero(*args: object, positive: bool | None = None, **facts: object) -> object:
        sign = {"nonnegative": True} if positive else {"positive": positive}
        return make(*args, **facts, **sign)

    oblivious = find("export", "torch.fx.experimental._config:patch")(backed_size_oblivious=True)
    with oblivious, mock.patch(f"{shapes}.make_symbol", may_be_zero), contextlib.ExitStack() as old:
        if TORCH_VERSION < (2, 13):
            old.enter_context(_exact_slices())
            old.enter_context(_unguarded_convolutions())
        yield


@contextlib.contextmanager
def _no_change() -> Iterator[None]:
    yield


def _annotating_on_this_thread_only() -> AbstractContextManager[object]:
    """Stops other threads' compiled calls from editing this export's node metadata."""
    annotate = find("export", "torch.fx.traceback:annotate")
    exporter = threading.get_ident()
    return mock.patch(
        "torch.fx.traceback.annotate",
        lambda notes: annotate(notes) if threading.get_ident() == exporter else _no_change(),
    )


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Sets up for `torch.export`, without those of its steps that only do harm here."""
    harmful = {
        # It switches mkldnn off for every thread.
        "torch.export._trace._ignore_backend_decomps": _no_change,
        # It only words hints about sizes, and sympy fails on those of strided slices.
        "torch.fx.experimental.symbolic_shapes.DimConstraints.solve": lambda _: None,
    }
    expect_tracing()
    with turn(), quietly(), torch.no_grad(), contextlib.ExitStack() as patches:
        for name, stand_in in harmful.items():
            with contextlib.suppress(AttributeError):
                patches.enter_context(mock.patch(name, stand_in))
        # Choosing that back end would limit a convolution's batch to under 16, or to at least 16.
        patches.enter_context(torch.backends.nnpack.flags(enabled=False))
        patches.enter_context(_annotating_on_this_thread_only())
        yield


def drop_layout_guards(program: torch.export.ExportedProgram) -> None:
    """Drops the `!=` guards, which only chose strides if the graph has no Python branches."""
    guards = getattr(program, "_guards_code", [])
    guards[:] = [x for x in guards if " != " not in x or " == " in x]


def is_export_guard(layer: nn.Module) -> bool:
    return type(layer).__name__ == "GuardsFn"


def is_graph_attribute(node: fx.Node) -> bool:
    if node.op != "get_attr" or "." in str(node.target):
        return False
    return isinstance(getattr(node.graph.owning_module, str(node.target), None), fx.GraphModule)


def unflatten_inputs(module: fx.GraphModule, leaves: list[Any]) -> tuple[Any, Any]:
    """Returns the (args, kwargs) of an exported module, from its placeholders' values."""
    spec = getattr(module, "_in_spec", None)
    return (tuple(leaves), {}) if spec is None else tree_unflatten(leaves, spec)


def replace_graph(module: fx.GraphModule, graph: fx.Graph) -> None:
    """Replaces the graph, and keeps the way that the module takes and returns its values."""
    graph._codegen = module.graph._codegen
    module.graph = graph


def has_trees(module: nn.Module) -> bool:
    """Whether a graph's code unpacks its arguments and packs its results, as an export's does."""
    return hasattr(module, "_in_spec")
