"""What the passes can still do in a graph that writes in place."""

from torch import fx
from torch.fx import GraphModule, Node

from graph_quant._support.tensors import storage_of
from graph_quant.graph.constants import constant_of, origin_of
from graph_quant.graph.effects import is_functional, may_be_view, may_write, write_backs
from graph_quant.graph.nodes import aten, dtype_of, input_of, is_op, retarget

_OUT_OF_PLACE = {
    getattr(getattr(aten, f"{name}_"), overload): getattr(getattr(aten, name), overload)
    for overload, names in {
        "default": "relu gelu silu sigmoid tanh hardtanh hardswish leaky_relu clamp detach",
        "Tensor": "add sub mul div bitwise_and bitwise_or",
        "Scalar": "masked_fill",
    }.items()
    for name in names.split()
} | {aten.__iand__.Tensor: aten.bitwise_and.Tensor, aten.__ior__.Tensor: aten.bitwise_or.Tensor}


def drop_unseen_writes(graph: fx.Graph) -> None:
    """y = f(x); y.relu_()  ->  relu(y), where y is new and nothing can tell the difference."""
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
    """Every value that a writing node gets, or gets a view of."""
    reaching: set[Node] = set()
    for node in reversed(graph.nodes):
        if may_write(node) or (node in reaching and may_be_view(node)):
            reaching.update(node.all_input_nodes)
    return reaching


def changing_constants(module: GraphModule) -> set[Node]:
    """The nodes of the tensors that may change while the graph runs."""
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
