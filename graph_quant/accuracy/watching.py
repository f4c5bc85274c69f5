"""Watches a running model, or a graph, for what it does with given weights.

`fit`, `compare` and `tune` all see a layer's input this way.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.tensors import span_of, storage_of
from graph_quant.accuracy.products import OpCall, Product, WeightUse, weight_uses
from graph_quant.engine.inputs import has_plain_memory

Tag = TypeVar("Tag")
_CASTS = ("to", "float", "type_as")


def _has_memory(x: Tensor) -> bool:
    return has_plain_memory(x) and x.numel() > 0


class WeightWatcher(TorchFunctionMode, Generic[Tag]):
    """Calls `see` with each use of a watched tensor or of a view of one, and with the tags of all
    that it may stand for. As under any mode, stock attention takes the route that export sees."""

    def __init__(
        self,
        model: nn.Module,
        watched: Iterable[tuple[Tag, Tensor]],
        see: Callable[[list[Tag], WeightUse], None],
    ) -> None:
        super().__init__()
        self._see = see
        # The weights of a mapped file all have one storage.
        self._spans: dict[int, list[tuple[Tag, range]]] = defaultdict(list)
        for tag, tensor in watched:
            if _has_memory(tensor):
                self._spans[storage_of(tensor)].append((tag, span_of(tensor)))
        # A layer may cast its weight just before it uses it.
        self._last_cast: tuple[list[Tag], Tensor] | None = None
        self._batch_first = {
            weight.data_ptr()
            for layer in model.modules()
            if isinstance(layer, nn.MultiheadAttention) and layer.batch_first
            for weight in layer.parameters()
        }

    def _tags_of(self, x: object) -> list[Tag]:
        if not (isinstance(x, Tensor) and _has_memory(x)):
            return []
        if self._last_cast and storage_of(x) == storage_of(self._last_cast[1]):
            return self._last_cast[0]
        spans = self._spans.get(storage_of(x))
        if not spans:
            return []
        own = span_of(x)
        return [tag for tag, span in spans if span.start <= own.start and own.stop <= span.stop]

    def _was_made_length_first(self, call: OpCall) -> bool:
        """A batch-first attention layer transposes its inputs for torch's function."""
        if call.name != "multi_head_attention_forward" or call.args[0].dim() != 3:
            return False
        return any(type(x) is nn.Parameter and x.data_ptr() in self._batch_first for x in call.args)

    def __torch_function__(
        self,
        func: Function,
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        call = OpCall(func, args, kwargs or {})
        tags = self._tags_of(args[0]) if args and call.name in _CASTS else []
        if tags and _has_memory(call.result) and call.result.data_ptr() != args[0].data_ptr():
            self._last_cast = tags, call.result
        is_transposed = self._was_made_length_first(call)
        for use in weight_uses(call):
            if is_transposed and isinstance(use, Product):
                use.x = use.x.transpose(0, 1)
            if tags := self._tags_of(use.weight):
                self._see(tags, use)
        return call.result
