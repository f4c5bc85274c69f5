"""The real tensors that a recording reads.

It keeps an alias of each, since the model may set a tensor's `data` before the recording runs.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graph_quant._support.calls import Args
from graph_quant._support.compat import torch_dispatch, torch_ops
from graph_quant.engine.arguments import UnknownArgument
from graph_quant.engine.inference import PRODUCTS
from graph_quant.engine.layouts import Layout, layout_of

# An input lives until the recording has run, where the model itself might have freed it.
_MOST_BYTES, _MOST_LARGE_INPUTS = 2**28, 4
_ROTATION = {
    id(op): [x.name for x in torch_ops.schema(op).arguments].index("rotation") for op in PRODUCTS
}


class Weights(NamedTuple):
    """Aliases of a parameter, or of a layer's tensors. They keep their addresses theirs."""

    tensors: tuple[Tensor, ...]
    layouts: tuple[Layout, ...]
    # Equal for layers that differ only in their values.
    form: object = None


# By their addresses, and whatever else may change without those.
KnownWeights = dict[Hashable, Weights]


@functools.lru_cache(2**12)
def _form(*_description: Hashable) -> object:
    """An object that is quicker to hash than the description."""
    return object()


def has_plain_memory(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested


def _check(x: Any) -> None:
    if not (has_plain_memory(x) and x.is_cpu) or x.is_neg() or x.is_conj():
        raise UnknownArgument


def alias_of(x: Tensor) -> Tensor:
    with torch_dispatch.without_dispatch_modes():
        return x.data


def _weights_of(tensors: list[Tensor]) -> Weights:
    for x in tensors:
        _check(x)
    return Weights(tuple(map(alias_of, tensors)), tuple(map(layout_of, tensors)))


class Inputs:
    """They are numbered -1, -2, ... Weights that an `earlier` call has described cost little.
    Those that this call reads go into `used`."""

    def __init__(self, earlier: KnownWeights, used: KnownWeights) -> None:
        self._earlier, self._used = earlier, used
        self.tensors: list[Tensor] = []
        self.layouts: list[Layout] = []
        self.are_too_large = False
        # The places of those that are no weights, by their memory.
        self._activations: dict[Hashable, int] = {}
        self._bytes = self._most_bytes_of_one = 0
        self._storages: set[int] = set()
        self._storages_listed = 0

    def activation_places(self) -> tuple[int, ...]:
        return tuple(self._activations.values())

    def add(self, x: Tensor) -> tuple[Layout, int]:
        """Returns its layout and its number."""
        if type(x) is nn.Parameter and x.layout is torch.strided:
            key = x.data_ptr(), x.shape, x.stride(), x.dtype
            weights = self._used[key] = self._earlier.get(key) or _weights_of([x])
            self.tensors += weights.tensors
            self.layouts += weights.layouts
            return weights.layouts[0], -len(self.tensors)
        _check(x)
        layout = layout_of(x)
        return layout, self.add_activation(x, layout)

    def add_layer(self, op: Callable[..., Tensor], args: Args, numbers: list[int]) -> object:
        """Of a product's arguments. Appends its tensors' numbers, and returns the layer's form."""
        _, codes, scale, blocks, bias, *settings = args
        if type(args[0]) is Tensor and args[0].requires_grad:
            # Autograd is about to attach its history to the result.
            raise UnknownArgument
        rotation = settings.pop(_ROTATION[id(op)] - 5)
        if type(codes) is not Tensor or not (bias is None or type(bias) in (nn.Parameter, Tensor)):
            raise UnknownArgument
        key = (
            codes.data_ptr(),
            scale.data_ptr(),
            blocks.data_ptr(),
            rotation is not None and rotation.data_ptr(),
            bias is not None and (bias.data_ptr(), bias.shape, bias.stride(), bias.dtype),
            # A linear has five, of which only the group size can differ.
            settings[1] if len(settings) == 5 else repr(settings),
        )
        weights = self._earlier.get(key)
        if weights is None:
            weights = _weights_of(
                [x for x in (codes, scale, blocks, bias, rotation) if x is not None]
            )
            weights = weights._replace(
                form=_form(op, weights.layouts, bias is None, repr(settings))
            )
        self._used[key] = weights
        count = len(self.tensors)
        self.tensors += weights.tensors
        self.layouts += weights.layouts
        numbers += range(-count - 1, -len(self.tensors) - 1, -1)
        return weights.form

    def add_activation(self, x: Tensor, layout: Layout, name: object = None) -> int:
        """Tensors with different names are kept apart."""
        try:
            # NumPy can change a tensor that it shares, and torch would not see it.
            is_shared = not x.untyped_storage().resizable()
        except RuntimeError as error:
            raise UnknownArgument from error
        key = len(self.tensors) if is_shared else (x.data_ptr(), layout, name)
        if key not in self._activations:
            self._activations[key] = len(self.tensors)
            self._count_bytes(layout.nbytes)
            with torch_dispatch.without_dispatch_modes():
                self.tensors.append(x.data.clone() if is_shared else x.data)
            self.layouts.append(layout)
        return -self._activations[key] - 1

    def _count_bytes(self, count: int) -> None:
        self._bytes += count
        self._most_bytes_of_one = max(self._most_bytes_of_one, count)
        limit = max(_MOST_BYTES, _MOST_LARGE_INPUTS * self._most_bytes_of_one)
        self.are_too_large = self._bytes > limit

    def share_memory_with(self, x: Tensor) -> bool:
        new_tensors = self.tensors[self._storages_listed :]
        self._storages.update(one.untyped_storage().data_ptr() for one in new_tensors)
        self._storages_listed += len(new_tensors)
        return x.untyped_storage().data_ptr() in self._storages
