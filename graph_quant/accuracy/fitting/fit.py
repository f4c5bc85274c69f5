"""Refines a weight table from what the layers read: on the user's data, and on synthetic input."""

import logging
from collections import defaultdict
from collections.abc import Hashable
from typing import TypeVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from graph_quant._support.copying import Isolation, isolated
from graph_quant.accuracy.fitting.measuring import Measured, measure_data, measure_probe
from graph_quant.accuracy.fitting.outside_state import restoring_outside_state
from graph_quant.accuracy.fitting.precision import sensitive_convolutions, widen
from graph_quant.accuracy.fitting.running import FloatModel
from graph_quant.accuracy.fitting.sequential import inputs_in_turn
from graph_quant.accuracy.fitting.statistics import InputStatistics, pooled_rms
from graph_quant.accuracy.fitting.tables import rotate_if_it_has_outliers
from graph_quant.capture.call import Arguments
from graph_quant.config import SMALLEST_ROTATION, TABLE, Config
from graph_quant.graph.origins import tensors_by_source
from graph_quant.ops.recurrent import GATE_COUNTS
from graph_quant.quant.compensation import bounded_feedback
from graph_quant.quant.raw_features import leave_raw_features_in_float
from graph_quant.quant.rotation import rotation_for
from graph_quant.quant.smoothing import smoothing
from graph_quant.quant.table import TOO_SENSITIVE, Entry, LayerWeight, WeightTable

_ROWS_TO_COMPENSATE = 128
_RECURRENT_KINDS = (*GATE_COUNTS, "rnn")

Weight = TypeVar("Weight", bound=LayerWeight)


def _wants_probe(entry: Entry) -> bool:
    """`rotate=False` asks for inputs that are left as they are."""
    config, owner = entry.owner.choice, entry.owner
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
    """The readers of one activation get one rotation, so that they still share its codes."""
    groups: dict[Hashable, list[Entry]] = defaultdict(list)
    for entry, rms in sizes.items():
        groups[tuple(rms.tolist()), entry.smoothed_scheme.rotation].append(entry)
    return list(groups.values())


def _smooth(group: list[Entry], input_rms: Tensor) -> None:
    matrices = [entry.owner.matrix() for entry in group]
    scaling = smoothing(input_rms, matrices, min(entry.scheme.bits for entry in group))
    for entry in group if scaling is not None else ():
        entry.scheme = entry.smoothed_scheme
        entry.rotation = rotation_for(matrices[0], entry.scheme, scaling)


def _compensate_convolution(entry: Entry, seen: list[InputStatistics]) -> None:
    """Neighbouring pixels and the channels of a narrow layer move together, so much of one
    weight's rounding error can be made up for by the next."""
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


class _Fitting:
    def __init__(self, model: FloatModel, probe: Measured, data: Measured) -> None:
        self.model, self.probe, self.data = model, probe, data
        self.notes: list[str] = []

    def smooth(self) -> list[list[Entry]]:
        """The probe counts beside the data, which may lack a kind of input that it has."""
        seen = {}
        for entry in dict.fromkeys([*self.data.inputs, *self.probe.inputs]):
            sources = [self.data, self.probe] if _wants_probe(entry) else [self.data]
            if usable := [x for source in sources if (x := _usable(source, entry))]:
                seen[entry] = usable
        sizes = {entry: pooled_rms(usable) for entry, usable in seen.items()}
        groups = _groups(sizes)
        for group in groups:
            _smooth(group, sizes[group[0]])
        for entry, usable in seen.items():
            _compensate_convolution(entry, usable)
        return groups

    def _narrow(self, groups: list[list[Entry]]) -> list[list[Entry]]:
        of_each = (
            [x for x in group if x.scheme.bits == 4 and _usable(self.data, x)] for group in groups
        )
        return [group for group in of_each if group]

    def round_narrow_weights(self, groups: list[list[Entry]]) -> None:
        narrow = self._narrow(groups)
        if not narrow:
            return
        widen(self.model, self.data, narrow)
        still_narrow = self._narrow(narrow)
        calls = [call for _, call in self.data.calls]
        turns = inputs_in_turn(self.model, calls, still_narrow)
        for group, inputs in tqdm(turns, "rounding", len(still_narrow), unit="layer"):
            feedback = inputs.feedback() if inputs.rows >= _ROWS_TO_COMPENSATE else None
            for entry in group:
                entry.values = entry.owner.rounded(entry.scheme, entry.rotation, feedback)
                if feedback is None:
                    why = f"the data gives it only {inputs.rows} rows of input"
                    self.notes.append(f"{entry.owner.label}: no error compensation, as {why}")

    def note_what_the_data_misses(self) -> None:
        for entry in self.model.entries:
            if flaw := self.data.inputs.get(entry, InputStatistics()).flaw:
                is_probed = _wants_probe(entry) and _usable(self.probe, entry)
                outcome = "only the probe counts" if is_probed else "plain rounding"
                self.notes.append(f"{entry.owner.label}: {outcome}, as {flaw}")


class Fitter:
    """Leaves the model as it was. `example` gives the probe its shapes."""

    def __init__(
        self, data: list[Arguments] | None = None, example: Arguments | None = None
    ) -> None:
        self._data, self._example = data, example

    @torch.no_grad()
    def fit(self, model: nn.Module, table: WeightTable[Weight]) -> list[str]:
        """The table must have been checked. Returns notes on where the inputs fell short."""
        leave_raw_features_in_float(tensors_by_source(model), table)
        for entry in table.entries:
            if entry.scheme == TABLE and _wants_probe(entry):
                rotate_if_it_has_outliers(entry)
        entries = [entry for entry in table.entries if entry.is_product and entry.values is None]
        if not self._data:
            entries = [entry for entry in entries if _wants_probe(entry)]
        if not entries:
            return []

        def fit_on_copies(isolation: Isolation) -> list[str]:
            with FloatModel(model, entries, isolation) as source:
                return self._fit(source, table)

        with restoring_outside_state(model):
            return isolated(model, fit_on_copies)

    def _fit(self, model: FloatModel, table: WeightTable[Weight]) -> list[str]:
        data = measure_data(model, self._data) if self._data else Measured()
        probe, why = Measured(), ""
        if any(map(_wants_probe, model.entries)):
            probe, why = measure_probe(model, self._example or next(iter(self._data or ()), None))
        fitting = _Fitting(model, probe, data)
        groups = fitting.smooth()
        fitting.round_narrow_weights(groups)
        for entry in sensitive_convolutions(model, probe if probe.inputs else data):
            table.leave_in_float(entry, TOO_SENSITIVE)

        if not self._data:
            missed = [entry.owner.label for entry in model.entries if entry not in probe.inputs]
            if not missed:
                return []
            layers = f"{len(missed)} layer(s), such as {missed[0] or 'the model'}"
            return [f"{layers}: plain rounding without the probe, as {why}"]
        fitting.note_what_the_data_misses()
        if fitting.notes:
            logging.getLogger("graph_quant").warning(
                "The data falls short for %d layer(s), such as %s. "
                "graph_quant.summary(q) lists them.",
                len(fitting.notes),
                fitting.notes[0],
            )
        return fitting.notes
