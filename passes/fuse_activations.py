"""Runs lone activations on the native op, so that they do not split a stretch of native steps."""

from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, functional_pass, replace
from graph_quant.graph.nodes import dtype_of, is_contiguous, is_our_op
from graph_quant.ops import ops
from graph_quant.passes._patterns import KERNEL_FLOATS, activation_name


@functional_pass
def fuse_activations(module: GraphModule) -> None:
    """Replaces each lone activation after one of our ops by `activate`.

    sigmoid(norm(x))  ->  activate(norm(x), "sigmoid")
    """
    follows_ours: set[Node] = set()
    for node in list(module.graph.nodes):
        if not (is_our_op(node) or follows_ours.intersection(node.all_input_nodes)):
            continue
        follows_ours.add(node)
        name = activation_name(node)
        # The op's result is contiguous, while ATen's has its input's strides.
        if name and is_contiguous(node) and dtype_of(node) in KERNEL_FLOATS:
            fused = Builder(node).call(ops.activate.default, node.args[0], name)
            replace(node, fused)
            follows_ours.add(fused)
