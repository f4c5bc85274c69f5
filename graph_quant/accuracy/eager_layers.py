"""Measures each layer of a model from `quantize_dynamic` against the float one."""

import contextlib
from collections import defaultdict, deque
from typing import Any

from torch import nn

from graph_quant._support.compat.torch_trees import tree_clone
from graph_quant._support.errors import GraphQuantError
from graph_quant.accuracy.metrics import Watcher
from graph_quant.capture.call import named_tensors
from graph_quant.eager.convolution import QuantizedConvolution
from graph_quant.eager.kinds import BARE_WEIGHTS, replacement_for
from graph_quant.record import Summary


class EagerLayers(Watcher):
    """Hooks the layers of the same name in both models."""

    def __init__(self, model: nn.Module, q: nn.Module, record: Summary) -> None:
        super().__init__()
        self._model, self._q = model, q
        self._names = [layer.name for layer in record.layers if layer.kind != BARE_WEIGHTS]
        missing = set(self._names) - {
            name for name, _ in model.named_modules(remove_duplicate=False)
        }
        if missing:
            raise GraphQuantError(f"the model has no layer {min(missing)}; is q made from it?")

    def run(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        seen: dict[str, deque[Any]] = defaultdict(deque)

        def record(name: str) -> Any:
            return lambda _, a, k, output: seen[name].append(tree_clone((a, k, output)))

        def measure(name: str) -> Any:
            def hook(layer: Any, _: Any, __: Any, output: Any) -> None:
                if seen[name]:
                    a, k, expected = seen[name].popleft()
                    results = (expected, layer.forward(*a, **k), output)
                    x = next(iter(named_tensors((a, k)).values()), None)
                    if x is not None and isinstance(layer, QuantizedConvolution):
                        x = x.movedim(-len(layer.kernel_size) - 1, -1)
                    self.add(name, x, *(next(iter(named_tensors(y).values())) for y in results))

            return hook

        with contextlib.ExitStack() as hooks:
            for name in self._names:
                for owner, make in ((self._model, record), (self._q, measure)):
                    layer = owner.get_submodule(name)
                    hooks.enter_context(
                        layer.register_forward_hook(make(name), prepend=True, with_kwargs=True)
                    )
            outputs = (
                self._model(*tree_clone(args), **tree_clone(kwargs)),
                self._q(*tree_clone(args), **tree_clone(kwargs)),
            )
        # Attention applies its output projection without calling it, so they share their figures.
        for name in self._names:
            parent = name.rpartition(".")[0]
            if (
                name not in self.measures
                and parent in self.measures
                and replacement_for(self._model.get_submodule(parent))
            ):
                self.measures[name] = self.measures[parent]
        return outputs
