"""Writing nodes, and the clean-up that ends every pass."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Concatenate, ParamSpec

from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import Target

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_ops, torch_shapes, torch_trees
from graph_quant._support.tensors import inverse
from graph_quant.graph.constants import add_constant, constant_of, derived_origin, drop_unused
from graph_quant.graph.effects import drop_unseen_writes, is_functional, is_pure
from graph_quant.graph.guards import GUARDS
from graph_quant.graph.module import Branch
from graph_quant.graph.nodes import aten, function_of, retarget, signature
from graph_quant.graph.observed import Observed
from graph_quant.graph.origins import Origin

_VIEWS = (aten.view.default, aten._unsafe_view.default)
Options = ParamSpec("Options")
_recompiles_later = ContextVar("recompiles_later", default=False)


class Builder:
    """Inserts nodes before `anchor`, and infers their shapes where the graph has any."""

    def __init__(self, anchor: Node, infers: bool = True) -> None:
        self._anchor, self._graph, self._infers = anchor, anchor.graph, infers

    def _create(
        self, op: str, target: Target, args: Args = (), kwargs: Kwargs | None = None
    ) -> Node:
        with self._graph.inserting_before(self._anchor):
            node = self._graph.create_node(op, target, args, kwargs)
        if "nn_module_stack" in self._anchor.meta:
            node.meta["nn_module_stack"] = self._anchor.meta["nn_module_stack"]
        return node

    def call(self, target: Function, *args: object, **kwargs: object) -> Node:
        node = self._create("call_function", target, args, kwargs)
        if self._infers:
            infer_value(node)
        return node

    def method(self, name: str, owner: Node, *args: fx.node.Argument) -> Node:
        return self._create("call_method", name, (owner, *args))

    def op(self, target: torch_ops.OpOverload, given: Mapping[str, object]) -> Node:
        """Takes from `given` what the op has a name for. Trailing defaults are left out, since
        each argument costs time on every call."""
        parameters = torch_ops.schema(target).arguments
        values = [given.get(one.name, one.default_value) for one in parameters]
        while (last := parameters[len(values) - 1]).has_default_value():
            if isinstance(values[-1], Node) or values[-1] != last.default_value:
                break
            values.pop()
        return self.call(target, *values)

    def moved(self, attribute: Node) -> Node:
        """A node for the same constant that comes before the anchor."""
        node = self.attribute(str(attribute.target))
        node.meta = dict(attribute.meta)
        return node

    def in_order(self, x: Node, order: list[int] | None) -> Node:
        """`x`, dense and with its axes in that order in memory, by a copy only if need be."""
        if order is None or order == sorted(order):
            return self.call(aten.contiguous.default, x)
        dense = self.call(aten.contiguous.default, self.call(aten.permute.default, x, order))
        return self.call(aten.permute.default, dense, inverse(order))

    def items(self, node: Node, count: int) -> list[Node]:
        return [self.call(operator.getitem, node, index) for index in range(count)]

    def attribute(self, name: str) -> Node:
        return self._create("get_attr", name)

    def constant(self, tensor: Tensor, origin: Origin, label: str = "") -> Node:
        assert self._graph.owning_module is not None
        return self.attribute(add_constant(self._graph.owning_module, tensor, origin, label))

    def derived(self, tensor: Tensor, base: Node) -> Node:
        return self.constant(tensor, derived_origin(base, tensor))


def infer_value(node: Node) -> None:
    target = function_of(node)
    if target is operator.getitem:
        items = node.all_input_nodes[0].meta.get("val")
        if isinstance(items, list | tuple) and isinstance(node.args[1], int):
            node.meta["val"] = items[node.args[1]]
        return
    inputs = node.all_input_nodes
    values = [source.meta.get("val") for source in inputs]
    if observed := next((x for x in values if isinstance(x, Observed)), None):
        if not any(x is None for x in values) and (value := observed.observer.infer(node)):
            node.meta["val"] = value
        return
    modes = (torch_shapes.fake_mode_of(source.meta.get("val")) for source in inputs)
    mode = next((mode for mode in modes if mode is not None), None)
    if mode is None or target in GUARDS:
        return
    for source in inputs:
        if "val" not in source.meta and (tensor := constant_of(source)) is not None:
            source.meta["val"] = mode.from_tensor(tensor, static_shapes=True)
    if all("val" in source.meta for source in inputs):
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
        # Our ops are described in Python, and each layer repeats them.
        known, key = vars(mode).setdefault("graph_quant_inferred", {}), None
        if getattr(target, "namespace", None) == "graph_quant" or inspect.isfunction(target):
            key = target, *map(signature, torch_trees.tree_flatten((args, kwargs))[0])
        # A shape that depends on the data stays unknown, which only stops fusions.
        with contextlib.suppress(RuntimeError), torch_shapes.shape_inference(mode):
            known[key] = node.meta["val"] = (
                known[key] if key and key in known else target(*args, **kwargs)
            )


def replace(old: Node, new: Node) -> None:
    if "val" in old.meta:
        new.meta.setdefault("val", old.meta["val"])
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def replace_items(old: Node, items: list[Node]) -> None:
    """Replaces a node that returns a tuple."""
    for user in list(old.users):
        if user.target is operator.getitem and isinstance(user.args[1], int):
            replace(user, items[user.args[1]])
    spell_out(old, tuple(items))


def spell_out(old: Node, container: fx.node.Argument) -> None:
    """Puts a tuple or dict of nodes in a node's place."""
    for user in list(old.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda source: container if source is old else source
        )
    old.graph.erase_node(old)


def find(module: fx.GraphModule, *targets: object) -> list[Node]:
    return [n for n in module.graph.nodes if n.op == "call_function" and n.target in targets]


def drop_dead_nodes(nodes: Iterable[Node]) -> None:
    """FX's own elimination drops a bare `y.relu_()`."""
    for node in nodes:
        if not node.users and is_pure(node):
            node.graph.erase_node(node)


def sort_nodes(graph: fx.Graph) -> None:
    """Moves each node that is read before it is made to just before its first reader."""
    placed: set[Node] = set()
    for node in list(graph.nodes):
        waiting = [node]
        while node not in placed:
            if early := [x for x in waiting[-1].all_input_nodes if x not in placed]:
                waiting.append(early[0])
            else:
                placed.add(done := waiting.pop())
                if done is not node:
                    node.prepend(done)


def tidy(module: fx.GraphModule) -> None:
    drop_dead_nodes(reversed(module.graph.nodes))
    drop_unused(module)
    if not _recompiles_later.get():
        module.recompile()


@contextlib.contextmanager
def recompiling_once(module: fx.GraphModule) -> Iterator[None]:
    """For a row of passes, since generating a graph's code takes longer than most of them do."""
    token = _recompiles_later.set(True)
    try:
        yield
    finally:
        _recompiles_later.reset(token)
        if not _recompiles_later.get():
            for graph in graphs_of(module):
                graph.recompile()


def graphs_of(module: fx.GraphModule) -> list[fx.GraphModule]:
    """The module, and both sides of each of its branches."""
    branches = [part for part in module.modules() if isinstance(part, Branch)]
    return [module, *(side for branch in branches for side in (branch.then, branch.otherwise))]


def _loosen(graph: fx.Graph) -> None:
    """Passes change strides, which a reshape does not mind. Only a write tells it from a view."""
    drop_unseen_writes(graph)
    views = [
        x for op in _VIEWS for x in graph.find_nodes(op="call_function", target=op, sort=False)
    ]
    if views and is_functional(graph):
        for node in views:
            retarget(node, aten.reshape.default)


def graph_pass(
    rewrite: Callable[Concatenate[fx.GraphModule, Options], None],
) -> Callable[Concatenate[fx.GraphModule, Options], fx.GraphModule]:
    """A pass changes its GraphModule in place and returns it, ready to run."""

    @functools.wraps(rewrite)
    def run(
        module: fx.GraphModule, /, *args: Options.args, **kwargs: Options.kwargs
    ) -> fx.GraphModule:
        for graph_module in graphs_of(module):
            try:
                _loosen(graph_module.graph)
                rewrite(graph_module, *args, **kwargs)
            finally:
                tidy(graph_module)
        return module

    return run


def functional_pass(
    rewrite: Callable[[fx.GraphModule], None],
) -> Callable[[fx.GraphModule], fx.GraphModule]:
    """A pass that moves or shares values, and so leaves alone a graph that writes in place."""

    @functools.wraps(rewrite)
    def run(module: fx.GraphModule) -> None:
        if is_functional(module.graph):
            rewrite(module)

    return graph_pass(run)
