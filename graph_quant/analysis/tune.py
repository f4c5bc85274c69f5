"""Searches for the cheapest Config that reaches a signal-to-noise ratio."""

import dataclasses
import glob
import heapq
import math
from collections.abc import Iterable
from typing import Any

import torch
from tqdm.auto import tqdm

from graph_quant import passes
from graph_quant._support.errors import GraphQuantError
from graph_quant.analysis.metrics import Error, add_output_errors, named_tensors
from graph_quant.analysis.padding import Padding
from graph_quant.analysis.sensitivity import Level, add_noise_estimates
from graph_quant.analysis.watching import copied
from graph_quant.capture import capture
from graph_quant.capture.call import each_batch
from graph_quant.config import Config, Scheme, config_or_default
from graph_quant.eager.selection import with_opt_outs
from graph_quant.graph.module import with_own_state
from graph_quant.passes._linears import plan_linears
from graph_quant.passes.pipeline import convert, prepare
from graph_quant.record import summary

# Rough times for one weight, relative to the default scheme.
_FLOAT_COST = 4.0
_BLOCK_COSTS = {128: 1.0, 64: 1.07, 32: 1.2, 16: 1.5}
_GROUPED_WEIGHTS_COST = 1.15
_FOUR_BIT_COST = 0.5
# A float table costs only size.
_FLOAT_TABLE_COST = 0.3
_MOST_TRIMS = 8

# Each layer's place on its ladder.
Plan = dict[str, int]


def _cost(scheme: Scheme) -> float:
    cost = _BLOCK_COSTS[scheme.block_size] * (_GROUPED_WEIGHTS_COST if scheme.weight_group else 1)
    return cost * (_FOUR_BIT_COST if scheme.bits == 4 else 1)


def _linear_ladder(base: Scheme, weights: int) -> list[Level]:
    """Smaller activation groups, then finer weight scales, then float."""
    wide = (
        base
        if base.bits == 8
        else dataclasses.replace(base, weights="int8", weight_group_size=None)
    )
    start = base.group_size if base.activations == "group" else 128
    groups = [
        dataclasses.replace(wide, activations="group", group_size=min(n, start))
        for n in (128, 64, 32)
    ]
    finest = dataclasses.replace(groups[-1], weight_group_size=min(32, wide.weight_group or 32))
    schemes = dict.fromkeys([base, *groups, finest])
    # The small rise keeps equal costs in order.
    levels = [Level(one, weights * (_cost(one) + 1e-3 * i)) for i, one in enumerate(schemes)]
    return [*levels, Level(None, weights * _FLOAT_COST)]


def _upgrades(ladders: dict[str, list[Level]]) -> list[tuple[str, int]]:
    """Every step up to all-float, those that remove the most noise for their cost first."""

    def best_step(name: str, rung: int) -> tuple[float, str, int]:
        now = ladders[name][rung]
        return min(
            ((level.noise - now.noise) / max(level.cost - now.cost, 1e-9), name, higher)
            for higher, level in enumerate(ladders[name])
            if higher > rung
        )

    steps, heap = [], sorted(best_step(name, 0) for name in ladders)
    while heap:
        _, name, rung = heapq.heappop(heap)
        steps.append((name, rung))
        if rung + 1 < len(ladders[name]):
            heapq.heappush(heap, best_step(name, rung))
    return steps


class _Search:
    def __init__(self, model: Any, calls: list[Any], base: Config, progress: Any) -> None:
        self.calls, self.base, self.progress = calls, base, progress
        self.graph = prepare(capture(model, *calls[0]), base)
        graph = with_own_state(self.graph)
        with torch.no_grad():
            self.expected = [named_tensors(graph(*copied(a), **copied(k))) for a, k in calls]
        self.ladders: dict[str, list[Level]] = {}

    def config(self, plan: Plan) -> Config:
        skip, overrides = list(self.base.skip), dict(self.base.overrides)
        for name, rung in plan.items():
            first, scheme = self.ladders[name][0].scheme, self.ladders[name][rung].scheme
            if scheme is None:
                skip.append(glob.escape(name))
            elif rung:
                changes = {k: v for k, v in vars(scheme).items() if v != vars(first)[k]}
                # Last, so that it wins.
                overrides[glob.escape(name)] = {**overrides.pop(glob.escape(name), {}), **changes}
        return dataclasses.replace(self.base, skip=skip, overrides=overrides)

    def quantized(self, plan: Plan) -> Any:
        config = self.config(plan)
        return convert(passes.insert_choose_qparams(with_own_state(self.graph), config), config)

    def measure(self, q: Any) -> float:
        """The ratio of the worst float output."""
        errors: dict[str, Error] = {}
        with torch.no_grad():
            for (args, kwargs), expected in zip(self.calls, self.expected, strict=True):
                found = q(*copied(args), **copied(kwargs))
                add_output_errors(errors, expected, found, Padding.of(self.graph, args, kwargs))
        floats = [name for name, y in self.expected[0].items() if y.is_floating_point()]
        worst = min((errors[name].sqnr_db for name in floats or errors), default=math.inf)
        self.progress.set_postfix_str(f"tried {worst:.1f} dB", refresh=False)
        self.progress.update()
        return worst

    def build_ladders(self, q: Any) -> None:
        schemes = {plan.site.name: plan.scheme for plan in plan_linears(self.graph, self.base)}
        for layer in summary(q).quantized:
            if layer.name in schemes:
                self.ladders[layer.name] = _linear_ladder(schemes[layer.name], layer.parameters)
            else:
                cost = _FLOAT_TABLE_COST if layer.kind == "embedding" else _FLOAT_COST
                self.ladders[layer.name] = [
                    Level(Scheme(), 0),
                    Level(None, layer.parameters * cost),
                ]
        for args, kwargs in self.calls:
            add_noise_estimates(with_own_state(self.graph), args, kwargs, self.ladders)
            self.progress.update()
        for ladder in self.ladders.values():
            for level in ladder:
                level.stored = None

    def noise(self, plan: Plan) -> float:
        return sum(ladder[plan.get(name, 0)].noise for name, ladder in self.ladders.items())

    def trim(self, plan: Plan, reached: float, target: float) -> Plan:
        """Takes back, dearest first, the steps that the estimates say are not needed."""
        trials = 0
        for name in sorted(plan, key=lambda name: -self.ladders[name][plan[name]].cost):
            for rung in range(plan[name]):
                trial = {**plan, name: rung}
                allowed = self.noise(plan) * 10 ** (min(reached - target, 100) / 10)
                if trials == _MOST_TRIMS or self.noise(trial) > allowed:
                    continue
                trials += 1
                if (measured := self.measure(self.quantized(trial))) >= target:
                    plan, reached = trial, measured
                    break
        return plan


def _has_int8_products(q: Any) -> bool:
    return any(layer.kind != "embedding" for layer in summary(q).quantized)


def tune(
    model: Any, batches: Iterable[Any], *, min_sqnr_db: float, config: Config | None = None
) -> Config:
    """Returns `config` with precision raised on the layers that matter, so that every float
    output reaches `min_sqnr_db` on `batches`. Raises if only a model all in float would."""
    base = with_opt_outs(config_or_default(config), model)
    if not isinstance(min_sqnr_db, int | float) or not math.isfinite(min_sqnr_db):
        raise GraphQuantError(f"min_sqnr_db must be a finite number, not {min_sqnr_db!r}")
    calls = list(each_batch(batches))
    with tqdm(desc="tuning", unit="step") as progress:
        search = _Search(model, calls, base, progress)
        q = search.quantized({})
        if not summary(q).quantized:
            raise GraphQuantError(
                "there is nothing to tune: with this config, no layer is quantized"
            )
        best = search.measure(q)
        if best >= min_sqnr_db:
            return base
        search.build_ladders(q)
        had_products = _has_int8_products(q)
        steps = _upgrades(search.ladders)
        # Taking `low` steps is too few. Taking all leaves nothing quantized.
        low, high, reached = 0, len(steps), math.inf
        while high - low > 1:
            middle = (low + high) // 2
            q = search.quantized(dict(steps[:middle]))
            measured = search.measure(q)
            if measured >= min_sqnr_db:
                high, reached = middle, measured
            else:
                low, best = middle, max(best, measured)
        plan = search.trim(dict(steps[:high]), reached, min_sqnr_db) if high < len(steps) else None
        if plan is None or _has_int8_products(search.quantized(plan)) != had_products:
            raise GraphQuantError(
                f"{min_sqnr_db:g} dB cannot be reached with any layer quantized; the best found "
                f"is {best:.1f} dB. Ask for less, or keep the float model."
            )
        return search.config(plan)
