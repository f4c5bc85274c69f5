"""The `state_dict` of a graph: the source model's keys, whatever the passes have done."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from graph_quant._support.compat import torch_modules
from graph_quant._support.placement import Change, without_casts
from graph_quant.finished.adoption import key_prefixes, load_graph
from graph_quant.finished.uses import float_constants, source_entries
from graph_quant.graph.constants import origins
from graph_quant.graph.editing import graphs_of
from graph_quant.graph.module import own_attributes
from graph_quant.record import summary


def _buffer_keys(module: GraphModule) -> dict[str, Tensor]:
    """Torch's own keys for the constants that the source's keys stand for."""
    paths = key_prefixes(module)
    return {
        paths[part] + name: getattr(part, name)
        for part in graphs_of(module)
        for name in (*origins(part), *float_constants(part))
        if hasattr(part, name)
    }


class WithSourceKeys(GraphModule):
    """A base class, and not hooks, which FX could not pickle."""

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state, prefix = super().state_dict(*args, **kwargs), kwargs.get("prefix", "")
        for key in _buffer_keys(self):
            state.pop(prefix + key, None)
        state.update({prefix + key: x for key, x in source_entries(self).items()})
        return state

    def _load_from_state_dict(
        self,
        state: dict[str, Tensor],
        prefix: str,
        metadata: dict[str, object],
        strict: bool,
        missing: list[str],
        *lists: list[str],
    ) -> None:
        with torch.no_grad():
            loaded = load_graph(self, state, prefix, torch_modules.load_assigns(metadata))
        missing.extend(prefix + key for key in loaded.missing)
        for key in loaded.used:
            del state[prefix + key]
        # Torch copies the new values in. The rest are given themselves, so that it misses none.
        state.update({prefix + key: x for key, x in (_buffer_keys(self) | loaded.buffers).items()})
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *lists)

    def _apply(self, fn: Change, recurse: bool = True) -> GraphModule:
        record = summary(self)
        return super()._apply(without_casts(fn, record.dtype) if record.quantized else fn, recurse)

    def __deepcopy__(self, memo: dict[int, object]) -> GraphModule:
        duplicate = super().__deepcopy__(memo)
        vars(duplicate).update(own_attributes(self))
        return duplicate
