"""Lets a graph take sizes of 1 that its branches rule out, where the model does the same there.

`is_causal=length > 1` is such a branch, and nearly every transformer has one.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from graph_quant._support import compat
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.quiet import quietly
from graph_quant.capture.assembly import Assembly
from graph_quant.capture.conditions import Conditions
from graph_quant.capture.growth import Axis, resized
from graph_quant.capture.sameness import Numbering, Value, is_same
from graph_quant.graph.nodes import shape_of
from graph_quant.graph.size_rules import Rule, axes_in, holds, joined

_MOST_VARIANTS = 7
_MOST_COMBINED_AXES = 3


def _ruled_out_ones(conditions: Conditions, tensors: Sequence[Tensor]) -> Iterator[frozenset[Axis]]:
    """Each least set of axes that the shapes allow to be 1, and a branch does not."""
    dynamic = [
        (i, a) for i, sizes in enumerate(conditions.sizes) for a, x in enumerate(sizes) if x < 0
    ]
    tied = {axis: {axis} for axis in dynamic}
    for rule in (*conditions.shapes, *conditions.branches):
        for a, b in itertools.combinations(tied.keys() & axes_in(rule), 2):
            is_equality = rule[0] == "eq" and sorted(map(str, rule[1:])) == sorted(
                str(["size", *x]) for x in (a, b)
            )
            # A mask's length goes with that of its tokens, though no equality may say so.
            if is_equality or (
                a[1] == b[1] and tensors[a[0]].shape[a[1]] == tensors[b[0]].shape[b[1]]
            ):
                group = tied[a] | tied[b]
                tied.update(dict.fromkeys(group, group))

    def all_hold(rules: list[Rule], ones: Any) -> bool:
        return all(
            holds(x, lambda i, a: 1 if (i, a) in ones else tensors[i].shape[a]) for x in rules
        )

    groups = list(dict.fromkeys(map(frozenset, tied.values())))
    named = {axis for rule in conditions.branches for axis in axes_in(rule)}
    found: list[frozenset[Axis]] = []
    for count in range(1, _MOST_COMBINED_AXES + 1):
        for chosen in itertools.combinations(groups, count):
            ones = frozenset().union(*chosen)
            is_new = ones & named and not any(known <= ones for known in found)
            if (
                is_new
                and all_hold(conditions.shapes, ones)
                and not all_hold(conditions.branches, ones)
            ):
                found.append(ones)
                yield ones


def _does_the_same(graph: Assembly, variant: Assembly) -> bool:
    fakes = [node.meta["val"] for node in variant.inputs]
    mode, numbering, inputs = compat.fake_mode_of(fakes[0]), Numbering(), [*map(Value, fakes)]
    try:
        with quietly(), mode, compat.exact_guards():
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
    waiting = list(_ruled_out_ones(conditions, tensors))
    tried: set[frozenset[Axis]] = set()
    regions: list[Rule] = []
    while waiting and len(tried) < _MOST_VARIANTS:
        if (ones := waiting.pop(0)) in tried:
            continue
        tried.add(ones)
        smaller = resized(tensors, dict.fromkeys(ones, 1))
        try:
            variant = assemble(smaller)
        except GraphQuantError:
            continue
        is_proved = not variant.also_changed and _does_the_same(graph, variant)
        theirs = variant.conditions()
        waiting += [ones | more for more in _ruled_out_ones(theirs, smaller)]
        if is_proved:
            known = conditions.all_rules()
            rules = [rule for rule in (*theirs.all_rules(), *theirs.branches) if rule not in known]
            regions.append(joined("and_", rules))
    return [
        *((rule, rule) for rule in conditions.shapes),
        *((joined("or_", [rule, *regions]), rule) for rule in conditions.branches),
    ]
