"""`prepare_fx` and `convert_fx`, which take the arguments of torch.ao's FX mode."""

import dataclasses
import glob
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.quiet import quietly
from graph_quant.api import Prepared
from graph_quant.capture import capture_call
from graph_quant.capture.call import Arguments, split_batch
from graph_quant.capture.result_check import FLOOR_DB
from graph_quant.config import HALF, Config
from graph_quant.eager.convert import refuse_other_schemes
from graph_quant.eager.selection import (
    TABLE_DTYPES,
    TABLE_LAYERS,
    choice_for_qconfig,
    with_opt_outs,
)
from graph_quant.graph.module import copy_graph
from graph_quant.graph.origins import layer_name

# In the `meta` of a prepared graph.
_PREPARED = "graph_quant.prepared"
_DYNAMIC_LAYERS = (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_BY_CALL_ORDER = "module_name_object_type_order"


class _QConfigs(NamedTuple):
    """The parts of a QConfigMapping, or of its form as a dict."""

    default: Any
    by_type: dict[object, Any]
    by_regex: dict[str, Any]
    by_name: dict[str, Any]

    @classmethod
    def read(cls, mapping: Any) -> "_QConfigs":
        given = mapping.to_dict() if hasattr(mapping, "to_dict") else mapping
        if not isinstance(given, Mapping):
            raise GraphQuantError(
                "qconfig_mapping must be a QConfigMapping, its dict or a graph_quant.Config, "
                f"not {type(mapping).__name__}"
            )
        keys = ("object_type", "module_name_regex", "module_name")
        for key in given:
            if key not in ("", *keys) and (key != _BY_CALL_ORDER or given[key]):
                raise GraphQuantError(
                    f"qconfig_mapping has {key!r}, which is not supported; use {', '.join(keys)}"
                )
        return cls(given.get(""), *(dict(given.get(key, ())) for key in keys))

    def qconfig_of(self, name: str, kind: object) -> Any:
        """Finds a module's qconfig: by its name or a parent's, then by regex, then by type."""
        parent = name
        while parent:
            if parent in self.by_name:
                return self.by_name[parent]
            parent = parent.rpartition(".")[0]
        matching = (x for pattern, x in self.by_regex.items() if re.match(pattern, name))
        return next(matching, self.by_type.get(kind, self.default))


def _is_quantized(name: str, module: nn.Module, qconfigs: _QConfigs) -> bool:
    """Whether torch.ao's dynamic quantization would take the module's own weights."""
    kind = parametrize.type_before_parametrizations(module)
    # FX traces through any other class, and meets the function that it calls.
    is_leaf = kind.__module__.startswith("torch.nn")
    qconfig = qconfigs.qconfig_of(name, kind if is_leaf else functional.linear)
    if isinstance(qconfig, Config):
        raise GraphQuantError(
            f"{name} has a graph_quant.Config; pass that as the whole qconfig_mapping"
        )
    choice = choice_for_qconfig(name, qconfig)
    if choice is None:
        return False
    if choice == HALF:
        raise GraphQuantError(
            f"the qconfig of {name!r} is float16, which only quantize_dynamic has"
        )
    with quietly():
        is_for_tables = str(qconfig.weight().dtype) in TABLE_DTYPES
    if isinstance(module, TABLE_LAYERS):
        return is_for_tables
    is_convolution = any(weight.dim() > 2 for weight in module.parameters(recurse=False))
    return (
        not is_for_tables
        and not is_convolution
        and (isinstance(module, _DYNAMIC_LAYERS) or not is_leaf)
    )


def _config_for(model: nn.Module, qconfig_mapping: object) -> Config:
    qconfigs = _QConfigs.read(qconfig_mapping)
    modules = dict(model.named_modules(remove_duplicate=False))
    if unknown := [name for name in qconfigs.by_name if name not in modules]:
        raise GraphQuantError(
            f"qconfig_mapping names {unknown[0]!r}, but the model has no such module"
        )
    skipped = []
    for name, weight in model.named_parameters(remove_duplicate=False):
        owner = (
            name.partition(".parametrizations.")[0]
            if ".parametrizations." in name
            else name.rpartition(".")[0]
        )
        if weight.dim() > 1 and not _is_quantized(owner, modules[owner], qconfigs):
            skipped.append(glob.escape(layer_name(name)))
    return Config(skip=list(dict.fromkeys(skipped)))


def _refuse_settings(**settings: Any) -> None:
    for name, setting in settings.items():
        parts = setting.to_dict() if hasattr(setting, "to_dict") else setting
        if any(parts.values()) if isinstance(parts, Mapping) else parts:
            raise GraphQuantError(f"{name} is not supported; leave it out")


def prepare_fx(
    model: nn.Module,
    qconfig_mapping: object,
    example_inputs: object,
    prepare_custom_config: object = None,
    _equalization_config: object = None,
    backend_config: object = None,
) -> fx.GraphModule:
    """Returns a runnable graph of `model` with `choose_qparams` nodes, for `convert_fx`.

    `qconfig_mapping` has torch.ao's dynamic qconfigs, or is a `Config`. The model is not changed.
    """
    _refuse_settings(
        prepare_custom_config=prepare_custom_config,
        _equalization_config=_equalization_config,
        backend_config=backend_config,
    )
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise GraphQuantError(
            "prepare_fx takes a torch.nn.Module that is not scripted; use graph_quant.quantize"
        )
    config = (
        qconfig_mapping
        if isinstance(qconfig_mapping, Config)
        else _config_for(model, qconfig_mapping)
    )
    refuse_other_schemes(model, config)
    call = Arguments(*split_batch(example_inputs))
    prepared = Prepared.of(capture_call(model, *call), call, with_opt_outs(config, model), None)
    module = copy_graph(prepared.module)
    module.meta[_PREPARED] = prepared
    return module


def convert_fx(
    graph_module: fx.GraphModule,
    convert_custom_config: object = None,
    _remove_qconfig: bool = True,
    qconfig_mapping: object = None,
    backend_config: object = None,
    keep_original_weights: bool = False,
) -> fx.GraphModule:
    """Returns the quantized form of a graph from `prepare_fx`, which is not changed."""
    _refuse_settings(
        convert_custom_config=convert_custom_config,
        qconfig_mapping=qconfig_mapping,
        backend_config=backend_config,
        keep_original_weights=keep_original_weights,
    )
    prepared: Prepared | None = getattr(graph_module, "meta", {}).get(_PREPARED)
    if prepared is None:
        raise GraphQuantError(
            "convert_fx takes a result of graph_quant.prepare_fx; call that first"
        )
    module = copy_graph(graph_module)
    del module.meta[_PREPARED]
    float_graph = copy_graph(prepared.float_graph)
    return dataclasses.replace(prepared, module=module, float_graph=float_graph).converted(FLOOR_DB)
