"""From the journal of one token's step, to a program that takes that step for any rows."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from graph_quant._support.calls import Args, Kwargs
from graph_quant._support.compat import torch_dispatch, torch_ops
from graph_quant.decoding.dependence import (
    Cached,
    Counter,
    Dependence,
    OfPosition,
    OfSource,
    OfToken,
    tensors_in,
)
from graph_quant.decoding.positions import Recipe
from graph_quant.decoding.program import READ_MEMORY, TOKENS, WRITE_MEMORY
from graph_quant.decoding.refusal import refuse_unless
from graph_quant.decoding.row_ops import Layers, RowOps
from graph_quant.decoding.rows import Rows
from graph_quant.engine.layouts import leaves_of
from graph_quant.engine.lifting import name_of
from graph_quant.engine.plan import Plan, Run, Step
from graph_quant.engine.replay.call_state import CallState
from graph_quant.engine.replay.copies import Copies
from graph_quant.engine.replay.journal import Called, Frame, Journal, Planned, slots_in
from graph_quant.engine.replay.lengths import Growing
from graph_quant.ops.pages import LARGEST_HEAD, paged_layers
from graph_quant.ops.run import Slot, interpret

KeysAndValues = list[tuple[Tensor, Tensor]]


class StepInputs(NamedTuple):
    """Those of the journaled call. Any other tensor among its arguments is the encoder's."""

    token: Tensor
    position_ids: Tensor | None
    # All ones, for the earlier tokens and this one.
    mask: Tensor | None
    own_cache: KeysAndValues
    source_cache: KeysAndValues
    # Those of recurrent layers, which the step overwrites, and their counts of tokens.
    states: list[Tensor]
    counters: list[Tensor]


@dataclass(frozen=True)
class Lowered:
    program: str
    held: list[Tensor]
    recipe: Recipe
    layers: Layers
    # How many values the states of recurrent layers have in all.
    memory_size: int
    # How many tokens it has logits for, and how many it can read.
    vocabulary: int
    readable_tokens: int
    # For each attention to the source, the positions that it did not see.
    hidden_sources: list[Tensor]


class _Follower(torch_ops.OpWatcher):
    """Sees every op of the step that may depend on the token."""

    def __init__(self, dependence: Dependence, row_ops: RowOps) -> None:
        super().__init__()
        self._dependence, self._row_ops = dependence, row_ops

    def __torch_dispatch__(
        self,
        op: torch_ops.OpOverload,
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs = kwargs or {}
        needs_token = self._dependence.needs_token(tensors_in((args, kwargs)))
        # Before the op runs, so that a refused step leaves the model's own tensors alone.
        given = torch_ops.named_arguments(op, args, kwargs)
        written = torch_ops.written_arguments(op, lambda: given)
        is_own = all(isinstance(self._dependence[x], OfToken) for x in tensors_in(written))
        refuse_unless(is_own, "it writes to a tensor in place")
        result = op(*args, **kwargs)
        if needs_token:
            refuse_unless(tensors_in(result), "its Python reads values that a token gives")
            self._row_ops.lower(op, given, tensors_in(result))
        else:
            self._dependence.follow_op(op, args, kwargs, result)
        return result

    def follow(self, action: Callable[[Frame], None], frame: Frame) -> None:
        try:
            torch_dispatch.push_dispatch_mode(self)
            action(frame)
        finally:
            torch_dispatch.pop_dispatch_mode(self)


def _op_by_op(planned: Planned) -> Planned:
    """Its runs go through their reference, so that each of their steps shows."""

    def opened(step: Step | Run) -> Step:
        if isinstance(step, Step):
            return step
        tensors = [*map(Slot, step.tensors), *(step.held.tensors if step.held else ())]
        return Step(interpret, (step.program, tensors, step.sizes, 0, {}), {}, step.results, True)

    plan = planned.plan
    steps = [*map(opened, plan.steps)]
    sizes = (x for step in steps for x in leaves_of(step.args) if type(x) is Slot and x.is_size)
    grows = any(planned.sizes[size.index].slope for size in sizes)
    refuse_unless(not grows, "an op outside its attention needs the cache's length")
    return replace(planned, plan=Plan(plan.input_count, steps, plan.outputs))


def _replay_call(call: Called, frame: Frame, dependence: Dependence, follower: _Follower) -> None:
    templates, results = leaves_of((call.args, call.kwargs)), slots_in(call.expected)
    dependence.add_constants(templates)
    operands = tensors_in([*map(frame.fill, templates)])
    if any(isinstance(dependence[x], Counter) for x in operands):
        counts_one = name_of(call.function) == "add_" and templates[1:] == [1]
        refuse_unless(counts_one, "it reads how many tokens a recurrent layer has taken")
        return
    if not dependence.needs_token(operands):
        refuse_unless(not call.has_effect, "it writes to a tensor, or draws random numbers")
        dependence.follow_call(call, frame, results)
        return
    refuse_unless(results or call.expected is None, "its Python reads values that a token gives")
    refuse_unless(Growing not in map(type, templates), "it mixes a token with the cache's length")
    follower.follow(call.replay, frame)


def _layers_of(inputs: StepInputs, is_narrow: bool) -> Layers:
    for keys, values in inputs.own_cache + inputs.source_cache:
        fits = keys.shape == values.shape and keys.shape[-1] <= LARGEST_HEAD
        refuse_unless(fits, f"its keys are wider than its values, or than {LARGEST_HEAD}")
    own, source = ([keys for keys, _ in x] for x in (inputs.own_cache, inputs.source_cache))
    return Layers(paged_layers(own, is_narrow), paged_layers(source, is_narrow))


def _describe_inputs(inputs: StepInputs, frame: Frame, rows: Rows) -> None:
    dependence = rows.dependence
    for slot, x in frame.tensors.items():
        is_of_position = x is inputs.position_ids or x is inputs.mask
        dependence[x] = OfPosition(slot) if is_of_position else OfSource()
        if x is inputs.mask:
            dependence.recipe.mask = slot
        if x is inputs.position_ids:
            dependence.recipe.position_ids = slot
    rows.define(inputs.token, rows.writer.columns_of(TOKENS, inputs.token.shape))
    for counter in inputs.counters:
        dependence[counter] = Counter()
    for cache in (inputs.own_cache, inputs.source_cache):
        for layer, (keys, values) in enumerate(cache):
            dependence[keys] = Cached(layer, True, cache is inputs.source_cache)
            dependence[values] = Cached(layer, False, cache is inputs.source_cache)


def _offsets(states: list[Tensor]) -> list[int]:
    """In a text's memory. The last is its size."""
    return [0, *itertools.accumulate(x.numel() for x in states)]


def lower(
    journal: Journal, state: CallState, inputs: StepInputs, is_narrow: bool, copies: Copies
) -> Lowered:
    """`state` has the arguments that the journal was made with."""
    frame, layers = Frame(state, 0), _layers_of(inputs, is_narrow)
    refuse_unless(all(map(frame.accept, journal.expected, state.values)), "it changes its inputs")
    recipe = Recipe(journal.position, journal.position + journal.horizon + 1)
    dependence = Dependence(recipe, copies)
    rows = Rows(dependence)
    row_ops = RowOps(rows, layers)
    follower = _Follower(dependence, row_ops)
    _describe_inputs(inputs, frame, rows)
    *offsets, memory_size = _offsets(inputs.states)
    for x, offset in zip(inputs.states, offsets, strict=True):
        rows.define(x, rows.step(x.shape, READ_MEMORY, None, offset, x.numel()))

    for action in journal.actions:
        if isinstance(action, Called):
            _replay_call(action, frame, dependence, follower)
            continue
        opened = _op_by_op(action)
        runs = (step for step in action.plan.steps if isinstance(step, Run))
        dependence.add_constants([action.inputs, *(run.held.tensors for run in runs if run.held)])
        copies.add([action.inputs[place] for pair in action.equal_inputs for place in pair])
        follower.follow(opened.replay, frame)

    for x, offset in zip(inputs.states, offsets, strict=True):
        rows.writer.add(WRITE_MEMORY, None, rows.gathered(rows.columns(x)), offset)
    stored = tensors_in([frame.fill(update.value) for update in journal.updates])
    only_grows = all(isinstance(dependence[x], Cached) for x in stored)
    refuse_unless(
        only_grows
        and len(stored) == 2 * len(row_ops.attention.stored_layers) == 2 * len(layers.own),
        "its cache holds more than keys and values that attention reads",
    )
    logits = frame.fill(journal.result)["logits"]
    refuse_unless(logits.dtype != torch.float64, "it is in float64")
    refuse_unless(
        logits.numel() == logits.shape[-1] <= min(row_ops.vocabularies, default=0),
        "it has logits for tokens that it cannot read",
    )
    output = rows.gathered(rows.columns(logits))
    return Lowered(
        program=rows.writer.text(output, len(recipe.rows), len(recipe.biases)),
        held=rows.writer.held,
        recipe=recipe,
        layers=layers,
        memory_size=memory_size,
        vocabulary=logits.numel(),
        readable_tokens=min(row_ops.vocabularies),
        hidden_sources=row_ops.attention.hidden_sources,
    )
