"""`load_state_dict` on a graph: each layer takes the stored scheme."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.node import Target

from graph_quant._support.compat import torch_modules
from graph_quant.finished import places
from graph_quant.finished.reading import Format2, Values
from graph_quant.finished.rebuilding import Rebuilt, config_of
from graph_quant.finished.uses import (
    float_constants,
    quantized_uses,
    use_by,
)
from graph_quant.graph.constants import constant_of
from graph_quant.graph.editing import graphs_of
from graph_quant.legacy.graph_states import Format1, is_format_1, migrate_experts
from graph_quant.quant.state import StateReader, check_keys, is_equal
from graph_quant.quant.weight import QuantizedWeight, is_same_rotation
from graph_quant.record import (
    own_summary,
)


@dataclass
class Loaded:
    used: set[str] = field(default_factory=set)
    missing: list[str] = field(default_factory=list)
    # By torch's own key, the values that are yet to be copied in.
    buffers: dict[str, Tensor] = field(default_factory=dict)


def _is_stored_alike(own: QuantizedWeight, stored: QuantizedWeight) -> bool:
    """A calibrated weight's qparams are constants of the graph, and no buffers of that weight."""
    is_alike = own.scheme == stored.scheme and is_same_rotation(own.rotation, stored.rotation)
    return is_alike and stored.input_scale is None


def _keeps_float_layers(module: GraphModule, reader: Format2) -> bool:
    """Whether the state has them in float too, and with one value for each constant."""
    for nodes in float_constants(module).values():
        uses = [use_by(user, node) for node in nodes for user in node.users]
        layers = [use for use in uses if use.layer is not None]
        if any(places.is_quantized(reader.entries, use) for use in layers):
            return False
        found = [reader.next_use(use, constant_of(nodes[0])) for use in layers]
        if not all(x is found[0] or is_equal(x, found[0]) for x in found):
            return False
    return True


def _in_place(module: GraphModule, reader: Format2) -> Values | None:
    """None unless the graph can stay as it is."""
    values = Values()
    # By the name of their codes, which tied layers share.
    chosen: dict[Target, QuantizedWeight] = {}
    for use, own, nodes in quantized_uses(module):
        stored = reader.next_use(use)
        if stored is None:
            values.missing.append(use.place.names[0])
            stored = own
        elif isinstance(stored, Tensor) or not _is_stored_alike(own, stored):
            return None
        if not stored.equals(chosen.setdefault(nodes.codes.target, stored)):
            return None
        parts = zip(nodes.packed, stored.packed, strict=True)
        values.buffers.update({str(node.target): x for node, x in parts if node is not None})
    if not _keeps_float_layers(module, reader):
        return None
    values.read_floats(module, reader)
    return values


def key_prefixes(module: GraphModule) -> dict[torch.nn.Module, str]:
    """What torch puts before the keys of the module and of each one below it."""
    return {part: f"{name}." if name else "" for name, part in module.named_modules()}


def load_graph(module: GraphModule, state: dict[str, Tensor], prefix: str, assign: bool) -> Loaded:
    migrate_experts(state, prefix, module)
    paths, entries = key_prefixes(module), StateReader(state, prefix)
    graphs, config = [*graphs_of(module)], config_of(module)
    loaded, rebuilt = Loaded(), []
    if is_format_1(entries, module):
        # Each graph had keys of its own.
        for graph in graphs:
            old = Format1(StateReader(state, prefix + paths[graph]), graph)
            rebuilt.append(Rebuilt(graph, old, config, assign))
            loaded.used |= {paths[graph] + key for key in old.entries.used | old.unused(graph)}
        values = [part.values for part in rebuilt]
    else:
        reader = Format2(entries)
        values = [x for graph in graphs if (x := _in_place(graph, reader))]
        if len(values) < len(graphs):
            reader = Format2(entries)
            rebuilt = [Rebuilt(graph, reader, config, assign) for graph in graphs]
            values = [part.values for part in rebuilt]
        for key in own_summary(module).unused:
            entries.get(key)
        loaded.used = entries.used

    for graph, own in zip(graphs, values, strict=True):
        loaded.buffers.update({paths[graph] + name: x for name, x in own.buffers.items()})
    loaded.missing = [*dict.fromkeys(key for own in values for key in own.missing)]
    if torch_modules.load_is_strict():
        known = loaded.used | module.state_dict().keys()
        check_keys(loaded.missing, [key for key in entries.names() if key not in known])
    for part in rebuilt:
        part.commit()
    return loaded
