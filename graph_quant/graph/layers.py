"""The nodes that read a weight, and the name that the source model gives their layer."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node
from torch.fx.node import Argument

from graph_quant.config import Scheme
from graph_quant.graph.constants import constant_of, origin_of, source_of
from graph_quant.graph.nodes import module_path
from graph_quant.graph.origins import layer_name
from graph_quant.quant.table import float_record
from graph_quant.quant.weight import Form, QuantizedWeight
from graph_quant.record import Layer

CHANGING = "the model changes its weight while it runs"


@dataclass
class Site:
    """A node that multiplies by, or looks up in, a constant."""

    node: Node
    weight_node: Node
    weight: Tensor
    name: str

    @property
    def whole(self) -> Tensor:
        """The source's matrix where this is some of its rows, and else the weight itself."""
        place, weight = origin_of(self.weight_node).place, self.weight
        if not (place and place.rows) or place.transposed or place.part_shape != weight.shape:
            return weight
        offset = weight.storage_offset() - place.rows[0] * weight.shape[1]
        end = (offset + math.prod(place.shape)) * weight.element_size()
        is_view = (
            weight.is_contiguous() and offset >= 0 and end <= weight.untyped_storage().nbytes()
        )
        return weight.as_strided(place.shape, weight.stride(), offset) if is_view else weight

    @property
    def form(self) -> Form:
        """With the default scheme."""
        place = origin_of(self.weight_node).place
        layout = (place.transposed, place.taps, place.experts) if place else ()
        rows, width = self.weight.shape
        return Form(Scheme(), rows, width, self.weight.dtype, *layout)

    def in_float(self, kind: str, reason: str | None) -> Layer:
        record = float_record(self.name, kind, [self.weight], reason)
        record.stored_in = str(self.weight_node.target)
        return record


def layer_at(node: Node, weight_node: Node) -> str:
    """A tied weight has one owner's name, so its other users go by their own."""
    source, caller = source_of(weight_node), module_path(node)
    return caller if caller and not source.startswith(f"{caller}.") else layer_name(source)


def site_of(node: Node, weight_node: Argument) -> Site | None:
    weight = constant_of(weight_node)
    if weight is None or not isinstance(weight_node, Node):
        return None
    return Site(node, weight_node, weight, layer_at(node, weight_node))


class LayerNodes(NamedTuple):
    """The arguments that one quantized layer gives to an op. A plain table has no blocks."""

    codes: Node
    scale: Node
    blocks: Node | None
    bias: Node | None

    @property
    def packed(self) -> tuple[Node, Node, Node | None]:
        return self.codes, self.scale, self.blocks

    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The values of the codes, the scale and the blocks."""
        codes, scale, blocks = map(constant_of, self.packed)
        assert codes is not None
        assert scale is not None
        return codes, scale, blocks


def stored_weight(layer: LayerNodes) -> QuantizedWeight | None:
    """None in a graph of format 1."""
    form = origin_of(layer.codes).form
    return QuantizedWeight(form, *layer.tensors(), stored_rotation(layer.codes)) if form else None


def stored_rotation(codes: Node) -> Tensor | None:
    name = origin_of(codes).rotation
    return None if name is None else getattr(codes.graph.owning_module, name)
