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

# Those that format 1 fused.
_ACTIVATIONS = (aten.relu.default, aten.gelu.default, aten.silu.default)
_NUMBERED = re.compile(r"(.*)_(\d+)_*")
_PARTS = ("codes", "scale", "blocks")


def is_format_1(entries: StateReader, module: GraphModule) -> bool:
    keys = entries.names()
    if any(re.search(r"_codes(_\d+_*)?$", key) and entries.tensor(key).dim() > 1 for key in keys):
        return True
    sources = {origin.source for origin in origins(module).values() if origin.place}
    renamed = {source for source in sources if buffer_stem(source) not in sources}
    return any(buffer_stem(x) in entries for x in renamed) and not any(
        x in entries for x in renamed
    )


class Format1:
    """Gives each key to the first constant that it fits, in the order that both were made."""

    def __init__(self, entries: StateReader, module: GraphModule) -> None:
        self.entries = entries
        self._stems = {buffer_stem(origin.source) for origin in origins(module).values()}
        self._numbered: dict[str, list[str]] = defaultdict(list)
        matches = filter(None, map(_NUMBERED.fullmatch, entries.names()))
        for match in sorted(matches, key=lambda match: int(match[2])):
            if match[0] not in self._stems:
                self._numbered[match[1]].append(match[0])
        # Both by origin. The biases were parts of merged ones.
        self._biases: dict[Hashable, Tensor] = {}
        self._floats: dict[Hashable, Tensor] = {}
        self._taken: set[str] = set()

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

    def _has_rows(self, label: str, rows: int, merged: bool) -> bool:
        """Whether the next weight under that name has so many rows, or more if it is merged."""
        scales = self._free(f"{label}.scale") if self._free(f"{label}.codes") else []
        counts = [self.entries.state[self.entries.prefix + key].numel() for key in scales[:1]]
        return bool(counts) and (counts[0] > rows if merged else counts[0] == rows)

    def _float_key(self, node: Node) -> str | None:
        origin, size = origin_of(node), attribute(owner_of(node), node.target).numel()
        keys = self._free(origin.source)
        # The source's own name was taken before anything was derived from it.
        keys.sort(key=lambda key: (key == buffer_stem(origin.source)) == origin.is_derived)
        state, prefix = self.entries.state, self.entries.prefix
        return next((key for key in keys if state[prefix + key].numel() == size), None)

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

    def _members(
        self, first: Site, others: list[Site], built: dict[int, Form], rows: int
    ) -> list[Site]:
        """The linears that a merged weight holds, in its order."""
        activation = only_user(first.node)
        product = only_user(activation) if calls(activation, *_ACTIVATIONS) else None
        gated = [x for x in others if product and only_user(x.node) is product]
        plain = [x for x in others if not calls(only_user(x.node), *_ACTIVATIONS)]
        alike = [x for x in plain if built[id(x)].scheme == built[id(first)].scheme]
        for group in (gated, plain, alike):
            members = [first, *(x for x in group if len(x.weight) % PANEL == 0)]
            if sum(len(member.weight) for member in members) == rows:
                return members
        raise self.entries.refusal(
            buffer_stem(f"{first.name}.merged.codes"),
            "it holds several layers, and it is not clear which; "
            "load it into a module that was built with the config that saved it",
        )

    def _split(
        self, first: Site, others: list[Site], built: dict[int, Form]
    ) -> dict[int, QuantizedWeight]:
        whole = self._weight(f"{first.name}.merged", built[id(first)])
        members = self._members(first, others, built, whole.form.out_features)
        biases = [arguments(member.node)["bias"] for member in members]
        bias = self._take(f"{first.name}.merged.bias") if any(biases) else None
        if bias is not None:
            self.entries.check_shape(f"{first.name}.merged.bias", bias.shape, whole.form.shape[:1])
        found, start = {}, 0
        for member, node in zip(members, biases, strict=True):
            stop, form = start + len(member.weight), built[id(member)]
            found[id(member)] = whole.rows(start, stop).with_form(transposed=form.transposed)
            if node and bias is not None:
                self._biases[origin_of(node)] = bias[start:stop]
            start = stop
        return found

    def _calibrate(self, sites: list[Site], found: dict[int, Any]) -> None:
        """Each activation's qparams were named after the first layer that read it."""
        qparams: dict[Node, list[Tensor | None]] = {}
        calls_of = defaultdict(list)
        for site in sites:
            if calls(site.node, aten.linear.default) and isinstance(
                found[id(site)], QuantizedWeight
            ):
                x, place = arguments(site.node)["input"], module_path(site.node) or ""
                if x not in qparams:
                    label = place or self._unnamed_qparams()
                    qparams[x] = [self._take(f"{label}.input_{k}") for k in ("scale", "zero_point")]
                if all(part is not None for part in qparams[x]):
                    calls_of[id(found[id(site)])].append(qparams[x])
        calibrated = {}
        for weight in found.values():
            if id(weight) in calls_of and id(weight) not in calibrated:
                scale, zero_point = map(torch.stack, zip(*calls_of[id(weight)], strict=True))
                scheme = dataclasses.replace(weight.scheme, activations="calibrated")
                calibrated[id(weight)] = dataclasses.replace(
                    weight.with_form(scheme=scheme), input_scale=scale, input_zero_point=zero_point
                )
                with checking(self.entries.prefix + "input_scale"):
                    calibrated[id(weight)].check()
        found.update({key: calibrated.get(id(weight), weight) for key, weight in found.items()})

    def _unnamed_qparams(self) -> str:
        """Those of the model's own `forward` took the name of their node."""
        pattern = re.compile(r"(choose_qparams_default(?:_(\d+))?)_input_scale")
        free = [key for key in self.entries.names() if key not in self.entries.used]
        matches = sorted(filter(None, map(pattern.fullmatch, free)), key=lambda m: int(m[2] or 0))
        return matches[0][1] if matches else ""

    def weights(self, sites: list[Site], forms: list[Form]) -> list[Stored | None]:
        built = {id(site): form for site, form in zip(sites, forms, strict=True)}
        found: dict[int, Any] = {}
        by_place: dict[Hashable, dict[str, Stored]] = defaultdict(dict)
        last_calls = {site.name: site for site in sites}
        for site in sites:
            known, form = by_place[origin_of(site.weight_node).place], built[id(site)]
            # A calibrated weight was stored as one for a whole tensor.
            if form.scheme.activations == "calibrated":
                form = built[id(site)] = dataclasses.replace(
                    form, scheme=Scheme(activations="tensor")
                )
            # A layer that is also the output head had a second, 8-bit weight for that call.
            is_new = site.name not in known or last_calls[site.name] is site
            if is_new and self._has_rows(site.name, len(site.weight), merged=False):
                known[site.name] = self._weight(site.name, form)
            found[id(site)] = known.get(site.name)
        readers = defaultdict(list)
        for site in sites:
            if found[id(site)] is None and calls(site.node, aten.linear.default):
                readers[arguments(site.node)["input"]].append(site)
        for group in readers.values():
            for site in group:
                known = by_place[origin_of(site.weight_node).place]
                if (
                    found[id(site)] is None
                    and site.name not in known
                    and self._has_rows(f"{site.name}.merged", len(site.weight), merged=True)
                ):
                    others = [
                        x
                        for x in group
                        if x is not site
                        and found[id(x)] is None
                        and not self._float_key(x.weight_node)
                    ]
                    found.update(self._split(site, others, built))
                if found[id(site)] is not None:
                    known.setdefault(site.name, found[id(site)])
            for site in (x for x in group if found[id(x)] is not None):
                by_place[origin_of(site.weight_node).place].setdefault(site.name, found[id(site)])
        for site in (site for site in sites if found[id(site)] is None):
            known = by_place[origin_of(site.weight_node).place]
            # A lookup in a tied table read the linear's copy.
            shared = known.get(site.name, next(iter(known.values()), None))
            is_lookup = calls(site.node, aten.embedding.default)
            own = None if is_lookup and shared else self.tensor(site.weight_node)
            found[id(site)] = shared if own is None else own
        self._calibrate(sites, found)
        return [found[id(site)] for site in sites]

    def unused(self, module: GraphModule) -> set[str]:
        """What the graph's own code makes was stored too."""
        made = {buffer_stem(x.source) for x in origins(module).values() if x.place is None}
        stems = {
            key: m[1] if (m := _NUMBERED.fullmatch(key)) else key for key in self.entries.names()
        }
        return {
            key
            for key, stem in stems.items()
            if {key, stem} & {"constant", *made} or "lifted_tensor" in key
        }


def migrate_experts(state: dict[str, Tensor], prefix: str, module: GraphModule) -> None:
    """While experts stayed in float, a graph held their transposes, under numbered keys."""
    for origin in origins(module).values():
        place = origin.place
        if place and place.experts and not place.transposed:
            key = prefix + place.names[0]
            old = state.get(f"{key}#1")
            if key not in state and isinstance(old, Tensor) and old.dim() == 3:
                state[key] = state.pop(f"{key}#1").mT
