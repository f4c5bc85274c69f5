"""Makes the outputs of quantized layers refuse a backward pass, since our ops pass nothing on."""

from torch import Tensor, fx
from torch.fx import GraphModule, Node

from graph_quant.graph.guards import check_tensor, without_gradient
from graph_quant.graph.module import IS_SIDE, Branch
from graph_quant.graph.nodes import aten, calls, dtype_of, is_our_op
from graph_quant.ops import ops


def _may_be_float(node: Node) -> bool:
    """Whether a value may be a float tensor. A traced graph has no dtypes, so any value may."""
    dtype = dtype_of(node)
    return "val" not in node.meta if dtype is None else dtype.is_floating_point


def _float_inputs(graph: fx.Graph) -> list[Node]:
    checks = graph.find_nodes(op="call_function", target=check_tensor)
    if checks:
        return [node for node in checks if node.args[2].is_floating_point]
    placeholders = graph.find_nodes(op="placeholder")
    return [x for x in placeholders if _may_be_float(x) and x.type in (None, Tensor) and not x.args]


def _cuts_gradients(node: Node, module: GraphModule) -> bool:
    if node.op == "call_module":
        return isinstance(module.get_submodule(str(node.target)), Branch)
    return is_our_op(node)


def _results(graph: fx.Graph) -> list[tuple[Node, Node]]:
    """Returns each value that the caller gets, with the node that hands it over."""
    found, waiting = [], [graph.output_node()]
    while waiting:
        holder = waiting.pop()
        for node in holder.all_input_nodes:
            if isinstance(node.target, type):
                waiting.append(node)
            else:
                found.append((node, holder))
    return found


def passing_gradients(graph: fx.Graph) -> set[Node]:
    """Returns the nodes that carry an input's gradient from an output which has no guard for it."""
    inputs = set(_float_inputs(graph))
    sources: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        is_integer = not _may_be_float(node) and dtype_of(node) is not None
        stops_them = is_integer or is_our_op(node) or calls(node, aten.sym_size.int)
        operands = [] if stops_them else node.all_input_nodes
        sources[node] = {node} & inputs or set().union(*map(sources.__getitem__, operands))
    # For each value, the inputs whose gradients the outputs after it let through.
    allowed: dict[Node, set[Node]] = {node: set() for node in graph.nodes}
    for result, _ in _results(graph):
        allowed[result] = set(inputs)
    for node in reversed(graph.nodes):
        passed = allowed[node] & sources[node]
        if calls(node, without_gradient):
            passed -= set(node.all_input_nodes[1:])
        for operand in node.all_input_nodes:
            allowed[operand] |= passed
    return {node for node in graph.nodes if allowed[node] & sources[node]}


def remove_gradient_guards(graph: fx.Graph) -> None:
    """Removes each guard, and the op that an export has in its place."""
    guards = [x for x in graph.nodes if calls(x, without_gradient, ops.forbid_gradient.default)]
    for guard in guards:
        guard.replace_all_uses_with(guard.all_input_nodes[0])
        graph.erase_node(guard)


def guard_gradients(module: GraphModule) -> None:
    """Guards each output that an input reaches through one of our ops.

    y = f(graph_quant.linear(x))  ->  without_gradient(y, [x])
    """
    graph = module.graph
    remove_gradient_guards(graph)
    inputs = [] if IS_SIDE in vars(module) else _float_inputs(graph)
    # For each value: the inputs that it depends on, and those that reach it through one of our ops.
    reached: dict[Node, set[Node]] = {}
    cut: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        sources = [] if calls(node, aten.sym_size.int) else node.all_input_nodes
        reached[node] = (
            {node} if node in inputs else set().union(*map(reached.__getitem__, sources))
        )
        is_cut = _cuts_gradients(node, module)
        cut[node] = reached[node] if is_cut else set().union(*map(cut.__getitem__, sources))
    guards: dict[Node, Node] = {}
    for result, holder in _results(graph):
        if not (cut[result] and _may_be_float(result)):
            continue
        if result not in guards:
            with graph.inserting_after(result):
                behind = [x for x in inputs if x in cut[result]]
                guards[result] = graph.call_function(without_gradient, (result, behind))
            guards[result].meta = dict(result.meta)
        holder.replace_input_with(result, guards[result])
