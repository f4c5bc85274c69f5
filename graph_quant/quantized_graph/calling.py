"""Makes a call of a quantized graph run its program, in place of the code that FX generates."""

import functools
import inspect
import operator

import torch
from torch import Tensor, fx
from torch.fx.graph import PythonCode

from graph_quant._support.calls import Args
from graph_quant._support.compat import torch_dispatch, torch_export, torch_modules, torch_ops
from graph_quant._support.errors import GraphQuantError
from graph_quant.graph.guards import check_sizes
from graph_quant.graph.module import CapturedModule
from graph_quant.graph.nodes import is_op
from graph_quant.passes.lower_to_program import lower_to_program
from graph_quant.program.program import needed_steps
from graph_quant.program.running import BoundProgram, bundled
from graph_quant.quantized_graph.script_source import program_of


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


def _raise_as_torch_does(module: fx.GraphModule, args: Args) -> None:
    """Makes a failed call again with no native step and no write, for the error that users know."""
    program = lower_to_program(module.graph, native_steps=False)
    steps = [x for x in program.steps if not getattr(x.op, "__name__", "").startswith("copy_")]
    weights = [operator.attrgetter(name)(module) for name in program.weights.values()]
    try:
        with torch.random.fork_rng(devices=[]):
            program.with_steps(needed_steps(steps, program.outputs)).run(*args, *weights)
    except Exception as error:
        raise error from None


class _RunningProgram:
    """A graph's program as a function. The kernels hold its weights, until one is replaced."""

    def __init__(self, module: fx.GraphModule, signature: inspect.Signature) -> None:
        self._program, self._signature = program_of(module), signature
        self._runnable = bundled(self._program)
        self._has_native_steps = any(step.is_native for step in self._program.steps)
        self._are_own_buffers = set(self._program.weights.values()) <= {
            name for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)
        }
        self._buffers: list[Tensor | None] = []
        self._bound: BoundProgram | None = None

    def _with_weights(self, module: fx.GraphModule) -> BoundProgram:
        buffers = [*torch_modules.buffers(module)]
        bound, known = self._bound, self._buffers
        is_same = len(buffers) == len(known) and all(map(operator.is_, buffers, known))
        if bound and is_same and self._are_own_buffers:
            return bound
        weights = [operator.attrgetter(name)(module) for name in self._program.weights.values()]
        if not (bound and all(map(operator.is_, weights, bound.weights))):
            bound = BoundProgram(self._program, self._runnable, weights)
        self._bound, self._buffers = bound, buffers
        return bound

    def __call__(self, module: fx.GraphModule, args: Args, kwargs: dict[str, object]) -> object:
        if kwargs or len(args) != len(self._program.inputs):
            bound = self._signature.bind(module, *args, **kwargs)
            bound.apply_defaults()
            args = bound.args[1:]
        try:
            return self._with_weights(module)(*args)
        except RuntimeError:
            if self._has_native_steps:
                _raise_as_torch_does(module, args)
            raise


class RunsItsProgram(fx.GraphModule):
    """A graph whose calls run its program. Whatever traces or watches it sees the nodes."""

    def recompile(self) -> PythonCode:
        code = super().recompile()
        node_by_node = type(self).forward
        signature = inspect.signature(node_by_node)
        names = [node.target for node in self.graph.find_nodes(op="placeholder")]
        # The code of an exported graph unpacks its arguments and packs its results.
        if [*signature.parameters][1:] != names or torch_export.has_trees(self):
            return code
        # Made at the first call, since every edit of the graph recompiles it.
        running: _RunningProgram | None = None

        @functools.wraps(node_by_node)
        def forward(self: fx.GraphModule, /, *args: object, **kwargs: object) -> object:
            nonlocal running
            if torch_dispatch.is_watched() or (args and type(args[0]) is fx.Proxy):
                if torch.jit.is_tracing() and isinstance(self, CapturedModule):
                    _refuse_frozen_numbers(self.graph)
                return node_by_node(self, *args, **kwargs)
            running = running or _RunningProgram(self, signature)
            return running(self, args, kwargs)

        type(self).forward = forward
        return code
