"""A node's side effects: what it writes to, and what it may be a view of.

Capture gives a functional graph: its only writes are the copies at its end, which put new values
into its state and inputs. So the passes need know nothing of aliases. A user's own graph may write
anywhere; there they quantize each product where it stands, and neither fuse nor move anything.
"""

import itertools
import math
import operator
from collections.abc import Callable

import torch
from torch import fx
from torch.fx import GraphModule, Node

from graph_quant._support.compat import torch_export, torch_modules, torch_ops
from graph_quant._support.tensors import storage_of
from graph_quant.graph.constants import constant_of, origin_of, owner_of
from graph_quant.graph.guards import GUARDS, check_tensor
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    dtype_of,
    input_of,
    is_op,
    op_of,
    retarget,
)
from graph_quant.ops import stock_ops, stock_sequences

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
_OUT_OF_PLACE = {
    getattr(getattr(aten, f"{name}_"), overload): getattr(getattr(aten, name), overload)
    for overload, names in {
        "default": (
            "relu gelu silu sigmoid tanh hardtanh hardsigmoid hardswish leaky_relu relu6 clamp "
            "detach"
        ),
        "Tensor": "add sub mul div bitwise_and bitwise_or",
        "Scalar": "masked_fill",
    }.items()
    for name in names.split()
} | {aten.__iand__.Tensor: aten.bitwise_and.Tensor, aten.__ior__.Tensor: aten.bitwise_or.Tensor}
# What the passes put in place of float ops.
_RESPELLINGS = (
    stock_ops.bag,
    stock_ops.channel_norm,
    stock_ops.convolution,
    stock_ops.experts,
    stock_ops.patches,
    stock_ops.pool,
    stock_ops.quick_gelu,
    stock_sequences.layers,
)
# Their results depend on how their first input lies in memory.
STRIDE_READERS = (
    *(aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_copy.default),
    *(aten.view.dtype, aten.view_as_complex.default, aten.sym_stride.int),
)


def _is_size_function(node: Node) -> bool:
    target = node.target
    if node.op != "call_function" or target in _IN_PLACE_OPERATORS:
        return False
    from_library = getattr(target, "__module__", None) in ("_operator", math.__name__)
    return from_library or target in (*_SIZE_FUNCTIONS, min, max)


def may_write(node: Node) -> bool:
    if is_op(node):
        return bool(torch_ops.schema(op_of(node)).is_mutable)
    if node.op == "call_module":
        layer = owner_of(node).get_submodule(str(node.target))
        # Only torch's own layers are known to leave their inputs alone.
        return not torch_export.is_export_guard(layer) and any(
            not type(part).__module__.startswith(("torch.", "graph_quant."))
            or torch_modules.has_forward_hooks(part)
            or getattr(part, "inplace", False)
            or getattr(part, "max_norm", None) is not None
            for part in layer.modules()
        )
    if node.op not in ("call_function", "call_method") or node.target in GUARDS:
        return False
    if _is_size_function(node) or node.target is getattr or isinstance(node.target, type):
        return False
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    home = str(getattr(node.target, "__module__", "torch"))
    if node.op == "call_function" and not home.startswith(("torch", "_operator")):
        return home not in (stock_ops.__name__, stock_sequences.__name__)
    return bool(
        node.target in _IN_PLACE_OPERATORS
        or name.endswith("_")
        or any(node.kwargs.get(key) not in (None, False) for key in ("inplace", "out", "max_norm"))
        or (home == "torch.nn.functional" and any(arg is True for arg in node.args))
        # A higher-order op runs a graph of its own.
        or any(torch_export.is_graph_attribute(source) for source in node.all_input_nodes)
    )


def is_write_back(node: Node) -> bool:
    if not calls(node, aten.copy_.default) or node.users:
        return False
    target = input_of(node)
    return target.op in ("get_attr", "placeholder") or calls(target, check_tensor)


def write_backs(graph: fx.Graph) -> list[Node]:
    body = (x for x in reversed(graph.nodes) if x.op != "output" and not isinstance(x.target, type))
    return list(itertools.takewhile(is_write_back, body))


def is_functional(graph: fx.Graph) -> bool:
    last = set(write_backs(graph))
    return not any(may_write(node) and node not in last for node in graph.nodes)


def may_be_view(node: Node) -> bool:
    """Whether the node's result may share memory with an input."""
    return may_return_view(op_of(node)) if is_op(node) else not calls(node, *_RESPELLINGS)


def may_return_view(op: torch_ops.OpOverload) -> bool:
    declared = any(parameter.alias_info for parameter in torch_ops.schema(op).arguments)
    return declared or op.overloadpacket in _UNDECLARED_VIEWS


def _reaching(graph: fx.Graph, is_sink: Callable[[Node], bool]) -> set[Node]:
    """Returns every value that a sink gets, or gets a view of."""
    reaching: set[Node] = set()
    for node in reversed(graph.nodes):
        if is_sink(node) or (node in reaching and may_be_view(node)):
            reaching.update(node.all_input_nodes)
    return reaching


def exposed_values(graph: fx.Graph) -> set[Node]:
    """Returns the values whose memory the caller or an op can see, which must stay as is."""

    def is_exit(node: Node) -> bool:
        return node.op == "output" or is_write_back(node) or calls(node, *STRIDE_READERS)

    return _reaching(graph, is_exit)


def is_pure(node: Node) -> bool:
    """Whether the node does nothing but compute its result, the same each time."""
    if not is_op(node):
        return node.op == "get_attr" or _is_size_function(node) or calls(node, *_RESPELLINGS)
    target = op_of(node)
    schema = torch_ops.schema(target)
    if schema.is_mutable or not schema.returns or target.namespace not in ("aten", "graph_quant"):
        return False
    return not torch_ops.draws_random_numbers(target, lambda: arguments(node))


def drop_unseen_writes(graph: fx.Graph) -> None:
    """Rewrites `y = f(x); y.relu_()` as `relu(y)`, where nothing can tell the difference."""
    earlier: set[Node] = set()
    for node in list(graph.nodes):
        earlier.add(node)
        x = input_of(node) if node.target in _OUT_OF_PLACE else None
        if x is None or not is_op(x) or may_be_view(x):
            continue
        others = [user for user in x.users if user is not node]
        keeps_dtype = node.target is aten.masked_fill_.Scalar or all(
            dtype_of(source) in (None, dtype_of(x)) for source in node.all_input_nodes
        )
        if keeps_dtype and all(user in earlier and not may_be_view(user) for user in others):
            earlier.add(retarget(node, _OUT_OF_PLACE[node.target]))


def reaching_writes(graph: fx.Graph) -> set[Node]:
    return _reaching(graph, may_write)


def changing_constants(module: GraphModule) -> set[Node]:
    """Returns the nodes of the tensors that may change while the graph runs."""
    tensors = {x: constant_of(x) for x in module.graph.find_nodes(op="get_attr")}
    storages = {node: storage_of(x) for node, x in tensors.items() if x is not None}
    written = {input_of(node) for node in write_backs(module.graph)}
    changing = {storages[x] for x in storages if x in written or origin_of(x).is_state}
    if not is_functional(module.graph):
        changing |= {storages[node] for node in storages.keys() & reaching_writes(module.graph)}
        for node in filter(may_write, module.graph.find_nodes(op="call_module", sort=False)):
            layer = module.get_submodule(str(node.target))
            changing.update(map(storage_of, (*layer.parameters(), *layer.buffers())))
    return {node for node, storage in storages.items() if storage in changing}
