"""`state_dict` and `load_state_dict` of a quantized graph, with the source model's keys.

A state with the graph's own schemes is copied into its buffers. For any other, the passes run again
on the float graph.
"""

import dataclasses
import glob
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from graph_quant._support.compat import torch_export, torch_modules
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.placement import Change, without_casts
from graph_quant.config import HALF, Config
from graph_quant.eager import torch_ao
from graph_quant.graph.constants import add_constant, constant_of, origin_of, origins
from graph_quant.graph.editing import Builder, graphs_of, tidy
from graph_quant.graph.module import CapturedModule, copy_graph, own_attributes
from graph_quant.graph.nodes import aten, calls
from graph_quant.graph.weights import DECIDED, NodeWeight, Site
from graph_quant.passes.insert_choose_qparams import FIXED, insert_choose_qparams
from graph_quant.passes.normalize import normalize
from graph_quant.passes.pipeline import convert, forget_capture, with_skipped_padding
from graph_quant.quant.state import StateReader, Stored, check_keys, is_equal
from graph_quant.quant.table import Adopter
from graph_quant.quant.weight import QuantizedWeight
from graph_quant.quantized_graph import state_keys
from graph_quant.quantized_graph.float_graph import float_graph_of, keep_float_graph, settings_of
from graph_quant.quantized_graph.format1 import Format1, is_format_1, migrate_experts
from graph_quant.quantized_graph.state_keys import (
    QuantizedUse,
    float_constants,
    quantized_uses,
    source_entries,
    use_by,
    weight_sites,
)
from graph_quant.record import (
    LOADED_IN_FLOAT,
    NOT_A_PARAMETER,
    SKIPPED,
    Layer,
    attach_summary,
    own_summary,
    summary,
)
from graph_quant_runtime.locks import cached_property

_EDITED = (
    "this state needs other nodes than the graph has, as its schemes or rotations differ. The "
    "graph was edited after it was quantized, and running the passes again would lose that edit. "
    "The module is unchanged; load the state before you edit the graph, or build the graph with "
    "the config that saved the state."
)


class _Format2:
    """A reader of states in the current format, whose keys are the source model's."""

    def __init__(self, entries: StateReader) -> None:
        self.entries = entries
        self._numbered = state_keys.UseCounter()
        self._found: dict[state_keys.Use, Stored | None] = {}

    def _read(self, use: state_keys.Use, like: Tensor | None) -> Stored | None:
        if use not in self._found:
            self._found[use] = value = state_keys.read(self.entries, use)
            if isinstance(value, Tensor) and like is not None:
                self.entries.check_float(use.place.names[0], value, like)
        return self._found[use]

    def next_use(self, use: state_keys.Use, like: Tensor | None = None) -> Stored | None:
        """Reads a layer's next use of a tensor. Each call of a layer may have its own weight."""
        return self._read(self._numbered(use), like)

    def weight(self, site: Site) -> Stored | None:
        return self.next_use(use_by(site.node, site.weight_node), site.weight)

    def tensor(self, node: Node) -> Tensor | None:
        use = use_by(next(iter(node.users)), node)
        value = self._read(use, constant_of(node))
        if isinstance(value, QuantizedWeight):
            value = self._read(dataclasses.replace(use, layer=None), constant_of(node))
        assert not isinstance(value, QuantizedWeight)
        return value


_Reader = Format1 | _Format2


@dataclass
class _Values:
    """What a state gives one graph: the module itself, or a side of one of its branches."""

    # By the buffers' names.
    buffers: dict[str, Tensor] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)

    def read_floats(self, module: GraphModule, reader: _Reader, done: Collection[str] = ()) -> None:
        order = {name: index for index, name in enumerate(origins(module))}
        constants = float_constants(module)
        for name in sorted(constants.keys() - done, key=lambda name: (order.get(name, -1), name)):
            node = next((node for node in constants[name] if node.users), None)
            if node is None:
                continue
            value = reader.tensor(node)
            origin = origin_of(node)
            if value is not None:
                self.buffers[name] = value
            elif origin.listing == "required":
                self.missing.append(origin.key)


def _is_stored_in_float(layer: Layer, graph: GraphModule, reader: _Reader) -> bool:
    origin = origins(graph).get(layer.stored_in or "")
    names = origin.place.names if origin and origin.place else ()
    # Format 1 has other keys.
    return isinstance(reader, _Format2) and not any(map(reader.entries.is_quantized, names))


def _respell_skipped(float_graph: GraphModule, readers: Sequence[_Reader]) -> None:
    """Turns skipped products into linears, except those that the state has in float."""
    graphs = graphs_of(float_graph)
    records = [own_summary(graph) for graph in graphs]
    is_float = {
        layer.name: _is_stored_in_float(layer, graph, reader)
        for graph, record, reader in zip(graphs, records, readers, strict=True)
        for layer in record.layers
        if layer.reason in (SKIPPED, NOT_A_PARAMETER)
    }
    if all(is_float.values()):
        return
    still_skipped = [glob.escape(name) for name in is_float if is_float[name]]
    normalize(float_graph, Config(skip=still_skipped, overrides={"*": {}}))
    for graph, record in zip(graphs, records, strict=True):
        attach_summary(graph, record)


def _weight_at(site: Site) -> NodeWeight:
    kind = "embedding" if calls(site.node, aten.embedding.default) else "linear"
    weight = NodeWeight.at(site, kind, None, ())
    # Its tensor may be a stand-in, which cannot show what it is tied to.
    return dataclasses.replace(weight, key=origin_of(site.weight_node).place, form=site.form)


def _qparams(weight: NodeWeight, call_index: int, entries: StateReader) -> tuple[float, int]:
    assert weight.entry is not None
    stored = weight.entry.quantized()
    if call_index >= len(stored.input_scale):
        raise entries.refusal(weight.layer, f"it was calibrated for {call_index} call(s), not more")
    return float(stored.input_scale[call_index]), int(stored.input_zero_point[call_index])


def _add_weight_nodes(
    graph: GraphModule, weights: list[NodeWeight], entries: StateReader
) -> set[str]:
    """Gives each weight a node that tells the passes its fate. Returns the new buffers' names."""
    names: dict[int, str] = {}
    call_counts: Counter[str] = Counter()
    for weight in weights:
        site = weight.site
        stored = weight.entry.quantized() if weight.entry else weight.loaded
        if id(stored) not in names:
            constant = stored if isinstance(stored, Tensor) else site.weight.to("meta", copy=True)
            names[id(stored)] = add_constant(graph, constant, origin_of(site.weight_node))
        name = names[id(stored)]
        node = Builder(site.node).attribute(name)
        node.meta[DECIDED] = weight.reason or stored
        site.node.replace_input_with(site.weight_node, node)
        is_calibrated = isinstance(stored, QuantizedWeight) and stored.input_scale is not None
        if is_calibrated and calls(site.node, aten.linear.default):
            site.node.meta[FIXED] = _qparams(weight, call_counts[name], entries)
            call_counts[name] += 1
    tidy(graph)
    return set(names.values())


def _forget_decisions(module: GraphModule) -> None:
    for graph in graphs_of(module):
        for node in graph.graph.nodes:
            node.meta.pop(DECIDED, None)
            node.meta.pop(FIXED, None)


def _take_over(module: GraphModule, rebuilt: GraphModule) -> None:
    """Gives the module the other's nodes and constants. Its submodules stay."""
    wanted = dict(rebuilt.named_buffers(recurse=False, remove_duplicate=False))
    held = torch_modules.members(module)
    for name in held.keys() & {*origins(module), *float_constants(module)}:
        if held[name] is not wanted.get(name):
            delattr(module, name)
    for name, tensor in wanted.items():
        if not hasattr(module, name):
            module.register_buffer(name, tensor)
    module.meta = rebuilt.meta
    attach_summary(module, own_summary(rebuilt))
    torch_export.replace_graph(module, rebuilt.graph)


class _Rebuilt:
    """A graph that the passes have made again, on a copy. Only `commit` changes the module.

    The constructor does all that can fail. `readers` and `values` have one item for the module and
    one for each side of its branches.
    """

    def __init__(self, module: GraphModule, readers: Sequence[_Reader], *, assign: bool) -> None:
        work = float_graph_of(module)
        if work is None:
            raise GraphQuantError(_EDITED)
        self._module, self._work, self._assign = module, work, assign
        _respell_skipped(work, readers)
        self._graphs = graphs_of(work)
        self._sites = [weight_sites(graph) for graph in self._graphs]
        self.values = [_Values() for _ in readers]
        weights = [self._adopted(index, reader) for index, reader in enumerate(readers)]
        placed = [
            _add_weight_nodes(graph, own, reader.entries)
            for graph, own, reader in zip(self._graphs, weights, readers, strict=True)
        ]
        self._float_graph = copy_graph(work)
        self._run_passes()
        for index, reader in enumerate(readers):
            self.values[index].read_floats(self._graphs[index], reader, done=placed[index])

    @cached_property
    def _held(self) -> list[list[Stored | None]]:
        """The weight that the module now has for each site, unless a fusion has dropped it."""
        reader = _Format2(StateReader(source_entries(self._module, with_unlisted=True)))
        return [[reader.weight(site) for site in sites] for sites in self._sites]

    def _read(self, index: int, reader: _Reader) -> list[Stored | None]:
        sites = self._sites[index]
        if not isinstance(reader, Format1):
            return [reader.weight(site) for site in sites]
        pairs = zip(sites, self._held[index], strict=True)
        built = [x.form if isinstance(x, QuantizedWeight) else site.form for site, x in pairs]
        return reader.weights(sites, built)

    def _adopted(self, index: int, reader: _Reader) -> list[NodeWeight]:
        """Returns one graph's weights, with the state's values or else with the module's own."""
        weights = [_weight_at(site) for site in self._sites[index]]
        record = own_summary(graphs_of(self._module)[index])
        reasons = {layer.name: layer.reason for layer in record.left_in_float}
        adopter = Adopter(reader.entries, assign=self._assign)
        for site_index, value in enumerate(self._read(index, reader)):
            weight = weights[site_index]
            origin = origin_of(weight.site.weight_node)
            if value is None:
                value = self._held[index][site_index]
                is_listed = isinstance(value, QuantizedWeight) or origin.listing == "required"
                if value is None:
                    value = weight.site.weight
                elif is_listed:
                    self.values[index].missing.append(origin.key)
            if isinstance(value, QuantizedWeight) and value.scheme == HALF:
                value = value.dequantize()
            reason = reasons.get(weight.layer) or LOADED_IN_FLOAT
            adopter.adopt(weight, value, weight.form.dtype, reason)
        # The passes list these layers anew.
        adopted = {weight.layer for weight in weights}
        unrewritten = own_summary(self._graphs[index]).layers
        record.layers = [layer for layer in unrewritten if layer.name not in adopted]
        attach_summary(self._graphs[index], record)
        return weights

    def _run_passes(self) -> None:
        settings = settings_of(self._module)
        convert(insert_choose_qparams(self._work, settings), settings)
        if isinstance(self._module, CapturedModule):
            for graph in self._graphs:
                forget_capture(graph)
        with_skipped_padding(self._work, settings)
        _forget_decisions(self._work)
        _forget_decisions(self._float_graph)

    def commit(self) -> None:
        for graph, rebuilt in zip(graphs_of(self._module), self._graphs, strict=True):
            _take_over(graph, rebuilt)
        keep_float_graph(self._module, self._float_graph)


def _is_stored_alike(own: QuantizedUse, stored: QuantizedWeight) -> bool:
    calls_made = 0 if stored.input_scale is None else len(stored.input_scale)
    return own.weight.scheme == stored.scheme and len(own.qparams) == calls_made


def _keeps_float_layers(module: GraphModule, reader: _Format2) -> bool:
    """Whether the graph's float layers are float in the state, with one value for each constant."""
    for nodes in float_constants(module).values():
        uses = [use_by(user, node) for node in nodes for user in node.users]
        layers = [use for use in uses if use.layer is not None]
        if any(state_keys.is_quantized(reader.entries, use) for use in layers):
            return False
        found = [reader.next_use(use, constant_of(nodes[0])) for use in layers]
        if not all(x is found[0] or is_equal(x, found[0]) for x in found):
            return False
    return True


def _in_place(module: GraphModule, reader: _Format2) -> _Values | None:
    """Returns the values to copy into the graph's buffers, or None if it needs other nodes."""
    values = _Values()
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


def _key_prefixes(module: GraphModule) -> dict[torch.nn.Module, str]:
    """Returns what torch puts before the keys of the module and of each submodule."""
    return {part: f"{name}." if name else "" for name, part in module.named_modules()}


def rebuild(module: GraphModule, entries: StateReader, *, assign: bool) -> _Rebuilt:
    """Runs the passes again for a state of format 2, where the sides of branches share keys."""
    return _Rebuilt(module, [_Format2(entries)] * len(graphs_of(module)), assign=assign)


def _translate_state(
    module: GraphModule, state: dict[str, Tensor], prefix: str, *, assign: bool
) -> list[str]:
    """Replaces the source model's keys in `state` with the buffers' own. Returns the missing keys.

    It rebuilds the graph if the state needs other nodes.
    """
    torch_ao.migrate(state, prefix, module)
    migrate_experts(state, prefix, module)
    paths = _key_prefixes(module)
    entries = StateReader(state, prefix)
    graphs = graphs_of(module)
    rebuilt = None
    if is_format_1(entries, module):
        # Each graph had keys of its own.
        readers = [Format1(StateReader(state, prefix + paths[graph]), graph) for graph in graphs]
        rebuilt = _Rebuilt(module, readers, assign=assign)
        values = rebuilt.values
        used: set[str] = set()
        for graph, old in zip(graphs, readers, strict=True):
            used |= {paths[graph] + key for key in old.entries.used | old.unused(graph)}
    else:
        reader = _Format2(entries)
        values = [x for graph in graphs if (x := _in_place(graph, reader))]
        if len(values) < len(graphs):
            rebuilt = rebuild(module, entries, assign=assign)
            values = rebuilt.values
        for key in own_summary(module).unused:
            entries.get(key)
        used = entries.used

    missing = [*dict.fromkeys(key for own in values for key in own.missing)]
    if torch_modules.load_is_strict():
        known = used | module.state_dict().keys()
        check_keys(missing, [key for key in entries.names() if key not in known])
    if rebuilt:
        rebuilt.commit()
    for key in used:
        del state[prefix + key]
    # Torch copies the new values in. The rest are given themselves, so that it misses none.
    state.update({prefix + key: x for key, x in _buffer_keys(module).items()})
    for graph, own in zip(graphs, values, strict=True):
        state.update({prefix + paths[graph] + name: x for name, x in own.buffers.items()})
    return missing


def _buffer_keys(module: GraphModule) -> dict[str, Tensor]:
    """Returns the constants that have source keys, by the keys that torch would give them."""
    paths = _key_prefixes(module)
    return {
        paths[part] + name: getattr(part, name)
        for part in graphs_of(module)
        for name in (*origins(part), *float_constants(part))
        if hasattr(part, name)
    }


class WithSourceKeys(GraphModule):
    """A graph whose state has the source model's keys. Hooks would not survive FX's pickle."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        prefix = kwargs.get("prefix", "")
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
        assign = torch_modules.load_assigns(metadata)
        with torch.no_grad():
            missing += [prefix + x for x in _translate_state(self, state, prefix, assign=assign)]
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *lists)

    def _apply(self, fn: Change, recurse: bool = True) -> GraphModule:
        record = summary(self)
        return super()._apply(without_casts(fn, record.dtype) if record.quantized else fn, recurse)

    def __deepcopy__(self, memo: dict[int, object]) -> GraphModule:
        duplicate = super().__deepcopy__(memo)
        vars(duplicate).update(own_attributes(self))
        return duplicate
