"""Measures the reloaded result against float, and says what to try if it is too far."""

import contextlib
import functools
import itertools
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.timing import median_seconds
from graph_quant.accuracy.compare import compare_outputs, output_row
from graph_quant.accuracy.metrics import Error
from graph_quant.accuracy.report import LayerRow, OutputRow
from graph_quant.capture import runnable_copy
from graph_quant.capture.call import Arguments, Call, named_tensors
from graph_quant.capture.signature import describe_input
from graph_quant.cli.hugging_face import Embed
from graph_quant.cli.model_inputs import Inputs
from graph_quant.cli.tasks import TaskFigure
from graph_quant.config import Config
from graph_quant.record import InputRecord

_NAMED_LAYERS = 3
# A compiled model fuses at its first call, and writes a journal at a later one.
_WARMING_CALLS = 4


@dataclass
class Check:
    # On the samples.
    outputs: list[OutputRow] = field(default_factory=list)
    # The float outputs where there are any, on the samples and at the other shape.
    judged: list[OutputRow] = field(default_factory=list)
    samples: int = 0
    # The samples, and last the call at another shape.
    calls: list[Arguments] = field(default_factory=list)
    has_other_shape: bool = False
    task: list[TaskFigure] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)


def _shapes(call: Arguments) -> list[torch.Size]:
    return [x.shape for x in call.tensors()]


def _run(model: nn.Module, call: Arguments) -> object:
    with torch.no_grad():
        return call.run(model)


def _resized(call: Arguments, axis: int, old: int, new: int) -> Arguments:
    """Each tensor that has the old size there is repeated or cut."""

    def resize(x: Tensor) -> Tensor:
        is_alike = x.shape[axis : axis + 1] == (old,)
        return torch.cat([x, x], axis).narrow(axis, 0, new).contiguous() if is_alike else x

    return call.changed(resize)


def _takes(model: nn.Module, call: Arguments) -> bool:
    with contextlib.suppress(Exception):
        _run(runnable_copy(model, *call), call)
        return True
    return False


def probed_inputs(model: nn.Module, example: Arguments) -> list[InputRecord]:
    """For a module that keeps its code. A size is dynamic if the model takes half or twice it."""

    @functools.cache
    def is_dynamic(axis: int, size: int) -> bool:
        others = filter(None, (size // 2, size * 2))
        return any(_takes(model, _resized(example, axis, size, other)) for other in others)

    call = Call(model, *example)
    return [
        describe_input(
            name, x.dtype, [-1 if is_dynamic(*one) else one[1] for one in enumerate(x.shape)]
        )
        for name, x in zip(call.names, call.tensors, strict=True)
    ]


def calls_to_check(model: nn.Module, q: nn.Module, inputs: Inputs) -> list[Arguments]:
    """The samples, and a padded batch or the first sample with a size doubled that both allow."""
    if inputs.padded:
        return [*inputs.calls, *inputs.padded]
    first = inputs.calls[0]
    doubled = (_resized(first, axis, size, 2 * size) for axis, size in enumerate(_shapes(first)[0]))
    taken = (call for call in doubled if _takes(model, call) and _takes(q, call))
    return [*inputs.calls, *itertools.islice(taken, 1)]


def _errors(source: nn.Module, saved: nn.Module, calls: list[Arguments]) -> dict[str, Error]:
    return compare_outputs(source, saved, calls) if calls else {}


def _embedding_errors(embed: Embed, inputs: Inputs) -> dict[str, Error]:
    errors = {}
    for name, vectors in embed([sample.texts[0] for sample in inputs.samples]).items():
        errors[name] = Error()
        for expected, found in zip(*vectors, strict=True):
            errors[name].add(expected, found)
    return errors


def check(
    model: nn.Module, saved: nn.Module, calls: list[Arguments], inputs: Inputs, embed: Embed | None
) -> Check:
    example, count = calls[0], len(inputs.calls)
    try:
        source = runnable_copy(model, *example)
        errors = _embedding_errors(embed, inputs) if embed and inputs.samples else {}
        errors |= _errors(source, saved, calls[:count])
        # It repeats samples, so it is judged but has no say in their figures.
        at_other_shape = _errors(source, saved, calls[count:])
    except Exception as error:
        why = str(error).strip().splitlines()[-1].removeprefix("builtins.RuntimeError: ")
        raise GraphQuantError(
            f"nothing was written, since a sample fails in the check: {why[:400]}"
        ) from error
    integers = {
        k for k, y in named_tensors(_run(source, example)).items() if not y.is_floating_point()
    }
    judged = [name for name in errors if name not in integers]
    if judged and not any(errors[name].signal for name in judged):
        raise GraphQuantError(
            "nothing was written, since the float model gives only zeros on the samples, which "
            "checks nothing; give other --data"
        )
    outputs = [output_row(name, error) for name, error in errors.items()]
    rows = [row for row in outputs if row.name in (judged or errors)] + [
        output_row(f"{name}, in a call of another shape,", error)
        for name, error in at_other_shape.items()
        if name in (judged or errors)
    ]
    has_other_shape = any(_shapes(call) != _shapes(example) for call in calls)
    return Check(outputs, rows, count, calls, has_other_shape)


def timed(model: nn.Module, saved: nn.Module, example: Arguments) -> dict[str, float]:
    """The seconds that each takes once it is warm. They take turns."""
    contenders = {"float": runnable_copy(model, *example), "saved": saved}
    for _ in range(_WARMING_CALLS):
        _run(saved, example)
    return median_seconds({k: functools.partial(_run, m, example) for k, m in contenders.items()})


def advice(layers: list[LayerRow], config: Config, floor: float, is_fitted: bool) -> str:
    """`layers` has the worst first."""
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
