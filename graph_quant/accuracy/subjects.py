"""The float model that `tune` works on: its graph, or itself where it cannot be captured."""

import contextlib
import functools
from typing import Any

from torch import Tensor, nn
from torch.fx import Node

from graph_quant._support.copying import copy_model
from graph_quant._support.errors import GraphQuantError
from graph_quant.accuracy.sensitivity import Tap
from graph_quant.accuracy.watching import float_site, run_watched
from graph_quant.capture import capture, runnable_copy
from graph_quant.capture.call import Arguments
from graph_quant.config import Config
from graph_quant.eager.convert import check_jobs, fill, record_jobs
from graph_quant.eager.plan import Job, plan
from graph_quant.graph.module import with_own_state
from graph_quant.passes._linears import plan_linears
from graph_quant.passes.insert_choose_qparams import insert_choose_qparams
from graph_quant.passes.pipeline import convert, prepare

# By each product's name: its input's width, whether it is an output head, and for a convolution
# its taps and its weight's shape.
Linears = dict[str, tuple[int, bool, tuple[Any, ...]]]


class GraphSubject:
    def __init__(self, model: Any, call: Arguments, base: Config) -> None:
        self.model = prepare(capture(model, *call), base)

    def fresh(self) -> nn.Module:
        return with_own_state(self.model)

    def quantized(self, config: Config) -> nn.Module:
        return convert(insert_choose_qparams(with_own_state(self.model), config), config)

    def linears(self, config: Config) -> Linears:
        plans = plan_linears(self.model, config)
        return {
            x.site.name: (x.site.weight.shape[1], x.is_head, (x.site.taps, x.site.source_shape))
            for x in plans
        }

    def run_tapped(self, args: Any, kwargs: Any, tap: Tap) -> Any:
        def watch(node: Node, values: Any, result: Any) -> Any:
            if not (site := float_site(node)):
                return result
            if node.args[0] is site.weight_node:
                return tap(site.name, result, site.weight, values[1])
            return tap(site.name, result, site.weight, values[0], *values[2:])

        return run_watched(with_own_state(self.model), args, kwargs, watch)


class EagerSubject:
    def __init__(self, model: Any, call: Arguments, base: Config) -> None:
        self.model, self._base = runnable_copy(model, *call), base
        self.model.requires_grad_(False)

    def fresh(self) -> nn.Module:
        return copy_model(self.model)

    def quantized(self, config: Config) -> nn.Module:
        jobs = plan(q := self.fresh(), config)
        check_jobs(jobs)
        fill(jobs, lambda job, name: job.quantize(getattr(job.layer, name)))
        record_jobs(q, jobs)
        return q

    def linears(self, config: Config) -> Linears:
        jobs = (job for job in plan(self.model, config) if job.record.kind == "linear")
        return {
            job.record.name: (job.matrix(job.layer.weight).shape[1], job.is_head, (0,))
            for job in jobs
        }

    def run_tapped(self, args: Any, kwargs: Any, tap: Tap) -> Any:
        def hook(job: Job, layer: Any, given: Any, result: Any) -> Any:
            fits = len(given) == 1 and isinstance(result, Tensor)
            bias, name = getattr(layer, "bias", None), job.record.name
            return tap(name, result, job.matrix(layer.weight), given[0], bias) if fits else result

        model = self.fresh()
        for job in plan(model, self._base):
            is_table = isinstance(job.layer, nn.Embedding)
            if job.scheme and (job.record.kind == "linear" or is_table):
                job.layer.register_forward_hook(functools.partial(hook, job), prepend=True)
        return model(*args, **kwargs)


def subject_for(model: Any, calls: list[Arguments], base: Config) -> GraphSubject | EagerSubject:
    with contextlib.suppress(GraphQuantError):
        return GraphSubject(model, calls[0], base)
    return EagerSubject(model, calls[0], base)
