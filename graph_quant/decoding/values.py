"""What each tensor in one token's step depends on."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Constant:
    """It is one of the model's own tensors, or was computed from those in `origins`."""

    origins: tuple[Tensor, ...]


@dataclass(frozen=True)
class OfPosition:
    """It depends on the position alone, and has this slot in the journal."""

    slot: int


@dataclass(frozen=True)
class OfSource:
    """It depends on the encoder's output or mask, and on nothing else."""


@dataclass(frozen=True, eq=False)
class OfToken:
    """The program computes it. `columns` has the tensor's shape."""

    columns: Tensor


@dataclass(frozen=True, eq=False)
class Cached:
    """One layer's keys or values, with those of the new token if `added`."""

    layer: int
    is_keys: bool
    is_source: bool
    added: OfToken | None = None
    # Attention that is spelled out turns the keys, and the fused op turns them back.
    is_transposed: bool = False


@dataclass(frozen=True)
class Counter:
    """How many tokens a recurrent layer has taken. A step may only add one to it."""


Value = Constant | Counter | OfPosition | OfSource | OfToken | Cached
