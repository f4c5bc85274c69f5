"""Which nodes share memory, which write to it, and which may be dropped or moved."""

import math
import operator
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from graph_quant._support import compat
from graph_quant.graph.guards import GUARDS
from graph_quant.graph.nodes import arguments, aten, is_op
from graph_quant.portable import stock_ops

_IN_PLACE_OPERATORS = {
    getattr(operator, name)
    for name in (
        "setitem delitem iadd isub imul imatmul itruediv ifloordiv imod ipow "
        "iand ior ixor ilshift irshift"
    ).split()
}
_SIZE_FUNCTIONS = (torch.sym_float, torch.sym_int, torch.sym_max, torch.sym_min, torch.sym_not)
# These may return their input or a view of it, though their schemas do not say so.
_UNDECLARED_VIEWS = {
    getattr(aten, name)
    for name in (
        "dropout feature_dropout alpha_dropout feature_alpha_dropout type_as einsum "
        "atleast_1d atleast_2d atleast_3d broadcast_tensors meshgrid cartesian_prod "
        "sum_to_size to_dense _unsafe_view unsafe_chunk unsafe_split unsafe_split_with_sizes"
    ).split()
}
_RANDOM_ONLY_WITH = {aten.scaled_dot_product_attention.default: "dropout_p"}


def _nodes_in(value: Any) -> list[Node]:
    found: list[Node] = []
    fx.map_arg(value, found.append)
    return found


def _is_size_function(node: Node) -> bool:
    target = node.target
    if node.op != "call_function" or target in _IN_PLACE_OPERATORS:
        return False
    from_library = getattr(target, "__module__", None) in ("_operator", math.__name__)
    return from_library or target in (*_SIZE_FUNCTIONS, min, max)


def written_inputs(node: Node) -> list[Node]:
    if is_op(node):
        schema = compat.schema(node.target)
        if not schema.is_mutable:
            return []
        given = arguments(node)
        writes = [p.name for p in schema.arguments if p.alias_info and p.alias_info.is_write]
        return _nodes_in([given[name] for name in writes])
    if node.op == "call_module":
        assert node.graph.owning_module is not None
        module = node.graph.owning_module.get_submodule(str(node.target))
        # Only torch's own layers are known to leave their inputs alone.
        known = type(module).__module__.startswith(("torch.", "graph_quant."))
        writes_all = not known or compat.has_forward_hooks(module)
        return node.all_input_nodes if writes_all or getattr(module, "inplace", False) else []
    if node.op not in ("call_function", "call_method") or node.target in GUARDS:
        return []
    if getattr(node.target, "__module__", None) == stock_ops.__name__:
        return []
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if _is_size_function(node) or node.target is getattr or isinstance(node.target, type):
        return []
    origin = str(getattr(node.target, "__module__", "torch"))
    if node.op == "call_function" and not origin.startswith(("torch", "_operator")):
        return node.all_input_nodes
    in_place = (
        node.target in _IN_PLACE_OPERATORS
        or name.endswith("_")
        or node.kwargs.get("inplace")
        or (origin == "torch.nn.functional" and any(arg is True for arg in node.args))
    )
    return _nodes_in([node.args[:1] if in_place else (), node.kwargs.get("out")])


def aliased_inputs(node: Node) -> list[Node]:
    """The inputs whose memory the result may share."""
    if not is_op(node):
        return [] if node.op == "output" else node.all_input_nodes
    target: Any = node.target
    if target.overloadpacket in _UNDECLARED_VIEWS:
        return node.all_input_nodes
    schema = compat.schema(target)
    aliased = [parameter.name for parameter in schema.arguments if parameter.alias_info]
    return _nodes_in([arguments(node)[name] for name in aliased]) if aliased else []


def is_pure(node: Node) -> bool:
    """Whether the node does nothing but compute its result, the same each time."""
    if not is_op(node):
        return node.op == "get_attr" or _is_size_function(node)
    target: Any = node.target
    schema = compat.schema(target)
    if schema.is_mutable or not schema.returns or target.namespace not in ("aten", "graph_quant"):
        return False
    if target in _RANDOM_ONLY_WITH:
        return not arguments(node)[_RANDOM_ONLY_WITH[target]]
    if torch.Tag.nondeterministic_seeded in target.tags:
        return arguments(node).get("train") is False
    return True


class Memory:
    """Groups the nodes that may share memory. A node added later counts as alone."""

    def __init__(self, graph: fx.Graph) -> None:
        self._parent: dict[Any, Any] = {}
        for node in graph.nodes:
            if node.op == "placeholder":
                # The caller may pass one tensor twice.
                self._join(node, "inputs")
            elif node.op == "get_attr":
                self._join(node, ("attribute", node.target))
            for source in aliased_inputs(node):
                if not isinstance(source.meta.get("val"), int | torch.SymInt):
                    self._join(node, source)
        self._written = {self.group(x) for node in graph.nodes for x in written_inputs(node)}
        results = [x for node in graph.find_nodes(op="output") for x in node.all_input_nodes]
        self._returned = {self.group(result) for result in results}

    def _join(self, a: Any, b: Any) -> None:
        self._parent[self.group(a)] = self.group(b)

    def group(self, member: Any) -> Any:
        while (parent := self._parent.get(member, member)) != member:
            self._parent[member] = member = self._parent.get(parent, parent)
        return member

    def is_stable(self, *nodes: Any) -> bool:
        """Whether nothing ever writes to these values."""
        return not self._written or not any(
            self.group(x) in self._written for x in _nodes_in(nodes)
        )

    def is_private(self, node: Node) -> bool:
        """Whether no one can tell this value from a view or a copy of it."""
        return self.is_stable(node) and self.group(node) not in self._returned
