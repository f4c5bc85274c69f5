"""Runs the passes again on the float graph, for a state whose schemes are not the graph's own."""

import dataclasses
import glob
from collections import Counter
from collections.abc import Sequence

from torch import Tensor
from torch.fx import GraphModule

from graph_quant._support.compat import torch_export, torch_modules
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.forks import cached_property
from graph_quant.config import HALF, Config
from graph_quant.finished.float_graph import float_graph_of, keep_float_graph, settings_of
from graph_quant.finished.reading import Format2, Reader, Values
from graph_quant.finished.uses import float_constants, source_entries, weight_sites
from graph_quant.graph.constants import add_constant, origin_of, origins
from graph_quant.graph.editing import Builder, graphs_of, tidy
from graph_quant.graph.layers import Site
from graph_quant.graph.module import CapturedModule, copy_graph
from graph_quant.graph.nodes import aten, calls
from graph_quant.graph.weights import DECIDED, NodeWeight
from graph_quant.legacy.graph_states import Format1
from graph_quant.passes.insert_choose_qparams import FIXED, insert_choose_qparams
from graph_quant.passes.normalize import normalize
from graph_quant.passes.pipeline import convert, forget_capture, with_skipped_padding
from graph_quant.quant.adoption import Adopter
from graph_quant.quant.state import StateReader, Stored
from graph_quant.quant.weight import QuantizedWeight
from graph_quant.record import (
    LOADED_IN_FLOAT,
    NOT_A_PARAMETER,
    SKIPPED,
    Layer,
    attach_summary,
    own_summary,
)

_EDITED = (
    "this state needs other nodes than the graph has, as its schemes or rotations differ. The "
    "graph was edited after it was quantized, and running the passes again would lose that edit. "
    "The module is unchanged; load the state before you edit the graph, or build the graph with "
    "the config that saved the state."
)


def _is_stored_in_float(layer: Layer, graph: GraphModule, reader: Reader) -> bool:
    origin = origins(graph).get(layer.stored_in or "")
    names = origin.place.names if origin and origin.place else ()
    # Format 1 has other keys.
    return isinstance(reader, Format2) and not any(map(reader.entries.is_quantized, names))


def _respell_skipped(float_graph: GraphModule, readers: Sequence[Reader]) -> None:
    """A skipped product is not a linear yet, and stays so if the state has it in float."""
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


def _qparams(weight: NodeWeight, turn: int, entries: StateReader) -> tuple[float, int]:
    assert weight.entry is not None
    stored = weight.entry.quantized()
    if turn >= len(stored.input_scale):
        raise entries.refusal(weight.layer, f"it was calibrated for {turn} call(s), not more")
    return float(stored.input_scale[turn]), int(stored.input_zero_point[turn])


def _put_in_place(graph: GraphModule, weights: list[NodeWeight], entries: StateReader) -> set[str]:
    """Each weight gets a node that says what the passes are to make of it. Returns their names."""
    names: dict[int, str] = {}
    turns: Counter[str] = Counter()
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
            site.node.meta[FIXED] = _qparams(weight, turns[name], entries)
            turns[name] += 1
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


class Rebuilt:
    """Making one does all that can fail, on a copy. Only `commit` changes the module.

    `readers` and `values` have one item for the module and one for each side of its branches.
    """

    def __init__(self, module: GraphModule, readers: Sequence[Reader], assign: bool) -> None:
        work = float_graph_of(module)
        if work is None:
            raise GraphQuantError(_EDITED)
        self._module, self._work, self._assign = module, work, assign
        _respell_skipped(work, readers)
        self._graphs = graphs_of(work)
        self._sites = [weight_sites(graph) for graph in self._graphs]
        self.values = [Values() for _ in readers]
        weights = [self._adopted(index, reader) for index, reader in enumerate(readers)]
        placed = [
            _put_in_place(graph, own, reader.entries)
            for graph, own, reader in zip(self._graphs, weights, readers, strict=True)
        ]
        self._float_graph = copy_graph(work)
        self._run_passes()
        for index, reader in enumerate(readers):
            self.values[index].read_floats(self._graphs[index], reader, done=placed[index])

    @cached_property
    def _held(self) -> list[list[Stored | None]]:
        """The weight that the module now has for each site, unless a fusion has dropped it."""
        reader = Format2(StateReader(source_entries(self._module, with_unlisted=True)))
        return [[reader.weight(site) for site in sites] for sites in self._sites]

    def _read(self, index: int, reader: Reader) -> list[Stored | None]:
        sites = self._sites[index]
        if not isinstance(reader, Format1):
            return [reader.weight(site) for site in sites]
        pairs = zip(sites, self._held[index], strict=True)
        built = [x.form if isinstance(x, QuantizedWeight) else site.form for site, x in pairs]
        return reader.weights(sites, built)

    def _adopted(self, index: int, reader: Reader) -> list[NodeWeight]:
        """The weights of one graph, each with the state's values or else with the module's own."""
        weights = [_weight_at(site) for site in self._sites[index]]
        record = own_summary(graphs_of(self._module)[index])
        reasons = {layer.name: layer.reason for layer in record.left_in_float}
        adopter = Adopter(reader.entries, self._assign)
        for place, value in enumerate(self._read(index, reader)):
            weight = weights[place]
            origin = origin_of(weight.site.weight_node)
            if value is None:
                value = self._held[index][place]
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
