"""What the passes assumed of one call's sizes, as data that another call is checked against."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from graph_quant._support.calls import leaves_of, map_leaves
from graph_quant.engine.inference import infer
from graph_quant.engine.layouts import Layout
from graph_quant.graph.nodes import aten, calls, function_of
from graph_quant.graph.observed import Equalities, Observed, Shape, Size, Source
from graph_quant.program.program import Slot, Step

# Layouts by their values' indices.
_Layouts = Sequence[Layout] | dict[int, Layout]


def _number(source: Source | int, layouts: _Layouts, sizes: Sequence[int]) -> int:
    if isinstance(source, int):
        return source
    index, axis = source
    return sizes[index] if axis is None else int(layouts[index].shape[axis])


def _infer(step: Step, layouts: _Layouts, sizes: Sequence[int]) -> tuple[Layout, ...] | None:
    def filled(leaf: object) -> object:
        if isinstance(leaf, Source):
            return _number(leaf, layouts, sizes)
        return layouts[leaf.index] if isinstance(leaf, Slot) else leaf

    assert callable(step.op)
    found = infer(step.op, *map_leaves(filled, (step.args, step.kwargs)))
    return found and found.layouts


@dataclass(frozen=True)
class SizeGuards:
    # The passes added these values, and then asked about their sizes.
    added: list[Step]
    equalities: list[tuple[Source, Source | int]]
    # Where the plan's own sizes come from.
    sources: list[Source]

    def sizes_for(self, layouts: Sequence[Layout], sizes: Sequence[int]) -> list[int] | None:
        """Returns the plan's sizes for a trace with these layouts and sizes, if the guards hold."""
        known = dict(enumerate(layouts))
        for step in self.added:
            results = _infer(step, known, sizes)
            if results is None or len(results) != len(step.results):
                return None
            known.update(zip((slot.index for slot in step.results), results, strict=True))
        for a, b in self.equalities:
            if _number(a, known, sizes) != _number(b, known, sizes):
                return None
        return [_number(source, known, sizes) for source in self.sources]


class SizeObserver:
    """The source of a graph's values, which collects what the passes find out about them."""

    def __init__(self, layouts: Sequence[Layout], sizes: Sequence[int]) -> None:
        self._layouts, self._sizes = list(layouts), sizes
        self._equalities = Equalities()
        self._added: list[Step] = []

    def size(self, index: int) -> Size:
        return Size(self._sizes[index], Source(index, None), self._equalities)

    def value(self, index: int, *, is_fixed: bool = False) -> Observed:
        layout = self._layouts[index]
        shape = Shape(
            size if is_fixed or not size else Size(size, Source(index, axis), self._equalities)
            for axis, size in enumerate(layout.shape)
        )
        return Observed(shape, layout.dtype, layout.order if layout.is_dense else None, index, self)

    def leader(self, size: Size) -> Source | int:
        return self._equalities.leader(size.source)

    def infer(self, node: Node) -> object:
        def as_operand(leaf: object) -> object:
            value = leaf.meta["val"] if isinstance(leaf, Node) else leaf
            if isinstance(value, Observed):
                return Slot(value.value_index)
            return value.source if isinstance(value, Size) else value

        if calls(node, aten.sym_size.int):
            return node.all_input_nodes[0].meta["val"].shape[node.args[1]]
        args, kwargs = map_leaves(as_operand, (node.args, node.kwargs))
        layouts = _infer(Step(function_of(node), args, kwargs), self._layouts, self._sizes)
        if layouts is None:
            return None
        indices = range(len(self._layouts), len(self._layouts) + len(layouts))
        self._layouts += layouts
        self._added.append(Step(function_of(node), args, kwargs, tuple(map(Slot, indices))))
        values = [*map(self.value, indices)]
        gives_list = len(values) > 1 or calls(node, aten.split_with_sizes.default)
        return values if gives_list else values[0]

    def guards(self, sources: list[Source]) -> SizeGuards:
        equalities = self._equalities.pairs()
        mentioned = [*sources, *(x for pair in equalities for x in pair)]
        needed = {x.value_index for x in mentioned if isinstance(x, Source) and x.axis is not None}
        added: list[Step] = []
        for step in reversed(self._added):
            if needed.intersection(slot.index for slot in step.results):
                added.append(step)
                leaves = leaves_of((step.args, step.kwargs))
                needed.update(slot.index for slot in step.reads)
                needed.update(
                    x.value_index for x in leaves if type(x) is Source and x.axis is not None
                )
        return SizeGuards(added[::-1], equalities, sources)
