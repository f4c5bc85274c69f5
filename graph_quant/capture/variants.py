"""Lets a graph take sizes of 0 or 1 that its branches rule out, where the model does the same.

`is_causal=length > 1` is such a branch, and nearly every transformer has one.
"""

import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from graph_quant._support.compat import torch_export, torch_shapes, torch_trees
from graph_quant._support.compat.torch_ops import OpOverload
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.quiet import quietly
from graph_quant._support.tensors import identity
from graph_quant.capture.assembly import Assembly
from graph_quant.capture.sizes import Axis, Conditions, resized
from graph_quant.graph.constants import constant_of, origin_of
from graph_quant.graph.effects import is_pure
from graph_quant.graph.nodes import arguments, aten, is_op, shape_of
from graph_quant.graph.origins import Origin
from graph_quant.program.size_rules import Rule, axes_in, holds, joined

if TYPE_CHECKING:
    import sympy

# Ops that are only a reshape, if they keep the dtype and the number of values.
_SAME_ORDER = {
    getattr(aten, name)
    for name in (
        "view _unsafe_view reshape flatten unflatten squeeze unsqueeze contiguous clone alias "
        "detach lift_fresh_copy to _to_copy type_as expand slice select"
    ).split()
}
_map: Any = fx.node.map_aggregate
_PERMUTATIONS = (aten.transpose.int, aten.permute.default, aten.t.default)
# The operand that each op writes over a part of its first one.
_WRITTEN = {
    aten.copy.default: "src",
    aten.slice_scatter.default: "src",
    aten.select_scatter.default: "src",
    aten.index_put.default: "values",
}
_MOST_EVALUATED = 2**22
_MOST_COMPARED = 2**12
_MOST_COMBINATIONS = 200
_MOST_VARIANTS = 8
_MOST_COMBINED_AXES = 3
_Sizes = frozenset[tuple[Axis, int]]


@dataclass(eq=False)
class _Value:
    """A tensor in the value numbering. Equal tensors are one object."""

    fake: Any
    # Gives the real tensor, at the example's sizes, if it depends on no input's values.
    recipe: Any = None
    # The tensor that this one is a reshape of.
    base: "_Value | None" = None
    # Whether a dynamic size went into it.
    is_sized: bool = False


def _fakes(arguments: object) -> Any:
    return _map(arguments, lambda x: x.fake if isinstance(x, _Value) else x)


def _key(arguments: object) -> str:
    def name(item: object) -> object:
        if isinstance(item, _Value):
            return ("value", id(item))
        return torch_shapes.symbol_of(item) if isinstance(item, torch_shapes.SYMBOLIC) else item

    return repr(_map(arguments, name))


def _is_sized(arguments: object) -> bool:
    def is_dynamic(item: object) -> bool:
        if isinstance(item, torch_shapes.SYMBOLIC):
            return not isinstance(torch_shapes.symbol_of(item), int | float)
        return isinstance(item, _Value) and item.is_sized

    return any(map(is_dynamic, torch_trees.tree_flatten(arguments)[0]))


def _real(item: object) -> Any:
    if isinstance(item, _Value):
        if callable(item.recipe):
            item.recipe = item.recipe()
        return item.recipe
    return torch_shapes.example_size(item) if isinstance(item, torch_shapes.SYMBOLIC) else item


def _is_all(item: object, number: float) -> bool:
    if not isinstance(item, _Value):
        return isinstance(item, int | float) and item == number
    if item.recipe is None or torch_shapes.example_size(item.fake.numel()) > _MOST_EVALUATED:
        return False
    with torch_shapes.real_tensors():
        return bool((_real(item) == number).all())


def _unchanged_operand(op: OpOverload, given: dict[str, Any]) -> object:
    """Returns the operand that the op leaves unchanged, as a causal mask does one token."""
    packet = op.overloadpacket
    x, other, *_ = *given.values(), None
    if packet in (aten.add, aten.sub, aten.mul) and given.get("alpha", 1) == 1:
        neutral = int(packet is aten.mul)
        if _is_all(other, neutral):
            return x
        return other if packet is not aten.sub and _is_all(x, neutral) else None
    if packet is aten.where:
        if _is_all(x, 1):
            return given.get("self")
        return given.get("other") if _is_all(x, 0) else None
    is_dropout = packet is aten.dropout and not given["train"]
    return x if is_dropout or (packet is aten.masked_fill and _is_all(other, 0)) else None


def _plain_attention(given: dict[str, Any]) -> dict[str, Any]:
    mask = given["attn_mask"]
    # A boolean mask keeps everything at 1, and an additive one at 0.
    if mask is not None and _is_all(mask, int(mask.fake.dtype == torch.bool)):
        given["attn_mask"] = None
    if torch_shapes.symbol_of(given["key"].fake.shape[-2]) == 1:
        given["is_causal"] = False
    return given


def _sizes(fake: Tensor) -> list["sympy.Basic | int"]:
    return [*map(torch_shapes.symbol_of, fake.shape)]


def _is_alike(a: Tensor, b: Tensor) -> bool:
    return _sizes(a) == _sizes(b) and a.dtype == b.dtype


def _constant_key(tensor: Tensor, origin: Origin) -> Hashable:
    """Identifies a model's own tensor by name, and one that its code makes by value."""
    if origin.place:
        return origin.source
    is_small = tensor.numel() <= _MOST_EVALUATED
    return repr((tensor.dtype, tensor.tolist())) if is_small else identity(tensor)


class _Numbering:
    """Value numbering, which proves that two graphs compute the same thing.

    Both are replayed on the same fake inputs, and equal ops on equal operands get one `_Value`. No
    input's value takes part, so no agreement is luck.
    """

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def _reshaped(self, source: _Value, fake: Tensor) -> _Value:
        base = source.base or source
        if _sizes(base.fake) == _sizes(fake):
            return base
        shape = list(fake.shape)
        recipe = None if base.recipe is None else lambda: _real(base).reshape([*map(_real, shape)])
        value = _Value(fake, recipe, base, is_sized=_is_sized((base, shape)))
        return self._known.setdefault(_key((base, shape)), value)

    def _without_leading_ones(self, value: object) -> object:
        """Drops leading axes of size 1, as assignment does from its right side."""
        if not isinstance(value, _Value):
            return value
        fake = value.fake
        with torch_shapes.fake_mode_of(fake):
            while _sizes(fake)[:1] == [1]:
                fake = fake.squeeze(0)
        return self._reshaped(value, fake)

    def _shortcut(self, op: OpOverload, given: dict[str, Any], fake: Tensor) -> _Value | None:
        """Returns the value of an op that only passes on or reshapes an operand."""
        overwrites = given.get("src") if op in _WRITTEN else None
        source = overwrites or next(iter(given.values()), None)
        kept = _unchanged_operand(op, given)
        if isinstance(kept, _Value) and _is_alike(kept.fake, fake):
            return kept
        if not isinstance(source, _Value) or source.fake.dtype != fake.dtype:
            return None
        long_axes = sum(size != 1 for size in _sizes(source.fake))
        moves_nothing = op in _PERMUTATIONS and long_axes < 2
        keeps_order = op.overloadpacket in _SAME_ORDER or moves_nothing or overwrites is not None
        before, after = (torch_shapes.symbol_of(one.numel()) for one in (source.fake, fake))
        return self._reshaped(source, fake) if keeps_order and before == after else None

    def _by_content(self, value: _Value) -> _Value:
        """Identifies by its content a small tensor that depends on no input."""
        if value.recipe is None or value.is_sized or value.fake.numel() > _MOST_COMPARED:
            return value
        with torch_shapes.real_tensors():
            content = repr((value.fake.dtype, value.fake.shape, _real(value).tolist()))
        return self._known.setdefault(content, value)

    def _call(self, node: Node, values: dict[Node, Any], fake: object) -> Any:
        op: Any = node.target
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        operands = [x for x in torch_trees.tree_flatten((args, kwargs))[0] if isinstance(x, _Value)]
        if op is operator.getitem or not (is_op(node) or operands):
            return op(*args)
        given = dict(fx.map_arg(arguments(node), values.__getitem__))
        if op is aten.slice.Tensor and given["start"] is None:
            given["start"] = 0
        if op is aten.scaled_dot_product_attention.default:
            given = _plain_attention(given)
        if op in _WRITTEN:
            given[_WRITTEN[op]] = self._without_leading_ones(given[_WRITTEN[op]])
        key = (op, _key(given))
        if key not in self._known:
            fake = op(*_fakes(args), **_fakes(kwargs)) if fake is None else fake

            def recipe() -> Tensor:
                return op(*_map(args, _real), **_map(kwargs, _real))

            is_made = is_pure(node) and all(x.recipe is not None for x in operands)
            if isinstance(fake, Tensor):
                made = _Value(fake, recipe if is_made else None, is_sized=_is_sized((args, kwargs)))
                self._known[key] = self._shortcut(op, given, fake) or self._by_content(made)
            else:
                self._known[key] = _map(fake, lambda x: _Value(x) if isinstance(x, Tensor) else x)
        return self._known[key]

    def run(self, graph: Assembly, inputs: list[_Value], mode: Any = None) -> dict[Node, Any]:
        """Numbers the nodes after the inputs. Without a fake `mode`, uses their own fakes."""
        values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.module.graph.nodes:
            if node in values or not all(source in values for source in node.all_input_nodes):
                continue
            fake = None if mode else node.meta.get("val")
            if (tensor := constant_of(node)) is not None:
                origin = origin_of(node)
                key = _constant_key(tensor, origin)
                fixed = None if origin.is_state or origin.is_parameter else tensor
                fake = mode.from_tensor(tensor, static_shapes=True) if mode else fake
                values[node] = self._known.setdefault(key, _Value(fake, fixed))
            elif node.op == "call_function" and not isinstance(node.target, type):
                values[node] = self._call(node, values, fake)
        return values


def _tied_axes(conditions: Conditions, tensors: Sequence[Tensor]) -> dict[Axis, frozenset[Axis]]:
    """Returns, for each dynamic axis, the axes that change with it."""
    tied = {
        (index, axis): frozenset([(index, axis)])
        for index, sizes in enumerate(conditions.sizes)
        for axis, size in enumerate(sizes)
        if size < 0
    }
    for rule in (*conditions.shapes, *conditions.branches):
        for a, b in itertools.combinations(tied.keys() & axes_in(rule), 2):
            is_equality = rule in (["eq", ["size", *x], ["size", *y]] for x, y in ((a, b), (b, a)))
            # A mask's length goes with that of its tokens, though no equality may say so.
            is_alike = a[1] == b[1] and tensors[a[0]].shape[a[1]] == tensors[b[0]].shape[b[1]]
            if is_equality or is_alike:
                tied.update(dict.fromkeys(group := tied[a] | tied[b], group))
    return tied


def _ruled_out(graph: Assembly, conditions: Conditions) -> Iterator[_Sizes]:
    """Yields each minimal choice of small sizes that the shapes allow and a branch does not."""

    def all_hold(rules: list[Rule], sizes: _Sizes) -> bool:
        def size_of(index: int, axis: int) -> int:
            return dict(sizes).get((index, axis), graph.tensors[index].shape[axis])

        return all(holds(rule, size_of) for rule in rules)

    tied = _tied_axes(conditions, graph.tensors)
    named = (axis for rule in conditions.branches for axis in axes_in(rule) if axis in tied)
    groups = list(dict.fromkeys(tied[axis] for axis in named))
    choices = [frozenset((axis, 1) for axis in group) for group in groups]
    # An empty cache is worth an export. An empty batch is not.
    choices += [frozenset((axis, 0) for axis in x) for x in groups if not graph.is_empty_without(x)]
    found: list[_Sizes] = []
    for count in range(1, _MOST_COMBINED_AXES + 1):
        for chosen in itertools.islice(itertools.combinations(choices, count), _MOST_COMBINATIONS):
            sizes = frozenset().union(*chosen)
            if len(dict(sizes)) < len(sizes) or any(known <= sizes for known in found):
                continue
            if not all_hold(conditions.branches, sizes) and all_hold(conditions.shapes, sizes):
                found.append(sizes)
                yield sizes


def _does_the_same(graph: Assembly, variant: Assembly) -> bool:
    fakes = [node.meta["val"] for node in variant.inputs]
    mode = torch_shapes.fake_mode_of(fakes[0])
    inputs = [*map(_Value, fakes)]
    numbering = _Numbering()
    try:
        with quietly(), mode, torch_export.exact_guards():
            theirs = numbering.run(variant, inputs)
            ours = numbering.run(graph, inputs, mode)
            results = graph.results(ours), variant.results(theirs)
    except Exception:  # an op that fails at these sizes does so in its own way
        return False
    if graph.exported.output_structure != variant.exported.output_structure:
        return False
    if _key(results[0]) != _key(results[1]):
        return False
    for node, value in ours.items():
        # After a squeeze, the passes must not count on a rank.
        if (
            isinstance(value, _Value)
            and len(shape_of(node) or value.fake.shape) != value.fake.dim()
        ):
            del node.meta["val"]
    return True


def size_rules(graph: Assembly) -> list[tuple[Rule, Rule]]:
    """Returns each rule that the graph must check, with the part to show when it fails."""
    conditions = graph.conditions()
    waiting = list(_ruled_out(graph, conditions))
    tried: set[_Sizes] = set()
    regions: list[Rule] = []
    while waiting and len(tried) < _MOST_VARIANTS:
        if (sizes := waiting.pop(0)) in tried:
            continue
        tried.add(sizes)
        smaller = resized(graph.tensors, dict(sizes))
        try:
            variant = Assembly(graph.model, graph.call, smaller, graph.exported.state)
        except GraphQuantError:
            continue
        is_proved = not variant.exported.also_changed and _does_the_same(graph, variant)
        theirs = variant.conditions()
        waiting += [sizes | more for more in _ruled_out(variant, theirs)]
        if is_proved:
            known = conditions.all_rules()
            rules = [rule for rule in (*theirs.all_rules(), *theirs.branches) if rule not in known]
            regions.append(joined("and_", rules))
    return [
        *((rule, rule) for rule in conditions.shapes),
        *((joined("or_", [rule, *regions]), rule) for rule in conditions.branches),
    ]
