"""Maps a graph's constants to the source model's `state_dict` keys, and back."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Target

from graph_quant.graph.constants import attribute, constant_of, origin_of, owner_of
from graph_quant.graph.editing import find, graphs_of
from graph_quant.graph.nodes import arguments, aten, calls, is_op, op_of
from graph_quant.graph.origins import Place
from graph_quant.graph.weights import LayerNodes, Site, layer_at, site_of, stored_weight
from graph_quant.ops import WEIGHTED_OPS, ops, stock_ops
from graph_quant.passes._linears import FLOAT_PRODUCTS, layers_in
from graph_quant.passes._respelling import RULES
from graph_quant.passes.rewrite_recurrent import RECURRENT_OPS, RecurrentNode
from graph_quant.quant.state import StateReader, Stored, entries_of
from graph_quant.quant.weight import QuantizedWeight, is_same_rotation, join

_WITH_ONE_WEIGHT = (*FLOAT_PRODUCTS, aten.embedding.default, stock_ops.experts)


@dataclass(frozen=True)
class Use:
    """One reader of a constant. `layer` is None unless it is a product or a lookup."""

    place: Place
    layer: str | None
    shape: tuple[int, ...]
    # Which of the layer's reads of the tensor this is.
    occurrence: int = 0

    @property
    def own_key(self) -> str:
        """The key for when this use holds the tensor in another form than the earlier uses."""
        name = "float" if self.layer is None else self.layer
        return f"{self.place.names[0]}{self.place.suffix}@{name}:{self.occurrence}"

    @property
    def tied_key(self) -> str | None:
        """The tensor's name in this layer, if that is not its first name."""
        names = (x for x in self.place.names[1:] if x in (self.layer, f"{self.layer}.weight"))
        return next((name + self.place.suffix for name in names), None)

    def candidates(self) -> list[str]:
        """Returns the keys under which to look for the tensor, best first."""
        shared = [name + self.place.suffix for name in self.place.names]
        return [self.own_key, *filter(None, [self.tied_key]), *shared]

    def fits(self, weight: QuantizedWeight) -> bool:
        """Whether a weight of the same source is transposed and shaped as this use needs."""
        form, place = weight.form, self.place
        wanted = (place.transposed, place.taps, place.experts, self.shape)
        return (form.transposed, form.taps, form.experts, form.shape) == wanted


class UseCounter:
    """Numbers each layer's uses of a tensor, in the order of the graph."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()

    def __call__(self, use: Use) -> Use:
        key = (use.place.names, use.place.rows, use.layer)
        self._counts[key] += 1
        return dataclasses.replace(use, occurrence=self._counts[key] - 1) if use.layer else use


def _is_same(a: Stored, b: Stored) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return type(a) is type(b)
    return a.codes is b.codes and a.equals(b)


def _joined(pieces: list[tuple[Use, Stored]]) -> Stored | None:
    """Returns the whole tensor, if the pieces cover it once and are stored alike."""
    pieces = sorted(pieces, key=lambda piece: piece[0].place.rows or (0, 0))
    starts, stops = zip(*(use.place.rows or (-1, -1) for use, _ in pieces), strict=True)
    shape = pieces[0][0].place.shape
    if not shape or (*starts, shape[0]) != (0, *stops):
        return None
    if len(floats := [x for _, x in pieces if isinstance(x, Tensor)]) == len(pieces):
        return torch.cat(floats)
    weights = [
        x
        for use, x in pieces
        if isinstance(x, QuantizedWeight) and x.input_scale is None and not x.form.transposed
        if x.form.out_features == use.place.part_shape[0]
    ]
    is_alike = len(weights) == len(pieces) and len({x.scheme for x in weights}) == 1
    is_alike = is_alike and all(is_same_rotation(x.rotation, weights[0].rotation) for x in weights)
    return join(weights) if is_alike else None


def _entries_of_uses(uses: list[tuple[Use, Stored]]) -> dict[str, Tensor]:
    """Returns a state with each tensor once, and again where a use holds it in another form."""
    by_source: dict[str, dict[str, tuple[Use, Stored]]] = defaultdict(dict)
    # The first name goes to a layer that has no other.
    for use, value in sorted(uses, key=lambda x: (x[0].layer is None, bool(x[0].tied_key))):
        written = by_source[use.place.names[0]]
        value = use.place.to_source(value) if isinstance(value, Tensor) else value
        found = [written[k][1] for k in use.candidates() if k in written]
        if not (found and _is_same(found[0], value)):
            # No use before this one may find the new key.
            tied_key = use.tied_key if use.occurrence == 0 else None
            keys = (use.place.names[0] + use.place.suffix, tied_key)
            free = next((key for key in keys if key and key not in written), use.own_key)
            written[free] = use, value
    state: dict[str, Tensor] = {}
    for name, written in by_source.items():
        whole = _joined(list(written.values()))
        values = {key: x for key, (_, x) in written.items()} if whole is None else {name: whole}
        for key, value in values.items():
            state.update(entries_of(key, value))
    return state


def _cut(entries: StateReader, key: str, whole: Stored, place: Place) -> Stored:
    if place.rows is None:
        return whole
    if isinstance(whole, QuantizedWeight):
        form = whole.form
        if not (form.transposed or form.taps) and form.out_features == place.shape[0]:
            return whole.rows(*place.rows)
        whole = _dequantized(entries, key, whole, place.shape)
    entries.check_shape(key, whole.shape, place.shape)
    return whole[slice(*place.rows)]


def _dequantized(
    entries: StateReader, key: str, weight: QuantizedWeight, shape: tuple[int, ...]
) -> Tensor:
    entries.check_form(key, weight.form, shape)
    return weight.as_source(shape)


def _found(entries: StateReader, use: Use) -> list[tuple[str, Stored]]:
    """Returns the entries that can serve a use, best first. Rows can be cut from a whole tensor."""
    keys = use.candidates()
    keys += use.place.names if use.place.rows else ()
    return [(key, value) for key in keys if (value := entries.get(key)) is not None]


def is_quantized(entries: StateReader, use: Use) -> bool:
    return any(isinstance(value, QuantizedWeight) for _, value in _found(entries, use)[:1])


def read(entries: StateReader, use: Use) -> Stored | None:
    """Returns a use's value: a quantized weight that fits it, or else floats in its shape."""
    place = use.place
    found = _found(entries, use)
    parts = [(key, _cut(entries, key, x, place) if key in place.names else x) for key, x in found]
    for key, value in parts:
        if isinstance(value, Tensor):
            entries.check_shape(key, value.shape, place.part_shape)
            return place.from_source(value, use.shape)
        if use.layer is not None and use.fits(value):
            return value
    # Fusing may have changed the order in which a layer reads the tensor in its different forms.
    stem = use.own_key.rpartition(":")[0]
    others = (
        entries.get(key) for key in entries.names() if re.fullmatch(rf"{re.escape(stem)}:\d+", key)
    )
    for other in others if parts and use.layer is not None else ():
        if isinstance(other, QuantizedWeight) and use.fits(other):
            return other
    if not parts:
        return None
    key, value = parts[0]
    assert isinstance(value, QuantizedWeight)
    return place.from_source(_dequantized(entries, key, value, place.part_shape), use.shape)


def weight_sites(module: GraphModule) -> list[Site]:
    """Returns the source model's float weights that the passes could quantize, in graph order."""
    found: list[Site | None] = []
    for node in module.graph.nodes:
        if calls(node, *_WITH_ONE_WEIGHT):
            found.append(site_of(node, arguments(node)["weight"]))
        elif calls(node, *RECURRENT_OPS):
            found += RecurrentNode(node).sites
    matrices = [(x, origin_of(x.weight_node)) for x in found if x and x.weight.dim() == 2]
    return [site for site, origin in matrices if origin.place and not origin.is_state]


def float_constants(module: GraphModule) -> dict[str, list[Node]]:
    """Returns the nodes of the float constants that the state has keys for, by attribute."""
    found = defaultdict(list)
    for node in module.graph.find_nodes(op="get_attr"):
        if constant_of(node) is not None and "." not in node.target:
            origin = origin_of(node)
            if origin.place and not origin.form:
                found[node.target].append(node)
    return found


def use_by(reader: Node, constant: Node) -> Use:
    place, tensor = origin_of(constant).place, constant_of(constant)
    assert place is not None
    assert tensor is not None
    is_layer = calls(reader, *_WITH_ONE_WEIGHT, *RECURRENT_OPS, ops.float_convolution.default)
    is_layer = is_layer or (is_op(reader) and op_of(reader).overloadpacket in RULES)
    name = layer_at(reader, constant) if is_layer and tensor.dim() > 1 else None
    return Use(place, name, tuple(tensor.shape))


class QuantizedUse(NamedTuple):
    use: Use
    weight: QuantizedWeight
    nodes: LayerNodes
    # The nodes of the scale and the zero point, for each call of a calibrated layer.
    qparams: list[tuple[Node, Node]]

    def buffers_for(self, other: QuantizedWeight) -> Iterator[tuple[str, Tensor]]:
        """Yields the buffers, with their names, that another weight of this form would need."""
        for node, tensor in zip(self.nodes.packed, other.packed, strict=True):
            if node is not None:
                yield str(node.target), tensor
        if rotation := origin_of(self.nodes.codes).rotation:
            yield rotation, other.rotation
        for call, (scale, zero_point) in enumerate(self.qparams):
            yield str(scale.target), other.input_scale[call]
            yield str(zero_point.target), other.input_zero_point[call]


def _with_qparams(weight: QuantizedWeight, qparams: list[tuple[Node, Node]]) -> QuantizedWeight:
    if not qparams:
        return weight
    scale, zero_point = (
        torch.stack([attribute(owner_of(node), node.target) for node in nodes])
        for nodes in zip(*qparams, strict=True)
    )
    return dataclasses.replace(weight, input_scale=scale, input_zero_point=zero_point)


def quantized_uses(module: GraphModule) -> list[QuantizedUse]:
    found = []
    # By the name of their codes, which the calls of one layer share.
    qparams: dict[Target, list[tuple[Node, Node]]] = defaultdict(list)
    for node in find(module, *WEIGHTED_OPS):
        given = arguments(node)
        for layer in layers_in(node):
            weight, place = stored_weight(layer), origin_of(layer.codes).place
            if weight and place:
                use = Use(place, layer_at(layer.codes, layer.codes), weight.form.shape)
                found.append(QuantizedUse(use, weight, layer, qparams[layer.codes.target]))
                if weight.scheme.activations == "calibrated" and "scale" in given:
                    qparams[layer.codes.target].append((given["scale"], given["zero_point"]))
    return [one._replace(weight=_with_qparams(one.weight, one.qparams)) for one in found]


def _all_uses(
    module: GraphModule, numbered: UseCounter, *, with_unlisted: bool
) -> Iterator[tuple[Use, Stored]]:
    for quantized in quantized_uses(module):
        yield numbered(quantized.use), quantized.weight
    for nodes in float_constants(module).values():
        tensor = constant_of(nodes[0])
        if tensor is not None and (with_unlisted or origin_of(nodes[0]).listing != "unlisted"):
            uses = [numbered(use_by(reader, node)) for node in nodes for reader in node.users]
            yield from ((use, tensor.detach()) for use in uses)


def source_entries(module: GraphModule, *, with_unlisted: bool = False) -> dict[str, Tensor]:
    """Returns the graph's constants under the source model's keys."""
    numbered = UseCounter()
    uses = (_all_uses(part, numbered, with_unlisted=with_unlisted) for part in graphs_of(module))
    return _entries_of_uses([use for part in uses for use in part])
