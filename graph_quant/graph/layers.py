"""A node's weight: its name in the source model, and whether it can be quantized."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node

from graph_quant.config import Config, Scheme
from graph_quant.graph.constants import constant_of, identity, source_of
from graph_quant.graph.editing import Builder
from graph_quant.graph.effects import Memory
from graph_quant.graph.nodes import module_path
from graph_quant.quant.rounding import (
    check_weight,
    float_bias,
    quantize_weight,
    reason_to_stay_float,
)
from graph_quant.record import SKIPPED, Layer, byte_count

_WEIGHT_SUFFIX = re.compile(r"\.(parametrizations\.weight\..*|weight(_g|_v|_orig|_mask)?)$")
_PACKED = "graph_quant.packed"


@dataclass
class Site:
    """A node that multiplies by, or looks up in, a constant."""

    node: Node
    weight_node: Node
    weight: Tensor
    name: str

    def reason_to_stay_float(self, config: Config, memory: Memory) -> str | None:
        if config.skips(self.name):
            return SKIPPED
        if not memory.is_stable(self.weight_node):
            return "the model changes its weight while it runs"
        return reason_to_stay_float(self.weight)

    def check(self) -> None:
        check_weight(self.weight, source_of(self.weight_node))

    def in_float(self, kind: str, reason: str) -> Layer:
        layer = Layer(self.name, kind, self.weight.numel(), self.weight.nbytes, reason=reason)
        layer.stored_in = str(self.weight_node.target)
        return layer

    def quantized(self, kind: str, scheme: object, stored: list[Node]) -> Layer:
        size = byte_count(map(constant_of, stored))
        layer = Layer(self.name, kind, self.weight.numel(), size, str(scheme))
        layer.stored_in, layer.channels = str(stored[0].target), len(self.weight)
        return layer


def site_of(node: Node, weight_node: Any) -> Site | None:
    weight = constant_of(weight_node)
    if weight is None:
        return None
    source, caller = source_of(weight_node), module_path(node)
    # A tied weight has one owner's name, so its other users go by their own.
    is_foreign = caller and not source.startswith(f"{caller}.")
    return Site(
        node, weight_node, weight, str(caller) if is_foreign else _WEIGHT_SUFFIX.sub("", source)
    )


class WeightStore:
    """Packs each weight once, however many nodes and passes use it."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._biases: dict[Any, str] = {}
        # Kept on the module for later passes, by the float buffer's name.
        self._by_buffer: dict[str, dict[Scheme, list[str]]] = module.meta.setdefault(_PACKED, {})
        self._by_identity: dict[Any, dict[Scheme, list[str]]] = {}
        for node in module.graph.find_nodes(op="get_attr"):
            tensor = constant_of(node)
            if tensor is not None:
                forms = self._by_identity.setdefault(identity(tensor), {})
                forms.update(self._by_buffer.get(node.target, {}))
                self._by_buffer[node.target] = forms

    def existing(self, site: Site) -> dict[Scheme, list[str]]:
        forms = self._by_buffer.setdefault(str(site.weight_node.target), {})
        return {scheme: names for scheme, names in forms.items() if hasattr(self._module, names[0])}

    def packed(self, site: Site, scheme: Scheme) -> list[Node]:
        builder = Builder(site.node)
        if names := self.existing(site).get(scheme):
            return [builder.attribute(name) for name in names]
        parts = quantize_weight(site.weight, scheme)._asdict()
        nodes = [builder.constant(tensor, f"{site.name}.{part}") for part, tensor in parts.items()]
        self._by_buffer[str(site.weight_node.target)][scheme] = [str(node.target) for node in nodes]
        return nodes

    def bias(self, site: Site, bias_node: Any) -> Any:
        """Constant biases are kept in float32, as the kernels read them."""
        bias = constant_of(bias_node)
        if bias is None or bias.element_size() == 4:
            return bias_node
        builder = Builder(site.node)
        if identity(bias) not in self._biases:
            converted = float_bias(bias)
            assert converted is not None
            self._biases[identity(bias)] = str(
                builder.constant(converted, f"{site.name}.bias").target
            )
        return builder.attribute(self._biases[identity(bias)])
