"""The read-only tensors that a quantized layer's `.weight` gives to the model's own code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_dispatch, torch_ops
from graph_quant._support.errors import GraphQuantError
from graph_quant.eager.matrices import Matrix

READ_ONLY = "a quantized weight cannot be changed; change the float model and quantize it again"
_REAL = (Tensor, torch.nn.Parameter)
_NEED_MEMORY = ("tolist", "numpy", "__array__", "__repr__", "__reduce_ex__", "__deepcopy__")


class ReadOnly(Tensor):
    """Values that stand for a weight. They refuse writes, also to views, as those would be lost."""

    held: Tensor

    def __new__(cls, values: Tensor) -> "ReadOnly":
        self = torch_ops.make_storageless(cls, values.shape, values.dtype, values.stride())
        self.held = values
        return self

    def dense(self) -> Tensor:
        return self.held

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = func.__self__.__name__
        sets_data = name == "__set__" and func.__self__.__name__ == "data"
        if (sets_data or name == "__setitem__") and isinstance(args[0], ReadOnly):
            raise GraphQuantError(READ_ONLY)
        result: Any
        with torch_dispatch.without_subclass_functions():
            result = _without_dequantizing(name, func, args, kwargs)
            if result is None:
                result = func(*(_dense(args) if name in _NEED_MEMORY else args), **kwargs)
        if name in ("numpy", "__array__"):
            result.flags.writeable = False
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch_ops.OpOverload,
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs = kwargs or {}
        written = torch_ops.written_arguments(
            func, lambda: torch_ops.named_arguments(func, args, kwargs)
        )
        if any(isinstance(x, ReadOnly) for x in written):
            raise GraphQuantError(READ_ONLY)
        result = func(*_dense(args), **_dense(kwargs))
        if not (func.is_view and isinstance(args[0], ReadOnly)):
            return result
        return ReadOnly(result) if isinstance(result, Tensor) else [*map(ReadOnly, result)]


class LazyWeight(ReadOnly):
    """A tensor with the float weight's shape and dtype, and no memory.

    Products and lookups run on the kernels. Any other use dequantizes it for that call.
    """

    matrix: Matrix
    transposed: bool
    # For `get_parameter`, with which transformers ties weights.
    _is_param = True

    def __new__(cls, matrix: Matrix, *, transposed: bool) -> "LazyWeight":
        shape = (matrix.out_features, matrix.in_features)
        shape = shape[::-1] if transposed else shape
        self = torch_ops.make_storageless(cls, shape, matrix.like.dtype)
        self.matrix, self.transposed = matrix, transposed
        return self

    def dense(self) -> Tensor:
        weight = self.matrix.dequantized()
        return weight.T.contiguous() if self.transposed else weight


def _dense(arguments: Any) -> Any:
    return fx.node.map_aggregate(arguments, lambda x: x.dense() if isinstance(x, ReadOnly) else x)


def _linear(x: Tensor, weight: object, bias: Tensor | None, *, transposed: bool) -> Tensor | None:
    if not isinstance(weight, LazyWeight) or isinstance(x, ReadOnly):
        return None
    if weight.transposed != transposed:
        return None
    if bias is None or bias.shape == (weight.matrix.out_features,):
        return weight.matrix.linear(x, bias)
    return weight.matrix.linear(x, None) + bias


def _is_rows(index: object) -> bool:
    # An index without axes gives a view, as a number does.
    return type(index) is Tensor and index.dtype in (torch.int64, torch.int32) and index.dim() > 0


def _picked_rows(weight: LazyWeight, name: str, given: Args) -> Tensor | None:
    """Looks up the rows that an index or `index_select` picks. Returns None for other picks."""

    def row_numbers() -> Tensor:
        return torch.arange(len(weight), device="cpu")

    if name == "index_select":
        return weight.matrix.lookup(row_numbers().index_select(*given)) if given[0] == 0 else None
    if isinstance(given[0], slice):
        # A slice of a float weight is a view, so a write to it must fail.
        return ReadOnly(weight.matrix.lookup(row_numbers()[given[0]]))
    return weight.matrix.lookup(row_numbers()[given[0]]) if _is_rows(given[0]) else None


def _without_dequantizing(name: str, func: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
    """Runs the call on the stored weight. Returns None if it needs the float values."""
    if func is functional.linear:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        return _linear(given["input"], given["weight"], given.get("bias"), transposed=False)
    if func is functional.embedding and isinstance(args[1], LazyWeight):
        is_plain = not args[1].transposed and kwargs.get("max_norm") is None
        return args[1].matrix.lookup(args[0]) if is_plain else None
    if kwargs:
        return None
    if name in ("matmul", "mm", "__matmul__"):
        return _linear(args[0], args[1], None, transposed=True)
    if name == "addmm":
        return _linear(args[1], args[2], args[0], transposed=True)
    first = args[0] if args else None
    if not isinstance(first, LazyWeight):
        return None
    if name in ("__getitem__", "index_select") and not first.transposed:
        return _picked_rows(first, name, args[1:])
    if name in ("T", "mT", "t") or (name == "transpose" and args[1] % 2 != args[2] % 2):
        return LazyWeight(first.matrix, transposed=not first.transposed)
    is_cast_to_own_dtype = name == "to" and args[1:] == (first.dtype,)
    return first if is_cast_to_own_dtype or name in ("data", "detach", "contiguous") else None


def is_traced(real: Tensor) -> bool:
    """Whether a tracer is running, which must see the ops behind a weight.

    It goes by the type of a tensor that is otherwise `real`, so another thread's export is ignored.
    """
    return torch.compiler.is_dynamo_compiling() or torch.jit.is_tracing() or type(real) not in _REAL


def read_only(values: Tensor) -> Tensor:
    if torch.jit.is_scripting():
        return values
    else:
        return values if is_traced(values) else ReadOnly(values)


def weight_of(matrix: Matrix, *, transposed: bool = False) -> Tensor:
    if is_traced(matrix.like):
        weight = matrix.dequantized()
        return weight.T if transposed else weight
    return LazyWeight(matrix, transposed=transposed)
