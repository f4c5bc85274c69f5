"""Guards the sizes at which a captured graph differs from its model."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from graph_quant.capture import probes
from graph_quant.capture.assembly import Assembly
from graph_quant.capture.call import Call
from graph_quant.capture.conditions import Axis, size_name

_MOST_COMBINED_SIZES = 4


def guard_unsafe_sizes(
    graph: Assembly, model: nn.Module, call: Call, tensors: list[Tensor]
) -> None:
    """Tries each dynamic size larger, at 1 and at 0. `tensors` are those that export saw."""

    def is_safe(sizes: Mapping[Axis, int]) -> bool:
        return probes.is_safe(model, graph.module, call, probes.resized(tensors, sizes))

    def size_of(axis: Axis) -> int:
        return tensors[axis[0]].shape[axis[1]]

    def may_be_offsets(axis: Axis) -> bool:
        """Empty offsets crash some of torch's own kernels, so they are refused untried."""
        example = call.tensors[axis[0]]
        return example.dim() == 1 and len(example) > 0 and not example.is_floating_point()

    # Sizes that export left independent often must move together, as a mask's batch does.
    alike: dict[Any, list[list[Axis]]] = {}
    for axes in graph.axes:
        alike.setdefault((axes[0][1], size_of(axes[0])), []).append(axes)
    families = [list(itertools.chain(*members)) for members in alike.values()]

    for family in families:
        if not is_safe({axis: size_of(axis) + 1 for axis in family}):
            graph.checks.require(f"{size_name(family[0])} == {size_of(family[0])}")
        if any(map(may_be_offsets, family)) or not is_safe(dict.fromkeys(family, 0)):
            graph.checks.refuse(family, 0)

    every = len(families)
    for count in range(1, every + 1) if every <= _MOST_COMBINED_SIZES else (1, every):
        for chosen in itertools.combinations(families, count):
            axes = list(itertools.chain(*chosen))
            if not is_safe(dict.fromkeys(axes, 1)):
                graph.checks.refuse(axes, 1)

    for family, members in zip(families, alike.values(), strict=True):
        for axes in members if len(members) > 1 else ():
            if not is_safe(dict.fromkeys(axes, 1)):
                graph.checks.refuse(axes, 1, unless=[axis for axis in family if axis not in axes])
