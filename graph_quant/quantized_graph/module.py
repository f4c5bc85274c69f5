"""Attaches to a graph, whose passes only edit nodes, all that makes it a quantized model."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import fx, nn
from torch.fx.graph import PythonCode

from graph_quant._support.compat import torch_dispatch, torch_ops
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.pickling import Reduced, pickled_as, reduced_graph
from graph_quant.graph.guards import check_sizes
from graph_quant.graph.module import CapturedModule
from graph_quant.graph.nodes import is_op
from graph_quant.passes._public import finishing
from graph_quant.program.running import bundled
from graph_quant.quantized_graph.float_graph import (
    add_to_pickle,
    float_graph_of,
    is_float,
    keep_float_graph,
    keeps_float_graph,
    take_from_pickle,
)
from graph_quant.quantized_graph.loading import WithSourceKeys
from graph_quant.quantized_graph.pickles import PlainGraph, from_plain, to_plain
from graph_quant.quantized_graph.script import fix_schemes, stand_in_while_scripted
from graph_quant.quantized_graph.script_source import program_of

# Set on a graph whose `state_dict` has the source model's keys. Unlike the class, FX pickles it.
HAS_KEYS = "graph_quant_has_keys"

Graph = TypeVar("Graph", bound=fx.GraphModule)


def _refuse_frozen_numbers(graph: fx.Graph) -> None:
    """Refuses `torch.jit.trace` if it would fix a size or value, or drop a size guard."""
    for node in graph.nodes:
        gives_number = is_op(node) and not all(
            "Tensor" in str(x.type) for x in torch_ops.schema(node.target).returns
        )
        if gives_number or node.target is check_sizes:
            raise GraphQuantError(
                "torch.jit.trace would fix the sizes of this graph, and give wrong results at "
                "others; use graph_quant.to_torchscript(q) or graph_quant.save, which keep them"
            )


class _RunningProgram:
    """A graph's program as a function, which reads the weights from the module at each call."""

    def __init__(self, module: fx.GraphModule, signature: inspect.Signature) -> None:
        self.program = program_of(module)
        self._runnable = bundled(self.program)
        self._signature = signature
        self._getters = [*map(operator.attrgetter, self.program.weights.values())]

    def __call__(self, module: fx.GraphModule, /, *args: object, **kwargs: object) -> object:
        if kwargs or len(args) != len(self.program.inputs):
            bound = self._signature.bind(module, *args, **kwargs)
            bound.apply_defaults()
            args = bound.args[1:]
        return self._runnable.run(*args, *[get(module) for get in self._getters])


class _Running(CapturedModule):
    def __reduce__(self) -> Reduced:
        plain = to_plain(self)
        if HAS_KEYS in vars(self):
            add_to_pickle(plain, self)
        return reduced_graph(plain)

    def recompile(self) -> PythonCode:
        """Makes a call run the graph's program. Whatever traces or watches it sees the nodes."""
        code = super().recompile()
        node_by_node = type(self).forward
        # Made at the first call, since every edit of the graph recompiles it.
        running: _RunningProgram | None = None

        @functools.wraps(node_by_node)
        def forward(self: fx.GraphModule, /, *args: object, **kwargs: object) -> object:
            nonlocal running
            if torch_dispatch.is_watched():
                if torch.jit.is_tracing():
                    _refuse_frozen_numbers(self.graph)
                return node_by_node(self, *args, **kwargs)
            running = running or _RunningProgram(self, inspect.signature(node_by_node))
            return running(self, *args, **kwargs)

        type(self).forward = forward
        return code


class _Finished(WithSourceKeys):
    def __prepare_scriptable__(self) -> nn.Module:
        """Returns what `torch.jit.script` compiles instead, since it cannot read FX's own code."""
        return stand_in_while_scripted(self)


@functools.cache
def _finished_class(base: type) -> type:
    return type(base.__name__, (_Finished, base), {"__module__": base.__module__})


def _set_base(module: fx.GraphModule, base: type) -> None:
    """Replaces the base of the class that FX has made for this one module."""
    type(module).__bases__ = (base,)
    module.recompile()


def finished(module: Graph) -> Graph:
    """Gives a graph the source model's `state_dict` keys, and returns the same object."""
    if not isinstance(module, _Finished):
        base = _Running if isinstance(module, CapturedModule) else type(module).__bases__[0]
        _set_base(module, _finished_class(base))
        vars(module)[HAS_KEYS] = True
    return module


@finishing.provide
@contextlib.contextmanager
def _around_a_public_pass(module: fx.GraphModule) -> Iterator[None]:
    float_graph = float_graph_of(module)
    was_kept = keeps_float_graph(module)
    yield
    # Until it is quantized, a graph is its own float graph.
    if float_graph is not None and (was_kept or not is_float(module)):
        keep_float_graph(module, float_graph)
    finished(module)


@pickled_as("graph")
def _from_pickle(plain: PlainGraph) -> CapturedModule:
    return finish_unpickled(from_plain(plain))


def finish_unpickled(module: CapturedModule) -> CapturedModule:
    """Finishes an unpickled graph. One that does not know its constants' origins keeps its keys."""
    if HAS_KEYS in vars(module):
        take_from_pickle(module)
        return finished(module)
    _set_base(module, _Running)
    fix_schemes(module)
    return module
