"""The weights that a graph's nodes read, as the weight table takes them, and their buffers."""

import dataclasses
import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from graph_quant._support.tensors import identity
from graph_quant.config import Config, Scheme
from graph_quant.graph.constants import add_constant, constant_of, origin_of, origins, source_of
from graph_quant.graph.editing import Builder
from graph_quant.graph.nodes import module_path
from graph_quant.graph.origins import Origin, Place, layer_name
from graph_quant.quant.rotation import rotation_for
from graph_quant.quant.table import (
    RAW_FEATURES,
    TOO_SENSITIVE,
    Entry,
    LayerWeight,
    WeightTable,
    float_record,
    quantized_record,
)
from graph_quant.quant.weight import Form, QuantizedWeight, reason_to_stay_float
from graph_quant.record import Layer

CHANGING = "the model changes its weight while it runs"
# On a weight's node, in place of what a config would make: a QuantizedWeight, or why there is none.
DECIDED = "graph_quant.decided"
_BUFFERS = "graph_quant.packed"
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
    def place(self) -> Place | None:
        return origin_of(self.weight_node).place

    @property
    def whole(self) -> Tensor:
        """The source's matrix where this is some of its rows, and else the weight itself."""
        place, weight = self.place, self.weight
        if not (place and place.rows) or place.transposed or place.part_shape != weight.shape:
            return weight
        offset = weight.storage_offset() - place.rows[0] * weight.shape[1]
        end = (offset + math.prod(place.shape)) * weight.element_size()
        is_inside = offset >= 0 and end <= weight.untyped_storage().nbytes()
        is_view = is_inside and weight.is_contiguous()
        return weight.as_strided(place.shape, weight.stride(), offset) if is_view else weight

    @property
    def form(self) -> Form:
        """The weight's form, with the default scheme."""
        place = self.place
        layout = (place.transposed, place.taps, place.experts) if place else ()
        rows, width = self.weight.shape
        return Form(Scheme(), rows, width, self.weight.dtype, *layout)

    def in_float(self, kind: str, reason: str | None) -> Layer:
        record = float_record(self.name, kind, [self.weight], reason)
        record.stored_in = str(self.weight_node.target)
        return record


def layer_at(node: Node, weight_node: Node) -> str:
    """Returns a layer's name. The other users of a tied weight go by their own names."""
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
        """Returns the values of the codes, the scale and the blocks."""
        codes, scale, blocks = map(constant_of, self.packed)
        assert codes is not None
        assert scale is not None
        return codes, scale, blocks


def stored_weight(layer: LayerNodes) -> QuantizedWeight | None:
    """Returns the layer's weight, or None in a graph of format 1."""
    form = origin_of(layer.codes).form
    return QuantizedWeight(form, *layer.tensors(), stored_rotation(layer.codes)) if form else None


def stored_rotation(codes: Node) -> Tensor | None:
    name = origin_of(codes).rotation
    return None if name is None else getattr(codes.graph.owning_module, name)


def _attribute_path(origin: Origin) -> str:
    """Returns the weight's path in the model, or "" if the model's code computes it."""
    path = f"{layer_name(origin.source)}.weight"
    if layer_name(origin.source) != origin.source and path != origin.source:
        # Such as what `weight_norm` makes.
        return path
    return origin.source if origin.place and origin.source in origin.place.names else ""


@dataclass(eq=False, kw_only=True)
class NodeWeight(LayerWeight):
    """The weight at a site, for the table, which holds all of a matrix that is read in part."""

    site: Site

    @classmethod
    def at(
        cls, site: Site, kind: str, config: Config | None, changing: Collection[Node]
    ) -> "NodeWeight":
        """Describes a site's weight. `changing` has the constants that the graph writes to."""
        origin, whole = origin_of(site.weight_node), site.whole
        is_changing = site.weight_node in changing
        return cls(
            site=site,
            layer=site.name,
            kind=kind,
            source=origin.source,
            source_shape=tuple(origin.place.shape) if origin.place else (),
            attribute_path=_attribute_path(origin),
            key=identity(whole),
            form=dataclasses.replace(site.form, out_features=len(whole)),
            choice=config,
            is_parameter=origin.is_parameter,
            can_be_named=origin.place is not None,
            obstacle=CHANGING if is_changing else reason_to_stay_float(site.weight),
        )

    def tensor(self) -> Tensor:
        return self.site.weight

    def matrix(self) -> Tensor:
        return self.site.whole

    def own_rows(self, values: QuantizedWeight) -> QuantizedWeight:
        place = self.site.place
        is_whole = values.form.out_features == len(self.site.weight)
        return values if is_whole or not (place and place.rows) else values.rows(*place.rows)

    def float_record(self, reason: str | None = None) -> Layer:
        return self.site.in_float(self.kind, reason or self.reason)


def table_of(weights: Iterable[NodeWeight]) -> WeightTable[NodeWeight]:
    """Builds and checks the table, so that a bad weight raises before the graph has changed."""
    table = WeightTable(weights)
    for weight in table.weights:
        decided = weight.site.weight_node.meta.get(DECIDED)
        if isinstance(decided, QuantizedWeight):
            weight.adopt(Entry.of(weight, decided))
        elif decided:
            weight.leave_in_float(decided)
    table.check()
    return table


def record_decisions(table: WeightTable[NodeWeight]) -> None:
    """Leaves what fitting has made of the weights on their nodes, for the passes."""
    for weight in table.weights:
        outcome: QuantizedWeight | str
        if weight.entry and weight.entry.is_fitted:
            outcome = weight.own_rows(weight.entry.quantized())
        elif weight.reason in (TOO_SENSITIVE, RAW_FEATURES):
            outcome = weight.reason
        else:
            continue
        # Other readers of the constant may store it otherwise, so this one gets a node of its own.
        site = weight.site
        node = Builder(site.node).moved(site.weight_node)
        node.meta[DECIDED] = outcome
        site.node.replace_input_with(site.weight_node, node)


class Storage(NamedTuple):
    """One way in which a graph holds a weight."""

    scheme: Scheme
    # The name of the rotation's buffer.
    rotation: str | None


class StoredNodes(NamedTuple):
    """The nodes of a stored weight, named as the ops' arguments are."""

    weight: Node
    weight_scale: Node
    weight_blocks: Node | None
    rotation: Node | None


def _values_of(rotation: Tensor) -> Hashable:
    return rotation.shape, tuple(rotation.flatten().tolist())


class WeightBuffers:
    """The buffers of a graph's weights: one set for each scheme, however many nodes use it."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        # Equal rotations have one buffer, so that the layers which have them can share an input.
        rotations = (name for name, origin in origins(module).items() if origin == _ROTATION)
        self._rotations = {
            _values_of(getattr(module, name)): name for name in rotations if hasattr(module, name)
        }
        # Kept on the module for later passes, by the float buffer's name.
        self._names: dict[str, dict[Storage, list[str]]] = module.meta.setdefault(_BUFFERS, {})
        by_identity: dict[Hashable, dict[Storage, list[str]]] = {}
        for node in module.graph.find_nodes(op="get_attr"):
            tensor = constant_of(node)
            if tensor is not None:
                tied = by_identity.setdefault(identity(tensor), {})
                tied.update(self._names.get(node.target, {}))
                self._names[node.target] = tied

    def planned(self, entry: Entry) -> Storage:
        """Returns how the entry is to be stored, adding its rotation's buffer if that is new."""
        rotation = entry.rotation
        if entry.values is None:
            rotation = rotation_for(entry.owner.matrix(), entry.scheme)
        if rotation is None:
            return Storage(entry.scheme, None)
        key = _values_of(rotation)
        if key not in self._rotations:
            self._rotations[key] = add_constant(self._module, rotation.clone(), _ROTATION)
        return Storage(entry.scheme, self._rotations[key])

    def existing(self, site: Site) -> dict[Storage, list[str]]:
        known = self._names.setdefault(str(site.weight_node.target), {})
        return {storage: x for storage, x in known.items() if hasattr(self._module, x[0])}

    def _add(self, weight: NodeWeight, storage: Storage) -> list[str]:
        site = weight.site
        values = weight.entry.values if weight.entry else None
        if values is None:
            rotation = getattr(self._module, storage.rotation) if storage.rotation else None
            values = weight.own_rows(weight.rounded(storage.scheme, rotation))
        origin = origin_of(site.weight_node)
        form = dataclasses.replace(values.form, dtype=site.weight.dtype, taps=site.form.taps)
        of_codes = dataclasses.replace(origin, form=form, rotation=storage.rotation)
        names = []
        for part, tensor in zip(_PARTS, values.packed, strict=True):
            if tensor is not None:
                its_origin = of_codes if part == "codes" else Origin(origin.source)
                names.append(add_constant(self._module, tensor, its_origin, f"{site.name}.{part}"))
        self._names[str(site.weight_node.target)][storage] = names
        return names

    def nodes(self, weight: NodeWeight, storage: Storage) -> tuple[StoredNodes, Layer]:
        """Returns nodes for the weight's buffers, and the layer's line in the summary.

        Each use gets nodes of its own, which keep the name of its layer through every fusion.
        """
        names = self.existing(weight.site).get(storage) or self._add(weight, storage)
        builder = Builder(weight.site.node)
        codes, scale, *blocks = map(builder.attribute, names)
        rotation = builder.attribute(storage.rotation) if storage.rotation else None
        stored = StoredNodes(codes, scale, blocks[0] if blocks else None, rotation)

        form = dataclasses.replace(weight.site.form, scheme=storage.scheme)
        tensors = map(constant_of, stored[1:])
        values = QuantizedWeight(form, getattr(self._module, names[0]), *tensors)
        record = quantized_record(weight.layer, weight.kind, [values])
        record.stored_in = names[0]
        return stored, record
