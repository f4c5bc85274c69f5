"""Runs a copy of the float model, and shows the products of the table's entries."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from graph_quant._support.compat import torch_dynamo, torch_modules
from graph_quant._support.copying import Isolation
from graph_quant.accuracy.watching import Product, WeightUse, WeightWatcher
from graph_quant.capture import inference_copy
from graph_quant.capture.call import Arguments
from graph_quant.eager.kinds import fix_weights
from graph_quant.graph.constants import attribute
from graph_quant.quant.table import Entry

_See = Callable[[list[Entry], Product], None]
# oneDNN generates code for each new shape, which a smaller product does not make up for.
_PRODUCTS_FOR_A_CONVOLUTION = 2**25


def without_cache(model: nn.Module, call: Arguments) -> Arguments:
    """Turns off the call's KV cache, which would grow with the model's depth."""
    with contextlib.suppress(TypeError, ValueError):
        signature = torch_dynamo.signature_of(model)
        given = signature.bind_partial(*call.args).arguments | call.kwargs
        is_left_open = "use_cache" in signature.parameters and "use_cache" not in given
        if is_left_open and all(given.get(name) is None for name in ("past_key_values", "cache")):
            return Arguments(call.args, call.kwargs | {"use_cache": False})
    return call


def _is_product_of(entry: Entry, source: Tensor, product: Product) -> bool:
    """Whether the product is the entry's. A graph has an entry for each way it reads a tensor."""
    form = entry.owner.form
    if (product.in_features, product.taps) != (form.in_features, form.taps):
        return False
    is_square = product.window is None and source.shape == (form.in_features,) * 2
    return not is_square or (product.weight.stride() != source.stride()) == form.transposed


def _compute_quickly(product: Product) -> None:
    """Sets the call's result, where another way is quicker than the model's own."""
    if product.call is None:
        return
    x, weight = product.x, product.weight
    is_large = x.numel() * len(weight) >= _PRODUCTS_FOR_A_CONVOLUTION
    is_linear = type(product) is Product and product.call.name in ("linear", "addmm")
    if is_linear and is_large and x.dtype == weight.dtype != torch.float64:
        product.call.result = _linear_as_convolution(x, weight, product.bias)
    elif weight.element_size() < 4:
        # Many CPUs are tens of times slower in the 16-bit types.
        product.call.result = product.to_call_layout(product.result())


def _linear_as_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes a linear in oneDNN. torch would give it to MKL, which is half as fast on AMD."""
    pixels = x.float().reshape(1, 1, -1, x.shape[-1]).movedim(-1, 1)
    y = functional.conv2d(pixels, weight.float()[:, :, None, None]).movedim(1, -1)
    y = y.reshape(*x.shape[:-1], len(weight)).contiguous()
    return (y if bias is None else y.add_(bias)).to(x.dtype)


class FloatModel:
    """A source of copies of the float model. Nothing that they do reaches the user's model."""

    def __init__(self, model: nn.Module, entries: list[Entry], isolation: Isolation) -> None:
        self.entries, self._isolation = entries, isolation
        # It must not be called, since that could change what its copies start from.
        self.for_reading = inference_copy(model, isolation)
        with isolation.guard():
            for layer in list(self.for_reading.modules()):
                fix_weights(layer)

    @contextlib.contextmanager
    def copy(self, *, keeps_hooks: bool = True) -> Iterator[nn.Module]:
        """Gives a copy with its own state. Hooks may write anywhere, and so can be left out."""
        duplicate = self._isolation.copy(self.for_reading)
        if not keeps_hooks:
            for part in duplicate.modules():
                torch_modules.remove_forward_hooks(part)
        try:
            yield duplicate
        finally:
            _let_go(duplicate)

    def close(self) -> None:
        _let_go(self.for_reading)

    def sources(self, model: nn.Module) -> dict[Entry, Tensor]:
        """Returns each entry's weight in a copy, but none that the model computes as it runs."""
        found = {}
        for entry in self.entries:
            with contextlib.suppress(AttributeError):
                found[entry] = attribute(model, entry.owner.attribute_path)
        return found

    @contextlib.contextmanager
    def watching(self, model: nn.Module, see: _See) -> Iterator[None]:
        """Calls `see` with each product of a copy. `see` may set the result of its call."""
        sources = self.sources(model)
        # The others are watched only to be computed in float32.
        watched = [
            *sources.items(),
            *((None, x) for x in model.parameters() if x.element_size() < 4),
        ]

        def see_products(tags: list[Entry | None], use: WeightUse) -> None:
            if isinstance(use, Product):
                entries = [x for x in tags if x and _is_product_of(x, sources[x], use)]
                see(entries, use)
                if use.call and not use.call.has_result:
                    _compute_quickly(use)

        with torch.no_grad(), WeightWatcher(model, watched, see_products):
            yield

    def guard(self) -> contextlib.AbstractContextManager[object]:
        """Stops writes to the shared weights, and restores torch's random generator."""
        return self._isolation.guard()


def _let_go(model: nn.Module) -> None:
    """Drops a copy's weights, since it may live on in a cycle and they are to be freed."""
    for part in list(model.modules()):
        torch_modules.own_parameters(part).clear()
        torch_modules.forget_flat_weights(part)
