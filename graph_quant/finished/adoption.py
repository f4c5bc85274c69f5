"""Loads a state into a graph. Where the schemes differ, the passes run again on the stored ones."""

import dataclasses
import glob
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from graph_quant._support.compat import torch_export, torch_modules
from graph_quant.config import HALF, TABLE, Config
from graph_quant.finished import places
from graph_quant.finished.uses import (
    float_constants,
    float_sites,
    quantized_uses,
    unquantize,
    use_by,
)
from graph_quant.graph.constants import add_constant, constant_of, origin_of, origins
from graph_quant.graph.editing import Builder, find, graphs_of, tidy
from graph_quant.graph.layers import Site
from graph_quant.graph.module import Branch, copy_graph
from graph_quant.graph.nodes import aten, calls
from graph_quant.graph.weights import DECIDED
from graph_quant.legacy.graph_states import Format1, is_format_1
from graph_quant.ops import ops
from graph_quant.passes.insert_choose_qparams import FIXED, insert_choose_qparams
from graph_quant.passes.normalize import normalize
from graph_quant.passes.pipeline import convert
from graph_quant.quant.state import StateReader, Stored, check_keys, is_equal, owned
from graph_quant.quant.weight import Form, QuantizedWeight, is_same_rotation
from graph_quant.record import (
    LOADED_IN_FLOAT,
    NOT_A_PARAMETER,
    SKIPPED,
    Layer,
    attach_summary,
    own_summary,
)


class _Format2:
    def __init__(self, entries: StateReader) -> None:
        self.entries, self._turns = entries, places.UseCounter()
        self._found: dict[places.Use, Stored | None] = {}

    def _read(self, use: places.Use, like: Any) -> Any:
        if use not in self._found:
            self._found[use] = value = places.read(self.entries, use)
            if isinstance(value, Tensor):
                self.entries.check_float(use.place.names[0], value, like)
        return self._found[use]

    def forget_floats(self) -> None:
        """Here a key serves any number of constants."""

    def weights(self, sites: list[Site], _: list[Form]) -> list[Stored | None]:
        return [self._read(self._turns(use_by(x.node, x.weight_node)), x.weight) for x in sites]

    def tensor(self, node: Node) -> Tensor | None:
        use = use_by(next(iter(node.users)), node)
        value = self._read(use, constant_of(node))
        if isinstance(value, QuantizedWeight):
            value = self._read(dataclasses.replace(use, layer=None), constant_of(node))
        return value


@dataclass
class Loaded:
    used: set[str] = field(default_factory=set)
    missing: list[str] = field(default_factory=list)
    # By torch's own key, the values that are yet to be copied in.
    buffers: dict[str, Tensor] = field(default_factory=dict)


class _GraphLoader:
    """One graph: the module itself, or a side of one of its branches."""

    def __init__(self, module: GraphModule, reader: _Format2 | Format1, assign: bool) -> None:
        self.module, self.reader, self.assign = module, reader, assign
        self.entries: StateReader = reader.entries
        self.missing: list[str] = []
        self.work = copy_graph(module)
        self.current = unquantize(self.work)
        tidy(self.work)
        self._respell(isinstance(reader, Format1))
        self.sites = float_sites(self.work)
        self.before = [self.current.get(str(x.weight_node.target)) for x in self.sites]
        forms = [
            x.form if x else site.form for x, site in zip(self.before, self.sites, strict=True)
        ]
        found = self.reader.weights(self.sites, forms)
        self.after = [*map(self._checked, self.sites, found, self.before)]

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
                self.missing.append(key)
            return before or site.weight
        if isinstance(value, Tensor):
            return value
        if value.scheme == HALF:
            return value.dequantize()
        if value.scheme == TABLE and not calls(site.node, aten.embedding.default):
            raise self.entries.refusal(key, f"it is a table, and {site.name} is no embedding")
        return value

    def _in_place(self) -> dict[str, Tensor] | None:
        """The new value of each weight's buffers, if the graph can stay as it is."""
        chosen: dict[int, Any] = {}
        for before, after, site in zip(self.before, self.after, self.sites, strict=True):
            if before is None and isinstance(after, Tensor):
                before = site.weight  # type: ignore[assignment]
            elif (
                before is None
                or isinstance(after, Tensor)
                or before.scheme != after.scheme
                or not is_same_rotation(before.rotation, after.rotation)
                or after.input_scale is not None
            ):
                return None
            first = chosen.setdefault(id(getattr(before, "codes", before)), after)
            if not is_equal(first, after):
                return None
        return {
            str(node.target): tensor
            for _, weight, nodes in quantized_uses(self.module)
            for node, tensor in zip(nodes.packed, chosen[id(weight.codes)].packed, strict=True)
            if node is not None
        }

    def _give_weights(self) -> set[str]:
        """Each site gets a node that holds what the passes are to make of it."""
        record = own_summary(self.work)
        reasons = {layer.name: layer.reason for layer in record.left_in_float}
        names: dict[Any, list[tuple[Stored, str]]] = {}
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

    def _floats(self, module: GraphModule, done: set[str]) -> dict[str, Tensor]:
        values: dict[str, Any] = {}
        order = {name: index for index, name in enumerate(origins(module))}
        constants = float_constants(module)
        for name in sorted(constants.keys() - done, key=lambda name: (order.get(name, -1), name)):
            node = next((node for node in constants[name] if node.users), None)
            value = node and self.reader.tensor(node)
            if value is not None:
                values[name] = value
            elif node and origin_of(node).listing == "required":
                self.missing.append(origin_of(node).place.names[0])  # type: ignore[union-attr]
        return values

    def prepare(self, config: Config) -> None:
        """Does all that can fail, and leaves the module alone."""
        weights = self._in_place()
        self.is_rebuilt = weights is None
        if weights is not None:
            self.reader.forget_floats()
            self.buffers = weights | self._floats(self.module, set())
            return
        self.buffers = self._floats(self.work, self._give_weights())
        _alone(insert_choose_qparams, self.work, config)
        _alone(convert, self.work, config)

    def commit(self) -> None:
        if not self.is_rebuilt:
            return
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


def _config_of(module: GraphModule) -> Config:
    """The weights bring their schemes, so only the settings of fusions matter."""
    recorded = own_summary(module).config
    if not recorded:
        return Config(fuse=not find(module, ops.quantize.default))
    return Config(fuse=recorded["fuse"], attention=recorded.get("attention", Config.attention))


def key_prefixes(module: GraphModule) -> dict[torch.nn.Module, str]:
    """What torch puts before the keys of the module and of each one below it."""
    return {part: f"{name}." if name else "" for name, part in module.named_modules()}


def load_graph(module: GraphModule, state: dict[str, Any], prefix: str, assign: bool) -> Loaded:
    paths = key_prefixes(module)
    shared, config = StateReader(state, prefix), _config_of(module)
    format_1 = is_format_1(shared, module)
    loaded, parts, reader = Loaded(), [], _Format2(shared)
    for graph in graphs_of(module):
        path = paths[graph] if format_1 else ""
        entries = StateReader(state, prefix + path) if format_1 else shared
        parts.append(
            part := _GraphLoader(graph, Format1(entries, graph) if format_1 else reader, assign)
        )
        part.prepare(config)
        if isinstance(part.reader, Format1):
            unused = sorted(part.reader.unused(graph))
        else:
            unused = own_summary(module).unused
        for key in unused:
            entries.get(key)
        loaded.used |= {path + key for key in entries.used}
        loaded.missing += part.missing
        loaded.buffers.update({paths[graph] + name: x for name, x in part.buffers.items()})
    loaded.missing = list(dict.fromkeys(loaded.missing))
    if torch_modules.load_is_strict():
        known = loaded.used | module.state_dict().keys()
        check_keys(loaded.missing, [key for key in shared.names() if key not in known])
    for part in parts:
        part.commit()
    return loaded
