"""Attaches to a graph, whose passes only edit nodes, all that makes it a quantized model."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import TypeVar

from torch import fx, nn

from graph_quant._support.pickling import Reduced, pickled_as, reduced_graph
from graph_quant.capture import capture
from graph_quant.capture.call import split_batch
from graph_quant.graph.module import CapturedModule
from graph_quant.passes._public import capturing, finishing
from graph_quant.quantized_graph.calling import RunsItsProgram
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

# Set on a graph whose `state_dict` has the source model's keys. Unlike the class, FX pickles it.
HAS_KEYS = "graph_quant_has_keys"

Graph = TypeVar("Graph", bound=fx.GraphModule)


class _Running(RunsItsProgram, CapturedModule):
    def __reduce__(self) -> Reduced:
        plain = to_plain(self)
        if HAS_KEYS in vars(self):
            add_to_pickle(plain, self)
        return reduced_graph(plain)


class _UsersGraph(RunsItsProgram):
    def __reduce__(self) -> Reduced:
        """Returns FX's own pickle. That traces the code again, but must not enter our functions."""
        for node in self.graph.nodes:
            if inspect.isfunction(node.target) and node.target.__module__.startswith("graph_quant"):
                node.meta["is_wrapped"] = True
        self.recompile()
        return super().__reduce__()


class _Finished(WithSourceKeys):
    def __prepare_scriptable__(self) -> nn.Module:
        """Returns what `torch.jit.script` compiles instead, since it cannot read FX's own code."""
        return stand_in_while_scripted(self)


@functools.cache
def _finished_class(base: type) -> type:
    bases = (_Finished, base) if base is _Running else (_Finished, _UsersGraph, base)
    return type(base.__name__, bases, {"__module__": base.__module__})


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


@capturing.provide
def _capture_in_place(module: fx.GraphModule, example_inputs: object) -> None:
    captured = capture(module, *split_batch(example_inputs))
    members = dict(vars(captured))
    vars(module).clear()
    vars(module).update(members)
    module.__class__ = type(captured)
    module.graph = captured.graph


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
