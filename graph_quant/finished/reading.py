"""Finds a graph's constants in a state."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass, field

from torch import Tensor
from torch.fx import GraphModule, Node

from graph_quant.finished import places
from graph_quant.finished.uses import float_constants, use_by
from graph_quant.graph.constants import constant_of, origin_of, origins
from graph_quant.graph.layers import Site
from graph_quant.legacy.graph_states import Format1
from graph_quant.quant.state import StateReader, Stored
from graph_quant.quant.weight import QuantizedWeight


class Format2:
    def __init__(self, entries: StateReader) -> None:
        self.entries, self._turns = entries, places.UseCounter()
        self._found: dict[places.Use, Stored | None] = {}

    def _read(self, use: places.Use, like: Tensor | None) -> Stored | None:
        if use not in self._found:
            self._found[use] = value = places.read(self.entries, use)
            if isinstance(value, Tensor) and like is not None:
                self.entries.check_float(use.place.names[0], value, like)
        return self._found[use]

    def next_use(self, use: places.Use, like: Tensor | None = None) -> Stored | None:
        """A layer that is called twice may have a weight for each call."""
        return self._read(self._turns(use), like)

    def weight(self, site: Site) -> Stored | None:
        return self.next_use(use_by(site.node, site.weight_node), site.weight)

    def tensor(self, node: Node) -> Tensor | None:
        use = use_by(next(iter(node.users)), node)
        value = self._read(use, constant_of(node))
        if isinstance(value, QuantizedWeight):
            value = self._read(dataclasses.replace(use, layer=None), constant_of(node))
        assert not isinstance(value, QuantizedWeight)
        return value


Reader = Format1 | Format2


@dataclass
class Values:
    """What a state gives one graph: the module itself, or a side of one of its branches."""

    # By the buffers' names.
    buffers: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)

    def read_floats(self, module: GraphModule, reader: Reader, done: Collection[str] = ()) -> None:
        order = {name: index for index, name in enumerate(origins(module))}
        constants = float_constants(module)
        for name in sorted(constants.keys() - done, key=lambda name: (order.get(name, -1), name)):
            node = next((node for node in constants[name] if node.users), None)
            if node is None:
                continue
            value, origin = reader.tensor(node), origin_of(node)
            if value is not None:
                self.buffers[name] = value
            elif origin.listing == "required":
                self.missing.append(origin.key)
