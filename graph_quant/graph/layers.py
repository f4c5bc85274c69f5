"""A node's weight: its name in the source model, and whether it can be quantized."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from graph_quant._support.tensors import identity
from graph_quant.config import Config, Scheme, matches
from graph_quant.graph.constants import constant_of, origin_of, source_of
from graph_quant.graph.editing import Builder
from graph_quant.graph.nodes import module_path
from graph_quant.graph.origins import Origin, layer_name
from graph_quant.quant.rounding import check_weight, reason_to_stay_float
from graph_quant.quant.weight import QuantizedWeight
from graph_quant.record import NOT_A_PARAMETER, SKIPPED, Layer, byte_count

# On a weight's node, in place of what a config would make: a QuantizedWeight, or why there is none.
LOADED = "graph_quant.loaded"
CHANGING = "the model changes its weight while it runs"
_PACKED = "graph_quant.packed"
_PARTS = ("codes", "scale", "blocks")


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

    def scheme(self, config: Config, is_head: bool = False) -> Scheme:
        return self.loaded.scheme if self.loaded else config.scheme_for(self.name, is_head=is_head)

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

    def check(self) -> None:
        if not self.loaded:
            check_weight(self.weight, source_of(self.weight_node))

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


def stored_weight(codes: Node, scale: Any, blocks: Any) -> QuantizedWeight | None:
    """From an op's arguments. None in a graph of format 1."""
    form = origin_of(codes).form
    tensors: Any = map(constant_of, (codes, scale, blocks))
    return QuantizedWeight(form, *tensors) if form else None


class WeightStore:
    """Quantizes each weight once for each scheme, however many nodes and passes use it."""

    def __init__(self, module: Any) -> None:
        self._module = module
        # Kept on the module for later passes, by the float buffer's name.
        self._by_buffer: dict[str, dict[Scheme, list[Any]]] = module.meta.setdefault(_PACKED, {})
        by_identity: dict[Any, dict[Scheme, list[Any]]] = {}
        for node in module.graph.find_nodes(op="get_attr"):
            tensor = constant_of(node)
            if tensor is not None:
                forms = by_identity.setdefault(identity(tensor), {})
                forms.update(self._by_buffer.get(node.target, {}))
                self._by_buffer[node.target] = forms

    def existing(self, site: Site) -> dict[Scheme, list[Any]]:
        forms = self._by_buffer.setdefault(str(site.weight_node.target), {})
        return {scheme: names for scheme, names in forms.items() if hasattr(self._module, names[0])}

    def stored(self, site: Site, scheme: Scheme) -> list[Any]:
        """The nodes of the codes, the scale and any blocks. Each use gets nodes of its own, which
        keep the name of its layer through every fusion."""
        builder = Builder(site.node)
        if names := self.existing(site).get(scheme):
            return [name and builder.attribute(name) for name in names]
        origin = origin_of(site.weight_node)
        transposed = bool(origin.place and origin.place.transposed)
        weight = site.loaded or QuantizedWeight.of(site.weight, scheme, transposed)
        form = dataclasses.replace(weight.form, dtype=site.weight.dtype)
        origins = [dataclasses.replace(origin, form=form), *[Origin(origin.source)] * 2]
        nodes = [
            None if tensor is None else builder.constant(tensor, its_origin, f"{site.name}.{part}")
            for part, tensor, its_origin in zip(_PARTS, weight.packed, origins, strict=True)
        ]
        self._by_buffer[str(site.weight_node.target)][scheme] = [x and x.target for x in nodes]
        return nodes
