"""Gives more precision to the few layers whose error reaches the outputs most."""

import contextlib
import dataclasses
import statistics
from collections import defaultdict

from graph_quant.accuracy.fitting.measuring import Measured
from graph_quant.accuracy.fitting.running import FloatModel
from graph_quant.accuracy.sensitivity import Trial, add_noise_estimates, divergence_of
from graph_quant.capture.padding import Padding
from graph_quant.config import Config
from graph_quant.ops.layout import ceil_div
from graph_quant.quant.table import Entry

# Each takes a backward pass.
_CALLS_FOR_CONVOLUTIONS, _CALLS_FOR_WIDENING = 2, 4
# A convolution stays in float if its noise is this many times the median one's, and this share of
# them all. Among fewer, none can be said to stand out.
_TIMES_THE_MEDIAN, _LEAST_SHARE, _LEAST_CONVOLUTIONS = 8, 0.04, 8
# The share of the time saved by int8 that those layers may give back.
_TIME_BUDGET = 0.02
# Quantizing an input, or scaling an output, takes as long as int8 saves on this many products.
_PRODUCTS_TO_A_VALUE = 16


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
    """Roughly, the time that int8 saves on it."""
    form = entry.owner.form
    values = form.in_features + form.out_features / max(form.taps, 1)
    return rows * max(form.size - _PRODUCTS_TO_A_VALUE * values, 0)


def sensitive_convolutions(model: FloatModel, measured: Measured) -> list[Entry]:
    """Those that cause much of the error and cost little in float, unless they are overridden."""
    convolutions = [entry for entry in measured.inputs if entry.owner.is_convolution]
    if len(convolutions) < _LEAST_CONVOLUTIONS:
        return []
    noise = _noise_of(model, measured, convolutions, _CALLS_FOR_CONVOLUTIONS)
    least = max(
        _TIMES_THE_MEDIAN * statistics.median(noise.values()), _LEAST_SHARE * sum(noise.values())
    )
    savings = {entry: _saving(entry, seen.all_rows) for entry, seen in measured.inputs.items()}
    budget, chosen = _TIME_BUDGET * sum(savings.values()), []
    for entry in sorted(convolutions, key=lambda entry: -noise[entry] / (savings[entry] + 1)):
        if noise[entry] > least and savings[entry] <= budget and not entry.owner.is_overridden:
            budget -= savings[entry]
            chosen.append(entry)
    return chosen


def _units(groups: list[list[Entry]]) -> list[list[Entry]]:
    """A gate and what it multiplies run as one product only if they are stored alike."""
    units = []
    for group in groups:
        is_gate = len(group) == 2 and group[0].owner.form.shape == group[1].owner.form.shape
        units += [group] if is_gate else [[entry] for entry in group]
    return units


def _size_of(unit: list[Entry]) -> int:
    return sum(entry.owner.form.size for entry in unit)


def widen(model: FloatModel, measured: Measured, groups: list[list[Entry]]) -> None:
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
                changes = {"weights": "int8", "weight_group_size": None}
                entry.scheme = dataclasses.replace(entry.scheme, **changes)  # type: ignore[arg-type]
