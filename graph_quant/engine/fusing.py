"""Takes a trace through the passes, and writes the graph that they leave as a plan."""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from graph_quant._support.calls import leaves_of, map_leaves
from graph_quant._support.compat import torch_ops
from graph_quant._support.tensors import in_order, is_dense
from graph_quant.config import Config
from graph_quant.engine.size_guards import SizeGuards, SizeObserver
from graph_quant.engine.trace import Trace
from graph_quant.graph.editing import find
from graph_quant.graph.effects import may_return_view
from graph_quant.graph.module import IS_SIDE
from graph_quant.graph.nodes import calls
from graph_quant.graph.observed import Size, Source
from graph_quant.ops import ops
from graph_quant.passes.fuse_attention import set_attention_precision
from graph_quant.passes.grow_caches import grow_caches
from graph_quant.passes.lower_to_program import Lowering
from graph_quant.passes.pipeline import FUSE_QUANTIZED_LAYERS, run_passes
from graph_quant.passes.share_rotations import share_rotations
from graph_quant.passes.skip_padding import pack_padding, zero_padding
from graph_quant.program.program import Program, ProgramBuilder, Slot, Step, needed_steps
from graph_quant.program.running import BoundProgram, bundled
from graph_quant_runtime.locks import cached_property

# The key of an input's slot in its node's `meta`.
_SLOT = "graph_quant.slot"


@dataclass(frozen=True)
class Plan:
    """The program for a trace, and what another trace must have to use it too.

    The program's inputs and weights have the slots that the trace gives them.
    """

    program: Program
    size_guards: SizeGuards
    # Pairs of inputs that must hold the same values: layers that share a rotation are merged.
    equal_inputs: list[tuple[int, int]]
    # What runs eagerly, and why.
    notes: list[str]

    @cached_property
    def _runnable(self) -> Program:
        return bundled(self.program)

    def takes(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the inputs that the program treats as one are equal in this call too."""
        return all(torch.equal(tensors[a], tensors[b]) for a, b in self.equal_inputs)

    def inputs_among(self, tensors: Sequence[object], sizes: Sequence[object]) -> list[object]:
        return [(sizes if slot.is_size else tensors)[slot.index] for slot in self.program.inputs]

    def _weights_among(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[slot.index] for slot in self.program.weights]

    def run(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Any:
        return self._runnable.run(*self.inputs_among(tensors, sizes), *self._weights_among(tensors))

    def with_weights(self, tensors: Sequence[Tensor]) -> BoundProgram:
        return BoundProgram(self.program, self._runnable, self._weights_among(tensors))


def _program_for(trace: Trace, steps: Sequence[Step], size_count: int) -> Program:
    inputs = {Slot(index): f"input_{index}" for index in trace.activations}
    inputs |= {Slot(index, is_size=True): f"size_{index}" for index in range(size_count)}
    weights = {Slot(index): f"weight_{index}" for index in trace.weights}
    outputs = [*map(Slot, trace.outputs)]
    return Program(inputs, weights, needed_steps(steps, outputs), outputs)


def unfused(trace: Trace) -> Plan:
    """Returns a plan that calls the ops as they were called."""
    sources = [Source(index, None) for index in range(len(trace.sizes))]
    program = _program_for(trace, trace.steps, len(sources))
    return Plan(program, SizeGuards([], [], sources), equal_inputs=[], notes=[])


class _Module(fx.GraphModule):
    """A graph module that only the passes read, so that it needs no code and no `state_dict`."""

    def recompile(self) -> Any:
        return None


def _as_module(trace: Trace, inputs: Sequence[Tensor], observer: SizeObserver) -> _Module:
    module = _Module(nn.Module(), fx.Graph())
    graph = fx.Graph()
    nodes: dict[int, Node] = {}
    weights = set(trace.weights)
    for index in [*trace.activations, *trace.weights]:
        name, is_weight = f"input_{index}", index in weights
        if is_weight:
            vars(module)[name] = inputs[index]
        nodes[index] = graph.create_node("get_attr" if is_weight else "placeholder", name)
        nodes[index].meta["val"] = observer.value(index, is_fixed=is_weight)
        nodes[index].meta[_SLOT] = Slot(index)

    def as_argument(leaf: object) -> object:
        if not isinstance(leaf, Slot):
            return leaf
        return observer.size(leaf.index) if leaf.is_size else nodes[leaf.index]

    for step in needed_steps(trace.steps, [*map(Slot, trace.owners)]):
        assert callable(step.op)
        node = graph.call_function(step.op, *map_leaves(as_argument, (step.args, step.kwargs)))
        values = node.meta["val"] = [observer.value(slot.index) for slot in step.results]
        for index, (slot, value) in enumerate(zip(step.results, values, strict=True)):
            item = graph.call_function(operator.getitem, (node, index)) if step.gives_list else node
            item.meta["val"] = value
            nodes[slot.index] = item
    graph.output(tuple(nodes[index] for index in trace.owners))
    module.graph = graph
    vars(module)[IS_SIDE] = True
    return module


def _share_rotations(module: _Module, inputs: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Returns the indices of each pair of inputs that are equal rotations, and now one node."""
    pairs = share_rotations(module, lambda node: inputs[node.meta[_SLOT].index])
    return [(kept.meta[_SLOT].index, other.meta[_SLOT].index) for kept, other in pairs]


def _sizes_as_inputs(graph: fx.Graph, observer: SizeObserver) -> list[Source]:
    """Turns each size among the nodes' arguments into a fixed number or a placeholder."""
    placeholders: dict[Source, Node] = {}

    def as_input(leaf: object) -> object:
        source = observer.leader(leaf) if isinstance(leaf, Size) else leaf
        if not isinstance(source, Source):
            return source
        if source not in placeholders:
            with graph.inserting_before(next(iter(graph.nodes))):
                node = graph.placeholder(f"size_{len(placeholders)}")
            node.meta.update({"val": leaf, _SLOT: Slot(len(placeholders), is_size=True)})
            placeholders[source] = node
        return placeholders[source]

    for node in list(graph.nodes):
        if any(isinstance(leaf, Size) for leaf in leaves_of(node.args)):
            node.args = map_leaves(as_input, node.args)
    return [*placeholders]


def _with_own_memory(
    results: Sequence[Tensor], orders: Sequence[tuple[int, ...] | None]
) -> list[Tensor]:
    """Returns each tensor as the only user of its storage, with its axes in the given order.

    An empty order means contiguous, which is quicker to check. None leaves the tensor as it is.
    """
    owners, addresses = [], set()
    for x, order in zip(results, orders, strict=True):
        if order is None:
            owners.append(x)
            continue
        storage = x.untyped_storage()
        fills_it = storage.nbytes() == x.nbytes and storage.data_ptr() not in addresses
        is_in_order = is_dense(x, order) if order else x.is_contiguous()
        addresses.add(storage.data_ptr())
        owners.append(x if fills_it and is_in_order else in_order(x, order or range(x.dim())))
    return owners


def _output_step(graph: fx.Graph, trace: Trace, computed: Sequence[Slot]) -> Step:
    """Returns a step that gives the owners the strides and the memory that eager ops would."""

    def wanted_order(node: Node, owner: int) -> tuple[int, ...] | None:
        if calls(node, ops.append.default):
            # A cache that has grown in place stays in its buffer.
            return None
        order = trace.layouts[owner].order
        return () if order == sorted(order) else tuple(order)

    outputs: Any = graph.output_node().args[0]
    orders = [*map(wanted_order, outputs, trace.owners)]
    owners = tuple(map(Slot, trace.owners))
    return Step(_with_own_memory, ([*computed], orders), results=owners, gives_list=True)


def _view_steps(trace: Trace, sources: list[Source]) -> list[Step]:
    """Returns the steps that take the outputs from their owners. Adds their sizes to `sources`."""

    def with_plans_sizes(leaf: object) -> object:
        if not (isinstance(leaf, Slot) and leaf.is_size):
            return leaf
        sources.append(Source(leaf.index, None))
        return Slot(len(sources) - 1, is_size=True)

    owners = set(map(Slot, trace.owners))
    others = [step for step in trace.steps if owners.isdisjoint(step.results)]
    views = needed_steps(others, [*map(Slot, trace.outputs)])
    return [replace(view, args=map_leaves(with_plans_sizes, view.args)) for view in views]


def _as_program(
    graph: fx.Graph, trace: Trace, sources: list[Source], *, native_steps: bool
) -> Program:
    views = _view_steps(trace, sources)
    slots = {node: node.meta[_SLOT] for node in graph.nodes if _SLOT in node.meta}
    builder = ProgramBuilder(first_index=len(trace.layouts) + len(sources))
    lowering = Lowering(builder, slots)
    if native_steps:
        lowering.add_with_native_steps(graph, exposed=set(), in_torch=set())
    else:
        lowering.add_calls(graph)
    steps = [*builder.steps, _output_step(graph, trace, lowering.outputs), *views]
    return _program_for(trace, steps, len(sources))


def _notes_on_unfused_ops(program: Program) -> list[str]:
    called = [step.op for step in program.steps if isinstance(step.op, torch_ops.OpOverload)]
    names = Counter(
        torch_ops.overload_packet_name(op)[1]
        for op in called
        if op.namespace != "graph_quant" and not may_return_view(op)
    )
    del names["sym_size"]
    listed = [name if count == 1 else f"{name} x {count}" for name, count in names.most_common()]
    return [f"no fused op covers: {', '.join(listed)}"] if listed else []


def _skip_padding(module: _Module, trace: Trace) -> list[str]:
    """Makes the graph skip padded positions, and returns notes on where it cannot."""
    if not find(module, ops.attention.default):
        return []
    outputs: Any = module.graph.output_node().args[0]
    reasons = zero_padding(module, () if trace.is_last else outputs)
    pack_padding(module.graph)
    return [f"padding is computed: {reason}" for reason in dict.fromkeys(reasons)]


def fuse(trace: Trace, inputs: Sequence[Tensor], config: Config, *, native_steps: bool) -> Plan:
    observer = SizeObserver(trace.layouts, trace.sizes)
    module = _as_module(trace, inputs, observer)
    equal_inputs = _share_rotations(module, inputs)
    run_passes(module, FUSE_QUANTIZED_LAYERS, config)
    if trace.grows_caches:
        grow_caches(module)
    set_attention_precision(module, config)
    notes = _skip_padding(module, trace) if config.skip_padding else []
    sources = _sizes_as_inputs(module.graph, observer)
    program = _as_program(module.graph, trace, sources, native_steps=native_steps)
    # A module and its graph refer to each other, and would keep the weights until a collection.
    for index in trace.weights:
        del vars(module)[f"input_{index}"]
    notes = _notes_on_unfused_ops(program) + notes
    return Plan(program, observer.guards(sources), equal_inputs, notes)
