"""Bundles each stretch of our ops into one `run`, which has one parallel region and one arena."""

import operator
from typing import Any

from torch import fx
from torch.fx import Node
from torch.fx.node import Argument

from graph_quant.graph.editing import drop_dead_nodes
from graph_quant.graph.effects import exposed_values, is_functional, is_pure, is_write_back
from graph_quant.graph.nodes import calls
from graph_quant.ops import ops
from graph_quant.ops.run import Slot, step_text
from graph_quant.passes._steps import Step, is_size, step_for

# An item of a step's results has no step of its own.
Run = dict[Node, Step | None]


def _can_join(node: Node, step: Step | None, run: Run) -> bool:
    if calls(node, operator.getitem):
        source = run.get(node.all_input_nodes[0])
        return bool(source and source.items and isinstance(node.args[1], int))
    if step is None or (step.items and not all(calls(x, operator.getitem) for x in node.users)):
        return False
    return step.is_ours or any(x in run for x in node.all_input_nodes)


def _schedule(graph: fx.Graph, exposed: set[Node]) -> list[Node | Run]:
    """What needs nothing from the open run goes before it, and what does but cannot join, after."""
    done: list[Node | Run] = []
    run: Run = {}
    after: dict[Node, None] = {}
    keeps_order = False
    for node in graph.nodes:
        step, inputs = step_for(node, node in exposed), node.all_input_nodes
        if any(x in after for x in inputs) and step and step.is_ours:
            done += [run, *after]
            run, after, keeps_order = {}, {}, False
        has_effect = node.op != "placeholder" and not is_pure(node)
        if not any(x in after for x in inputs) and _can_join(node, step, run):
            run[node] = step
        elif any(x in run or x in after for x in inputs) or (
            has_effect and (keeps_order or _is_late(node))
        ):
            after[node], keeps_order = None, keeps_order or has_effect
        else:
            done.append(node)
    return [*done, run, *after]


def _is_late(node: Node) -> bool:
    """A write must follow every read."""
    return node.op == "output" or is_write_back(node)


def _bundle(graph: fx.Graph, run: Run, copies: dict[Node, Node]) -> None:
    operands = [x for step in run.values() if step for x in _nodes_in(step.operands)]
    inputs = [x for x in dict.fromkeys(operands) if x not in run]
    tensors, sizes = [x for x in inputs if not is_size(x)], [*filter(is_size, inputs)]
    # The constants come last, where the engine can take them off.
    tensors.sort(key=lambda x: x.op == "get_attr")
    slots = {x: Slot(i, group is sizes) for group in (tensors, sizes) for i, x in enumerate(group)}
    counts, lines = [len(tensors), len(sizes)], [step_text(len(tensors), "inputs")]
    for node, step in run.items():
        if step is None:
            item: Any = node.args
            slots[node] = Slot(slots[item[0]].index + item[1] % run[item[0]].items)  # type: ignore[union-attr]
            continue
        results, gives_size = 1 if step.items is None else step.items, step.items == 0
        lines.append(step_text(results, step.name, fx.map_arg(step.operands, slots.__getitem__)))  # type: ignore[arg-type]
        slots[node] = Slot(counts[gives_size], gives_size)
        counts[gives_size] += results or 1
    leaving = [x for x in run if any(user not in run for user in x.users)]
    # A size leaves as the tensor that it is taken from.
    outputs = [*dict.fromkeys(x.all_input_nodes[0] if slots[x].is_size else x for x in leaving)]
    text = "".join([*lines, step_text(0, "return", [slots[x] for x in outputs])])
    bundle = graph.call_function(
        ops.run.default, (text, *fx.map_arg((tensors, sizes), copies.__getitem__))
    )
    for index, node in enumerate(outputs):
        if node in run:
            copies[node] = graph.call_function(operator.getitem, (bundle, index))
            copies[node].meta = dict(node.meta)
    for node in (x for x in leaving if slots[x].is_size):
        copies[node] = graph.node_copy(node, copies.__getitem__)


def _nodes_in(operands: Argument) -> list[Node]:
    found: list[Node] = []
    fx.map_arg(operands, found.append)
    return found


def bundle_runs(graph: fx.Graph, keeps_strides: bool = True) -> fx.Graph:
    """A new graph that gives the same bits. It is for running, and no pass can read it.
    Without `keeps_strides`, its outputs may lie otherwise in memory."""
    exposed = exposed_values(graph) if keeps_strides else set()
    bundled = fx.Graph()
    copies: dict[Node, Node] = {}
    for item in _schedule(graph, exposed) if is_functional(graph) else graph.nodes:
        if isinstance(item, dict) and sum(bool(x and x.is_ours) for x in item.values()) > 1:
            _bundle(bundled, item, copies)
        else:
            for node in item if isinstance(item, dict) else [item]:
                copies[node] = bundled.node_copy(node, copies.__getitem__)
    drop_dead_nodes(reversed(bundled.nodes))
    return bundled
