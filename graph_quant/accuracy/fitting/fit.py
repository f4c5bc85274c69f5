"""Refines a weight table from what the layers read: on the user's data, and on synthetic input."""

import contextlib
import dataclasses
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from graph_quant._support.copying import Isolation, isolated
from graph_quant.accuracy.fitting.compensation import bounded_feedback
from graph_quant.accuracy.fitting.containment import restoring_outside_state
from graph_quant.accuracy.fitting.measuring import (
    InputStatistics,
    Measured,
    measure_data,
    measure_probe,
    pooled_rms,
)
from graph_quant.accuracy.fitting.observing import FloatModel
from graph_quant.accuracy.fitting.sequential import inputs_in_turn
from graph_quant.accuracy.metrics import Padding
from graph_quant.accuracy.sensitivity import Trial, add_noise_estimates, divergence_of
from graph_quant.capture.call import Arguments
from graph_quant.config import LARGEST_ROTATION, SMALLEST_ROTATION, TABLE, Config, Scheme
from graph_quant.formats.base import ceil_div, row_chunks
from graph_quant.graph.origins import tensors_by_source
from graph_quant.ops.recurrent import GATE_COUNTS
from graph_quant.quant.raw_features import leave_raw_features_in_float
from graph_quant.quant.rotation import rotation_for, smoothing
from graph_quant.quant.table import TOO_SENSITIVE, Entry, LayerWeight, WeightTable

# The most calls to estimate noise on. Each takes a backward pass.
_CALLS_FOR_CONVOLUTIONS, _CALLS_FOR_WIDENING = 2, 4
# A convolution stays in float if its noise is this many times the median one's, and this share of
# them all. Among fewer, none can be said to stand out.
_TIMES_THE_MEDIAN, _LEAST_SHARE, _LEAST_CONVOLUTIONS = 8, 0.04, 8
# The share of the time saved by int8 that those layers may give back.
_TIME_BUDGET = 0.02
# Quantizing an input, or scaling an output, takes as long as int8 saves on this many products.
_PRODUCTS_TO_A_VALUE = 16
# A row's largest value over its rms. In a table of normal values it stays under 6.
_OUTLIER = 8
# A lookup multiplies nothing, so its codes need not be pair-safe.
_ROTATED_TABLE = Scheme("uint8", "token", rotation=LARGEST_ROTATION)
_ROWS_TO_COMPENSATE = 128
_RECURRENT_KINDS = (*GATE_COUNTS, "rnn")

Weight = TypeVar("Weight", bound=LayerWeight)
# Measures a model on synthetic input, as `measure_probe` does.
_Probe = Callable[[FloatModel, Arguments | None], tuple[Measured, str]]


def _noise_of(
    model: FloatModel, measured: Measured, entries: list[Entry], most_calls: int
) -> dict[Entry, float]:
    trials = {entry: [Trial(entry.scheme, entry.rotation, entry.values)] for entry in entries}
    step = ceil_div(len(measured.calls), most_calls)
    for index, (part, call) in enumerate(measured.calls[::step]):
        # A model that cannot be differentiated keeps the precision that it has.
        with contextlib.suppress(RuntimeError), model.copy(keeps_hooks=False) as duplicate:
            called = duplicate.get_submodule(part).requires_grad_(False)
            objective = divergence_of(Padding.of(called, *call), seed=index)
            watched = model.sources(duplicate).items()
            add_noise_estimates(called, call, watched, trials, objective)
    return {entry: trial.noise for entry, (trial,) in trials.items()}


def _saving(entry: Entry, rows: int) -> float:
    """Estimates the time that int8 saves on a layer."""
    form = entry.owner.form
    values = form.in_features + form.out_features / max(form.taps, 1)
    return rows * max(form.size - _PRODUCTS_TO_A_VALUE * values, 0)


def _sensitive_convolutions(model: FloatModel, measured: Measured) -> list[Entry]:
    """Returns the convolutions that cause much error, cost little in float and have no override."""
    convolutions = [entry for entry in measured.inputs if entry.owner.is_convolution]
    if len(convolutions) < _LEAST_CONVOLUTIONS:
        return []
    noise = _noise_of(model, measured, convolutions, _CALLS_FOR_CONVOLUTIONS)
    least = max(
        _TIMES_THE_MEDIAN * statistics.median(noise.values()), _LEAST_SHARE * sum(noise.values())
    )
    savings = {entry: _saving(entry, seen.all_rows) for entry, seen in measured.inputs.items()}
    budget = _TIME_BUDGET * sum(savings.values())
    chosen = []
    for entry in sorted(convolutions, key=lambda entry: -noise[entry] / (savings[entry] + 1)):
        if noise[entry] > least and savings[entry] <= budget and not entry.owner.is_overridden:
            budget -= savings[entry]
            chosen.append(entry)
    return chosen


def _units(groups: list[list[Entry]]) -> list[list[Entry]]:
    """Splits groups into what is widened together.

    A gate and what it multiplies run as one product only if they are stored alike.
    """
    units = []
    for group in groups:
        is_gate = len(group) == 2 and group[0].owner.form.shape == group[1].owner.form.shape
        units += [group] if is_gate else [[entry] for entry in group]
    return units


def _size_of(unit: list[Entry]) -> int:
    return sum(entry.owner.form.size for entry in unit)


def _widen(model: FloatModel, measured: Measured, groups: list[list[Entry]]) -> None:
    """Moves 4-bit weights to 8 bits, those first that remove the most noise for their size."""
    budgets: dict[Config, float] = defaultdict(float)
    units: list[tuple[Config, list[Entry]]] = []
    for unit in _units(groups):
        config = unit[0].owner.choice
        if isinstance(config, Config) and not any(x.owner.is_overridden for x in unit):
            budgets[config] += config.int8_share * _size_of(unit)
            units.append((config, unit))

    units = [(config, unit) for config, unit in units if _size_of(unit) <= budgets[config]]
    if not units:
        return
    entries = [entry for _, unit in units for entry in unit]
    noise = _noise_of(model, measured, entries, _CALLS_FOR_WIDENING)
    units.sort(key=lambda pair: -sum(noise[entry] for entry in pair[1]) / _size_of(pair[1]))
    for config, unit in units:
        if _size_of(unit) <= budgets[config]:
            budgets[config] -= _size_of(unit)
            for entry in unit:
                entry.scheme = dataclasses.replace(
                    entry.scheme, weights="int8", weight_group_size=None
                )


def _has_outlier(rows: Tensor) -> bool:
    rms = torch.linalg.vector_norm(rows, dim=1) / math.sqrt(rows.shape[1])
    return bool((rows.abs().amax(1) > _OUTLIER * rms).any())


def _rotate_if_it_has_outliers(entry: Entry) -> None:
    """Rotates an embedding table that has a row with an outlier.

    One scale for such a row leaves few codes for its other values. The rows of special tokens and
    of token types are often like that, and they are in every input.
    """
    table = entry.owner.matrix()
    scheme = _ROTATED_TABLE.fitted(table.shape[1])
    if scheme.rotation >= SMALLEST_ROTATION and any(map(_has_outlier, row_chunks(table))):
        entry.scheme, entry.rotation = scheme, rotation_for(table, scheme)
        entry.check()


def _wants_probe(entry: Entry) -> bool:
    """Whether the probe is to measure an entry. `rotate=False` leaves inputs as they are."""
    owner = entry.owner
    config = owner.choice
    if not isinstance(config, Config) or owner.kind in _RECURRENT_KINDS:
        return False
    # So few channels hide no outlier, and scaling them would cost as much as their product.
    if owner.form.in_features < SMALLEST_ROTATION and not owner.is_convolution:
        return False
    return config.probe and config.scheme_for(owner.layer).rotation > 0


def _usable(measured: Measured, entry: Entry) -> InputStatistics | None:
    seen = measured.inputs.get(entry)
    return seen if seen and not seen.flaw else None


def _groups(sizes: dict[Entry, Tensor]) -> list[list[Entry]]:
    """Groups the readers of one activation, which need one rotation to share its codes."""
    groups: dict[Hashable, list[Entry]] = defaultdict(list)
    for entry, rms in sizes.items():
        groups[tuple(rms.tolist()), entry.smoothed_scheme.rotation].append(entry)
    return list(groups.values())


def _smooth(group: list[Entry], input_rms: Tensor) -> None:
    matrices = [entry.owner.matrix() for entry in group]
    scaling = smoothing(input_rms, matrices, min(entry.scheme.bits for entry in group))
    if scaling is None:
        return
    for entry in group:
        entry.scheme = entry.smoothed_scheme
        entry.rotation = rotation_for(matrices[0], entry.scheme, scaling)


def _compensate_convolution(entry: Entry, seen: list[InputStatistics]) -> None:
    """Rounds a convolution with error compensation.

    Neighbouring pixels and the channels of a narrow layer move together, so much of one weight's
    rounding error can be made up for by the next.
    """
    moments = [x.moments / x.moments.trace() for x in seen if x.moments is not None]
    is_plain_int8 = entry.scheme.weights == "int8" and entry.scheme.weight_group is None
    if not (moments and is_plain_int8) or sum(x.rows for x in seen) < _ROWS_TO_COMPENSATE:
        return
    rotation = entry.rotation
    if rotation is None:
        rotation = rotation_for(entry.owner.matrix(), entry.scheme)
    feedback = bounded_feedback(torch.stack(moments).mean(0), rotation)
    if feedback is not None:
        entry.values = entry.owner.rounded(entry.scheme, rotation, feedback)
        entry.rotation = rotation


def _smooth_all(probe: Measured, data: Measured) -> list[list[Entry]]:
    """Smooths every measured entry, and returns them in groups that share an input.

    The probe counts beside the data, which may lack a kind of input that it has.
    """
    seen = {}
    for entry in dict.fromkeys([*data.inputs, *probe.inputs]):
        sources = [data, probe] if _wants_probe(entry) else [data]
        if usable := [x for source in sources if (x := _usable(source, entry))]:
            seen[entry] = usable
    sizes = {entry: pooled_rms(usable) for entry, usable in seen.items()}
    groups = _groups(sizes)
    for group in groups:
        _smooth(group, sizes[group[0]])
    for entry, usable in seen.items():
        _compensate_convolution(entry, usable)
    return groups


def _four_bit_groups(groups: list[list[Entry]], data: Measured) -> list[list[Entry]]:
    kept = ([x for x in group if x.scheme.bits == 4 and _usable(data, x)] for group in groups)
    return [group for group in kept if group]


def _round_four_bits(model: FloatModel, data: Measured, groups: list[list[Entry]]) -> list[str]:
    """Rounds the 4-bit weights with error compensation. Returns notes on those that got none."""
    groups = _four_bit_groups(groups, data)
    if not groups:
        return []
    _widen(model, data, groups)
    groups = _four_bit_groups(groups, data)
    turns = inputs_in_turn(model, [call for _, call in data.calls], groups)
    notes = []
    for group, inputs in tqdm(turns, "rounding", len(groups), unit="layer"):
        feedback = inputs.feedback() if inputs.rows >= _ROWS_TO_COMPENSATE else None
        for entry in group:
            entry.values = entry.owner.rounded(entry.scheme, entry.rotation, feedback)
            if feedback is None:
                why = f"the data gives it only {inputs.rows} rows of input"
                notes.append(f"{entry.owner.label}: no error compensation, as {why}")
    return notes


def _notes_on_the_data(entries: list[Entry], probe: Measured, data: Measured) -> Iterator[str]:
    for entry in entries:
        if flaw := data.inputs.get(entry, InputStatistics()).flaw:
            is_probed = _wants_probe(entry) and _usable(probe, entry)
            outcome = "only the probe counts" if is_probed else "plain rounding"
            yield f"{entry.owner.label}: {outcome}, as {flaw}"


@dataclasses.dataclass
class Fitter:
    """The step that refines a weight table. It leaves the model as it was."""

    data: list[Arguments] | None = None
    # Gives the probe its shapes.
    example: Arguments | None = None
    probe: _Probe = measure_probe

    @torch.no_grad()
    def fit(self, model: nn.Module, table: WeightTable[Weight]) -> list[str]:
        """Refines a table that has been checked. Returns notes on where the inputs fell short."""
        leave_raw_features_in_float(tensors_by_source(model), table)
        for entry in table.entries:
            if entry.scheme == TABLE and _wants_probe(entry):
                _rotate_if_it_has_outliers(entry)
        entries = [entry for entry in table.entries if entry.is_product and entry.values is None]
        if not self.data:
            entries = [entry for entry in entries if _wants_probe(entry)]
        if not entries:
            return []

        def fit_on_copies(isolation: Isolation) -> list[str]:
            with contextlib.closing(FloatModel(model, entries, isolation)) as source:
                return self._fit(source, table)

        with restoring_outside_state(model):
            return isolated(model, fit_on_copies)

    def _fit(self, model: FloatModel, table: WeightTable[Weight]) -> list[str]:
        data = measure_data(model, self.data) if self.data else Measured()
        probe, why = Measured(), ""
        if any(map(_wants_probe, model.entries)):
            probe, why = self.probe(model, self.example or next(iter(self.data or ()), None))
        groups = _smooth_all(probe, data)
        notes = _round_four_bits(model, data, groups)
        for entry in _sensitive_convolutions(model, probe if probe.inputs else data):
            table.leave_in_float(entry, TOO_SENSITIVE)

        if not self.data:
            missed = [entry.owner.label for entry in model.entries if entry not in probe.inputs]
            if not missed:
                return []
            layers = f"{len(missed)} layer(s), such as {missed[0] or 'the model'}"
            return [f"{layers}: plain rounding without the probe, as {why}"]
        notes += _notes_on_the_data(model.entries, probe, data)
        if notes:
            logging.getLogger("graph_quant").warning(
                "The data falls short for %d layer(s), such as %s. "
                "graph_quant.summary(q) lists them.",
                len(notes),
                notes[0],
            )
        return notes
