"""Quantizes a float model's layers in the graphs that Dynamo takes from it."""

import dataclasses
import weakref
from typing import Any

from torch import Tensor

from graph_quant._support.tensors import identity, storage_of
from graph_quant.config import Config
from graph_quant.engine.parts import Part
from graph_quant.graph.constants import origins
from graph_quant.graph.origins import Origin
from graph_quant.passes import insert_choose_qparams, rewrite_linear, rewrite_recurrent
from graph_quant.passes._linears import plan_linears
from graph_quant.passes.pipeline import prepare
from graph_quant.quant.weight import QuantizedWeight

# So that a model's graphs, such as those for a prompt and for one token, hold each weight once.
_shared: "weakref.WeakValueDictionary[Any, QuantizedWeight]" = weakref.WeakValueDictionary()


class Quantizer:
    """Embeddings stay in float, which costs no time: the model holds their tables anyway."""

    def __init__(self, config: Config, names: dict[str, str], versions: dict[Any, int]) -> None:
        self._config, self._names, self._versions = config, names, versions
        # With each float weight, whose address must not come to mean another.
        self._held: list[tuple[Tensor, QuantizedWeight]] = []

    def __call__(self, part: Part) -> None:
        for name, tensor in part.named_buffers(remove_duplicate=False):
            origin = Origin.of(self._names.get(name, name), tensor)
            origins(part)[name] = dataclasses.replace(
                origin, is_parameter=tensor.is_floating_point()
            )
        for plan in plan_linears(prepare(part, self._config), self._config):
            site = plan.site
            version = self._versions.get(storage_of(site.weight))
            if plan.reason_to_stay_float or version is None:
                continue
            key = (identity(site.weight), version, plan.scheme)
            weight = _shared.get(key) or QuantizedWeight.of(
                site.weight, plan.scheme, site.is_transposed, site.rotation(plan.scheme)
            )
            _shared[key] = weight
            self._held.append((site.weight, weight))
            site.load(weight)
        for step in (insert_choose_qparams, rewrite_linear, rewrite_recurrent):
            step(part, self._config)
