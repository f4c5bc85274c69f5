"""The real tensors that a recording reads.

A recorded op must see its inputs as they were when it was called, whoever writes to them before it
runs. So the recording keeps a copy of each, but for a quantized layer's own, which never change.
"""

import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graph_quant._support.calls import Args
from graph_quant._support.compat import torch_dispatch, torch_ops
from graph_quant.engine.layouts import Layout, UnknownArgument, layout_of
from graph_quant.ops import LAYER_OPS

# The copies live until the recording has run.
_MOST_BYTES, _MOST_LARGE_INPUTS = 2**28, 4
# Copying a larger one would cost more than to run its op at once.
_LARGEST_PARAMETER_BYTES = 2**22
# The bias's index among a layer's stored tensors.
_BIAS_INDEX = 3
# A layer op's settings are its arguments after the bias. A plain linear layer passes five beside
# its rotation, of which only the group size can differ.
_FIRST_SETTING, _PLAIN_LINEAR_SETTINGS, _GROUP_SIZE_SETTING = 5, 5, 1
_ROTATION_SETTING = {
    id(op): [x.name for x in torch_ops.schema(op).arguments[_FIRST_SETTING:]].index("rotation")
    for op in LAYER_OPS
}


class Weights(NamedTuple):
    """Aliases of a parameter or of a layer's tensors, which keep their addresses from reuse."""

    tensors: tuple[Tensor, ...]
    layouts: tuple[Layout, ...]
    # Equal for layers that differ only in their values.
    form: object = None


# Weights by their addresses, and by whatever else may change while those stay.
KnownWeights = dict[Hashable, Weights]


@functools.lru_cache(2**12)
def _form(*_description: Hashable) -> object:
    """Returns a token for the description, which is quicker to hash."""
    return object()


def has_plain_memory(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested


def _check(x: Any) -> None:
    if not (has_plain_memory(x) and x.is_cpu) or x.is_neg() or x.is_conj():
        raise UnknownArgument


def _alias_of(x: Tensor) -> Tensor:
    with torch_dispatch.without_dispatch_modes():
        return x.data


def _without_repeats(x: Tensor) -> Tensor:
    """Returns the view of an expanded tensor that has each value once."""
    shape = [
        size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride(), strict=True)
    ]
    return x.as_strided(shape, x.stride())


def _copy_of(x: Tensor, layout: Layout) -> Tensor:
    """Returns a copy with the same strides, on which an op's result and its rounding may depend."""
    if layout.is_dense:
        return x.clone()
    copy = layout.empty()
    _without_repeats(copy).copy_(_without_repeats(x))
    return copy


def _weights_of(tensors: list[Tensor]) -> Weights:
    for x in tensors:
        _check(x)
    return Weights(tuple(map(_alias_of, tensors)), tuple(map(layout_of, tensors)))


class Inputs:
    """A recording's inputs, which are numbered -1, -2, ...

    Weights that an `earlier` call has described cost little. Those that this call reads go into
    `used`. The tensors at the `uncopied` addresses are the caller's to guard against writes.
    """

    def __init__(
        self, earlier: KnownWeights, used: KnownWeights, uncopied: Collection[int]
    ) -> None:
        self._earlier, self._used, self.uncopied = earlier, used, {*uncopied}
        # What the plan reads, and aliases of the tensors that those were copied from.
        self.tensors: list[Tensor] = []
        self.originals: list[Tensor] = []
        self.layouts: list[Layout] = []
        # The indices of the inputs that are no weights, and the latest of those by their memory.
        self.activation_indices: list[int] = []
        self._latest: dict[Hashable, int] = {}
        self.are_too_large = False
        self._bytes = self._most_bytes_of_one = 0
        self._storages: set[int] = set()
        self._storages_listed = 0

    def add(self, x: Tensor) -> tuple[Layout, int]:
        """Returns the tensor's layout and its number."""
        if type(x) is nn.Parameter and x.layout is torch.strided:
            if x.nbytes > _LARGEST_PARAMETER_BYTES:
                raise UnknownArgument
            key = x.data_ptr(), x.shape, x.stride(), x.dtype
            weights = self._used[key] = self._earlier.get(key) or _weights_of([x])
            self._add_weights(weights, copied_index=0)
            return weights.layouts[0], -len(self.tensors)
        _check(x)
        layout = layout_of(x)
        return layout, self.add_activation(x, layout)

    def _add_weights(self, weights: Weights, copied_index: int | None) -> None:
        first = len(self.tensors)
        self.tensors += weights.tensors
        self.originals += weights.tensors
        self.layouts += weights.layouts
        if copied_index is not None:
            self._copy(first + copied_index)

    def _copy(self, index: int) -> None:
        layout = self.layouts[index]
        with torch_dispatch.without_dispatch_modes(), torch_dispatch.without_function_modes():
            self.tensors[index] = _copy_of(self.originals[index], layout)
        self._bytes += layout.nbytes
        self._most_bytes_of_one = max(self._most_bytes_of_one, layout.nbytes)
        limit = max(_MOST_BYTES, _MOST_LARGE_INPUTS * self._most_bytes_of_one)
        self.are_too_large = self._bytes > limit

    def add_layer(self, op: Callable[..., Tensor], args: Args, numbers: list[int]) -> object:
        """Adds a quantized layer's tensors, appends their numbers, and returns the layer's form."""
        x, codes, scale, blocks, bias, *settings = args
        if type(x) is Tensor and x.requires_grad:
            # Autograd is about to attach its history to the result.
            raise UnknownArgument
        rotation = settings.pop(_ROTATION_SETTING[id(op)])
        if type(codes) is not Tensor or not (bias is None or type(bias) in (nn.Parameter, Tensor)):
            raise UnknownArgument
        is_plain_linear = len(settings) == _PLAIN_LINEAR_SETTINGS
        key = (
            codes.data_ptr(),
            scale.data_ptr(),
            blocks.data_ptr(),
            rotation is not None and rotation.data_ptr(),
            bias is not None and (bias.data_ptr(), bias.shape, bias.stride(), bias.dtype),
            settings[_GROUP_SIZE_SETTING] if is_plain_linear else repr(settings),
        )
        weights = self._earlier.get(key)
        if weights is None:
            stored = [one for one in (codes, scale, blocks, bias, rotation) if one is not None]
            weights = _weights_of(stored)
            form = _form(op, weights.layouts, bias is None, repr(settings))
            weights = weights._replace(form=form)
        self._used[key] = weights
        count = len(self.tensors)
        self._add_weights(weights, copied_index=None if bias is None else _BIAS_INDEX)
        numbers += range(-count - 1, -len(self.tensors) - 1, -1)
        return weights.form

    def add_activation(self, x: Tensor, layout: Layout, name: object = None) -> int:
        """Returns the tensor's number. Tensors with different names are kept apart."""
        try:
            address = x.data_ptr()
        except RuntimeError as error:
            raise UnknownArgument from error
        key = address, layout, name
        index = self._latest.get(key)
        if index is None or not self._is_unchanged(index):
            index = self._latest[key] = len(self.tensors)
            self.activation_indices.append(index)
            # An alias, since the model may set the tensor's `data`.
            alias = _alias_of(x)
            self.tensors.append(alias)
            self.originals.append(alias)
            self.layouts.append(layout)
            if address not in self.uncopied:
                self._copy(index)
        return -index - 1

    def _is_unchanged(self, index: int) -> bool:
        copy, original = self.tensors[index], self.originals[index]
        with torch_dispatch.without_dispatch_modes(), torch_dispatch.without_function_modes():
            return copy is original or torch.equal(*map(_without_repeats, (copy, original)))

    def share_memory_with(self, x: Tensor) -> bool:
        new_tensors = self.originals[self._storages_listed :]
        self._storages.update(one.untyped_storage().data_ptr() for one in new_tensors)
        self._storages_listed += len(new_tensors)
        # Empty tensors all have the address zero.
        return x.untyped_storage().data_ptr() in self._storages and x.untyped_storage().nbytes() > 0

    def release(self) -> None:
        self.tensors, self.originals = [], []
