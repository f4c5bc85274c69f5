"""Modules that hold one stored weight and multiply by it. All of them compile as TorchScript."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from graph_quant._support import compat
from graph_quant.portable import stock_ops
from graph_quant.portable.weight import portable_weight
from graph_quant.quant.layout import PackedWeight

_TIED = "tied"


class Matrix(nn.Module):
    """An (out_features, in_features) weight. A subclass gives `lookup` and `dense` at least."""

    like: Tensor

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, **stored: Tensor | None) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        self.is_tied = False
        for name, tensor in stored.items():
            self.register_buffer(name, tensor)
        # Has the dtype that the float weight would have now.
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)

    def lookup(self, indices: Tensor) -> Tensor:
        raise NotImplementedError

    def dense(self) -> Tensor:
        """The weight in float32."""
        raise NotImplementedError

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return stock_ops.linear(x, self.dense(), bias)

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

    def portable(self) -> "Matrix":
        return self

    def stored(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.named_buffers() if name != "like"}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`model.half()` must not round the scales."""
        before = self.stored()
        super()._apply(fn, recurse)
        for name, after in self.stored().items():
            if after.dtype != before[name].dtype:
                setattr(self, name, before[name].to(after.device))
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """A tied weight is written once, since safetensors refuses shared tensors."""
        mine = next(iter(self.stored().values()))
        if self.is_tied and any(
            isinstance(x, Tensor) and x.is_set_to(mine) for x in destination.values()
        ):
            destination[prefix + _TIED] = torch.ones((), dtype=torch.bool)
        else:
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if not (self.is_tied and prefix + _TIED in state):
            super()._load_from_state_dict(state, prefix, *rest)


class Table(Matrix):
    """Int8 rows, for an embedding that no linear shares."""

    codes: Tensor
    scale: Tensor
    if TYPE_CHECKING:
        # TorchScript finds from the buffer itself whether it is None.
        blocks: Any

    def _rows(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        rows: Tensor = torch.ops.graph_quant.embedding(
            indices, self.codes, self.scale, self.blocks, self.in_features, dtype
        )
        return rows

    def lookup(self, indices: Tensor) -> Tensor:
        return self._rows(indices, self.like.dtype)

    def dense(self) -> Tensor:
        return self._rows(torch.arange(self.out_features), torch.float32)

    def portable(self) -> Matrix:
        parts = portable_weight(self.codes, self.scale, self.blocks, self.in_features)
        shape = (self.out_features, self.in_features)
        return PortableMatrix(shape, self.like.dtype, **parts._asdict())


class PackedMatrix(Table):
    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, packed: PackedWeight, group_size: int
    ) -> None:
        super().__init__(shape, dtype, **packed._asdict())
        self.group_size = group_size

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if torch.jit.is_scripting():
            codes, scale, blocks = self.codes, self.scale, self.blocks
        else:
            # A module's attribute lookup costs as much as a small product.
            codes, scale, blocks, _ = compat.buffers(self)
        y: Tensor = torch.ops.graph_quant.dynamic_linear(
            x, codes, scale, blocks, bias, self.in_features, self.group_size
        )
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
        )
        return results


class PortableMatrix(Matrix):
    codes: Tensor
    scale: Tensor
    if TYPE_CHECKING:
        zero_point: Any

    def lookup(self, indices: Tensor) -> Tensor:
        rows = stock_ops.lookup(indices, self.codes, self.scale, self.zero_point, self.in_features)
        return rows.to(self.like.dtype)

    def dense(self) -> Tensor:
        return stock_ops.decode(self.codes, self.scale, self.zero_point, self.in_features)


class HalfMatrix(Matrix):
    values: Tensor

    def lookup(self, indices: Tensor) -> Tensor:
        return torch.embedding(self.values, indices).to(self.like.dtype)

    def dense(self) -> Tensor:
        return self.values.to(torch.float32)
