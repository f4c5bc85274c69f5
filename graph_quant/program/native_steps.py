"""The references of the native steps that are not ops of ours, in terms of torch."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graph_quant._support.calls import Function
from graph_quant._support.errors import GraphQuantError, require
from graph_quant.ops import ops, stock_ops
from graph_quant.ops.spec import SPECS
from graph_quant.program.program import Program, Step
from graph_quant.program.size_rules import OPERATIONS

# These give a size, where the others give tensors.
SIZE_STEPS = ("number", "sym_numel", "sym_size")
_METHODS = (
    "contiguous expand expand_as flatten flip movedim narrow permute repeat reshape reshape_as "
    "roll select split_with_sizes squeeze to transpose unflatten unsqueeze"
)
_FUNCTIONS = (
    "abs add bitwise_and bitwise_not bitwise_or bitwise_xor cat ceil clone cos cumsum "
    "div eq erf exp expm1 floor floor_divide fmod gather ge gt le log log1p log_softmax lt matmul "
    "mul ne neg pow remainder round scatter sign sin softmax sqrt stack sub trunc where"
)


class FailedGuard(GraphQuantError):
    """The error of a step that guards a program against inputs which it is not right for."""


def _number(name: str, *operands: float) -> float:
    """Computes with sizes. A division by zero gives NaN, which fails a guard if it matters."""
    if name in ("and_", "or_"):
        first, second = operands
        return first if math.isnan(first) or bool(first) == (name == "or_") else second
    try:
        is_defined = not any(map(math.isnan, operands))
        result = OPERATIONS[name][0](*operands) if is_defined else math.nan
    except ZeroDivisionError:
        return math.nan
    return result if isinstance(result, float) else int(result)


def _check_tensor(
    x: Tensor, dtype: torch.dtype, sizes: list[int], expected: str, way_out: str
) -> list[Tensor]:
    fits = x.is_cpu and x.dtype == dtype and x.dim() == len(sizes)
    fits = fits and all(size in (-1, own) for size, own in zip(sizes, x.shape, strict=True))
    found = f"this one is {x.dtype} and has shape {list(x.shape)}"
    return _require(fits, f"{expected}; {found}. {way_out}")


def _require(holds: float, message: str) -> list[Tensor]:
    if not holds or math.isnan(holds):
        raise FailedGuard(message)
    return []


def _extreme(on_tensors: Function, on_a_number: Function) -> Function:
    return lambda x, other: (on_tensors if isinstance(other, Tensor) else on_a_number)(x, other)


def _batch_norm(x: Tensor, terms: list[Any], eps: float, axis: int) -> Tensor:
    mean, variance, weight, bias = terms
    channels_last = stock_ops.channel_norm(x.movedim(axis, -1), mean, variance, weight, bias, eps)
    return channels_last.movedim(-1, axis)


def _index(x: Tensor, first: int, indices: list[Tensor], may_be_negative: bool) -> Tensor:
    is_in_range = may_be_negative or all(bool((own >= 0).all()) for own in indices)
    require(is_in_range, "a negative index is out of range")
    whole_axes: list[slice | Tensor] = [slice(None)] * (first % x.dim())
    return x[tuple(whole_axes + indices)]


def _index_of_extreme(function: Function) -> Function:
    return lambda x, axes, keeps: function(x, *axes or [None], keepdim=bool(keeps))


def _top_indices(x: Tensor, k: int, axis: int, largest: bool) -> Tensor:
    return x.argsort(dim=axis, descending=bool(largest), stable=True).narrow(axis, 0, k)


def _embedding_bag(
    indices: Tensor,
    offsets: Tensor | None,
    mode: str,
    factors: Tensor | None,
    padding_index: int,
    has_last_offset: bool,
    weight: Tensor,
    scale: Tensor | None,
    *table: object,
) -> Tensor:
    if scale is None:
        rows = functional.embedding(indices, weight)
    else:
        rows = ops.embedding(indices, weight, scale, *table)
    padding = None if padding_index < 0 else padding_index
    return stock_ops.bag(rows, indices, offsets, mode, factors, padding, bool(has_last_offset))


def _reduction(function: Function) -> Function:
    return lambda x, axes, keeps: function(x, axes or [*range(x.dim())], keepdim=bool(keeps))


REFERENCES: dict[str, Function] = {
    **{name: getattr(Tensor, name) for name in _METHODS.split()},
    **{name: getattr(torch, name) for name in _FUNCTIONS.split()},
    **{name: _reduction(getattr(torch, name)) for name in ("amax", "amin", "mean", "sum")},
    "activate": lambda x, name: ops.activate(x, name),
    "arange": lambda start, end, step, dtype: torch.arange(
        start, end, step, dtype=dtype, device="cpu"
    ),
    "argmax": _index_of_extreme(torch.argmax),
    "argmin": _index_of_extreme(torch.argmin),
    "batch_norm": _batch_norm,
    "check_tensor": _check_tensor,
    "embedding_bag": _embedding_bag,
    "full": lambda sizes, value, dtype: torch.full(sizes, value, dtype=dtype, device="cpu"),
    "full_like": lambda x, value, dtype=None: x.new_full(x.shape, value, dtype=dtype),
    "group_norm": lambda x, groups, eps: functional.group_norm(x.float(), groups, eps=eps),
    "index": _index,
    "maximum": _extreme(torch.maximum, torch.clamp_min),
    "minimum": _extreme(torch.minimum, torch.clamp_max),
    "number": _number,
    "pad": torch.constant_pad_nd,
    "require": _require,
    "scaled_dot_product_attention": lambda q, k, v, mask, is_causal, scale: (
        functional.scaled_dot_product_attention(q, k, v, mask, 0.0, bool(is_causal), scale=scale)
    ),
    "slice": torch.ops.aten.slice,
    "sym_numel": Tensor.numel,
    "sym_size": Tensor.size,
    "top_indices": _top_indices,
    "trunc_divide": functools.partial(torch.div, rounding_mode="trunc"),
    "var": lambda x, axes, keeps, correction: torch.var(
        x, axes or None, keepdim=bool(keeps), correction=correction
    ),
}


def _call_reference(reference: Function, *operands: object) -> Sequence[object]:
    with torch.no_grad():
        results = reference(*operands)
    return results if isinstance(results, list | tuple) else [results]


def with_references(program: Program, more_steps: Mapping[str, Function] | None = None) -> Program:
    """Returns the same program with a call from Python in the place of each native step."""
    ours: dict[str, Function] = {
        name: spec.overload for name, spec in SPECS.items() if spec.is_step
    }
    references = {**ours, **REFERENCES, **(more_steps or {})}

    def in_python(step: Step) -> Step:
        if not isinstance(step.op, str):
            return step
        if step.op not in references:
            raise GraphQuantError(
                f"the program has the step '{step.op}', which needs a newer graph-quant"
            )
        call = functools.partial(_call_reference, references[step.op])
        return replace(step, op=call, gives_list=True)

    return program.with_steps(map(in_python, program.steps))
