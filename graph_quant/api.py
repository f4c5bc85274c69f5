"""The entry points: `quantize`, `calibrate`, `quantize_dynamic` and `compile`."""

import copy
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Literal

import torch
from torch import fx, nn
from tqdm.auto import tqdm

from graph_quant._support.compat import torch_trees
from graph_quant._support.copying import Model, copy_model
from graph_quant._support.errors import GraphQuantError
from graph_quant.accuracy.fitting.fit import Fitter
from graph_quant.accuracy.fitting.synthetic import own_text
from graph_quant.capture import Captured, capture_call
from graph_quant.capture.call import Arguments, each_batch, split_batch
from graph_quant.capture.result_check import FLOOR_DB, check_floor_argument, check_result
from graph_quant.capture.scripted.entry import quantize_script
from graph_quant.config import Config, config_or_default
from graph_quant.eager import torch_ao
from graph_quant.eager.convert import quantize_layers, refuse_other_schemes
from graph_quant.eager.selection import Spec, with_opt_outs
from graph_quant.engine.compiled import compile_in_place
from graph_quant.files.archives import load_float_script
from graph_quant.graph.module import CapturedModule, copy_graph, with_own_state
from graph_quant.graph.weights import record_decisions
from graph_quant.passes.insert_choose_qparams import insert_choose_qparams
from graph_quant.passes.insert_observers import fold_observers, insert_observers
from graph_quant.passes.pipeline import (
    finish,
    keep_raw_features_in_float,
    prepare,
    weight_table,
    with_skipped_padding,
)
from graph_quant.quant.observers import MinMaxObserver
from graph_quant.quantized_graph.float_graph import keep_float_graph
from graph_quant.quantized_graph.module import finished
from graph_quant.record import attach_summary, own_summary, summary

_QINT8 = getattr(torch, "qint8", torch.int8)
# Batches of real inputs, or "self" for text that a language model writes.
Data = Iterable[object] | Literal["self"] | None


def _data_calls(model: object, data: Data) -> list[Arguments] | None:
    if data is None:
        return None
    if not isinstance(data, str):
        return list(each_batch(data))
    if data != "self":
        raise GraphQuantError(f'data takes batches of inputs, or "self", not {data[:40]!r}')
    return own_text(model)


def quantize(
    model: nn.Module | torch.export.ExportedProgram | str | os.PathLike[str],
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    config: Config | None = None,
    data: Data = None,
    floor_db: float | None = FLOOR_DB,
    trust_code: bool = False,
) -> nn.Module:
    """Returns a quantized graph of `model` in eval mode, and leaves `model` unchanged.

    `args` and `kwargs` are one example call; an ExportedProgram brings its own. The result takes
    the same arguments at other sizes, and refuses those that the capture does not cover.
    `data` is batches of real inputs, or "self" for a language model, and makes the weights more
    accurate. An output under `floor_db` against float on the example is an error; None turns that
    check off.

    A ScriptModule, or the path of one, stays a ScriptModule where a graph would lose part of it.
    A file is screened as in `load`, unless `trust_code` is set.
    """
    config = config_or_default(config)
    check_floor_argument(floor_db)
    calls = _data_calls(model, data)
    if isinstance(model, str | os.PathLike):
        if not os.path.exists(model):
            raise GraphQuantError(
                f"cannot read {model}: no such file. A model is a torch.nn.Module or TorchScript"
            )
        model = load_float_script(model, trust_code=trust_code)
    if isinstance(model, nn.Module):
        refuse_other_schemes(model, config)
    if args is None and kwargs is None and isinstance(model, torch.export.ExportedProgram):
        args, kwargs = model.example_inputs or ((), {})
    positional, keywords = split_batch(() if args is None else args)
    call = Arguments(positional, {**keywords, **(kwargs or {})})
    as_graph = functools.partial(
        _quantized_graph, call=call, config=config, calls=calls, floor_db=floor_db
    )
    if isinstance(model, torch.jit.ScriptModule):
        example = call if any(call) else None
        return quantize_script(
            model, example, config, as_graph, has_data=bool(calls), floor_db=floor_db
        )
    return as_graph(model)


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A graph with `choose_qparams` nodes and fitted weights, and what converting it needs."""

    module: fx.GraphModule
    float_graph: CapturedModule
    config: Config
    captured: Captured

    @classmethod
    def of(
        cls, captured: Captured, call: Arguments, config: Config, calls: list[Arguments] | None
    ) -> "Prepared":
        module = prepare(captured.module, config)
        float_graph = copy_graph(module)
        table = weight_table(module, config)
        record = own_summary(module)
        record.notes += Fitter(calls, call).fit(captured.model, table)
        record_decisions(table)
        attach_summary(module, record)
        return cls(insert_choose_qparams(module, config), float_graph, config, captured)

    def converted(self, floor_db: float | None) -> fx.GraphModule:
        check_result(finished(finish(self.module, self.config)), self.captured, floor_db)
        # Padding is skipped only after the check, since the float model does not give zeros there.
        keep_float_graph(with_skipped_padding(self.module, self.config), self.float_graph)
        return self.module


def _quantized_graph(
    model: nn.Module | torch.export.ExportedProgram,
    call: Arguments,
    config: Config,
    calls: list[Arguments] | None,
    floor_db: float | None,
) -> fx.GraphModule:
    captured = capture_call(model, *call)
    return Prepared.of(captured, call, with_opt_outs(config, model), calls).converted(floor_db)


def calibrate(
    model: nn.Module | torch.export.ExportedProgram,
    batches: Iterable[object],
    *,
    observer: Callable[[], nn.Module] | nn.Module = MinMaxObserver,
    config: Config | None = None,
    floor_db: float | None = FLOOR_DB,
) -> fx.GraphModule:
    """Returns a quantized graph whose activations have fixed qparams, observed on `batches`.

    `observer` is a class, a function that makes one, or one to copy. The rest is as in `quantize`.
    """
    config = config_or_default(config)
    check_floor_argument(floor_db)
    if not callable(observer):
        raise GraphQuantError(f"observer must be an observer or its class, not {observer!r}")
    if isinstance(model, nn.Module) and summary(model).quantized:
        raise GraphQuantError("this model is quantized already; calibrate the float model")
    make = (lambda: copy.deepcopy(observer)) if isinstance(observer, nn.Module) else observer
    calls = iter(each_batch(batches))
    first = next(calls)
    captured = capture_call(model, *first)
    # The observers see the activation itself, so it cannot be rotated.
    config = dataclasses.replace(with_opt_outs(config, model), rotate=False)
    module = prepare(captured.module, config)
    float_graph = copy_graph(module)
    keep_raw_features_in_float(module, config)
    insert_choose_qparams(module, config)
    # The copy shares the observers, and the batches move only its own state on.
    observed = with_own_state(insert_observers(module, make))
    total = len(batches) if isinstance(batches, Sized) else None
    with torch.no_grad():
        for batch in tqdm(itertools.chain([first], calls), "calibrating", total, unit="batch"):
            args, kwargs = torch_trees.tree_clone(tuple(batch))
            observed(*args, **kwargs)
    return Prepared(fold_observers(module), float_graph, config, captured).converted(floor_db)


def quantize_dynamic(
    model: Model,
    qconfig_spec: Spec = None,
    dtype: torch.dtype = _QINT8,
    mapping: Mapping[type, type] | None = None,
    inplace: bool = False,
    *,
    data: Data = None,
) -> Model:
    """Quantizes a model's layers, as `torch.ao.quantization.quantize_dynamic` does.

    `qconfig_spec` is a set or dict of layer types and module names, or a `Config`.
    `data` is as in `quantize`. docs/migrating.md has the differences from torch.ao.
    """
    if isinstance(model, torch.jit.ScriptModule):
        raise GraphQuantError("this model is scripted; graph_quant.quantize takes such a one")
    if not isinstance(model, nn.Module):
        raise GraphQuantError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if mapping:
        raise GraphQuantError("mapping is not supported: layers keep their classes; leave it out")
    fitter = Fitter(_data_calls(model, data))
    if not torch_ao.has_its_layers(model):
        return quantize_layers(model, qconfig_spec, dtype, fitter.fit, inplace=inplace)
    model = model if inplace else copy_model(model, share_parameters=False)
    with torch_ao.as_float_layers(model) as their_state:
        quantize_layers(model, qconfig_spec, dtype, fitter.fit, inplace=True)
    # Those layers get their own codes back.
    model.load_state_dict(their_state, strict=False)
    return model


def compile(model: Model, config: Config | None = None) -> Model:
    """Makes a result of `quantize_dynamic` run fused, and returns the same object.

    `config` gives `attention`, `reuse_prompts` and `skip_padding`, by default the model's own.
    """
    if not isinstance(model, nn.Module) or not summary(model).quantized:
        raise GraphQuantError(
            "compile takes a model that quantize_dynamic has quantized; call that first"
        )
    if isinstance(model, fx.GraphModule | torch.jit.ScriptModule) and summary(model).example:
        raise GraphQuantError(
            "this model comes from quantize, and is fused already; call it as it is"
        )
    if config is None:
        recorded = (own_summary(part).config for part in model.modules())
        config = Config(**next(filter(None, recorded), {}))
    compile_in_place(model, config_or_default(config))
    return model
