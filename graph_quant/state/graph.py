"""The `state_dict` of a graph: the source model's keys, whatever the passes have done."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from graph_quant._support import compat
from graph_quant._support.placement import Change, guard_placement, without_casts
from graph_quant.graph.constants import origins
from graph_quant.graph.editing import graphs_of
from graph_quant.graph.module import HAS_KEYS, IS_SIDE
from graph_quant.record import summary
from graph_quant.state import places
from graph_quant.state.adoption import load_graph
from graph_quant.state.entries import refusal
from graph_quant.state.uses import all_uses, float_constants


def source_entries(module: GraphModule, with_unlisted: bool = False) -> dict[str, Tensor]:
    turns = places.Turns()
    uses = (all_uses(part, with_unlisted, turns) for part in graphs_of(module))
    return places.write([use for part in uses for use in part])


def _buffer_keys(module: GraphModule) -> dict[str, Tensor]:
    """Torch's own keys for the constants that the source's keys stand for."""
    paths = {part: f"{name}." * bool(name) for name, part in module.named_modules()}
    return {
        paths[part] + name: getattr(part, name)
        for part in graphs_of(module)
        for name in (*origins(part), *float_constants(part))
        if hasattr(part, name)
    }


class _WithSourceKeys(GraphModule):
    """A base class, and not hooks, which FX could not pickle."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        for key in _buffer_keys(self):
            state.pop(prefix + key, None)
        state.update({prefix + key: x for key, x in source_entries(self).items()})
        return state

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *lists: Any
    ) -> None:
        with torch.no_grad():
            loaded = load_graph(self, state, prefix, compat.load_assigns(metadata))
        missing.extend(prefix + key for key in loaded.missing)
        for key in loaded.used:
            del state[prefix + key]
        # Torch copies the new values in. The rest are given themselves, so that it misses none.
        state.update({prefix + key: x for key, x in (_buffer_keys(self) | loaded.buffers).items()})
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *lists)

    def _apply(self, fn: Change, recurse: bool = True) -> Any:
        record = summary(self)
        return super()._apply(without_casts(fn, record.dtype) if record.quantized else fn, recurse)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        duplicate = super().__deepcopy__(memo)
        vars(duplicate).update(
            {k: x for k, x in vars(self).items() if k.startswith("graph_quant_")}
        )
        return duplicate


@functools.cache
def _keyed(base: Any) -> Any:
    return type(base)(base.__name__, (_WithSourceKeys, base), {"__module__": base.__module__})


def use_source_keys(module: GraphModule) -> None:
    if IS_SIDE not in vars(module) and not isinstance(module, _WithSourceKeys):
        # Each graph has a class of its own.
        type(module).__bases__ = (_keyed(type(module).__bases__[0]),)
        vars(module)[HAS_KEYS] = True


def _check_dtypes(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, own in module.state_dict().items():
        given = state.get(prefix + name, own)
        if not own.is_floating_point() and (given.dtype, given.shape) != (own.dtype, own.shape):
            why = "it has another scheme, which a module of this kind cannot adopt"
            raise refusal(prefix + name, f"{why}; load it into a result of quantize")


def fix_schemes(module: nn.Module) -> None:
    """For lowered modules and graphs of format 1, whose tensors torch would cast to anything."""
    compat.add_load_hook(module, _check_dtypes)
    guard_placement(module, summary(module).dtype)
