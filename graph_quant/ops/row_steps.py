"""References of the steps that only the programs of `decode` have.

Their tensors are float32 of shape (rows, 1, columns). So are indices and masks, but for those of
`take_rows` and `take_columns`. `take_rows` takes any tensor.
A row divides into stretches of `count` columns.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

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
    """A row at a time, since torch rounds the last values of a tensor in another way."""
    return torch.stack([*map(FUNCTIONS[name], x)])


def _fill(x: Tensor, mask: Tensor | None, value: float) -> Tensor:
    return torch.full_like(x, value) if mask is None else x.masked_fill(mask != 0, value)


def _reduce(x: Tensor, count: int, inner: int, name: str) -> Tensor:
    """Over `count` columns that lie `inner` apart."""
    values = x.reshape(len(x), -1, count, inner)
    return _rows(values.amax(2) if name == "max" else values.double().sum(2))


def _top_k(x: Tensor, count: int, k: int) -> Tensor:
    """The indices of each stretch's largest values, in their order."""
    return _rows(_stretches(x, count).argsort(dim=2, descending=True, stable=True)[..., :k])


def _pick(x: Tensor, count: int, indices: Tensor) -> Tensor:
    values = _stretches(x, count)
    return _rows(values.gather(2, indices.reshape(*values.shape[:2], -1).long()))


def _mark(indices: Tensor, k: int, count: int) -> Tensor:
    """For each `k` indices, a stretch that is one at those and zero elsewhere."""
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
