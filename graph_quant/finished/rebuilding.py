"""Runs the passes again, for a state whose schemes or rotations are not the graph's own.

Which layers can be merged and fused depends on both. The passes start from the graph as it is now,
spelled out in float, so that it keeps whatever its user has done to it.
"""

import glob
from collections import Counter
from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from graph_quant._support.compat import torch_export
from graph_quant.config import HALF, TABLE, Config
from graph_quant.finished.reading import Reader, Values
from graph_quant.finished.unquantizing import float_sites, unquantize
from graph_quant.finished.uses import (
    float_constants,
)
from graph_quant.graph.constants import add_constant, constant_of, origin_of, origins
from graph_quant.graph.editing import Builder, find, tidy
from graph_quant.graph.layers import Site
from graph_quant.graph.module import Branch, copy_graph
from graph_quant.graph.nodes import aten, calls
from graph_quant.graph.weights import DECIDED
from graph_quant.legacy.graph_states import Format1
from graph_quant.ops import ops
from graph_quant.passes.insert_choose_qparams import FIXED, insert_choose_qparams
from graph_quant.passes.normalize import normalize
from graph_quant.passes.pipeline import convert
from graph_quant.quant.state import StateReader, Stored, is_equal, owned
from graph_quant.quant.weight import QuantizedWeight
from graph_quant.record import (
    LOADED_IN_FLOAT,
    NOT_A_PARAMETER,
    SKIPPED,
    Layer,
    attach_summary,
    own_summary,
)


class Rebuilt:
    """Making one does all that can fail, on a copy. Only `commit` changes the module."""

    def __init__(self, module: GraphModule, reader: Reader, config: Config, assign: bool) -> None:
        self.module, self.reader, self.assign = module, reader, assign
        self.entries: StateReader = reader.entries
        self.values = Values()
        self.work = copy_graph(module)
        self.current = unquantize(self.work, self._stays_in_float)
        tidy(self.work)
        self._respell(isinstance(reader, Format1))
        self.sites = float_sites(self.work)
        self.before = [self.current.get(str(x.weight_node.target)) for x in self.sites]
        forms = [
            x.form if x else site.form for x, site in zip(self.before, self.sites, strict=True)
        ]
        found = self.reader.weights(self.sites, forms)
        self.after = [*map(self._checked, self.sites, found, self.before)]
        self.values.read_floats(self.work, reader, done=self._give_weights())
        _alone(insert_choose_qparams, self.work, config)
        _alone(convert, self.work, config)

    def _stays_in_float(self, weight: Node) -> bool:
        place = None if constant_of(weight) is None else origin_of(weight).place
        return not (place and any(map(self.entries.is_quantized, place.names)))

    def _respell(self, format_1: bool) -> None:
        """A skipped product is not a linear yet, and stays so if the state has it in float."""
        skipped = [
            x for x in own_summary(self.work).layers if x.reason in (SKIPPED, NOT_A_PARAMETER)
        ]
        probe = StateReader(self.entries.state, self.entries.prefix)

        def is_float(layer: Layer) -> bool:
            origin = origins(self.work).get(layer.stored_in or "")
            names = origin.place.names if origin and origin.place else ()
            return not format_1 and not any(map(probe.is_quantized, names))

        if not all(map(is_float, skipped)):
            record = own_summary(self.work)
            kept = [glob.escape(layer.name) for layer in skipped if is_float(layer)]
            _alone(normalize, self.work, Config(skip=kept, overrides={"*": {}}))
            attach_summary(self.work, record)

    def _checked(self, site: Site, value: Stored | None, before: QuantizedWeight | None) -> Stored:
        key = origin_of(site.weight_node).place.names[0]  # type: ignore[union-attr]
        if value is None:
            is_required = before or origin_of(site.weight_node).listing == "required"
            if is_required:
                self.values.missing.append(key)
            return before or site.weight
        if isinstance(value, Tensor):
            return value
        if value.scheme == HALF:
            return value.dequantize()
        if value.scheme == TABLE and not calls(site.node, aten.embedding.default):
            raise self.entries.refusal(key, f"it is a table, and {site.name} is no embedding")
        return value

    def _give_weights(self) -> set[str]:
        """Each site gets a node that holds what the passes are to make of it."""
        record = own_summary(self.work)
        reasons = {layer.name: layer.reason for layer in record.left_in_float}
        names: dict[Hashable, list[tuple[Stored, str]]] = {}
        own: Stored
        turns: Counter[str] = Counter()
        for site, value in zip(self.sites, self.after, strict=True):
            origin = origin_of(site.weight_node)
            known = names.setdefault((origin.place, site.weight.shape), [])
            shared = next((one for one in known if is_equal(one[0], value)), None)
            if shared is None:
                if isinstance(value, Tensor):
                    own = like = value.to(site.weight.dtype, copy=not self.assign)
                else:
                    own, like = owned(value, self.assign), site.weight.to("meta", copy=True)
                known.append(shared := (own, add_constant(self.work, like, origin)))
            value, name = shared
            node = Builder(site.node).attribute(name)
            is_float = isinstance(value, Tensor)
            node.meta[DECIDED] = reasons.get(site.name, LOADED_IN_FLOAT) if is_float else value
            site.node.replace_input_with(site.weight_node, node)
            is_linear = calls(site.node, aten.linear.default)
            if is_linear and isinstance(value, QuantizedWeight) and value.input_scale is not None:
                site.node.meta[FIXED] = self._qparams(site, value, turns[name])
                turns[name] += 1
        adopted = {site.name for site in self.sites}
        record.layers = [layer for layer in record.layers if layer.name not in adopted]
        attach_summary(self.work, record)
        return {name for known in names.values() for _, name in known}

    def _qparams(self, site: Site, weight: QuantizedWeight, turn: int) -> tuple[float, int]:
        if turn >= len(weight.input_scale):
            raise self.entries.refusal(site.name, f"it was calibrated for {turn} call(s), not more")
        return float(weight.input_scale[turn]), int(weight.input_zero_point[turn])

    def commit(self) -> None:
        module, work = self.module, self.work
        for name in (*origins(module), *float_constants(module)):
            if hasattr(module, name):
                delattr(module, name)
        for name, tensor in work.named_buffers(recurse=False):
            if not hasattr(module, name):
                module.register_buffer(name, tensor)
        for node in work.graph.nodes:
            node.meta.pop(DECIDED, None)
            node.meta.pop(FIXED, None)
        origins(module).update(origins(work))
        attach_summary(module, own_summary(work))
        torch_export.replace_graph(module, work.graph)


def _alone(
    step: Callable[[GraphModule, Config], GraphModule], module: GraphModule, config: Config
) -> None:
    """Runs passes on this graph and not on its branches, which are loaded by themselves."""
    branches = {name: x for name, x in module.named_children() if isinstance(x, Branch)}
    for name in branches:
        setattr(module, name, torch.nn.Module())
    step(module, config)
    for name, branch in branches.items():
        setattr(module, name, branch)


def config_of(module: GraphModule) -> Config:
    """The weights bring their schemes, so only the settings of fusions matter."""
    recorded = own_summary(module).config
    if not recorded:
        return Config(fuse=not find(module, ops.quantize.default))
    return Config(fuse=recorded["fuse"], attention=recorded.get("attention", Config.attention))
