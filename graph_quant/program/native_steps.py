"""The references of the native steps that are not ops of ours.

Only the programs of `decode` have the `ROW_STEPS`. Their tensors, even indices and masks, are
float32 of shape (rows, 1, columns). The exceptions are the integer indices of `take_rows` and
`take_columns`, and the input of `take_rows`, which is any tensor.
A row divides into stretches of `count` columns.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from graph_quant._support.calls import Function
from graph_quant._support.errors import GraphQuantError
from graph_quant.ops.spec import SPECS
from graph_quant.program.program import Program, Step

_TENSOR_METHODS = (
    "add contiguous flatten movedim mul permute reshape select split_with_sizes sub to transpose "
    "unflatten unsqueeze"
).split()
_ATEN_STEPS: dict[str, Function] = {
    "cat": torch.cat,
    "pad": torch.constant_pad_nd,
    "slice": torch.ops.aten.slice,
    "sym_size": Tensor.size,
    **{name: getattr(Tensor, name) for name in _TENSOR_METHODS},
}
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "exp": torch.exp,
    "is_zero": lambda x: (x == 0).float(),
    "log": torch.log,
    "reciprocal": torch.reciprocal,
    "rsqrt": torch.rsqrt,
    "softplus": functional.softplus,
    "sqrt": torch.sqrt,
}


def _stretches(x: Tensor, count: int) -> Tensor:
    return x.reshape(len(x), -1, count)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(len(x), 1, -1).float()


def _apply(x: Tensor, name: str) -> Tensor:
    """Applies a function a row at a time, since torch rounds a tensor's last values otherwise."""
    return torch.stack([*map(FUNCTIONS[name], x)])


def _fill(x: Tensor, mask: Tensor | None, value: float) -> Tensor:
    return torch.full_like(x, value) if mask is None else x.masked_fill(mask != 0, value)


def _reduce(x: Tensor, count: int, inner: int, name: str) -> Tensor:
    """Reduces over `count` columns that lie `inner` apart."""
    values = x.reshape(len(x), -1, count, inner)
    return _rows(values.amax(2) if name == "max" else values.double().sum(2))


def _top_k(x: Tensor, count: int, k: int) -> Tensor:
    """Returns the indices of each stretch's largest values, in their order."""
    return _rows(_stretches(x, count).argsort(dim=2, descending=True, stable=True)[..., :k])


def _pick(x: Tensor, count: int, indices: Tensor) -> Tensor:
    values = _stretches(x, count)
    return _rows(values.gather(2, indices.reshape(*values.shape[:2], -1).long()))


def _mark(indices: Tensor, k: int, count: int) -> Tensor:
    """Returns, for each `k` indices, a stretch that is one at those and zero elsewhere."""
    return _rows(functional.one_hot(_stretches(indices, k).long(), count).amax(2))


ROW_STEPS: dict[str, Callable[..., Tensor]] = {
    "apply": _apply,
    "div": torch.div,
    "fill": _fill,
    "mark": _mark,
    "maximum": lambda x, other: x.maximum(torch.as_tensor(other, dtype=x.dtype)),
    "minimum": lambda x, other: x.minimum(torch.as_tensor(other, dtype=x.dtype)),
    "pick": _pick,
    "reduce": _reduce,
    "take_columns": lambda x, indices: x[:, :, indices],
    "take_rows": lambda x, indices: x[indices],
    "top_k": _top_k,
}


def is_op_step(name: object) -> bool:
    """Whether a step of that name is one of our ops."""
    return isinstance(name, str) and name in SPECS and SPECS[name].is_step


def _call_reference(reference: Function, *operands: object) -> object:
    with torch.no_grad():
        results = reference(*operands)
    return results if isinstance(results, list | tuple) else [results]


def with_references(program: Program, more_steps: Mapping[str, Function] | None = None) -> Program:
    """Returns the same program with a call from Python in the place of each native step."""
    references = {**_ATEN_STEPS, **(more_steps or {})}

    def in_python(step: Step) -> Step:
        if not isinstance(step.op, str):
            return step
        reference = SPECS[step.op].overload if is_op_step(step.op) else references.get(step.op)
        if reference is None:
            raise GraphQuantError(
                f"the program has the step '{step.op}', which needs a newer graph-quant"
            )
        return replace(step, op=partial(_call_reference, reference), gives_list=True)

    return program.with_steps(map(in_python, program.steps))
