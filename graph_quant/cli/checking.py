"""Measures the reloaded result against float, and says what to try if it is too far."""

import contextlib
import functools
import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import graph_quant as gq
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.timing import median_seconds
from graph_quant.accuracy.compare import output_row, run_both
from graph_quant.accuracy.metrics import (
    Error,
    Padding,
    add_output_errors,
    check_something_was_compared,
)
from graph_quant.accuracy.report import LayerRow, OutputRow
from graph_quant.capture import runnable_copy
from graph_quant.capture.call import Arguments, Call
from graph_quant.capture.signature import describe_input
from graph_quant.cli.hugging_face import Embed, Embeddings
from graph_quant.cli.model_inputs import Inputs
from graph_quant.cli.sources import Source
from graph_quant.cli.tasks import Both, TaskFigure, embedder_figures, logit_figures
from graph_quant.config import Config
from graph_quant.record import InputRecord

_NAMED_LAYERS = 3
# A compiled model fuses at its first call, and writes a journal at a later one.
_WARMING_CALLS = 4


@dataclass
class Check:
    """The figures of a reloaded result."""

    # Every output, on the samples.
    outputs: list[OutputRow]
    # The float outputs where there are any, on the samples and at the other shape.
    judged: list[OutputRow]
    samples: int
    # The samples, and last the call at another shape.
    calls: list[Arguments]
    task: list[TaskFigure]
    seconds: dict[str, float]

    @property
    def has_other_shape(self) -> bool:
        return any(_shapes(call) != _shapes(self.calls[0]) for call in self.calls)


def _shapes(call: Arguments) -> list[torch.Size]:
    return [x.shape for x in call.tensors()]


def _run(model: nn.Module, call: Arguments) -> object:
    with torch.no_grad():
        return call.run(model)


def _resized(call: Arguments, axis: int, old: int, new: int) -> Arguments:
    """Repeats or cuts each tensor that has the old size on that axis."""

    def resize(x: Tensor) -> Tensor:
        is_alike = x.shape[axis : axis + 1] == (old,)
        return torch.cat([x, x], axis).narrow(axis, 0, new).contiguous() if is_alike else x

    return call.changed(resize)


def _takes(model: nn.Module, call: Arguments) -> bool:
    with contextlib.suppress(Exception):
        duplicate = runnable_copy(model, *call)
        # Making any other copy has run the call already.
        if isinstance(duplicate, torch.jit.ScriptModule):
            _run(duplicate, call)
        return True
    return False


def probed_inputs(model: nn.Module, example: Arguments) -> list[InputRecord]:
    """Describes the inputs of a module that keeps its code.

    A size is dynamic if the model takes half or twice it.
    """

    @functools.cache
    def is_dynamic(axis: int, size: int) -> bool:
        others = filter(None, (size // 2, size * 2))
        return any(_takes(model, _resized(example, axis, size, other)) for other in others)

    def sizes(x: Tensor) -> list[int]:
        return [-1 if is_dynamic(axis, size) else size for axis, size in enumerate(x.shape)]

    call = Call(model, *example)
    named = zip(call.names, call.tensors, strict=True)
    return [describe_input(name, x.dtype, sizes(x)) for name, x in named]


def _calls_at_another_shape(model: nn.Module, q: nn.Module, inputs: Inputs) -> list[Arguments]:
    """Returns a padded batch, or the first sample with a size doubled that both models allow."""
    if inputs.padded:
        return inputs.padded
    first = inputs.calls[0]
    doubled = (_resized(first, axis, size, 2 * size) for axis, size in enumerate(_shapes(first)[0]))
    taken = (call for call in doubled if _takes(model, call) and _takes(q, call))
    return list(itertools.islice(taken, 1))


def _errors(
    source: nn.Module, saved: nn.Module, calls: list[Arguments]
) -> tuple[dict[str, Error], list[Both]]:
    """Returns each output's error, and each call's logits if a sample has one row of them."""
    errors: dict[str, Error] = {}
    logits = []
    for call in calls:
        outputs = run_both(source, saved, call)
        add_output_errors(errors, outputs, Padding.of(source, *call))
        if "logits" in outputs and outputs["logits"][0].dim() == 2:
            logits.append(outputs["logits"])
    check_something_was_compared(errors)
    return errors, logits


def _embedding_errors(embeddings: Embeddings) -> dict[str, Error]:
    errors = {name: Error() for name in embeddings}
    for name, vectors in embeddings.items():
        for expected, found in zip(*vectors, strict=True):
            errors[name].add(expected, found)
    return errors


def _judged(errors: dict[str, Error], at_other_shape: dict[str, Error]) -> list[OutputRow]:
    floats = [name for name, error in errors.items() if error.is_float]
    if floats and not any(errors[name].signal for name in floats):
        raise GraphQuantError(
            "nothing was written, since the float model gives only zeros on the samples, which "
            "checks nothing; give other --data"
        )
    names = floats or list(errors)
    return [output_row(name, errors[name]) for name in names] + [
        output_row(f"{name}, in a call of another shape,", error)
        for name, error in at_other_shape.items()
        if name in names
    ]


def _timed(source: nn.Module, saved: nn.Module, example: Arguments) -> dict[str, float]:
    """Returns the seconds that each model takes once it is warm. They take turns."""
    for _ in range(_WARMING_CALLS):
        _run(saved, example)
    contenders = {"float": source, "saved": saved}
    return median_seconds({k: functools.partial(_run, m, example) for k, m in contenders.items()})


def check(
    source: Source, q: nn.Module, saved: nn.Module, inputs: Inputs, embed: Embed | None
) -> Check:
    """Measures `saved`, the reloaded `q`. The errors and the task's figures share one run."""
    samples = inputs.samples
    other_calls = _calls_at_another_shape(source.model, q, inputs)
    try:
        in_float = runnable_copy(source.model, *inputs.calls[0])
        embeddings = embed([sample.texts[0] for sample in samples]) if embed and samples else {}
        errors, logits = _errors(in_float, saved, inputs.calls)
        errors = _embedding_errors(embeddings) | errors
        # It repeats samples, so it is judged but has no say in their figures.
        at_other_shape, _ = _errors(in_float, saved, other_calls)
    except Exception as error:
        why = str(error).strip().splitlines()[-1].removeprefix("builtins.RuntimeError: ")
        raise GraphQuantError(
            f"nothing was written, since a sample fails in the check: {why[:400]}"
        ) from error
    judged = _judged(errors, at_other_shape)
    task = []
    if embed and samples:
        task = embedder_figures(embeddings, samples, embed)
    elif source.pretrained and samples and logits:
        task = logit_figures(logits, samples, source.pretrained)
    return Check(
        outputs=[output_row(name, error) for name, error in errors.items()],
        judged=judged,
        samples=len(inputs.calls),
        calls=[*inputs.calls, *other_calls],
        task=task,
        seconds=_timed(
            in_float, gq.compile(saved) if source.keeps_class else saved, inputs.calls[0]
        ),
    )


def advice(layers: list[LayerRow], config: Config, floor: float, *, is_fitted: bool) -> str:
    """Says what to try after a result has missed a limit. `layers` has the worst first."""
    measured = [x for x in layers if x.scheme and x.own_sqnr_db not in (None, math.inf)]
    worst = measured[:_NAMED_LAYERS]
    steps = []
    if config.has_four_bits:
        steps.append("--weights int8")
    if config.activations == "tensor" or not config.rotate:
        steps.append("the default --activations and --rotate")
    if not config.probe:
        steps.append("--probe")
    steps.append(f"--min-sqnr {floor:g}, which raises the precision where it matters")
    if not is_fitted:
        steps.append("--data with --fit")
    if worst:
        steps.append(f"--skip '{worst[0].name}'")
    what_to_try = f"Try {'; or '.join(steps)}. The flag in brackets moves the limit."
    named = ", ".join(f"{x.name} ({x.own_sqnr_db:.1f} dB)" for x in worst)
    return f"The worst layers: {named}. {what_to_try}" if worst else what_to_try
