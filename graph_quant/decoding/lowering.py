"""Lowers the program of one token's step to a program that takes that step for any rows."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from graph_quant._support.calls import Args, Kwargs, leaves_of, map_leaves
from graph_quant._support.compat import torch_dispatch, torch_ops
from graph_quant._support.compat.torch_ops import OpOverload
from graph_quant.decoding.dependence import (
    Cached,
    Counter,
    Dependence,
    OfPosition,
    OfSource,
    OfToken,
    tensors_in,
)
from graph_quant.decoding.positions import PositionProgram, mask_of_ones, position_ids
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.decoding.row_ops import Layers, RowOps
from graph_quant.decoding.rows import READ_MEMORY, TOKENS, WRITE_MEMORY, Rows
from graph_quant.engine.lifting import name_of
from graph_quant.engine.replay.call_state import CallState
from graph_quant.engine.replay.journal import Copies, Journal, new_container, store
from graph_quant.ops.pages import LARGEST_HEAD, paged_layers
from graph_quant.program.program import Program, Slot, Step, Values, filled
from graph_quant.program.running import BoundProgram

_READS_VALUES = "its Python reads values that a token gives"
_NEEDS_LENGTH = "an op outside its attention needs the cache's length"
_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
KeysAndValues = list[tuple[Tensor, Tensor]]


class StepInputs(NamedTuple):
    """The journaled call's tensors. Any other tensor among its arguments is the encoder's."""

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
    """A program for the `decode` op, with its weights and the source of its tables."""

    program: Program
    weights: list[Tensor]
    positions: PositionProgram
    # For each attention, the layer of the cache that it reads.
    attended_layers: list[int]
    layers: Layers
    # How many values the states of recurrent layers have in all.
    memory_size: int
    # How many tokens it has logits for, and how many it can read.
    vocabulary: int
    readable_tokens: int
    # The tokens that it compares with. After one of those, a prompt may differ from single steps.
    special_tokens: list[int]
    # For each attention to the source, the positions that it did not see.
    hidden_sources: list[Tensor]


class _Follower(torch_ops.OpWatcher):
    """A dispatch mode that lowers each op of the step which depends on the token."""

    def __init__(self, dependence: Dependence, row_ops: RowOps) -> None:
        super().__init__()
        self._dependence, self._row_ops = dependence, row_ops

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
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
            refuse_unless(tensors_in(result), _READS_VALUES)
            self._row_ops.lower(op, given, tensors_in(result))
        else:
            gives_list = isinstance(result, list | tuple)
            step = Step(op, args, kwargs, gives_list=gives_list)
            self._dependence.follow(step, result if gives_list else [result])
        return result

    def _run(self, step: Step, values: Values) -> None:
        try:
            torch_dispatch.push_dispatch_mode(self)
            step.run(values)
        finally:
            torch_dispatch.pop_dispatch_mode(self)

    def _follow_plan(self, step: Step, plan: BoundProgram, values: Values) -> None:
        inputs = zip(plan.program.inputs, step.args, strict=True)
        growing = {slot for slot, given in inputs if slot.is_size and type(given) is Slot}
        self._dependence.add_constants([*plan.weights])

        def run_plan(*given: object) -> object:
            own = plan.program.start(*given, *plan.weights)
            for inner in plan.program.steps:
                if growing.intersection(inner.reads):
                    operands = tensors_in(filled(inner.reads, own))
                    refuse_unless(self._has_history(operands), _NEEDS_LENGTH)
                self._run(inner, own)
            return filled(plan.program.outputs, own)

        replace(step, op=run_plan).run(values)

    def _has_history(self, operands: list[Tensor]) -> bool:
        """Whether an op is on a history. It can only rearrange that, so it may take the length."""
        return any(map(self._row_ops.is_history, operands))

    def _follow_guard(self, step: Step, values: Values) -> None:
        """Gives the position program each guard on what it computes."""
        checked = [slot for slot in step.reads if not slot.is_size]
        has_token = self._dependence.needs_token(tensors_in(filled(checked, values)))
        if not has_token and any(self._dependence.varies(slot, values) for slot in checked):
            return self._dependence.run_and_follow(step, values)
        try:
            step.run(values)
        except RuntimeError:
            raise Refusal("it changes its inputs") from None

    def _size_as_tensor(self, leaf: object, values: Values) -> object:
        if not (type(leaf) is Slot and leaf.is_size):
            return leaf
        x = torch.tensor(values[leaf.key], device="cpu")
        in_positions = Step(torch.tensor, (self._dependence.varying[leaf],), {"device": "cpu"})
        self._dependence.follow(in_positions, [x])
        return x

    def _follow_token(self, step: Step, values: Values, has_history: bool) -> None:
        name = name_of(step.op)
        if has_history and name == "scaled_dot_product_attention":
            step.run(values)
            given = torch_ops.named_arguments(_ATTENTION, *filled((step.args, step.kwargs), values))
            return self._row_ops.attention.attend_to_history(given, values[step.results[0].key])
        if not has_history and any(slot.is_size for slot in step.reads):
            refuse_unless(name == "add", _NEEDS_LENGTH)
            args = map_leaves(lambda x: self._size_as_tensor(x, values), step.args)
            step = replace(step, args=args)
        self._run(step, values)

    def follow(self, step: Step, values: Values) -> None:
        """Runs one step of the journal on its example, and lowers it."""
        dependence = self._dependence
        templates = leaves_of((step.args, step.kwargs))
        dependence.add_constants(templates)
        if step.is_guard:
            return self._follow_guard(step, values)
        if isinstance(step.op, BoundProgram):
            return self._follow_plan(step, step.op, values)
        if step.op in (operator.getitem, new_container):
            return step.run(values)
        operands = tensors_in(filled(templates, values))
        if any(isinstance(dependence[x], Counter) for x in operands):
            counts_one = name_of(step.op) == "add_" and templates[1:] == [1]
            refuse_unless(counts_one, "it reads how many tokens a recurrent layer has taken")
            values[step.results[0].key] = operands[0]
        elif dependence.needs_token(operands):
            self._follow_token(step, values, self._has_history(operands))
            results = filled(step.results, values)
            refuse_unless(tensors_in(results) or results[0] is None, _READS_VALUES)
        else:
            refuse_unless(not step.has_effect, "it writes to a tensor, or draws random numbers")
            dependence.run_and_follow(step, values)


def _layers_of(inputs: StepInputs, *, is_int8: bool) -> Layers:
    are_expanded = any(keys.shape != values.shape for keys, values in inputs.own_cache)
    stored = [] if are_expanded else inputs.own_cache
    for keys, values in stored + inputs.source_cache:
        fits = keys.shape == values.shape and keys.shape[-1] <= LARGEST_HEAD
        refuse_unless(fits, f"its keys are wider than its values, or than {LARGEST_HEAD}")
    is_mixed = are_expanded and (inputs.source_cache or inputs.states)
    refuse_unless(not is_mixed, "it has a compressed cache beside one of another kind")
    own, source = (
        paged_layers([keys for keys, _ in x], is_int8=is_int8)
        for x in (stored, inputs.source_cache)
    )
    return Layers(own, source, is_int8, are_expanded)


def _describe_inputs(inputs: StepInputs, state: CallState, rows: Rows) -> None:
    dependence = rows.dependence
    for x in tensors_in(state.values):
        dependence[x] = OfSource()
    for given, make in ((inputs.position_ids, position_ids), (inputs.mask, mask_of_ones)):
        if given is not None:
            dependence[given] = OfPosition(dependence.positions.call(make, dependence.position))
    rows.define(inputs.token, rows.writer.columns_of(TOKENS, inputs.token.shape))
    for counter in inputs.counters:
        dependence[counter] = Counter()
    for cache, is_source in ((inputs.own_cache, False), (inputs.source_cache, True)):
        for layer, (keys, values) in enumerate(cache):
            dependence[keys] = Cached(layer, is_keys=True, is_source=is_source)
            dependence[values] = Cached(layer, is_keys=False, is_source=is_source)


def _position_program(rows: Rows, windows: list[Slot | None], end: int) -> PositionProgram:
    builder = rows.dependence.positions
    outputs = windows, [table.slot for table in rows.tables]
    # No step is dropped, since one may write to the result of another.
    program = Program(builder.inputs, builder.weights, tuple(builder.steps), outputs)
    return PositionProgram(program, rows.dependence.position_weights, [*rows.tables], end)


def lower(
    journal: Journal,
    state: CallState,
    inputs: StepInputs,
    copies: Copies,
    *,
    is_int8: bool,
    position_guard: Callable[[int], None] | None,
) -> Lowered:
    """Lowers a journal's program. `state` has the arguments that the journal was made with.

    Each step runs on those, which shows its ATen ops and the shapes of their results. `copies` gets
    the model's tensors whose values the result relies on.
    """
    program = journal.program
    layers = _layers_of(inputs, is_int8=is_int8)
    copies.add(journal.relied_on)
    dependence = Dependence(copies)
    tokens_since = dependence.positions.call(
        operator.sub, dependence.position, journal.position, is_size=True
    )
    dependence.varying[next(iter(program.inputs))] = tokens_since
    if position_guard:
        dependence.positions.guard(position_guard, dependence.position)
    rows = Rows(dependence)
    row_ops = RowOps(rows, layers)
    follower = _Follower(dependence, row_ops)
    _describe_inputs(inputs, state, rows)
    # A sequence's memory has the states one after another.
    *offsets, memory_size = itertools.accumulate((x.numel() for x in inputs.states), initial=0)
    for x, offset in zip(inputs.states, offsets, strict=True):
        rows.define(x, rows.step(x.shape, READ_MEMORY, None, offset, x.numel()))

    values = program.start(0, state.containers, *state.values)
    stored: list[Tensor] = []
    for step in program.steps:
        if step.op is store:
            stored += tensors_in(filled(step.args[-1], values))
        else:
            follower.follow(step, values)
    for x, offset in zip(inputs.states, offsets, strict=True):
        rows.writer.add(WRITE_MEMORY, None, rows.gathered(rows.columns(x)), offset)
    histories = [*map(id, row_ops.attention.histories)]
    only_grows = all(isinstance(dependence[x], Cached) or id(x) in histories for x in stored)
    stored_layers = len(row_ops.attention.stored_layers)
    refuse_unless(
        only_grows and len(stored) == 2 * stored_layers == 2 * len(inputs.own_cache),
        "its cache holds more than keys and values that attention reads",
    )
    # Only `generate` checks a prompt for those, and the runtime takes no model with an encoder.
    is_checked = inputs.source_cache or not rows.special_tokens
    refuse_unless(is_checked, "it computes with the tokens' numbers")
    logits = filled(program.outputs, values)["logits"]
    refuse_unless(logits.dtype != torch.float64, "it is in float64")
    refuse_unless(
        logits.numel() == logits.shape[-1] <= min(row_ops.vocabularies, default=0),
        "it has logits for tokens that it cannot read",
    )
    output = rows.gathered(rows.columns(logits))
    end = journal.lengths.stop
    return Lowered(
        program=rows.writer.finish(output),
        weights=rows.writer.held,
        positions=_position_program(rows, row_ops.attention.windows, end),
        attended_layers=row_ops.attention.attended_layers,
        layers=layers,
        memory_size=memory_size,
        vocabulary=logits.numel(),
        readable_tokens=min(row_ops.vocabularies),
        special_tokens=sorted(rows.special_tokens),
        hidden_sources=row_ops.attention.hidden_sources,
    )
