"""The float model that `compare` and `tune` work on: its graph, or the model itself."""

import abc
import contextlib
from collections.abc import Sequence

from torch import nn

from graph_quant._support.copying import copy_model
from graph_quant._support.errors import GraphQuantError
from graph_quant.accuracy.fitting.fit import Fitter
from graph_quant.accuracy.fitting.measuring import CachedProbe
from graph_quant.capture import capture_call, runnable_copy
from graph_quant.capture.call import Arguments
from graph_quant.config import Config
from graph_quant.eager.convert import fill, record_layers
from graph_quant.eager.kinds import fix_weights
from graph_quant.eager.plan import plan
from graph_quant.graph.module import with_own_state
from graph_quant.graph.weights import record_decisions
from graph_quant.passes.insert_choose_qparams import insert_choose_qparams
from graph_quant.passes.pipeline import convert, prepare, weight_table
from graph_quant.quant.table import LayerWeight

_NOTHING = Config(skip=["*"])


class Subject(abc.ABC):
    model: nn.Module

    @abc.abstractmethod
    def fresh(self) -> nn.Module:
        """Returns a copy over the same weights, with a state of its own."""

    @abc.abstractmethod
    def weights(self) -> Sequence[LayerWeight]: ...

    @abc.abstractmethod
    def quantized(self, config: Config) -> tuple[nn.Module, Sequence[LayerWeight]]:
        """Returns a quantized copy, and its weights with the entries that fitting gave them."""


class GraphSubject(Subject):
    """The captured graph, which has more products than the model has layers, as in `einsum`."""

    def __init__(self, model: nn.Module, call: Arguments, base: Config) -> None:
        captured = capture_call(model, *call)
        self.model = self._graph = prepare(captured.module, base)
        self._source = captured.model
        self._fitter = Fitter(example=call, probe=CachedProbe())

    def fresh(self) -> nn.Module:
        return with_own_state(self._graph)

    def weights(self) -> Sequence[LayerWeight]:
        return weight_table(self._graph, _NOTHING).weights

    def quantized(self, config: Config) -> tuple[nn.Module, Sequence[LayerWeight]]:
        graph = with_own_state(self._graph)
        table = weight_table(graph, config)
        self._fitter.fit(self._source, table)
        record_decisions(table)
        return convert(insert_choose_qparams(graph, config), config), table.weights


class EagerSubject(Subject):
    def __init__(self, model: nn.Module) -> None:
        """Takes over a `runnable_copy`."""
        self.model = model.requires_grad_(False)
        self._fitter = Fitter(probe=CachedProbe())
        for layer in list(model.modules()):
            fix_weights(layer)

    def fresh(self) -> nn.Module:
        return copy_model(self.model)

    def weights(self) -> Sequence[LayerWeight]:
        return plan(self.model, _NOTHING).table.weights

    def quantized(self, config: Config) -> tuple[nn.Module, Sequence[LayerWeight]]:
        q = self.fresh()
        planned = plan(q, config)
        planned.table.check()
        self._fitter.fit(q, planned.table)
        fill(planned)
        record_layers(q, planned)
        return q, planned.table.weights


def subject_for(model: nn.Module, call: Arguments, base: Config) -> Subject:
    with contextlib.suppress(GraphQuantError):
        return GraphSubject(model, call, base)
    return EagerSubject(runnable_copy(model, *call))
