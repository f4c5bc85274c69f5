"""The reading of torch.ao's `qconfig_spec` and `dtype`: which layers to quantize, and how."""

import dataclasses
import glob
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.quiet import quietly
from graph_quant.config import HALF, Config
from graph_quant.eager.kinds import KINDS, replacement_for
from graph_quant.quant.table import Choice

TABLE_DTYPES = ("torch.quint8", "torch.quint4x2")
TABLE_LAYERS = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)
_LIKE_A_LINEAR = ("linear", "attention", "experts")
# A layer's type, or its name.
Selector = type[nn.Module] | str
# In a mapping, each value is a QConfig of torch.ao, a dtype, a Config or None.
Spec = Config | Collection[Selector] | Mapping[Selector, object] | None


def _choice_for_dtype(dtype: torch.dtype) -> Choice:
    # By name: the qint8 dtype is on its way out of torch.
    if str(dtype) in ("torch.qint8", "torch.int8", *TABLE_DTYPES):
        return Config()
    if dtype is torch.float16:
        return HALF
    raise GraphQuantError(
        f"dtype={dtype} is not supported; use torch.qint8, torch.int8 or torch.float16"
    )


def choice_for_qconfig(key: Selector, qconfig: Any) -> Choice:
    if qconfig is None or isinstance(qconfig, Config):
        return qconfig
    if isinstance(qconfig, torch.dtype):
        return _choice_for_dtype(qconfig)
    if not (callable(getattr(qconfig, "weight", None)) and hasattr(qconfig, "activation")):
        raise GraphQuantError(
            f"qconfig_spec[{key!r}] must be a dynamic QConfig, a graph_quant.Config or None, "
            f"not {qconfig!r}"
        )
    with quietly():
        weight, activation = qconfig.weight(), qconfig.activation()
    is_placeholder = type(activation).__name__ == "PlaceholderObserver"
    is_dynamic = is_placeholder or getattr(activation, "is_dynamic", False)
    if hasattr(activation, "calculate_qparams") and not is_dynamic:
        raise GraphQuantError(
            f"qconfig_spec[{key!r}] is a static QConfig; for that, use graph_quant.calibrate"
        )
    return _choice_for_dtype(weight.dtype)


def _read_spec(model: nn.Module, spec: Spec, dtype: torch.dtype) -> dict[Selector, Choice]:
    default = _choice_for_dtype(dtype)
    if spec is None and str(dtype) in TABLE_DTYPES:
        return dict.fromkeys(TABLE_LAYERS, default)
    if spec is None or isinstance(spec, Config):
        if spec is not None and default == HALF:
            raise GraphQuantError("dtype=torch.float16 cannot be combined with a Config")
        kinds: list[Selector] = [nn.Linear, nn.RNNBase, nn.RNNCellBase]
        if spec is not None:
            kinds += _CONVOLUTIONS
            kinds += TABLE_LAYERS if spec.embeddings else ()
        return dict.fromkeys(kinds, spec or default)
    if isinstance(spec, str) or not isinstance(spec, Collection):
        raise GraphQuantError(
            f"qconfig_spec must be a set or dict of layer types and module names, not {spec!r}"
        )
    names = {name for name, _ in model.named_modules(remove_duplicate=False)}
    for key in spec:
        if isinstance(key, str) and key not in names:
            raise GraphQuantError(f"qconfig_spec names {key!r}, but the model has no such module")
        if not isinstance(key, str) and not (isinstance(key, type) and issubclass(key, nn.Module)):
            raise GraphQuantError(f"qconfig_spec holds {key!r}, not a layer type or a module name")
    if isinstance(spec, Mapping):
        return {key: choice_for_qconfig(key, qconfig) for key, qconfig in spec.items()}
    return dict.fromkeys(spec, default)


def _opts_out(module: nn.Module) -> bool:
    """Whether the module has `qconfig = None`, which in torch.ao keeps it in float."""
    return getattr(module, "qconfig", True) is None


def with_opt_outs(config: Config, model: object) -> Config:
    """Returns a config that also skips each layer that has `qconfig = None`."""
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    globs = [
        glob.escape(name) or "*"
        for name, module in modules
        if _opts_out(module) and any(weight.dim() > 1 for weight in module.parameters())
    ]
    return dataclasses.replace(config, skip=[*config.skip, *globs])


def select(model: nn.Module, spec: Spec, dtype: torch.dtype) -> list[tuple[str, nn.Module, Choice]]:
    """Lists each module once, with its choice. A name beats a type, and both beat the parent's."""
    choices = _read_spec(model, spec, dtype)
    opted_out: tuple[str, ...] = ()
    by_path: dict[str, Choice] = {}
    found: dict[nn.Module, tuple[str, nn.Module, Choice]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        replacement = replacement_for(module)
        keys: list[Selector] = [name, *type(module).__mro__]
        if replacement is not None and KINDS[replacement] in _LIKE_A_LINEAR:
            keys.append(nn.Linear)
        inherited = by_path.get(name.rpartition(".")[0])
        by_path[name] = next((choices[key] for key in keys if key in choices), inherited)
        if _opts_out(module):
            by_path[name] = None
            opted_out += (f"{name}." if name else "",)
        elif name.startswith(opted_out) and name not in choices:
            by_path[name] = None
        if module not in found or name in choices:
            found[module] = (name, module, by_path[name])
    return list(found.values())
