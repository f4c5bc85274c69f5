"""Rewrites a quantized graph for ONNX.

Linears stay integer products. ONNX Runtime decodes the other weights once, as it loads.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from graph_quant._support.errors import GraphQuantError
from graph_quant.files.onnx import operators
from graph_quant.files.portable import PortableRewriter
from graph_quant.formats import unpack
from graph_quant.formats.base import PackedWeight, split_blocks
from graph_quant.graph.constants import constant_of, origin_of
from graph_quant.graph.editing import Builder, find, graph_pass, replace
from graph_quant.graph.nodes import arguments, aten, calls, retarget, shape_of
from graph_quant.graph.origins import Origin
from graph_quant.graph.weights import LayerNodes, stored_rotation, stored_weight
from graph_quant.ops import ops, stock_ops
from graph_quant.passes._linears import window_in

# A larger block is rotated in two steps.
_INNER_BLOCK = 32
# The ops that refuse a negative index, with the argument that has their indices.
_INDEX_ARGUMENTS: dict[object, str] = {
    ops.embedding.default: "indices",
    aten.embedding.default: "indices",
    aten.embedding_bag.default: "indices",
    aten.embedding_bag.padding_idx: "indices",
    aten.index_select.default: "index",
    aten.gather.default: "index",
}


def _blockwise(builder: Builder, packed: PackedWeight, width: int) -> list[Node]:
    """Adds the codes, scales and zero points of MatMulNBits as constants."""
    weight = unpack(packed, width)
    codes = split_blocks(weight.codes, weight.block_size).int()
    zero_point = torch.zeros_like(codes[..., 0]) if weight.zero_point is None else weight.zero_point
    per_block = weight.block_scale if weight.multiplier is None else weight.multiplier
    per_block = torch.ones_like(zero_point) if per_block is None else per_block
    scale = weight.scale[:, None] * per_block

    def stored(x: Tensor) -> Tensor:
        if weight.bits == 8:
            return (x + 128).to(torch.uint8)
        pairs = split_blocks(x, 2)
        return (pairs[..., 0] | pairs[..., 1] << 4).to(torch.uint8)

    parts = stored(codes), scale.contiguous(), stored(zero_point)
    return [builder.constant(part, Origin("blockwise")) for part in parts]


def _is_pointwise_convolution(x: Node, weight: Node) -> bool:
    """Whether the model held this linear's weight as a kernel, and it reads an image."""
    place, shape = origin_of(weight).place, shape_of(x)
    return place is not None and len(place.shape) == 4 and shape is not None and len(shape) == 4


class _Rewriter(PortableRewriter):
    def hadamard_matrices(self, node: Node, layer: LayerNodes) -> list[Node] | None:
        """Returns constants that all the weights share, which keeps the export short."""
        rotation = stored_rotation(layer.codes)
        block = 1 if rotation is None else rotation.shape[1]
        matrices = stock_ops.hadamard_factors(block, _INNER_BLOCK) if block > 1 else []
        if len(matrices) == 2:
            # ONNX Runtime convolves faster than it multiplies many small matrices.
            matrices[0] = matrices[0][..., None]
        return self.once(
            block, lambda: [Builder(node).constant(x, Origin("hadamard")) for x in matrices]
        )

    def _rotated(self, node: Node, x: Node, layer: LayerNodes) -> Node:
        rotation = self.rotation_of(node, layer)
        operands = x, rotation, self.hadamard_matrices(node, layer)
        key = x, rotation and rotation.target
        return self.once(key, lambda: Builder(node, infers=False).call(stock_ops.rotate, *operands))

    def product(self, node: Node, x: Node, layer: LayerNodes) -> Node:
        given, builder = arguments(node), Builder(node, infers=False)
        width = given["in_features"]
        if window := window_in(node):
            weight = builder.call(torch.Tensor.type_as, self.float_weight(node, layer, width), x)
            return builder.call(stock_ops.convolution, x, weight, layer.bias, *window)
        if calls(x, stock_ops.patches):
            matrix = self.float_weight(node, layer, width)
            return builder.call(
                operators.patch_convolution, x.args[0], matrix, layer.bias, x.args[1]
            )
        stored = stored_weight(layer)
        assert stored is not None
        # In float, it fuses with its norm and activation. That wins even at 512 channels.
        if _is_pointwise_convolution(x, layer.codes):
            matrix = self.float_weight(node, layer, width)
            return builder.call(operators.pointwise_convolution, x, matrix, layer.bias)
        scheme = stored.scheme
        rows = self._rotated(node, x, layer)
        if scheme.weights == "int8" and not scheme.weight_group and scheme.rotation > 1:
            quantized = self.once(rows, lambda: builder.call(operators.quantized_rows, rows))
            codes, scale, *_ = self.parts(node, layer, width)
            y = builder.call(operators.integer_product, quantized, codes, scale)
        else:
            parts = self.once(layer.codes.target, lambda: _blockwise(builder, stored.packed, width))
            y = builder.call(operators.blockwise_product, rows, *parts, width, scheme.bits)
        return builder.call(operators.as_result, y, x, layer.bias, given.get("dtype"))

    def float_patches(self, builder: Builder, x: Node, window: list[int], *layer: Node) -> Node:
        # As a matrix product, it would cost ONNX Runtime a change of layout on either side.
        return builder.call(operators.patch_convolution, x, *layer, window)


@graph_pass
def rewrite_for_onnx(module: GraphModule) -> None:
    for node in find(module, *_INDEX_ARGUMENTS):
        indices = arguments(node)[_INDEX_ARGUMENTS[node.target]]
        if constant_of(indices) is None:
            node.replace_input_with(indices, Builder(node).call(operators.never_negative, indices))
    for node in find(module, aten.linear.default):
        x, weight = node.all_input_nodes[0], arguments(node)["weight"]
        if constant_of(weight) is not None and _is_pointwise_convolution(x, weight):
            retarget(node, operators.pointwise_convolution)
    _Rewriter(module).run()
    for node in find(module, stock_ops.channel_norm):
        retarget(node, operators.channel_norm)
    for node in find(module, aten.add.Tensor):
        is_plain = isinstance(node.args[0], Node) and arguments(node)["alpha"] == 1
        if is_plain and any(calls(user, aten.layer_norm.default) for user in node.users):
            replace(
                node, Builder(node, infers=False).call(operators.add_before_norm, *node.args[:2])
            )
    for node in find(module, stock_ops.attention):
        retarget(node, operators.attention)
    for node in find(module, aten.scaled_dot_product_attention.default):
        retarget(node, operators.attend)
    for node in find(module, stock_ops.direction):
        if arguments(node)["batch_sizes"] is not None:
            raise GraphQuantError(
                "packed sequences have no ONNX form here; pad them, or save the model as .pt"
            )
        retarget(node, operators.direction)
