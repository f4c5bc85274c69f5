"""Searches for the cheapest Config that reaches a signal-to-noise ratio."""

import dataclasses
import functools
import glob
import heapq
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from graph_quant._support.errors import GraphQuantError
from graph_quant.accuracy.metrics import (
    Error,
    OutputPairs,
    Padding,
    add_output_errors,
    check_something_was_compared,
    paired,
)
from graph_quant.accuracy.sensitivity import Trial, add_noise_estimates, relative_projection
from graph_quant.accuracy.subjects import subject_for
from graph_quant.capture.call import Arguments, each_batch, named_tensors
from graph_quant.config import TABLE, Config, Scheme, config_or_default
from graph_quant.eager.selection import with_opt_outs
from graph_quant.quant.table import LayerWeight
from graph_quant.record import summary

# Two standard errors of the difference between these samples and as many others.
_STANDARD_ERRORS = 2 * math.sqrt(2)
# Fewer samples say too little about their spread.
_LEAST_SAMPLES = 4
# Rough times for one weight, relative to the default scheme.
_FLOAT_COST = 4.0
_BLOCK_COSTS = {128: 1.1, 64: 1.18, 32: 1.3, 16: 1.65}
_GROUPED_WEIGHTS_COST = 1.15
_FOUR_BIT_COST = 0.5
# A float table costs only size.
_FLOAT_TABLE_COST = 0.3
_MOST_TRIMS = 8

# Each layer's index in its ladder: its list of levels, from the cheapest up to float.
_Rungs = dict[str, int]


def _is_held_out(batch: int, y: Tensor) -> Tensor:
    """Whether each sample, which is an item of the first axis, is held out of the ranking."""
    return (torch.arange(len(y) if y.dim() > 1 else 1) + batch) % 2 == 1


def _ranking_part(batch: int, name: str, y: Tensor, padding: Padding) -> Tensor:
    """Returns the values of an output that may rank the layers."""
    real = padding.mask_for(name, y)
    ranks = ~_is_held_out(batch, y)
    if real is not None:
        return y[real & ranks[:, None]]
    return (y if y.dim() > 1 else y[None])[ranks]


class _HeldOut:
    def __init__(self) -> None:
        self._samples: dict[str, list[Error]] = {}

    def add(self, batch: int, outputs: OutputPairs, padding: Padding) -> None:
        for name, (wanted, given) in outputs.items():
            real = padding.mask_for(name, wanted)
            for index in _is_held_out(batch, wanted).nonzero().flatten().tolist():
                pair = [y[index] if y.dim() > 1 else y for y in (wanted, given)]
                error = Error()
                error.add(*(y if real is None else y[real[index]] for y in pair))
                self._samples.setdefault(name, []).append(error)

    def bounds(self, names: list[str]) -> Iterator[float]:
        """Yields, for each output, the dB that other samples of the same kind will likely reach."""
        for samples in filter(None, map(self._samples.get, names)):
            signal, noise = sum(x.signal for x in samples), sum(x.noise for x in samples)
            if signal and len(samples) >= _LEAST_SAMPLES:
                spread = sum((x.noise - x.signal * noise / signal) ** 2 for x in samples)
                noise += _STANDARD_ERRORS * math.sqrt(spread * len(samples) / (len(samples) - 1))
            yield Error(signal, noise).sqnr_db


@dataclass
class _Level:
    """One way to run a layer. Without a trial it stays in float."""

    trial: Trial | None
    cost: float
    # The override that gives the trial's scheme.
    changes: dict[str, object] = field(default_factory=dict)

    @property
    def noise(self) -> float:
        return self.trial.noise if self.trial else 0.0


def _cost(scheme: Scheme) -> float:
    if scheme.bits == 4:
        return _FOUR_BIT_COST
    groups = _BLOCK_COSTS[scheme.block_size] if scheme.activation_group > 0 else 1
    return groups * (_GROUPED_WEIGHTS_COST if scheme.weight_group else 1)


def _product_ladder(base: Config, weight: LayerWeight, size: int) -> list[_Level]:
    """Returns a product's levels: 8 bits, smaller activation groups, finer weight scales, float."""
    first = base.scheme_for(weight.layer, is_head=weight.is_head)
    eight_bits: dict[str, object] = {}
    if first.bits == 4:
        eight_bits = {"weights": "int8", "weight_group_size": None}
    start = first.group_size if first.activations in ("auto", "group") else 128
    groups = [
        eight_bits | {"activations": "group", "group_size": min(n, start)} for n in (128, 64, 32)
    ]
    finest = groups[-1] | {"weight_group_size": min(32, first.weight_group or 32)}
    levels: dict[Scheme, _Level] = {}
    for changes in ({}, eight_bits, *groups, finest):
        config = dataclasses.replace(base, overrides={**base.overrides, "**": changes})
        scheme = weight.asked_scheme(config).fitted(weight.form.in_features)
        # The ladder keeps the smoothing that the probe has chosen.
        rotation = weight.entry.rotation if weight.entry else None
        if rotation is not None:
            scheme = dataclasses.replace(scheme, rotation=rotation.shape[1])
        # The small rise keeps equal costs in order.
        cost = size * (_cost(scheme) + 1e-3 * len(levels))
        levels.setdefault(scheme, _Level(Trial(scheme, rotation), cost, changes))
    return [*levels.values(), _Level(None, size * _FLOAT_COST)]


def _upgrades(ladders: dict[str, list[_Level]]) -> list[tuple[str, int]]:
    """Returns every step up to all-float, those first that remove the most noise for their cost."""

    def best_step(name: str, rung: int) -> tuple[float, str, int]:
        now = ladders[name][rung]
        return min(
            ((level.noise - now.noise) / max(level.cost - now.cost, 1e-9), name, higher)
            for higher, level in enumerate(ladders[name])
            if higher > rung
        )

    steps = []
    heap = sorted(best_step(name, 0) for name in ladders)
    while heap:
        _, name, rung = heapq.heappop(heap)
        steps.append((name, rung))
        if rung + 1 < len(ladders[name]):
            heapq.heappush(heap, best_step(name, rung))
    return steps


class _Score(NamedTuple):
    """What one config has given."""

    # Of the worst float output: on all samples, or as the held-out ones bound it.
    sqnr_db: float
    description: str
    quantizes_products: bool


class _Search:
    def __init__(
        self, model: nn.Module, calls: list[Arguments], base: Config, progress: "tqdm[NoReturn]"
    ) -> None:
        self.calls, self.base, self.progress = calls, base, progress
        self.subject = subject_for(model, calls[0], base)
        source = self.subject.fresh()
        with torch.no_grad():
            self.expected = [named_tensors(call.run(source)) for call in calls]
        self.paddings = [Padding.of(source, *call) for call in calls]
        self.ladders: dict[str, list[_Level]] = {}
        self._scores: dict[tuple[tuple[str, int], ...], _Score] = {}

    def config(self, rungs: _Rungs) -> Config:
        skip, overrides = list(self.base.skip), dict(self.base.overrides)
        for name, rung in rungs.items():
            level = self.ladders[name][rung]
            pattern = glob.escape(name)
            if level.trial is None:
                skip.append(pattern)
            elif rung:
                # Last, so that it wins.
                overrides[pattern] = {**overrides.pop(pattern, {}), **level.changes}
        return dataclasses.replace(self.base, skip=skip, overrides=overrides)

    def score(self, rungs: _Rungs) -> _Score:
        """Quantizes and measures a config, unless the search has tried it before."""
        key = tuple((name, rung) for name, rung in rungs.items() if rung)
        if key not in self._scores:
            q, _ = self.subject.quantized(self.config(rungs))
            self._scores[key] = self._measure(q)
        return self._scores[key]

    @torch.no_grad()
    def _measure(self, q: nn.Module) -> _Score:
        errors: dict[str, Error] = {}
        held_out = _HeldOut()
        for index, call in enumerate(self.calls):
            outputs = paired(self.expected[index], call.run(q))
            add_output_errors(errors, outputs, self.paddings[index])
            held_out.add(index, outputs, self.paddings[index])
        check_something_was_compared(errors)
        floats = [name for name, error in errors.items() if error.is_float]
        ratios = [errors[name].sqnr_db for name in floats or errors]
        worst = min([*ratios, *held_out.bounds(floats)], default=math.inf)
        kls = [f", KL {errors[name].kl:.2g}" for name in floats if errors[name].kl is not None]
        description = f"{worst:.1f} dB{''.join(kls[:1])}"
        self.progress.set_postfix_str(f"tried {description}", refresh=False)
        self.progress.update()
        quantizes_products = any(layer.kind != "embedding" for layer in summary(q).quantized)
        return _Score(worst, description, quantizes_products)

    def start(self, target: float) -> _Score:
        """Scores the base config, and builds the ladders if it misses the target."""
        q, weights = self.subject.quantized(self.base)
        if not summary(q).quantized:
            raise GraphQuantError(
                "there is nothing to tune: with this config, no layer is quantized"
            )
        self._scores[()] = score = self._measure(q)
        if score.sqnr_db < target:
            self._build_ladders(q, weights)
        return score

    def _ranking_sums(self, index: int, outputs: dict[str, Tensor]) -> list[Tensor]:
        generator = torch.Generator().manual_seed(index)
        parts = (_ranking_part(index, name, y, self.paddings[index]) for name, y in outputs.items())
        return [relative_projection(y, generator) for y in parts if y.requires_grad and y.numel()]

    def _build_ladders(self, q: nn.Module, weights: Sequence[LayerWeight]) -> None:
        products = {x.layer: x for x in weights if x.kind in ("linear", "convolution")}
        entries = {x.layer: x.entry for x in weights if x.is_lookup}
        for layer in summary(q).quantized:
            name, size = layer.name, layer.parameters
            if name in products:
                self.ladders[name] = _product_ladder(self.base, products[name], size)
            else:
                cost = _FLOAT_TABLE_COST if layer.kind == "embedding" else _FLOAT_COST
                entry = entries.get(name)
                trial = (
                    Trial(entry.scheme, entry.rotation, is_table=True) if entry else Trial(TABLE)
                )
                self.ladders[name] = [_Level(trial, 0), _Level(None, size * cost)]
        trials = {
            name: [level.trial for level in ladder if level.trial]
            for name, ladder in self.ladders.items()
        }
        in_float = self.subject.weights()
        watched = [(x.layer, x.tensor()) for x in in_float if x.is_lookup or x.layer in products]
        for index, call in enumerate(self.calls):
            objective = functools.partial(self._ranking_sums, index)
            add_noise_estimates(self.subject.fresh(), call, watched, trials, objective)
            self.progress.update()
        for trial in (trial for of_layer in trials.values() for trial in of_layer):
            trial.stored = None

    def noise(self, rungs: _Rungs) -> float:
        return sum(ladder[rungs.get(name, 0)].noise for name, ladder in self.ladders.items())

    def trim(self, rungs: _Rungs, target: float) -> _Rungs:
        """Takes back, dearest first, the steps that the estimates say are not needed."""
        tries = 0
        for name in sorted(rungs, key=lambda name: -self.ladders[name][rungs[name]].cost):
            spare_db = min(self.score(rungs).sqnr_db - target, 100)
            allowed = self.noise(rungs) * 10 ** (spare_db / 10)
            for rung in range(rungs[name]):
                lower = {**rungs, name: rung}
                if tries == _MOST_TRIMS or self.noise(lower) > allowed:
                    continue
                tries += 1
                if self.score(lower).sqnr_db >= target:
                    rungs = lower
                    break
        return rungs


def tune(
    model: nn.Module, batches: Iterable[object], *, min_sqnr_db: float, config: Config | None = None
) -> Config:
    """Returns `config` with precision raised on the layers that matter.

    Every float output then reaches `min_sqnr_db` on `batches`, and on their held-out half with a
    margin for its spread. Raises if only a model all in float would.
    """
    base = with_opt_outs(config_or_default(config), model)
    if not isinstance(min_sqnr_db, int | float) or not math.isfinite(min_sqnr_db):
        raise GraphQuantError(f"min_sqnr_db must be a finite number, not {min_sqnr_db!r}")
    calls = list(each_batch(batches))
    with tqdm(desc="tuning", unit="step") as progress:
        search = _Search(model, calls, base, progress)
        first = search.start(min_sqnr_db)
        if first.sqnr_db >= min_sqnr_db:
            return base
        steps = _upgrades(search.ladders)
        best = first.sqnr_db
        # Taking `low` steps is too few. Taking all leaves nothing quantized.
        low, high = 0, len(steps)
        while high - low > 1:
            middle = (low + high) // 2
            measured = search.score(dict(steps[:middle])).sqnr_db
            if measured >= min_sqnr_db:
                high = middle
            else:
                low = middle
                best = max(best, measured)
        rungs = search.trim(dict(steps[:high]), min_sqnr_db) if high < len(steps) else None
        if rungs is None or search.score(rungs).quantizes_products != first.quantizes_products:
            raise GraphQuantError(
                f"{min_sqnr_db:g} dB cannot be reached with any layer quantized; the best found "
                f"is {best:.1f} dB. Ask for less, or keep the float model."
            )
        description = search.score(rungs).description
        logging.getLogger("graph_quant").info("The tuned config gives %s.", description)
        return search.config(rungs)
