"""Lets a graph take sizes of 0 or 1 that its branches rule out, where the model does the same.

`is_causal=length > 1` is such a branch, and nearly every transformer has one.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from graph_quant._support.compat import torch_export, torch_shapes
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.quiet import quietly
from graph_quant.capture.assembly import Assembly
from graph_quant.capture.conditions import Conditions
from graph_quant.capture.equivalence import Numbering, Value, is_same
from graph_quant.capture.growth import Axis, resized
from graph_quant.graph.nodes import shape_of
from graph_quant.graph.size_rules import Rule, axes_in, holds, joined

Sizes = frozenset[tuple[Axis, int]]
_MOST_COMBINATIONS = 200
_MOST_VARIANTS = 8
_MOST_COMBINED_AXES = 3


def _tied_axes(conditions: Conditions, tensors: Sequence[Tensor]) -> dict[Axis, frozenset[Axis]]:
    """For each dynamic axis, those that change with it."""
    axes = (
        (i, a) for i, sizes in enumerate(conditions.sizes) for a, x in enumerate(sizes) if x < 0
    )
    tied = {axis: frozenset([axis]) for axis in axes}
    for rule in (*conditions.shapes, *conditions.branches):
        for a, b in itertools.combinations(tied.keys() & axes_in(rule), 2):
            is_equality = rule in (["eq", ["size", *x], ["size", *y]] for x, y in ((a, b), (b, a)))
            # A mask's length goes with that of its tokens, though no equality may say so.
            is_alike = a[1] == b[1] and tensors[a[0]].shape[a[1]] == tensors[b[0]].shape[b[1]]
            if is_equality or is_alike:
                tied.update(dict.fromkeys(group := tied[a] | tied[b], group))
    return tied


def _ruled_out(
    graph: Assembly, conditions: Conditions, tensors: Sequence[Tensor]
) -> Iterator[Sizes]:
    """Each least choice of small sizes that the shapes allow, and a branch does not."""

    def all_hold(rules: list[Rule], sizes: dict[Axis, int]) -> bool:
        return all(holds(x, lambda i, a: sizes.get((i, a), tensors[i].shape[a])) for x in rules)

    tied = _tied_axes(conditions, tensors)
    named = (axis for rule in conditions.branches for axis in axes_in(rule) if axis in tied)
    groups = list(dict.fromkeys(tied[axis] for axis in named))
    choices = [frozenset((axis, 1) for axis in group) for group in groups]
    # An empty cache is worth an export. An empty batch is not.
    choices += [frozenset((axis, 0) for axis in x) for x in groups if not graph.is_empty_without(x)]
    found: list[Sizes] = []
    for count in range(1, _MOST_COMBINED_AXES + 1):
        for chosen in itertools.islice(itertools.combinations(choices, count), _MOST_COMBINATIONS):
            sizes = frozenset().union(*chosen)
            if len(dict(sizes)) < len(sizes) or any(known <= sizes for known in found):
                continue
            if not all_hold(conditions.branches, dict(sizes)) and all_hold(
                conditions.shapes, dict(sizes)
            ):
                found.append(sizes)
                yield sizes


def _does_the_same(graph: Assembly, variant: Assembly) -> bool:
    fakes = [node.meta["val"] for node in variant.inputs]
    mode, numbering, inputs = torch_shapes.fake_mode_of(fakes[0]), Numbering(), [*map(Value, fakes)]
    try:
        with quietly(), mode, torch_export.exact_guards():
            theirs = numbering.run(
                variant.module, dict(zip(variant.inputs, inputs, strict=True)), None
            )
            ours = numbering.run(graph.module, dict(zip(graph.inputs, inputs, strict=True)), mode)
            results = [one.results(values) for one, values in ((graph, ours), (variant, theirs))]
    except Exception:  # an op that fails at these sizes does so in its own way
        return False
    if graph.structure != variant.structure or not is_same(*results):
        return False
    for node, value in ours.items():
        # After a squeeze, the passes must not count on a rank.
        if isinstance(value, Value) and len(shape_of(node) or value.fake.shape) != value.fake.dim():
            del node.meta["val"]
    return True


def size_rules(
    graph: Assembly, tensors: Sequence[Tensor], assemble: Callable[[list[Tensor]], Assembly]
) -> list[tuple[Rule, Rule]]:
    """Each rule that the graph must check, with the part of it to show when it fails."""
    conditions = graph.conditions()
    waiting = list(_ruled_out(graph, conditions, tensors))
    tried: set[Sizes] = set()
    regions: list[Rule] = []
    while waiting and len(tried) < _MOST_VARIANTS:
        if (sizes := waiting.pop(0)) in tried:
            continue
        tried.add(sizes)
        smaller = resized(tensors, dict(sizes))
        try:
            variant = assemble(smaller)
        except GraphQuantError:
            continue
        is_proved = not variant.also_changed and _does_the_same(graph, variant)
        theirs = variant.conditions()
        waiting += [sizes | more for more in _ruled_out(variant, theirs, smaller)]
        if is_proved:
            known = conditions.all_rules()
            rules = [rule for rule in (*theirs.all_rules(), *theirs.branches) if rule not in known]
            regions.append(joined("and_", rules))
    return [
        *((rule, rule) for rule in conditions.shapes),
        *((joined("or_", [rule, *regions]), rule) for rule in conditions.branches),
    ]
