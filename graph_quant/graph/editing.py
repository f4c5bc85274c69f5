"""Editing graphs: adding and replacing nodes, and the clean-up that ends every pass."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec

from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import Target

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_ops, torch_shapes, torch_trees
from graph_quant._support.tensors import inverse
from graph_quant.graph.constants import (
    add_constant,
    constant_of,
    derived_origin,
    drop_unused,
    owner_of,
)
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
    """A cursor that inserts nodes before `anchor`, and infers their shapes where it can."""

    def __init__(self, anchor: Node, *, infers: bool = True) -> None:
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
        """Calls an op with those values in `given` that its schema names.

        Trailing defaults are left out, since each argument costs time on every call.
        """
        parameters = torch_ops.schema(target).arguments
        values = [given.get(one.name, one.default_value) for one in parameters]
        while (last := parameters[len(values) - 1]).has_default_value():
            if isinstance(values[-1], Node) or values[-1] != last.default_value:
                break
            values.pop()
        return self.call(target, *values)

    def moved(self, attribute: Node) -> Node:
        """Returns a new node for the same constant, before the anchor."""
        node = self.attribute(str(attribute.target))
        node.meta = dict(attribute.meta)
        return node

    def in_order(self, x: Node, order: list[int] | None) -> Node:
        """Makes `x` dense with its axes in that memory order, copying only if need be."""
        if order is None or order == sorted(order):
            return self.call(aten.contiguous.default, x)
        dense = self.call(aten.contiguous.default, self.call(aten.permute.default, x, order))
        return self.call(aten.permute.default, dense, inverse(order))

    def items(self, node: Node, count: int) -> list[Node]:
        return [self.call(operator.getitem, node, index) for index in range(count)]

    def attribute(self, name: str) -> Node:
        return self._create("get_attr", name)

    def constant(self, tensor: Tensor, origin: Origin, label: str = "") -> Node:
        return self.attribute(add_constant(owner_of(self._anchor), tensor, origin, label))

    def derived(self, tensor: Tensor, base: Node) -> Node:
        return self.constant(tensor, derived_origin(base, tensor))


def infer_value(node: Node) -> None:
    """Sets a new node's `meta["val"]` from those of its inputs, if they are known."""
    values = [source.meta.get("val") for source in node.all_input_nodes]
    if node.target is operator.getitem:
        if isinstance(values[0], list | tuple) and isinstance(node.args[1], int):
            node.meta["val"] = values[0][node.args[1]]
    elif observed := next((x for x in values if isinstance(x, Observed)), None):
        if not any(x is None for x in values) and (value := observed.observer.infer(node)):
            node.meta["val"] = value
    elif mode := next(filter(None, map(torch_shapes.fake_mode_of, values)), None):
        _infer_fake(node, mode)


def _infer_fake(node: Node, mode: Any) -> None:
    if node.target in GUARDS:
        return
    for source in node.all_input_nodes:
        if "val" not in source.meta and (tensor := constant_of(source)) is not None:
            source.meta["val"] = mode.from_tensor(tensor, static_shapes=True)
    if not all("val" in source.meta for source in node.all_input_nodes):
        return
    target = function_of(node)
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    # Our ops' fake kernels are Python, and each layer repeats them, so their results are cached.
    cache = vars(mode).setdefault("graph_quant_inferred", {})
    key = None
    if getattr(target, "namespace", None) == "graph_quant" or inspect.isfunction(target):
        key = target, *map(signature, torch_trees.tree_flatten((args, kwargs))[0])
    # A shape that depends on the data stays unknown, which only stops fusions.
    with contextlib.suppress(RuntimeError), torch_shapes.shape_inference(mode):
        if key is None or key not in cache:
            cache[key] = target(*args, **kwargs)
        node.meta["val"] = cache[key]


def replace(old: Node, new: Node) -> None:
    if "val" in old.meta:
        new.meta.setdefault("val", old.meta["val"])
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def replace_nested(old: Node, new: Any) -> None:
    """Replaces a node by another, or by tuples of nodes if that is what it returns."""
    if isinstance(new, Node):
        return replace(old, new)
    for user in list(old.users):
        if user.target is operator.getitem and isinstance(user.args[1], int):
            replace_nested(user, new[user.args[1]])
    spell_out(old, tuple(new))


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
    """Erases unread pure nodes. FX's own elimination would drop a bare `y.relu_()` too."""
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
    """Defers code generation to the end of a run of passes, as it outlasts most of them."""
    token = _recompiles_later.set(True)
    try:
        yield
    finally:
        _recompiles_later.reset(token)
        if not _recompiles_later.get():
            for graph in graphs_of(module):
                graph.recompile()


def graphs_of(module: fx.GraphModule) -> list[fx.GraphModule]:
    """Returns the module, and both sides of each of its branches."""
    branches = [part for part in module.modules() if isinstance(part, Branch)]
    return [module, *(side for branch in branches for side in (branch.then, branch.otherwise))]


def _views_to_reshapes(graph: fx.Graph) -> None:
    """Turns views into reshapes, which survive a change of strides, if no write can tell."""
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
    """Makes a pass, which changes its GraphModule in place and returns it, ready to run."""

    @functools.wraps(rewrite)
    def run(
        module: fx.GraphModule, /, *args: Options.args, **kwargs: Options.kwargs
    ) -> fx.GraphModule:
        for graph_module in graphs_of(module):
            try:
                _views_to_reshapes(graph_module.graph)
                rewrite(graph_module, *args, **kwargs)
            finally:
                tidy(graph_module)
        return module

    return run


def functional_pass(
    rewrite: Callable[[fx.GraphModule], None],
) -> Callable[[fx.GraphModule], fx.GraphModule]:
    """Makes a pass that moves or shares values, and so skips a graph that writes in place."""

    @functools.wraps(rewrite)
    def run(module: fx.GraphModule) -> None:
        if is_functional(module.graph):
            rewrite(module)

    return graph_pass(run)
