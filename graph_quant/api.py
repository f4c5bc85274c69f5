"""Graph-mode quantization: capture, then the passes."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import torch
from torch import fx, nn
from tqdm.auto import tqdm

from graph_quant import passes
from graph_quant._support.errors import GraphQuantError
from graph_quant.capture import capture
from graph_quant.capture.call import each_batch, split_batch
from graph_quant.config import Config, config_or_default
from graph_quant.graph.editing import graphs_of
from graph_quant.passes.pipeline import convert, prepare
from graph_quant.quant.observers import MinMaxObserver
from graph_quant.record import attach_summary, log_surprises, own_summary, summary


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _finish(module: fx.GraphModule, config: Config) -> fx.GraphModule:
    """Converts, then cuts every tie to the source model and to the capture."""
    borrowed = set(map(_storage, module.buffers()))
    convert(module, config)
    for part in graphs_of(module):
        for holder in (part, *part.graph.nodes):
            holder.meta.clear()
        for name, tensor in list(part.named_buffers(recurse=False)):
            if _storage(tensor) in borrowed:
                dense = tensor.layout == torch.strided
                setattr(
                    part,
                    name,
                    tensor.clone(memory_format=torch.contiguous_format if dense else None),
                )
    record = own_summary(module)
    record.config = dataclasses.asdict(config)
    attach_summary(module, record)
    log_surprises(summary(module), config)
    return module


def quantize(
    model: nn.Module | torch.export.ExportedProgram,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    config: Config | None = None,
) -> fx.GraphModule:
    """Returns a quantized graph of `model` in eval mode, and leaves `model` unchanged.

    `args` and `kwargs` are one example call; an ExportedProgram brings its own. The result takes
    the same arguments at other sizes, and refuses those that the capture does not cover.
    """
    config = config_or_default(config)
    if args is None and kwargs is None and isinstance(model, torch.export.ExportedProgram):
        args, kwargs = model.example_inputs or ((), {})
    positional, keywords = split_batch(() if args is None else args)
    module = prepare(capture(model, positional, {**keywords, **(kwargs or {})}), config)
    return _finish(passes.insert_choose_qparams(module, config), config)


def calibrate(
    model: nn.Module | torch.export.ExportedProgram,
    batches: Iterable[Any],
    *,
    observer: Callable[[], nn.Module] | nn.Module = MinMaxObserver,
    config: Config | None = None,
) -> fx.GraphModule:
    """Like `quantize`, but fixes each activation's qparams from what `observer` saw on `batches`.

    `observer` is a class, a function that makes one, or one to copy.
    """
    config = config_or_default(config)
    if not callable(observer):
        raise GraphQuantError(f"observer must be an observer or its class, not {observer!r}")
    make = (lambda: copy.deepcopy(observer)) if isinstance(observer, nn.Module) else observer
    calls = iter(each_batch(batches))
    first = next(calls)
    module = passes.insert_choose_qparams(prepare(capture(model, *first), config), config)
    passes.insert_observers(module, make)
    total = len(batches) if isinstance(batches, Sized) else None
    with torch.no_grad():
        for args, kwargs in tqdm(
            itertools.chain([first], calls), "calibrating", total, unit="batch"
        ):
            module(*args, **kwargs)
    return _finish(passes.fold_observers(module), config)
