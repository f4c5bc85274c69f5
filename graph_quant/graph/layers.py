"""A node's weight: its name in the source model, and whether it can be quantized."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule, Node

from graph_quant._support.tensors import identity
from graph_quant.config import Config, Scheme, matches
from graph_quant.graph.constants import add_constant, constant_of, origin_of, origins, source_of
from graph_quant.graph.editing import Builder
from graph_quant.graph.nodes import module_path
from graph_quant.graph.origins import Origin, layer_name
from graph_quant.quant.rotation import rotation_for
from graph_quant.quant.rounding import check_weight, reason_to_stay_float
from graph_quant.quant.weight import QuantizedWeight
from graph_quant.record import NOT_A_PARAMETER, SKIPPED, Layer, byte_count

# On a weight's node, in place of what a config would make: a QuantizedWeight, or why there is none.
LOADED = "graph_quant.loaded"
CHANGING = "the model changes its weight while it runs"
_PACKED = "graph_quant.packed"
_PARTS = ("codes", "scale", "blocks")
_ROTATION = Origin("rotation")


@dataclass
class Site:
    """A node that multiplies by, or looks up in, a constant."""

    node: Node
    weight_node: Node
    weight: Tensor
    name: str

    @property
    def loaded(self) -> QuantizedWeight | None:
        found = self.weight_node.meta.get(LOADED)
        return found if isinstance(found, QuantizedWeight) else None

    def load(self, weight: QuantizedWeight) -> None:
        """On a node of its own, since other readers of the weight may store it otherwise."""
        node = Builder(self.node).moved(self.weight_node)
        node.meta[LOADED] = weight
        self.node.replace_input_with(self.weight_node, node)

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
    def is_transposed(self) -> bool:
        place = origin_of(self.weight_node).place
        return bool(place and place.transposed)

    @property
    def taps(self) -> int:
        place = origin_of(self.weight_node).place
        return place.taps if place else 0

    @property
    def source_shape(self) -> tuple[int, ...]:
        place = origin_of(self.weight_node).place
        return tuple(place.shape) if place else ()

    @property
    def kind(self) -> str:
        return "convolution" if self.taps else "linear"

    def scheme(self, config: Config, is_head: bool = False) -> Scheme:
        if self.loaded:
            return self.loaded.scheme
        scheme = config.scheme_for(self.name, is_head=is_head)
        return scheme.for_layer(self.taps, self.source_shape).fitted(self.weight.shape[1])

    def rotation(self, scheme: Scheme) -> Tensor | None:
        return self.loaded.rotation if self.loaded else rotation_for(self.whole, scheme)

    def is_wanted(self, config: Config) -> bool:
        """A fixed matrix, such as a mel filter bank, often meets values of a far wider range."""
        origin = origin_of(self.weight_node)
        is_named = any(matches(pattern, self.name) for pattern in config.overrides)
        return origin.is_parameter or (origin.place is not None and is_named)

    def reason_to_stay_float(self, config: Config, changing: set[Node]) -> str | None:
        if LOADED in self.weight_node.meta:
            return None if self.loaded else str(self.weight_node.meta[LOADED])
        if config.skips(self.name):
            return SKIPPED
        if self.weight_node in changing:
            return CHANGING
        if not self.is_wanted(config):
            return NOT_A_PARAMETER
        return reason_to_stay_float(self.weight)

    def check(self, scheme: Scheme) -> None:
        if not self.loaded:
            check_weight(self.weight, source_of(self.weight_node), scheme)

    def in_float(self, kind: str, reason: str) -> Layer:
        layer = Layer(self.name, kind, self.weight.numel(), self.weight.nbytes, reason=reason)
        layer.stored_in = str(self.weight_node.target)
        return layer

    def quantized(self, kind: str, scheme: object, stored: list[Any]) -> Layer:
        size = byte_count(map(constant_of, stored))
        layer = Layer(self.name, kind, self.weight.numel(), size, str(scheme))
        layer.dtype = str(self.weight.dtype)
        layer.stored_in, layer.channels = str(stored[0].target), len(self.weight)
        return layer


def layer_at(node: Node, weight_node: Node) -> str:
    """A tied weight has one owner's name, so its other users go by their own."""
    source, caller = source_of(weight_node), module_path(node)
    return caller if caller and not source.startswith(f"{caller}.") else layer_name(source)


def site_of(node: Node, weight_node: Any) -> Site | None:
    weight = constant_of(weight_node)
    return None if weight is None else Site(node, weight_node, weight, layer_at(node, weight_node))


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


class Rotations:
    """One buffer for equal rotations, so that the layers which have them can share an input."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        names = (name for name, origin in origins(module).items() if origin == _ROTATION)
        self._names = {self._key(getattr(module, x)): x for x in names if hasattr(module, x)}

    @staticmethod
    def _key(rotation: Tensor) -> Any:
        return rotation.shape, tuple(rotation.flatten().tolist())

    def name_of(self, rotation: Tensor | None) -> str | None:
        if rotation is None:
            return None
        key = self._key(rotation)
        if key not in self._names:
            self._names[key] = add_constant(self._module, rotation.clone(), _ROTATION)
        return self._names[key]


# A scheme, and the buffer of its rotation.
Way = tuple[Scheme, str | None]


class WeightStore:
    """Quantizes each weight once for each scheme, however many nodes and passes use it."""

    def __init__(self, module: GraphModule) -> None:
        self._module, self._rotations = module, Rotations(module)
        # Kept on the module for later passes, by the float buffer's name.
        self._by_buffer: dict[str, dict[Way, list[Any]]] = module.meta.setdefault(_PACKED, {})
        by_identity: dict[Any, dict[Way, list[Any]]] = {}
        for node in module.graph.find_nodes(op="get_attr"):
            tensor = constant_of(node)
            if tensor is not None:
                forms = by_identity.setdefault(identity(tensor), {})
                forms.update(self._by_buffer.get(node.target, {}))
                self._by_buffer[node.target] = forms

    def existing(self, site: Site) -> dict[Way, list[Any]]:
        forms = self._by_buffer.setdefault(str(site.weight_node.target), {})
        return {way: names for way, names in forms.items() if hasattr(self._module, names[0])}

    def way(self, site: Site, scheme: Scheme) -> Way:
        return scheme, self._rotations.name_of(site.rotation(scheme))

    def stored(self, site: Site, way: Way) -> list[Any]:
        """The nodes of the codes, the scale, any blocks and any rotation. Each use gets nodes of
        its own, which keep the name of its layer through every fusion."""
        builder, (scheme, rotation) = Builder(site.node), way
        if names := self.existing(site).get(way):
            return [name and builder.attribute(name) for name in (*names, rotation)]
        origin, factors = (
            origin_of(site.weight_node),
            getattr(self._module, rotation) if rotation else None,
        )
        weight = site.loaded or QuantizedWeight.of(site.weight, scheme, site.is_transposed, factors)
        form = dataclasses.replace(weight.form, dtype=site.weight.dtype, taps=site.taps)
        of_codes = dataclasses.replace(origin, form=form, rotation=rotation)
        origins = [of_codes, *[Origin(origin.source)] * 2]
        nodes = [
            None if tensor is None else builder.constant(tensor, its_origin, f"{site.name}.{part}")
            for part, tensor, its_origin in zip(_PARTS, weight.packed, origins, strict=True)
        ]
        self._by_buffer[str(site.weight_node.target)][way] = [x and x.target for x in nodes]
        return [*nodes, rotation and builder.attribute(rotation)]
