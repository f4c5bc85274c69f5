"""Graph nodes that refuse an input which the capture does not cover."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_quant._support.compat import torch_dynamo, torch_ops, torch_shapes
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.tensors import overlap
from graph_quant.ops import gradient, ops
from graph_quant.program import size_rules

WAY_OUT = "Quantize again with such an example, or use quantize_dynamic, which needs none."


def tensor_message(name: str, dtype: torch.dtype, sizes: Sequence[int]) -> str:
    shape = ", ".join("*" if size < 0 else str(size) for size in sizes)
    return f"{name} must be a tensor of dtype {dtype} and shape ({shape}) on the CPU device"


def constant_message(name: str, expected: object) -> str:
    return f"{name} was {expected!r} when the model was captured, and is fixed at that. {WAY_OUT}"


def items_message(name: str, keys: Sequence[object]) -> str:
    return f"{name} must have exactly the items {list(keys)}, as when captured. {WAY_OUT}"


def shape_message(condition: str) -> str:
    return f"the captured graph holds only for input shapes where {condition}. {WAY_OUT}"


def overlap_message(name: str) -> str:
    return f"the model writes to {name}, so it may share no memory with another input; pass a clone"


def check_tensor(x: object, name: str, dtype: torch.dtype, sizes: Sequence[int]) -> Tensor:
    """Returns `x` if it has that dtype and those sizes, of which -1 is dynamic."""
    if not isinstance(x, Tensor):
        found = type(x).__name__
    elif (
        x.dtype != dtype
        or x.dim() != len(sizes)
        or not x.is_cpu
        or any(size >= 0 and x.shape[axis] != size for axis, size in enumerate(sizes))
    ):
        found = f"{x.dtype} of shape {tuple(x.shape)} on {x.device}"
    else:
        return x
    raise GraphQuantError(f"{tensor_message(name, dtype, sizes)}, not {found}. {WAY_OUT}")


def check_constant(value: object, name: str, expected: object) -> None:
    if value is not expected and (isinstance(value, Tensor) or value != expected):
        raise GraphQuantError(constant_message(name, expected))


def check_items(container: object, name: str, keys: Sequence[object]) -> Any:
    """Returns the container if it has exactly those keys, or indices for a sequence."""
    if isinstance(container, Mapping):
        fits = len(container) == len(keys) and all(key in container for key in keys)
    else:
        fits = isinstance(container, list | tuple) and list(keys) == list(range(len(container)))
    if not fits:
        raise GraphQuantError(items_message(name, keys))
    return container


def check_sizes(inputs: Sequence[Tensor], rule: str, condition: str) -> None:
    """Raises unless the size rule holds. It is JSON, so that the graph has one constant."""
    if type(inputs[0]) is Tensor and not torch.compiler.is_dynamo_compiling():
        with contextlib.suppress(ZeroDivisionError):
            if size_rules.compiled(rule)(inputs):
                return
        raise GraphQuantError(shape_message(condition))

    def size(index: int, axis: int) -> Tensor:
        return torch.scalar_tensor(inputs[index].shape[axis], dtype=torch.int64)

    # A tracer takes sizes of 0 and 1 for impossible, and would drop an ordinary check of them.
    torch_ops.assert_tensor(size_rules.evaluate(_parsed(rule), size), shape_message(condition))


@torch_dynamo.constant_to_dynamo
def _parsed(rule: str) -> size_rules.Rule:
    return json.loads(rule)


def check_apart(written: Tensor, others: Sequence[Tensor], name: str) -> None:
    """Refuses inputs that overlap a written one, as the graph reads all before it writes."""
    is_real = not (torch.compiler.is_dynamo_compiling() or torch_shapes.fake_mode_of(written))
    if any(overlap(written, other) if is_real else other is written for other in others):
        raise GraphQuantError(overlap_message(name))


def without_gradient(result: object, inputs: Sequence[object]) -> Any:
    """Returns the result, with a backward pass that raises.

    An export keeps the op, since it cannot know whether a later call will want a gradient.
    """
    if not (isinstance(result, Tensor) and result.is_floating_point()):
        return result
    is_real = type(result) is Tensor and not torch.compiler.is_dynamo_compiling()
    if is_real and not torch.is_grad_enabled():
        return result
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if torch.compiler.is_dynamo_compiling():
        # The compiler would trace the backward pass, and so raise in the forward one.
        is_wanted = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        return _without_gradient_eagerly(result, tensors) if is_wanted else result
    forbid = ops.forbid_gradient if torch_shapes.fake_mode_of(result) else gradient.forbid_gradient
    return forbid(result, tensors)


def _without_gradient_eagerly(result: object, inputs: list[Tensor]) -> Tensor:
    guarded: Tensor = torch.compiler.disable(gradient.forbid_gradient)(result, inputs)
    return guarded


def check_shapes(holds: bool, condition: str) -> None:
    """Raises unless the condition holds. Pickles of format 1 call it and `check_not_all`."""
    if not holds:
        raise GraphQuantError(shape_message(condition))


def check_not_all(sizes: Sequence[int], value: int, unless: Sequence[int], condition: str) -> None:
    """Refuses `sizes` that are all 0 or all 1, unless there are others and they are so too."""
    if any(isinstance(size, torch.SymInt) for size in sizes) and torch.compiler.is_exporting():

        def all_equal(group: Sequence[int]) -> Tensor:
            return torch.stack([torch.scalar_tensor(size) == value for size in group]).all()

        holds = ~all_equal(sizes) | all_equal(unless) if unless else ~all_equal(sizes)
        torch_ops.assert_tensor(holds, shape_message(condition))
    elif all(size == value for size in sizes):
        check_shapes(bool(unless) and all(size == value for size in unless), condition)


GUARDS = (
    check_tensor,
    check_constant,
    check_items,
    check_sizes,
    check_apart,
    without_gradient,
    check_shapes,
    check_not_all,
)
