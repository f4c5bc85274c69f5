"""Fits the weights that `quantize_dynamic` is about to store."""

from typing import Any

from torch import nn

from graph_quant.accuracy.fitting.fit import Fit, Target, fit
from graph_quant.capture.call import Arguments
from graph_quant.eager.plan import Job


def fit_jobs(model: nn.Module, jobs: list[Job], calls: list[Arguments]) -> Fit:
    """By each weight's key and scheme."""
    targets: dict[Any, Target] = {}
    for job in jobs:
        if job.scheme and job.scheme.activations != "none" and job.record.kind != "embedding":
            transposed = job.kind.weights_are_transposed
            for name, key in job.keys.items():
                weight = getattr(job.layer, name).detach()
                label = job.record.name if name == "weight" else f"{job.record.name}.{name}"
                target = Target(label, job.matrix(weight), job.scheme, transposed)
                targets.setdefault((key, job.scheme), target)
    return fit(model, targets, calls)
