"""Watches a running model, or a graph, for what it does with given weights.

`fit`, `compare` and `tune` all see a layer's input this way.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_ops
from graph_quant._support.tensors import span_of, storage_of
from graph_quant.engine.inputs import has_plain_memory
from graph_quant.ops import ops, stock_ops
from graph_quant.ops.experts import GROUPED_PRODUCTS
from graph_quant.ops.geometry import Window
from graph_quant.ops.recurrent import GATE_COUNTS
from graph_quant.quant.weight import QuantizedWeight
from graph_quant_runtime.locks import cached_property

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding")
# The names of the arguments, by the function's name.
_CONVOLUTIONS = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), (*_CONVOLUTION, "dilation", "groups")),
    **dict.fromkeys(
        ("conv_transpose1d", "conv_transpose2d"),
        (*_CONVOLUTION, "output_padding", "groups", "dilation"),
    ),
    **dict.fromkeys(
        ("convolution", "_convolution"),
        (*_CONVOLUTION, "dilation", "transposed", "output_padding", "groups"),
    ),
}
# By each function's name, the number of its operands. The last is the right-hand one.
_MATRIX_PRODUCTS = {"matmul": 2, "__matmul__": 2, "mm": 2, "addmm": 3}
_CASTS = ("to", "float", "type_as")

Tag = TypeVar("Tag")


@dataclass
class _OpCall:
    function: Function
    args: Args
    kwargs: Kwargs

    @property
    def name(self) -> str:
        """The function's name, which is the same for a function, a method and an ATen op."""
        return str(getattr(self.function, "__name__", "")).partition(".")[0]

    @cached_property
    def result(self) -> Any:
        """The call's result. A watcher may set it, and the function is then not called."""
        return self.function(*self.args, **self.kwargs)

    @property
    def has_result(self) -> bool:
        return "result" in vars(self)

    def named(self, *names: str) -> dict[str, Any]:
        return dict(zip(names, self.args, strict=False)) | self.kwargs


@dataclass
class Product:
    """A product with float weights: (out_features, in_features), or a convolution's own."""

    weight: Tensor
    x: Tensor
    bias: Tensor | None
    # Absent where the call computes more than this product.
    call: _OpCall | None
    window: Window | None = None

    @property
    def taps(self) -> int:
        return self.window.taps(self.weight.shape) if self.window else 0

    @property
    def in_features(self) -> int:
        return self._matrix_of(torch.empty(self.weight.shape, device="meta")).shape[1]

    def _matrix_of(self, weight: Tensor) -> Tensor:
        return self.window.matrix_of(weight) if self.window else weight

    def matrix(self) -> Tensor:
        return self._matrix_of(self.weight)

    def detached(self) -> "Product":
        """Returns it with a copy of the input, which the model may go on to change."""
        bias = None if self.bias is None else self.bias.detach()
        return Product(self.weight.detach(), self.x.detach().clone(), bias, None, self.window)

    @cached_property
    def rows(self) -> Tensor:
        """The input as our ops take it: with its features last, and any patches gathered."""
        if self.window is None:
            return self.x
        if not self.taps:
            return stock_ops.patches(self.x, self.window.by_axis)
        x = self.x.movedim(-len(self.window.kernel) - 1, -1)
        return x.unflatten(-1, (self.window.groups, -1)) if self.window.groups > 1 else x

    def _in_float(self, matrix: Tensor) -> Tensor:
        if self.window and self.taps:
            return stock_ops.rotated_convolution(self.rows, matrix, self.bias, *self.window, None)
        return stock_ops.linear(self.rows, matrix, self.bias)

    def result(self) -> Tensor:
        """Computes the product in float32, with its features last."""
        return self._in_float(self.matrix().float())

    def result_with(self, stored: QuantizedWeight) -> Tensor:
        """Computes what a quantized weight makes of the same input."""
        if stored.scheme.activations == "none":
            return self._in_float(stored.dequantize())
        x = self.rows
        layer = *stored.packed, self.bias, stored.form.in_features
        y: Tensor
        if self.window and self.taps:
            y = ops.dynamic_convolution(x, *layer, *self.window, rotation=stored.rotation)
        elif stored.input_scale is not None:
            y = ops.static_linear(x, stored.input_scale[0], stored.input_zero_point[0], *layer)
        else:
            group_size = stored.scheme.activation_group
            y = ops.dynamic_linear(x, *layer, group_size, rotation=stored.rotation)
        return y

    def to_call_layout(self, y: Tensor) -> Tensor:
        return y.movedim(-1, -len(self.window.kernel) - 1) if self.window else y

    def with_features_last(self, y: Tensor) -> Tensor:
        return y.movedim(-len(self.window.kernel) - 1, -1) if self.window else y


@dataclass
class _GroupedProduct(Product):
    """A product of a mixture of experts. Its weight is (experts, out_features, in_features)."""

    # Each row's expert, as (rows, 1).
    indices: Tensor = field(kw_only=True)

    def _matrix_of(self, weight: Tensor) -> Tensor:
        return weight.flatten(0, 1)

    def detached(self) -> "_GroupedProduct":
        x = self.x.detach().clone()
        return _GroupedProduct(self.weight.detach(), x, None, None, indices=self.indices)

    def _in_float(self, matrix: Tensor) -> Tensor:
        return stock_ops.experts(self.x[:, None], matrix, None, len(self.weight), self.indices)[
            :, 0
        ]

    def result(self) -> Tensor:
        return self._in_float(self.weight)

    def result_with(self, stored: QuantizedWeight) -> Tensor:
        if stored.scheme.activations == "none":
            return self._in_float(stored.dequantize())
        layer = *stored.packed, None, stored.form.in_features, stored.scheme.activation_group
        routing = len(self.weight), self.indices
        y: Tensor = ops.experts(self.x[:, None], *layer, "none", stored.rotation, *routing)
        return y[:, 0]


@dataclass
class Lookup:
    """Rows of a table, which is float or quantized."""

    weight: Tensor
    indices: Tensor
    # Absent where the call goes on to sum the rows.
    call: _OpCall | None

    def result(self) -> Tensor:
        return self.call.result if self.call else self.weight[self.indices]

    def matrix(self) -> Tensor:
        return self.weight

    def detached(self) -> "Lookup":
        return Lookup(self.weight.detach(), self.indices.clone(), None)

    def with_features_last(self, y: Tensor) -> Tensor:
        return y

    def result_with(self, stored: QuantizedWeight) -> Tensor:
        return stored.dequantize(self.indices).to(self.weight.dtype)


@dataclass
class Recurrence:
    """A weight of one direction of a recurrent layer, and that direction's last hidden state."""

    weight: Tensor
    hidden: Tensor

    def result(self) -> Tensor:
        return self.hidden


@dataclass
class _QuantizedProduct:
    """One weight of one of our ops. `given` has all that op's arguments."""

    weight: Tensor
    scale: Tensor
    blocks: Tensor
    bias: Tensor | None
    given: dict[str, Any]

    def result(self) -> Tensor:
        """Computes the product without the stages that have been fused into the op."""
        given = self.given
        layer = self.weight, self.scale, self.blocks, self.bias, given["in_features"]
        window = [given[name] for name in Window._fields if "kernel" in given]
        qparams = given.get("scale"), given.get("zero_point")
        y: Tensor
        if "indices" in given:
            # Its rows come in another order than the float model's, and so cannot be compared.
            y = self.scale.new_empty(0)
        elif "codes" in given and window:
            y = ops.convolution(given["codes"], *qparams, *layer, *window)
        elif "codes" in given:
            y = ops.linear(given["codes"], *qparams, *layer, given["group_size"])
        elif "scale" in given:
            y = ops.static_linear(given["x"], *qparams, *layer)
        elif window:
            y = ops.dynamic_convolution(given["x"], *layer, *window, rotation=given["rotation"])
        else:
            options = {"rotation": given["rotation"], "window": given["window"]}
            y = ops.dynamic_linear(given["x"], *layer, given["group_size"], **options)
        return y


WeightUse = Product | Lookup | Recurrence | _QuantizedProduct


def _uses_in_our_op(call: _OpCall) -> Iterator[WeightUse]:
    given = torch_ops.named_arguments(getattr(ops, call.name).default, call.args, call.kwargs)
    if call.name == "embedding":
        yield Lookup(given["weight"], given["indices"], call)
    elif call.name == "recurrent":
        yield Recurrence(given["weight"], call.result[1])
    elif "weight_blocks" in given:
        first = [given[name] for name in ("weight", "weight_scale", "weight_blocks", "bias")]
        tensors = [*first, *(given.get("more") or ())]
        for start in range(0, len(tensors), len(first)):
            codes, scale, blocks, bias = tensors[start : start + len(first)]
            yield _QuantizedProduct(codes, scale, blocks, bias, given)


def _uses_in_attention(call: _OpCall) -> Iterator[Product]:
    """Yields the projections, which torch hides from a mode. Their inputs have the length first."""
    given = inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments
    if given.get("use_separate_proj_weight"):
        weights = [given[f"{name}_proj_weight"] for name in "qkv"]
    else:
        weights = given["in_proj_weight"].chunk(3)
    biases = [None] * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
    for name, weight, bias in zip(("query", "key", "value"), weights, biases, strict=True):
        yield Product(weight, given[name], bias, None)
    # With the identity as its projection, its output is the real projection's input.
    weight = given["out_proj_weight"]
    plain = {"out_proj_weight": torch.eye(len(weight), dtype=weight.dtype), "out_proj_bias": None}
    yield Product(weight, call.function(**given | plain)[0], given["out_proj_bias"], None)


def _uses_in_recurrent_layer(call: _OpCall) -> Iterator[Recurrence]:
    is_packed = not isinstance(call.args[3], bool)
    weights = [x for x in call.args[3 if is_packed else 2] if x.dim() == 2]
    hidden = call.result[1]
    for index, weight in enumerate(weights):
        yield Recurrence(weight, hidden[index * len(hidden) // len(weights)])


def _uses_in_matrix_product(call: _OpCall) -> Iterator[Product]:
    *biases, x, right = call.args
    is_plain = not call.kwargs and all(bias.dim() == 1 for bias in biases)
    if isinstance(right, Tensor) and right.dim() == 2 and x.shape[-1:] == right.shape[:1]:
        bias = biases[0] if biases and is_plain else None
        yield Product(right.T, x, bias, call if is_plain else None)


def _uses_in_grouped_product(call: _OpCall) -> Iterator[Product]:
    given = call.named("x", "weight", "offs")
    x, weight, ends = given.get("x"), given.get("weight"), given.get("offs")
    if x is not None and weight is not None and ends is not None and weight.dim() == 3:
        indices = (torch.arange(len(x))[:, None] >= ends).sum(1, keepdim=True)
        yield _GroupedProduct(weight.mT, x, None, call, indices=indices)


def _weight_uses(call: _OpCall) -> Iterator[WeightUse]:
    """Yields each operand that may be a weight, with what the call does with it."""
    name = call.name
    is_op = isinstance(call.function, torch_ops.OPERATORS)
    if is_op and str(call.function).startswith("graph_quant."):
        yield from _uses_in_our_op(call)
    elif name == "linear":
        given = call.named("input", "weight", "bias")
        x, weight = given["input"], given["weight"]
        if weight.dim() == 2 and not x.is_nested and x.shape[-1:] == weight.shape[1:]:
            yield Product(weight, x, given.get("bias"), call)
    elif name in _MATRIX_PRODUCTS and len(call.args) == _MATRIX_PRODUCTS[name]:
        yield from _uses_in_matrix_product(call)
    elif name in GROUPED_PRODUCTS:
        yield from _uses_in_grouped_product(call)
    elif call.function is stock_ops.experts:
        x, matrix, _, count, indices = call.args
        rows = x.expand(*indices.shape, -1).flatten(0, 1)
        weight = matrix.unflatten(0, (count, -1))
        yield _GroupedProduct(weight, rows, None, None, indices=indices.reshape(-1, 1))
    elif name in _CONVOLUTIONS:
        given = call.named(*_CONVOLUTIONS[name])
        is_transposed = bool(given.get("transposed", "transpose" in name))
        window = Window.of(given["weight"].shape[2:], given, transposed=is_transposed)
        yield Product(given["weight"], given["input"], given.get("bias"), call, window)
    elif call.function is functional.embedding:
        given = call.named("input", "weight")
        yield Lookup(given["weight"], given["input"], call)
    elif call.function is functional.embedding_bag:
        given = call.named("input", "weight")
        yield Lookup(given["weight"], given["input"].flatten(), None)
    elif name == "embedding":
        given = call.named("weight", "indices")
        yield Lookup(given["weight"], given["indices"], call)
    elif call.function is functional.multi_head_attention_forward:
        yield from _uses_in_attention(call)
    elif name in GATE_COUNTS and len(call.args) > 3:
        yield from _uses_in_recurrent_layer(call)
    elif name.endswith("_cell") and name.removesuffix("_cell") in GATE_COUNTS:
        hidden = call.result if isinstance(call.result, Tensor) else call.result[0]
        yield from (Recurrence(weight, hidden) for weight in call.args[2:4])


def _has_memory(x: Tensor) -> bool:
    return has_plain_memory(x) and x.numel() > 0


class WeightWatcher(TorchFunctionMode, Generic[Tag]):
    """A mode that calls `see` with each use of a watched tensor, or of a view of one.

    `see` also gets the tags of all that the tensor may stand for. As under any mode, stock
    attention takes the route that export sees.
    """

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

    def _was_made_length_first(self, call: _OpCall) -> bool:
        """Whether a batch-first attention layer has transposed this call's inputs."""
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
        call = _OpCall(func, args, kwargs or {})
        tags = self._tags_of(args[0]) if args and call.name in _CASTS else []
        if tags and _has_memory(call.result) and call.result.data_ptr() != args[0].data_ptr():
            self._last_cast = tags, call.result
        is_transposed = self._was_made_length_first(call)
        for use in _weight_uses(call):
            if is_transposed and isinstance(use, Product):
                use.x = use.x.transpose(0, 1)
            if tags := self._tags_of(use.weight):
                self._see(tags, use)
        return call.result
