"""Modules that hold one stored weight and multiply by it. All of them compile as TorchScript."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.nn import functional

from graph_quant._support.compat import torch_modules
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.pickling import Reduced, class_pickled_as, reduced
from graph_quant._support.placement import check_device
from graph_quant.config import HALF
from graph_quant.eager.deferral import call_or_defer
from graph_quant.eager.format1 import migrate_matrix
from graph_quant.eager.gradients import wants_gradient, with_gradient, without_gradients
from graph_quant.ops import ops, stock_ops
from graph_quant.quant.state import decode_form, encode_form
from graph_quant.quant.weight import QuantizedWeight

_DYNAMIC_LINEAR = ops.dynamic_linear.default
_EXPERTS = ops.experts.default
_DYNAMIC_CONVOLUTION = ops.dynamic_convolution.default
# A Window, in a form that TorchScript takes.
Geometry = tuple[list[int], list[int], list[int], list[int], int, bool]


def _guarded(result: Tensor, inputs: list[Tensor]) -> Tensor:
    """Makes a backward pass through `result` fail, as TorchScript cannot pass a gradient on."""
    for x in inputs:
        if x.requires_grad:
            result = torch.ops.graph_quant.forbid_gradient(result, [x])
    return result


class LayerPart(nn.Module):
    """A submodule of a quantized layer. The layer saves and loads it, under the float names."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        return reduced(self, vars(self))

    def _save_to_state_dict(self, *_: object) -> None:
        pass

    def _load_from_state_dict(self, *_: object) -> None:
        pass


class Matrix(LayerPart):
    """An (out_features, in_features) weight. A subclass gives `lookup` and `dense` at least."""

    like: Tensor

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, **stored: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        self.is_tied = False
        # The weight's `Form` as numbers, which TorchScript and pickles can hold.
        self.form_numbers: list[int] = []
        for name, tensor in stored.items():
            self.register_buffer(name, tensor)
        # An empty tensor of the dtype that the float weight would have now.
        # As a parameter, it answers `next(model.parameters())` when the weights were the only ones.
        self.like = nn.Parameter(torch.empty(0, dtype=dtype, device="cpu"), requires_grad=False)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        migrate_matrix(self)

    def lookup(self, indices: Tensor) -> Tensor:
        raise NotImplementedError

    def dense(self) -> Tensor:
        """Returns the weight in float32."""
        raise NotImplementedError

    def dequantized(self) -> Tensor:
        """Returns the weight in the model's dtype."""
        return self.dense().to(self.like.dtype)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return stock_ops.linear(x, self.dense(), bias)

    def of_experts(self, x: Tensor, bias: Tensor | None, count: int, indices: Tensor) -> Tensor:
        return stock_ops.experts(x, self.dense(), bias, count, indices)

    def over_patches(self, x: Tensor, bias: Tensor | None, window: list[int]) -> Tensor:
        return self.linear(stock_ops.patches(x, window), bias)

    def convolve(self, x: Tensor, bias: Tensor | None, window: Geometry) -> Tensor:
        """Convolves `x`. Both it and the result have their channels last."""
        return stock_ops.rotated_convolution(x, self.dense(), bias, *window, None)

    def recur(
        self,
        gates: Tensor,
        batch_sizes: Tensor | None,
        hidden: Tensor,
        cell: Tensor | None,
        bias: Tensor | None,
        mode: str,
        reverse: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        return stock_ops.recurrent(
            gates, batch_sizes, hidden, cell, self.dense(), bias, mode, reverse
        )

    def quantized_weight(self, *, transposed: bool = False) -> QuantizedWeight:
        form = decode_form(self.form_numbers)
        form = dataclasses.replace(form, dtype=self.like.dtype, transposed=transposed)
        return QuantizedWeight(form, *self.buffers())

    def become(self, other: "Matrix") -> "Matrix":
        """Takes the other's class and tensors, so that all layers which share this one see them."""
        other.is_tied = self.is_tied
        self.__class__, self.__dict__ = type(other), vars(other)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """Moves or casts the module, but never rounds the scales or reorders the codes."""
        check_device(fn)
        before = dict(self.named_buffers())
        super()._apply(fn, recurse)
        for name, after in dict(self.named_buffers()).items():
            if after.dtype != before[name].dtype or not after.is_contiguous():
                setattr(self, name, before[name])
        return self


@class_pickled_as("Table")
class Table(Matrix):
    """Int8 rows, for an embedding that no linear shares."""

    codes: Tensor
    scale: Tensor
    if TYPE_CHECKING:
        # TorchScript finds from the buffer itself whether it is None.
        blocks: Tensor | None
        rotation: Tensor | None

    def _rows(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        rows: Tensor = torch.ops.graph_quant.embedding(
            indices, self.codes, self.scale, self.blocks, self.in_features, dtype, self.rotation
        )
        return rows

    def lookup(self, indices: Tensor) -> Tensor:
        return self._rows(indices, self.like.dtype)

    def dense(self) -> Tensor:
        return self._rows(torch.arange(self.out_features), torch.float32)


@class_pickled_as("PackedMatrix")
class PackedMatrix(Table):
    """A weight in the kernels' layout, whose products quantize their inputs."""

    group_size: int

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting() and (
            x.is_nested
            or x.layout != torch.strided
            or (x.requires_grad and torch.is_grad_enabled())
        ):
            return self._unusual_product(x, bias)
        return self._product(x, bias)

    @torch.jit.unused
    def _unusual_product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Multiplies an input that is nested, is sparse or requires a gradient."""
        if x.layout == torch.jagged:
            parts: Any = x
            if not x.is_contiguous():
                raise GraphQuantError("a nested input must be contiguous; call .contiguous() on it")
            return torch.nested.nested_tensor_from_jagged(
                self.linear(x.values(), bias), parts.offsets()
            )
        if x.is_nested:
            return torch.nested.as_nested_tensor([self.linear(part, bias) for part in x.unbind()])
        if x.layout != torch.strided:
            # As a dense tensor, it might not fit in memory.
            return functional.linear(x, self.dequantized(), bias)
        if not vars(self).get("passes_gradients", True):
            return self._product(x, bias)
        return with_gradient(
            self._product, lambda gradient, _: gradient @ self.dense(), x, bias, self
        )

    def _product(self, x: Tensor, bias: Tensor | None) -> Tensor:
        width, group = self.in_features, self.group_size
        if torch.jit.is_scripting():
            y: Tensor = torch.ops.graph_quant.dynamic_linear(
                x, self.codes, self.scale, self.blocks, bias, width, group, rotation=self.rotation
            )
            y = _guarded(y, [x])
        else:
            # Attribute lookups, keywords and finding the overload cost as much as a small product.
            codes, scale, blocks, rotation = torch_modules.buffers(self)
            y = call_or_defer(
                _DYNAMIC_LINEAR,
                x,
                codes,
                scale,
                blocks,
                bias,
                width,
                group,
                "none",
                None,
                None,
                rotation,
            )
        return y

    def of_experts(self, x: Tensor, bias: Tensor | None, count: int, indices: Tensor) -> Tensor:
        def product(x: Tensor, bias: Tensor | None) -> Tensor:
            layer = self.codes, self.scale, self.blocks, bias, self.in_features, self.group_size
            return call_or_defer(_EXPERTS, x, *layer, "none", self.rotation, count, indices)

        def pull_back(gradient: Tensor, shape: torch.Size) -> Tensor:
            transposed = self.dense().unflatten(0, (count, -1)).mT
            return stock_ops.experts(gradient, transposed, None, count, indices).sum_to_size(shape)

        if not (x.requires_grad and torch.is_grad_enabled()) or torch.jit.is_tracing():
            return product(x, bias)
        y = with_gradient(lambda x, _: product(x, bias), pull_back, x, None, self)
        if bias is None or not (y.requires_grad and bias.requires_grad):
            return y
        # It adds zeros, through which each expert's bias gets its gradient.
        return y + functional.pad(bias - bias.detach(), (0, 0, 0, 1))[indices]

    def over_patches(self, x: Tensor, bias: Tensor | None, window: list[int]) -> Tensor:
        width, group = self.in_features, self.group_size
        # The kernel gathers patches itself, but not for one scale a tensor or for a gradient.
        needs_copy = group == 0
        if not torch.jit.is_scripting():
            needs_copy = needs_copy or wants_gradient(x, self)
        if needs_copy:
            return self.linear(stock_ops.patches(x, window), bias)
        layer = self.codes, self.scale, self.blocks, bias, width, group
        if torch.jit.is_scripting():
            y: Tensor = torch.ops.graph_quant.dynamic_linear(
                x, *layer, rotation=self.rotation, window=window
            )
            y = _guarded(y, [x])
        else:
            rest = "none", None, None, self.rotation, None, 0.0, window
            y = call_or_defer(_DYNAMIC_LINEAR, x, *layer, *rest)
        return y

    def convolve(self, x: Tensor, bias: Tensor | None, window: Geometry) -> Tensor:
        if not torch.jit.is_scripting() and x.requires_grad and torch.is_grad_enabled():
            return self._convolve_with_gradient(x, bias, window)
        return self._convolved(x, bias, window)

    @torch.jit.unused
    def _convolve_with_gradient(self, x: Tensor, bias: Tensor | None, window: Geometry) -> Tensor:
        def pull_back(gradient: Tensor, shape: torch.Size) -> Tensor:
            zeros = gradient.new_zeros(shape)
            transpose = torch.func.vjp(lambda x: Matrix.convolve(self, x, None, window), zeros)[1]
            return transpose(gradient)[0]

        return with_gradient(
            lambda x, bias: self._convolved(x, bias, window), pull_back, x, bias, self
        )

    def _convolved(self, x: Tensor, bias: Tensor | None, window: Geometry) -> Tensor:
        layer = self.codes, self.scale, self.blocks, bias, self.in_features
        if torch.jit.is_scripting():
            y: Tensor = torch.ops.graph_quant.dynamic_convolution(
                x, *layer, *window, rotation=self.rotation
            )
            y = _guarded(y, [x])
        else:
            rest = "none", None, None, 0.0, self.rotation
            y = call_or_defer(_DYNAMIC_CONVOLUTION, x, *layer, *window, *rest)
        return y

    def recur(
        self,
        gates: Tensor,
        batch_sizes: Tensor | None,
        hidden: Tensor,
        cell: Tensor | None,
        bias: Tensor | None,
        mode: str,
        reverse: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        results: tuple[Tensor, Tensor, Tensor] = torch.ops.graph_quant.recurrent(
            gates,
            batch_sizes,
            hidden,
            cell,
            self.codes,
            self.scale,
            self.blocks,
            bias,
            mode,
            reverse,
            self.group_size,
            self.rotation,
        )
        if torch.jit.is_scripting():
            inputs = [gates, hidden, hidden if cell is None else cell]
            y, last, last_cell = results
            return _guarded(y, inputs), _guarded(last, inputs), _guarded(last_cell, inputs)
        else:
            y, last, last_cell = without_gradients(results, [gates, hidden, cell], self)
            return y, last, last_cell


@class_pickled_as("HalfMatrix")
class HalfMatrix(Matrix):
    values: Tensor

    def lookup(self, indices: Tensor) -> Tensor:
        return torch.embedding(self.values, indices).to(self.like.dtype)

    def dense(self) -> Tensor:
        return self.values.to(torch.float32)


def matrix_of(weight: QuantizedWeight) -> Matrix:
    form = weight.form
    parts = weight.packed._asdict() | {"rotation": weight.rotation}
    if form.scheme == HALF:
        matrix: Matrix = HalfMatrix(form.shape, form.dtype, values=weight.codes)
    elif weight.blocks is None:
        matrix = Table(form.shape, form.dtype, **parts)
    else:
        matrix = PackedMatrix(form.shape, form.dtype, **parts)
        matrix.group_size = form.scheme.activation_group
    matrix.form_numbers = encode_form(form)
    return matrix
