"""The `state_dict` of a graph: the source model's keys, whatever the passes have done."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from graph_quant._support import compat
from graph_quant.graph.constants import origins
from graph_quant.graph.editing import graphs_of
from graph_quant.graph.module import HAS_KEYS, IS_SIDE
from graph_quant.state import places
from graph_quant.state.adoption import load_graph
from graph_quant.state.entries import refusal
from graph_quant.state.uses import all_uses, float_constants


def use_source_keys(module: GraphModule) -> None:
    if IS_SIDE in vars(module):
        return
    if not any(hook is _after_saving for hook in compat.state_hooks(module)):
        module.register_state_dict_post_hook(_after_saving)
        module.register_load_state_dict_pre_hook(_before_loading)
    vars(module)[HAS_KEYS] = True


def source_entries(module: GraphModule, with_unlisted: bool = False) -> dict[str, Tensor]:
    turns = places.Turns()
    uses = (all_uses(part, with_unlisted, turns) for part in graphs_of(module))
    return places.write([use for part in uses for use in part])


def buffer_keys(module: GraphModule) -> dict[str, Tensor]:
    """Torch's own keys for the constants that the source's keys stand for."""
    paths = {part: f"{name}." * bool(name) for name, part in module.named_modules()}
    return {
        paths[part] + name: getattr(part, name)
        for part in graphs_of(module)
        for name in (*origins(part), *float_constants(part))
        if hasattr(part, name)
    }


def _after_saving(module: GraphModule, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key in buffer_keys(module):
        state.pop(prefix + key, None)
    state.update({prefix + key: x for key, x in source_entries(module).items()})


def _before_loading(
    module: GraphModule, state: dict[str, Any], prefix: str, metadata: Any, _: bool, *lists: Any
) -> None:
    with torch.no_grad():
        loaded = load_graph(module, state, prefix, compat.load_assigns(metadata))
    lists[0].extend(prefix + key for key in loaded.missing)
    for key in loaded.used:
        del state[prefix + key]
    # Torch copies these in. The rest are given themselves, so that it misses none.
    state.update({prefix + key: x for key, x in (buffer_keys(module) | loaded.buffers).items()})


def _check_dtypes(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, own in module.state_dict().items():
        given = state.get(prefix + name, own)
        if not own.is_floating_point() and (given.dtype, given.shape) != (own.dtype, own.shape):
            why = "it has another scheme, which a module of this kind cannot adopt"
            raise refusal(prefix + name, f"{why}; load it into a result of quantize")


def refuse_other_schemes(module: nn.Module) -> None:
    """For TorchScript and graphs of format 1, where torch would cast one scheme to another."""
    compat.add_load_hook(module, _check_dtypes)
