"""Reads a graph's state of format 1.

Its keys are buffer names: a source's name with underscores, and a number if that was taken.
Linears that read one activation were stored as one weight, named after the first of them.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from graph_quant.config import Scheme
from graph_quant.formats.base import PANEL
from graph_quant.graph.constants import (
    attribute,
    buffer_stem,
    constant_of,
    origin_of,
    origins,
    owner_of,
)
from graph_quant.graph.nodes import arguments, aten, calls, module_path, only_user
from graph_quant.graph.weights import Site
from graph_quant.quant.format1 import read_weight
from graph_quant.quant.state import StateReader, Stored, checking
from graph_quant.quant.weight import Form, QuantizedWeight

# The activations that format 1 fused.
_ACTIVATIONS = (aten.relu.default, aten.gelu.default, aten.silu.default)
_NUMBERED = re.compile(r"(.*)_(\d+)_*")


def is_format_1(entries: StateReader, module: GraphModule) -> bool:
    keys = entries.names()
    if any(re.search(r"_codes(_\d+_*)?$", key) and entries.tensor(key).dim() > 1 for key in keys):
        return True
    sources = {origin.source for origin in origins(module).values() if origin.place}
    renamed = {source for source in sources if buffer_stem(source) not in sources}
    has_buffer_names = any(buffer_stem(x) in entries for x in renamed)
    return has_buffer_names and not any(x in entries for x in renamed)


class Format1:
    """A reader that gives each key to the first constant that it fits, in their order of making."""

    def __init__(self, entries: StateReader, module: GraphModule) -> None:
        self.entries = entries
        self._stems = {buffer_stem(origin.source) for origin in origins(module).values()}
        self._numbered: dict[str, list[str]] = defaultdict(list)
        matches = filter(None, map(_NUMBERED.fullmatch, entries.names()))
        for match in sorted(matches, key=lambda match: int(match[2])):
            if match[0] not in self._stems:
                self._numbered[match[1]].append(match[0])
        # These two are by origin. The biases were parts of merged ones.
        self._biases: dict[Hashable, Tensor] = {}
        self._floats: dict[Hashable, Tensor] = {}
        self._taken: set[str] = set()
        # By the id of each site: the form that the module has for it, and the state's weight.
        self._built: dict[int, Form] = {}
        self._found: dict[int, Stored] = {}
        # For each source tensor, the weights that were read, by their layers' names.
        self._by_place: dict[Hashable, dict[str, Stored]] = defaultdict(dict)

    def _free(self, label: str) -> list[str]:
        stem = buffer_stem(label)
        keys = (stem, *self._numbered[stem])
        return [key for key in keys if key in self.entries and key not in self._taken]

    def _take(self, label: str) -> Tensor | None:
        keys = self._free(label)[:1]
        self._taken.update(keys)
        return next(map(self.entries.tensor, keys), None)

    def _weight(self, label: str, built: Form) -> QuantizedWeight:
        codes, scale = self._take(f"{label}.codes"), self._take(f"{label}.scale")
        key = buffer_stem(f"{label}.codes")
        if codes is None or scale is None:
            raise self.entries.refusal(key, "the state lacks its scale")
        blocks = self._take(f"{label}.blocks") if codes.dim() > 2 else None
        return read_weight(self.entries.prefix + key, [codes, scale, blocks], built)

    def _size(self, key: str) -> int:
        return self.entries.state[self.entries.prefix + key].numel()

    def _has_rows(self, label: str, rows: int, *, merged: bool) -> bool:
        """Whether the next weight under that name has so many rows, or more if it is merged."""
        scales = self._free(f"{label}.scale")
        if not (scales and self._free(f"{label}.codes")):
            return False
        return self._size(scales[0]) > rows if merged else self._size(scales[0]) == rows

    def _float_key(self, node: Node) -> str | None:
        origin = origin_of(node)
        size = attribute(owner_of(node), node.target).numel()
        keys = self._free(origin.source)
        # The source's own name was taken before anything was derived from it.
        keys.sort(key=lambda key: (key == buffer_stem(origin.source)) == origin.is_derived)
        return next((key for key in keys if self._size(key) == size), None)

    def tensor(self, node: Node) -> Tensor | None:
        origin, like = origin_of(node), constant_of(node)
        if like is None or origin.place is None or origin in self._biases:
            return self._biases.get(origin)
        if origin not in self._floats and (key := self._float_key(node)):
            value = self.entries.tensor(key)
            self._taken.add(key)
            self.entries.check_float(key, value, like)
            if key == buffer_stem(origin.source) or origin.place.taps:
                self.entries.check_shape(key, value.shape, origin.place.shape)
                value = origin.place.from_source(value, tuple(like.shape))
            elif origin.is_flipped and value.dim() > 1:
                value = value.flatten(0, -2).T
            self._floats[origin] = value
        return self._floats[origin].reshape(like.shape) if origin in self._floats else None

    def _members(self, first: Site, others: list[Site], rows: int) -> list[Site]:
        """Returns the linears that a merged weight holds, in its order."""
        activation = only_user(first.node)
        product = only_user(activation) if calls(activation, *_ACTIVATIONS) else None
        gated = [x for x in others if product and only_user(x.node) is product]
        plain = [x for x in others if not calls(only_user(x.node), *_ACTIVATIONS)]
        alike = [x for x in plain if self._built[id(x)].scheme == self._built[id(first)].scheme]
        for group in (gated, plain, alike):
            members = [first, *(x for x in group if len(x.weight) % PANEL == 0)]
            if sum(len(member.weight) for member in members) == rows:
                return members
        raise self.entries.refusal(
            buffer_stem(f"{first.name}.merged.codes"),
            "it holds several layers, and it is not clear which; "
            "load it into a module that was built with the config that saved it",
        )

    def _split(self, first: Site, others: list[Site]) -> None:
        """Reads a merged weight, and gives each of its linears their rows and bias."""
        label = f"{first.name}.merged"
        whole = self._weight(label, self._built[id(first)])
        members = self._members(first, others, whole.form.out_features)
        biases = [arguments(member.node)["bias"] for member in members]
        bias = self._take(f"{label}.bias") if any(biases) else None
        if bias is not None:
            self.entries.check_shape(f"{label}.bias", bias.shape, whole.form.shape[:1])
        start = 0
        for member, node in zip(members, biases, strict=True):
            stop = start + len(member.weight)
            transposed = self._built[id(member)].transposed
            self._found[id(member)] = whole.rows(start, stop).with_form(transposed=transposed)
            if node and bias is not None:
                self._biases[origin_of(node)] = bias[start:stop]
            start = stop

    def _calibrate(self, linears: list[Site]) -> None:
        """Adds the qparams of each input, which were named after the first layer that read it."""
        qparams: dict[Node, list[Tensor | None]] = {}
        sites_of: dict[int, list[Site]] = defaultdict(list)
        for site in linears:
            if isinstance(weight := self._found.get(id(site)), QuantizedWeight):
                x = arguments(site.node)["input"]
                if x not in qparams:
                    label = module_path(site.node) or self._unnamed_qparams()
                    qparams[x] = [self._take(f"{label}.input_{k}") for k in ("scale", "zero_point")]
                if all(part is not None for part in qparams[x]):
                    sites_of[id(weight)].append(site)
        calibrated = {}
        for key, sites in sites_of.items():
            old: Any = self._found[id(sites[0])]
            pairs = [qparams[arguments(site.node)["input"]] for site in sites]
            scale, zero_point = map(torch.stack, zip(*pairs, strict=True))
            scheme = dataclasses.replace(old.scheme, activations="calibrated")
            calibrated[key] = dataclasses.replace(
                old.with_form(scheme=scheme), input_scale=scale, input_zero_point=zero_point
            )
            with checking(self.entries.prefix + "input_scale"):
                calibrated[key].check()
        self._found = {key: calibrated.get(id(x), x) for key, x in self._found.items()}

    def _unnamed_qparams(self) -> str:
        """Returns the label of the next qparams of the root module, which had their node's name."""
        pattern = re.compile(r"(choose_qparams_default(?:_(\d+))?)_input_scale")
        free = [key for key in self.entries.names() if key not in self.entries.used]
        matches = sorted(filter(None, map(pattern.fullmatch, free)), key=lambda m: int(m[2] or 0))
        return matches[0][1] if matches else ""

    def _known(self, site: Site) -> dict[str, Stored]:
        return self._by_place[origin_of(site.weight_node).place]

    def _unread(self, sites: list[Site]) -> list[Site]:
        return [site for site in sites if id(site) not in self._found]

    def _read_own(self, site: Site, *, is_last_call: bool) -> None:
        """Reads a quantized weight that was stored under its layer's name."""
        known = self._known(site)
        # A layer that is also the output head had a second, 8-bit weight for that call.
        is_new = site.name not in known or is_last_call
        if is_new and self._has_rows(site.name, len(site.weight), merged=False):
            known[site.name] = self._weight(site.name, self._built[id(site)])
        if site.name in known:
            self._found[id(site)] = known[site.name]

    def _read_merged(self, group: list[Site]) -> None:
        """Reads the merged weights of linears that have one input."""
        for site in group:
            is_new = id(site) not in self._found and site.name not in self._known(site)
            if is_new and self._has_rows(f"{site.name}.merged", len(site.weight), merged=True):
                others = [x for x in self._unread(group) if x is not site]
                self._split(site, [x for x in others if not self._float_key(x.weight_node)])
            self._remember(site)
        for site in group:
            self._remember(site)

    def _remember(self, site: Site) -> None:
        if id(site) in self._found:
            self._known(site).setdefault(site.name, self._found[id(site)])

    def _read_float_or_tied(self, site: Site) -> None:
        known = self._known(site)
        shared = known.get(site.name, next(iter(known.values()), None))
        # A lookup in a tied table read the linear's copy.
        is_lookup = calls(site.node, aten.embedding.default)
        own = None if is_lookup and shared else self.tensor(site.weight_node)
        if (value := shared if own is None else own) is not None:
            self._found[id(site)] = value

    def weights(self, sites: list[Site], forms: list[Form]) -> list[Stored | None]:
        """Returns the state's weight for each site. `forms` are those that the module has now."""
        last_calls = {site.name: site for site in sites}
        for site, form in zip(sites, forms, strict=True):
            # A calibrated weight was stored as one for a whole tensor.
            if form.scheme.activations == "calibrated":
                form = dataclasses.replace(form, scheme=Scheme(activations="tensor"))
            self._built[id(site)] = form
            self._read_own(site, is_last_call=last_calls[site.name] is site)
        linears = [site for site in sites if calls(site.node, aten.linear.default)]
        by_input = defaultdict(list)
        for site in self._unread(linears):
            by_input[arguments(site.node)["input"]].append(site)
        for group in by_input.values():
            self._read_merged(group)
        for site in self._unread(sites):
            self._read_float_or_tied(site)
        self._calibrate(linears)
        return [self._found.get(id(site)) for site in sites]

    def unused(self, module: GraphModule) -> set[str]:
        """Returns the keys of constants that the graph's own code makes, which were stored too."""
        made = {buffer_stem(x.source) for x in origins(module).values() if x.place is None}
        made.add("constant")

        def was_made(key: str) -> bool:
            numbered = _NUMBERED.fullmatch(key)
            return key in made or bool(numbered and numbered[1] in made) or "lifted_tensor" in key

        return set(filter(was_made, self.entries.names()))


def migrate_experts(state: dict[str, Tensor], prefix: str, module: GraphModule) -> None:
    """Renames the keys of experts that stayed in float, and were stored numbered and transposed."""
    for origin in origins(module).values():
        place = origin.place
        if place and place.experts and not place.transposed:
            key = prefix + place.names[0]
            old = state.get(f"{key}#1")
            if key not in state and isinstance(old, Tensor) and old.dim() == 3:
                state[key] = state.pop(f"{key}#1").mT
