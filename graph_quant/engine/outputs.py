"""Gives a fused plan's outputs the strides and the sharing that the ops themselves would."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from graph_quant._support.tensors import in_order, is_dense
from graph_quant.engine.arguments import map_leaves
from graph_quant.engine.plan import Step
from graph_quant.engine.trace import Trace
from graph_quant.graph.observed import Source
from graph_quant.ops.run import Slot


def with_own_memory(results: Sequence[Tensor], orders: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Each tensor as the only user of its storage, with its axes in that order."""
    owners, addresses = [], set()
    for x, order in zip(results, orders, strict=True):
        storage = x.untyped_storage()
        fills_it = storage.nbytes() == x.nbytes and storage.data_ptr() not in addresses
        is_in_order = is_dense(x, order) if order else x.is_contiguous()
        addresses.add(storage.data_ptr())
        owners.append(x if fills_it and is_in_order else in_order(x, order or range(x.dim())))
    return owners


def as_they_are(results: list[Tensor]) -> list[Tensor]:
    return results


def _unusual_order(order: list[int]) -> tuple[int, ...]:
    return () if order == sorted(order) else tuple(order)


def output_steps(
    trace: Trace, computed: list[int], is_grown: list[bool], sources: list[Source]
) -> list[Step]:
    """From the places where a plan has `computed` the trace's owners, to the trace's outputs.
    A cache that has grown in place stays in its buffer. The views' sizes are added to `sources`."""
    plain = [index for index, grown in enumerate(is_grown) if not grown]
    caches = [index for index, grown in enumerate(is_grown) if grown]
    orders = tuple(_unusual_order(trace.layouts[trace.owners[index]].order) for index in plain)

    def step(function: object, indices: list[int], *more: object) -> Step:
        given = [Slot(computed[index]) for index in indices]
        results = tuple(trace.owners[index] for index in indices)
        return Step(function, (given, *more), {}, results, gives_list=True)  # type: ignore[arg-type]

    def with_plans_sizes(leaf: object) -> object:
        if not (isinstance(leaf, Slot) and leaf.is_size):
            return leaf
        sources.append(Source(leaf.index, None))
        return Slot(len(sources) - 1, is_size=True)

    views, needed = [], set(trace.outputs) - set(trace.owners)
    for view in reversed(trace.steps):
        if needed.intersection(view.results):
            views.append(replace(view, args=map_leaves(with_plans_sizes, view.args)))
            needed.update(set(view.reads()) - set(trace.owners))
    return [step(with_own_memory, plain, orders), step(as_they_are, caches), *reversed(views)]
