"""`state_dict` and `load_state_dict` of a quantized graph, with the source model's keys."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from graph_quant._support.compat import torch_modules
from graph_quant._support.placement import Change, without_casts
from graph_quant.graph.constants import constant_of, origins
from graph_quant.graph.editing import graphs_of
from graph_quant.graph.module import own_attributes
from graph_quant.quant.state import StateReader, check_keys, is_equal
from graph_quant.quant.weight import QuantizedWeight
from graph_quant.quantized_graph import state_keys
from graph_quant.quantized_graph.format1 import Format1, is_format_1, migrate_experts
from graph_quant.quantized_graph.rebuilding import Format2, Rebuilt, Values
from graph_quant.quantized_graph.state_keys import (
    QuantizedUse,
    float_constants,
    quantized_uses,
    source_entries,
    use_by,
)
from graph_quant.record import own_summary, summary


@dataclass
class Loaded:
    used: set[str] = field(default_factory=set)
    missing: list[str] = field(default_factory=list)
    # By torch's own key, the values that are yet to be copied in.
    buffers: dict[str, Tensor] = field(default_factory=dict)


def _is_stored_alike(own: QuantizedUse, stored: QuantizedWeight) -> bool:
    calls_made = 0 if stored.input_scale is None else len(stored.input_scale)
    return own.weight.scheme == stored.scheme and len(own.qparams) == calls_made


def _keeps_float_layers(module: GraphModule, reader: Format2) -> bool:
    """Whether the state has them in float too, and with one value for each constant."""
    for nodes in float_constants(module).values():
        uses = [use_by(user, node) for node in nodes for user in node.users]
        layers = [use for use in uses if use.layer is not None]
        if any(state_keys.is_quantized(reader.entries, use) for use in layers):
            return False
        found = [reader.next_use(use, constant_of(nodes[0])) for use in layers]
        if not all(x is found[0] or is_equal(x, found[0]) for x in found):
            return False
    return True


def _in_place(module: GraphModule, reader: Format2) -> Values | None:
    """None unless the graph can stay as it is."""
    values = Values()
    for own in quantized_uses(module):
        stored = reader.next_use(own.use)
        if stored is None:
            values.missing.append(own.use.place.names[0])
            stored = own.weight
        elif isinstance(stored, Tensor) or not _is_stored_alike(own, stored):
            return None
        for name, tensor in own.buffers_for(stored):
            # Tied weights share buffers, and so do the layers that read one input.
            if not is_equal(tensor, values.buffers.setdefault(name, tensor.contiguous())):
                return None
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
    graphs, loaded, rebuilt = graphs_of(module), Loaded(), None
    if is_format_1(entries, module):
        # Each graph had keys of its own.
        readers = [Format1(StateReader(state, prefix + paths[graph]), graph) for graph in graphs]
        rebuilt = Rebuilt(module, readers, assign)
        values = rebuilt.values
        for graph, old in zip(graphs, readers, strict=True):
            loaded.used |= {paths[graph] + key for key in old.entries.used | old.unused(graph)}
    else:
        reader = Format2(entries)
        values = [x for graph in graphs if (x := _in_place(graph, reader))]
        if len(values) < len(graphs):
            rebuilt = Rebuilt(module, [Format2(entries)] * len(graphs), assign)
            values = rebuilt.values
        for key in own_summary(module).unused:
            entries.get(key)
        loaded.used = entries.used

    for graph, own in zip(graphs, values, strict=True):
        loaded.buffers.update({paths[graph] + name: x for name, x in own.buffers.items()})
    loaded.missing = [*dict.fromkeys(key for own in values for key in own.missing)]
    if torch_modules.load_is_strict():
        known = loaded.used | module.state_dict().keys()
        check_keys(loaded.missing, [key for key in entries.names() if key not in known])
    if rebuilt:
        rebuilt.commit()
    return loaded


def _buffer_keys(module: GraphModule) -> dict[str, Tensor]:
    """Torch's own keys for the constants that the source's keys stand for."""
    paths = key_prefixes(module)
    return {
        paths[part] + name: getattr(part, name)
        for part in graphs_of(module)
        for name in (*origins(part), *float_constants(part))
        if hasattr(part, name)
    }


class WithSourceKeys(GraphModule):
    """A base class, and not hooks, which FX could not pickle."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        for key in _buffer_keys(self):
            state.pop(prefix + key, None)
        state.update({prefix + key: x for key, x in source_entries(self).items()})
        return state

    def _load_from_state_dict(
        self,
        state: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, object],
        strict: bool,
        missing: list[str],
        *lists: list[str],
    ) -> None:
        with torch.no_grad():
            loaded = load_graph(self, state, prefix, torch_modules.load_assigns(metadata))
        missing.extend(prefix + key for key in loaded.missing)
        for key in loaded.used:
            del state[prefix + key]
        # Torch copies the new values in. The rest are given themselves, so that it misses none.
        state.update({prefix + key: x for key, x in (_buffer_keys(self) | loaded.buffers).items()})
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *lists)

    def _apply(self, fn: Change, recurse: bool = True) -> GraphModule:
        record = summary(self)
        return super()._apply(without_casts(fn, record.dtype) if record.quantized else fn, recurse)

    def __deepcopy__(self, memo: dict[int, object]) -> GraphModule:
        duplicate = super().__deepcopy__(memo)
        vars(duplicate).update(own_attributes(self))
        return duplicate
