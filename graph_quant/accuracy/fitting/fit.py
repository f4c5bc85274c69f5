"""Runs the float model on the data once for smoothing, and at 4 bits once more for rounding."""

import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from graph_quant._support.compat import torch_dynamo, torch_trees
from graph_quant._support.copying import Isolation, copy_model, isolated
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import storage_of
from graph_quant.accuracy.fitting.lockstep import PausedCall
from graph_quant.accuracy.fitting.products import ProductWatcher
from graph_quant.accuracy.fitting.statistics import InputStatistics, tamed
from graph_quant.capture import inference_copy
from graph_quant.capture.call import Arguments
from graph_quant.capture.padding import Padding
from graph_quant.config import Scheme
from graph_quant.ops import ops
from graph_quant.quant.four_bit import Moments
from graph_quant.quant.rotation import rotation_for, smoothing
from graph_quant.quant.weight import QuantizedWeight

_ROWS_TO_COMPENSATE = 128
# At 4 bits the weights carry most of the error, so they take on less of the inputs' spread.
_NARROW_STRENGTH = 0.7
# Each holds a thread and one layer's activations.
_MOST_PAUSED_CALLS = 256


@dataclass
class Target:
    """`weight` is (out_features, in_features), in the model's memory. `scheme` is a Config's."""

    name: str
    weight: Tensor
    scheme: Scheme
    transposed: bool


@dataclass
class Fit:
    """A target that is not among the `weights` takes plain rounding."""

    weights: dict[Any, QuantizedWeight] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def _views_in(
    copy: nn.Module, model: nn.Module, weights: Mapping[Any, Tensor]
) -> dict[Any, Tensor]:
    """The model's weights in the copy. One that the model derives while it runs has none."""
    own = dict(copy.named_parameters()) | dict(copy.named_buffers())
    homes = defaultdict(list)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in own and not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided:
            homes[storage_of(tensor)].append((tensor, own[name].detach()))
    views = {}
    for key, weight in weights.items():
        for tensor, other in homes[storage_of(weight)]:
            offset = int(weight.storage_offset() - tensor.storage_offset())
            is_alike = tensor.stride() == other.stride() and tensor.dtype == weight.dtype
            if is_alike and 0 <= offset <= tensor.numel() - weight.numel():
                start = other.storage_offset() + offset
                views[key] = other.as_strided(weight.shape, weight.stride(), start)
    return views


class _Fitting:
    def __init__(
        self,
        model: nn.Module,
        targets: Mapping[Any, Target],
        calls: list[Arguments],
        isolation: Isolation,
    ) -> None:
        self.model, self.isolation = inference_copy(model, isolation), isolation
        self.targets, self.calls, self.fit = targets, calls, Fit()
        self.weights = _views_in(self.model, model, {k: x.weight for k, x in targets.items()})
        self.rotations: dict[Any, Any] = {}

    def run(self, model: nn.Module, call: Arguments, see: Callable[[Any, Tensor], None]) -> None:
        args, kwargs = torch_trees.tree_clone(tuple(call))
        watcher = ProductWatcher(
            _views_in(model, self.model, self.weights), Padding.of(model, args, kwargs), see
        )
        with contextlib.suppress(TypeError, ValueError):
            # A key-value cache would grow with the model's depth.
            signature = torch_dynamo.signature_of(model)
            if "use_cache" in signature.parameters:
                given = signature.bind_partial(*args).arguments | kwargs
                if "use_cache" not in given and given.get("past_key_values") is None:
                    kwargs["use_cache"] = False
        with torch.no_grad(), watcher:
            model(*args, **kwargs)

    def measure(self) -> dict[Any, InputStatistics]:
        """In the order in which the model reaches them."""
        inputs: dict[Any, InputStatistics] = defaultdict(InputStatistics)

        def see(keys: list[Any], rows: Tensor) -> None:
            rows = tamed(rows)
            for key in keys:
                inputs[key].add(rows)

        model = copy_model(self.model)
        for index, call in enumerate(tqdm(self.calls, "measuring the data", unit="batch")):
            try:
                with self.isolation.watch():
                    self.run(model, call, see)
            except Exception as error:
                raise GraphQuantError(
                    f"the model itself fails on batch {index} of the data: {first_line(error)}"
                ) from error
            for key, seen in inputs.items():
                if not seen.is_finite:
                    raise GraphQuantError(
                        f"batch {index} of the data gives {self.targets[key].name} NaN or an "
                        "infinity; repair that batch or leave it out"
                    )
        return inputs

    def scheme(self, key: Any) -> Scheme:
        return self.targets[key].scheme.fitted(self.weights[key].shape[1], is_smoothed=True)

    def groups(self, inputs: dict[Any, InputStatistics]) -> Iterator[list[Any]]:
        """The readers of one activation get one rotation, so that they still share its codes."""
        groups = defaultdict(list)
        for key in dict.fromkeys([*inputs, *self.targets]):
            if flaw := inputs[key].flaw:
                self.fit.notes.append(f"{self.targets[key].name}: plain rounding, as {flaw}")
            else:
                groups[tuple(inputs[key].rms.tolist()), self.scheme(key).rotation].append(key)
        for keys in groups.values():
            weights = [self.weights[key] for key in keys]
            is_narrow = any(self.scheme(key).bits == 4 for key in keys)
            scaling = smoothing(
                inputs[keys[0]].rms ** (_NARROW_STRENGTH if is_narrow else 1), weights
            )
            rotation = rotation_for(weights[0], self.scheme(keys[0]), scaling)
            self.rotations |= dict.fromkeys(keys, rotation)
            yield keys

    def quantize(self, key: Any, moments: Moments | None = None) -> None:
        weight, transposed = self.weights[key], self.targets[key].transposed
        if moments is not None and moments.rows < _ROWS_TO_COMPENSATE:
            note = f"no error compensation, as the data gives it only {moments.rows} rows of input"
            self.fit.notes.append(f"{self.targets[key].name}: {note}")
            moments = None
        self.fit.weights[key] = QuantizedWeight.of(
            weight, self.scheme(key), transposed, self.rotations[key], moments
        )

    def compensate(self, groups: list[list[Any]], progress: Any) -> None:
        """Holds every call at one group's input, so only that group's moments ever exist."""
        waiting = {key for keys in groups for key in keys}

        def work(call: Arguments, pause: Callable[[Any], None]) -> None:
            def see(keys: list[Any], rows: Tensor) -> None:
                if waiting.intersection(keys):
                    pause((keys, rows))

            self.run(copy_model(self.model), call, see)

        step = -(-len(self.calls) // _MOST_PAUSED_CALLS)
        with contextlib.ExitStack() as stack:
            paused = []
            for call in self.calls[::step]:
                paused.append(PausedCall(functools.partial(work, call)))
                stack.callback(paused[-1].stop)
                paused[-1].resume()
            for keys in groups:
                moments = Moments()
                for one in paused:
                    if one.value and not waiting.intersection(one.value[0]):
                        one.resume()
                    if one.value and set(keys).intersection(one.value[0]):
                        moments.add(ops.rotate(one.value[1], self.rotations[keys[0]]))
                for key in keys:
                    self.quantize(key, moments)
                    progress.update()
                waiting.difference_update(keys)

    def finish(self) -> Fit:
        groups = list(self.groups(self.measure()))
        narrow = [[key for key in keys if self.scheme(key).bits == 4] for keys in groups]
        with tqdm(desc="rounding", total=len(self.rotations), unit="layer") as progress:
            if any(narrow):
                self.compensate(list(filter(None, narrow)), progress)
            for key in [key for key in self.rotations if key not in self.fit.weights]:
                self.quantize(key)
                progress.update()
        return self.fit


@torch.no_grad()
def fit(model: nn.Module, targets: Mapping[Any, Target], calls: list[Arguments]) -> Fit:
    """Leaves the model as it was. The weights must have been checked."""
    found = isolated(model, lambda isolation: _Fitting(model, targets, calls, isolation).finish())
    if found.notes:
        logging.getLogger("graph_quant").warning(
            "The data falls short for %d layer(s), such as %s. graph_quant.summary(q) lists them.",
            len(found.notes),
            found.notes[0],
        )
    return found
