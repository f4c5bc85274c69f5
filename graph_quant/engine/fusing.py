"""Takes a trace through the passes, and writes the graph that they leave as a plan."""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from graph_quant._support.calls import Args
from graph_quant._support.compat import torch_ops
from graph_quant._support.tensors import in_order, is_dense
from graph_quant.config import Config
from graph_quant.engine.inference import PRODUCTS
from graph_quant.engine.layouts import leaves_of, map_leaves
from graph_quant.engine.plan import Plan, Run, Step
from graph_quant.engine.size_guards import Conditions, SizeObserver
from graph_quant.engine.trace import Trace
from graph_quant.graph.editing import drop_dead_nodes, find
from graph_quant.graph.effects import may_be_view
from graph_quant.graph.module import IS_SIDE
from graph_quant.graph.nodes import arguments, calls, function_of, is_op
from graph_quant.graph.observed import Size, Source
from graph_quant.ops import ops
from graph_quant.ops.run import Slot
from graph_quant.passes.bundle_runs import bundle_runs
from graph_quant.passes.fuse_attention import narrow_attention
from graph_quant.passes.grow_caches import grow_caches
from graph_quant.passes.pipeline import FUSE_QUANTIZED_LAYERS, run_passes
from graph_quant.passes.skip_padding import pack_padding, zero_padding


def with_own_memory(results: Sequence[Tensor], orders: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Each tensor as the only user of its storage, with its axes in that order."""
    owners, addresses = [], set()
    for x, order in zip(results, orders, strict=True):
        storage = x.untyped_storage()
        fills_it = storage.nbytes() == x.nbytes and storage.data_ptr() not in addresses
        is_in_order = is_dense(x, order) if order else x.is_contiguous()
        addresses.add(storage.data_ptr())
        owners.append(x if fills_it and is_in_order else in_order(x, order or range(x.dim())))
    return owners


def as_they_are(results: list[Tensor]) -> list[Tensor]:
    return results


def _unusual_order(order: list[int]) -> tuple[int, ...]:
    return () if order == sorted(order) else tuple(order)


def output_steps(
    trace: Trace, computed: list[int], is_grown: list[bool], sources: list[Source]
) -> list[Step]:
    """From the places where a plan has `computed` the trace's owners, to the trace's outputs.
    A cache that has grown in place stays in its buffer. The views' sizes are added to `sources`."""
    plain = [index for index, grown in enumerate(is_grown) if not grown]
    caches = [index for index, grown in enumerate(is_grown) if grown]
    orders = tuple(_unusual_order(trace.layouts[trace.owners[index]].order) for index in plain)

    def step(function: object, indices: list[int], *more: object) -> Step:
        given = [Slot(computed[index]) for index in indices]
        results = tuple(trace.owners[index] for index in indices)
        return Step(function, (given, *more), {}, results, gives_list=True)  # type: ignore[arg-type]

    def with_plans_sizes(leaf: object) -> object:
        if not (isinstance(leaf, Slot) and leaf.is_size):
            return leaf
        sources.append(Source(leaf.index, None))
        return Slot(len(sources) - 1, is_size=True)

    views, needed = [], set(trace.outputs) - set(trace.owners)
    for view in reversed(trace.steps):
        if needed.intersection(view.results):
            views.append(replace(view, args=map_leaves(with_plans_sizes, view.args)))
            needed.update(set(view.reads()) - set(trace.owners))
    return [step(with_own_memory, plain, orders), step(as_they_are, caches), *reversed(views)]


_PLACE, _SIZE = "graph_quant.place", "graph_quant.size"


@dataclass(frozen=True)
class Fused:
    plan: Plan
    conditions: Conditions
    # Pairs of inputs that must hold the same values: layers that share a rotation are merged.
    equal_inputs: list[tuple[int, int]]
    # What runs eagerly, and why.
    notes: list[str]

    def takes(self, inputs: Sequence[Tensor]) -> bool:
        return all(torch.equal(inputs[a], inputs[b]) for a, b in self.equal_inputs)


class _Module(fx.GraphModule):
    """Only the passes read it, so it needs no code and no `state_dict`."""

    def recompile(self) -> Any:
        return None


def _as_module(trace: Trace, inputs: Sequence[Tensor], observer: SizeObserver) -> _Module:
    module, graph = _Module(nn.Module(), fx.Graph()), fx.Graph()
    nodes: dict[int, Node] = {}
    weights = set(trace.weights)
    for place in sorted(range(len(inputs)), key=weights.__contains__):
        name, is_weight = f"input_{place}", place in weights
        if is_weight:
            vars(module)[name] = inputs[place]
        nodes[place] = graph.create_node("get_attr" if is_weight else "placeholder", name)
        nodes[place].meta.update({"val": observer.value(place, is_weight), _PLACE: place})

    def as_argument(leaf: object) -> object:
        if not isinstance(leaf, Slot):
            return leaf
        return observer.size(leaf.index) if leaf.is_size else nodes[leaf.index]

    for step in Plan(len(inputs), trace.steps, trace.owners).steps:
        assert isinstance(step, Step)
        node = graph.call_function(
            step.function, *map_leaves(as_argument, (step.args, step.kwargs))
        )
        node.meta["val"] = [*map(observer.value, step.results)]
        for index, (place, value) in enumerate(zip(step.results, node.meta["val"], strict=True)):
            item = graph.call_function(operator.getitem, (node, index)) if step.gives_list else node
            item.meta["val"], nodes[place] = value, item
    graph.output(tuple(nodes[place] for place in trace.owners))
    module.graph = graph
    vars(module)[IS_SIDE] = True
    return module


def _share_rotations(module: _Module, inputs: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Gives the layers that read one value the same node for equal rotations."""
    pairs: list[tuple[int, int]] = []
    earlier: dict[object, list[Node]] = {}
    for product in find(module, *PRODUCTS):
        given = arguments(product)
        rotation, known = given["rotation"], earlier.setdefault(given["x"], [])
        if rotation is None or rotation in known:
            continue
        place = rotation.meta[_PLACE]
        twin = next((x for x in known if torch.equal(inputs[x.meta[_PLACE]], inputs[place])), None)
        if twin is None:
            known.append(rotation)
        else:
            product.replace_input_with(rotation, twin)
            pairs.append((twin.meta[_PLACE], place))
    return pairs


def _sizes_as_inputs(graph: fx.Graph, observer: SizeObserver) -> list[Source]:
    """Each size among the nodes' arguments becomes a fixed number or a placeholder."""
    placeholders: dict[Source, Node] = {}

    def as_input(leaf: object) -> object:
        source = observer.leader(leaf) if isinstance(leaf, Size) else leaf
        if not isinstance(source, Source):
            return source
        if source not in placeholders:
            with graph.inserting_before(next(iter(graph.nodes))):
                node = graph.placeholder(f"size_{len(placeholders)}")
            node.meta.update({"val": leaf, _SIZE: len(placeholders)})
            placeholders[source] = node
        return placeholders[source]

    for node in list(graph.nodes):
        if any(isinstance(leaf, Size) for leaf in leaves_of(node.args)):
            node.args = map_leaves(as_input, node.args)
    return [*placeholders]


def _as_run(node: Node, args: Args, first_result: int) -> Run:
    """`args` are the node's, with a Slot for each node."""
    program, tensors, sizes = args
    places = [slot.index for slot in tensors]
    # The dispatcher needs one tensor to find the kernel by.
    first_weight = max(1, sum(x.op != "get_attr" for x in arguments(node)["inputs"]))
    result_count = program.rpartition("return")[2].count("%")
    results = tuple(range(first_result, first_result + result_count))
    return Run(program, places[:first_weight], sizes, places[first_weight:], results)


def _as_steps(graph: fx.Graph, first_place: int) -> tuple[list[Step | Run], list[int]]:
    """The steps, and the places of the graph's outputs."""
    steps: list[Step | Run] = []
    slots: dict[Node, Slot] = {}
    count = first_place

    def as_slot(leaf: object) -> object:
        return slots[leaf] if isinstance(leaf, Node) else leaf

    for node in graph.nodes:
        if node in slots:
            continue
        if node.op in ("placeholder", "get_attr"):
            is_size = _SIZE in node.meta
            slots[node] = Slot(node.meta[_SIZE if is_size else _PLACE], is_size)
            continue
        args, kwargs = map_leaves(as_slot, (node.args, node.kwargs))
        if node.op == "output":
            return steps, [slot.index for slot in args[0]]
        if calls(node, ops.run.default):
            steps.append(run := _as_run(node, args, count))
            results = run.results
            items: Any = node.users
            slots.update({item: Slot(results[item.args[1]]) for item in items})
        else:
            results, slots[node] = (count,), Slot(count)
            steps.append(Step(function_of(node), args, kwargs, results))
        count += len(results)
    raise AssertionError("the graph has no output")


def _unfused_ops(graph: fx.Graph) -> list[str]:
    names = Counter(
        torch_ops.overload_packet_name(node.target)[1]
        for node in graph.nodes
        if is_op(node) and node.target.namespace != "graph_quant" and not may_be_view(node)
    )
    del names["sym_size"]
    listed = [name if count == 1 else f"{name} x {count}" for name, count in names.most_common()]
    return [f"no fused op covers: {', '.join(listed)}"] if listed else []


def _skip_padding(module: _Module, trace: Trace) -> list[str]:
    if not find(module, ops.attention.default):
        return []
    outputs: Any = module.graph.output_node().args[0]
    reasons = zero_padding(module, () if trace.is_last else outputs)
    pack_padding(module.graph)
    return [f"padding is computed: {reason}" for reason in dict.fromkeys(reasons)]


def fuse(trace: Trace, inputs: Sequence[Tensor], config: Config) -> Fused:
    observer = SizeObserver(trace.layouts, trace.sizes)
    module = _as_module(trace, inputs, observer)
    equal_inputs = _share_rotations(module, inputs)
    run_passes(module, FUSE_QUANTIZED_LAYERS, config)
    if trace.grows_caches:
        grow_caches(module)
    narrow_attention(module, config)
    notes = _skip_padding(module, trace) if config.skip_padding else []
    outputs: Any = module.graph.output_node().args[0]
    is_grown = [calls(node, ops.append.default) for node in outputs]
    sources = _sizes_as_inputs(module.graph, observer)
    graph = bundle_runs(module.graph, keeps_strides=False)
    drop_dead_nodes(reversed(graph.nodes))
    steps, owners = _as_steps(graph, len(trace.layouts))
    steps += output_steps(trace, owners, is_grown, sources)
    # A module and its graph refer to each other, and would keep the weights until a collection.
    for place in trace.weights:
        del vars(module)[f"input_{place}"]
    plan = Plan(len(inputs), steps, trace.outputs)
    return Fused(plan, observer.conditions(sources), equal_inputs, _unfused_ops(graph) + notes)
