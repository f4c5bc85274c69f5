"""Follows what the tensors of one token's step depend on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from graph_quant._support.calls import leaves_of, map_leaves
from graph_quant._support.tensors import identity
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.engine.replay.journal import Copies
from graph_quant.program.program import ProgramBuilder, Slot, Step, Values, filled


@dataclass(frozen=True, eq=False)
class Constant:
    """A tensor of the model's own, or one that was computed from those in `origins`."""

    origins: tuple[Tensor, ...]


@dataclass(frozen=True)
class OfPosition:
    """A tensor that depends on the position alone, with its slot in the position program."""

    slot: Slot


@dataclass(frozen=True)
class OfSource:
    """A tensor that depends on the encoder's output or mask, and on nothing else."""


@dataclass(frozen=True, eq=False)
class OfToken:
    """A tensor that the decoding program computes. `columns` has the tensor's shape."""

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
    """A recurrent layer's count of tokens. A step may only add one to it."""


Value = Constant | Counter | OfPosition | OfSource | OfToken | Cached


def tensors_in(tree: object) -> list[Tensor]:
    return [x for x in leaves_of([tree]) if isinstance(x, Tensor)]


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [x._version for x in tensors if not x.is_inference()]


class Dependence:
    """A map from tensors to what they depend on, which also builds the position program."""

    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        self.positions = ProgramBuilder()
        self.position = self.positions.add_input("position", is_size=True)
        self.position_weights: list[Tensor] = []
        # Whether a table is filled from any of that program's values yet.
        self.has_tables = False
        # For the journal's sizes and Python values that vary: their slots in that program.
        self.varying: dict[Slot, Slot] = {}
        # By the tensors' ids, which stay theirs while they are held here.
        self._known: dict[int, tuple[Tensor, Value]] = {}

    def __setitem__(self, x: Tensor, value: Value) -> None:
        self._known[id(x)] = x, value

    def __getitem__(self, x: Tensor) -> Value:
        if id(x) not in self._known:
            raise Refusal("it makes a tensor that cannot be followed")
        return self._known[id(x)][1]

    def add_constants(self, tree: object) -> None:
        for x in tensors_in(tree):
            self._known.setdefault(id(x), (x, Constant((x,))))

    def needs_token(self, tensors: Sequence[Tensor]) -> bool:
        return any(isinstance(self[x], OfToken | Cached) for x in tensors)

    def _origins(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        values = map(self.__getitem__, tensors)
        return tuple(origin for x in values if isinstance(x, Constant) for origin in x.origins)

    def kept(self, constant: Tensor, form: Tensor) -> Tensor:
        """Returns `form`, which is that constant or is made from it, for the program to hold."""
        origins = self._origins([constant])
        for origin in origins:
            if identity(form) == identity(origin):
                return origin
        self._copies.add(origins)
        return form

    def _without_position(self, operands: Sequence[Tensor]) -> Value:
        has_source = any(isinstance(self[x], OfSource) for x in operands)
        return OfSource() if has_source else Constant(self._origins(operands))

    def _position_operand(self, leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        value = self[leaf]
        if isinstance(value, OfPosition):
            return value.slot
        refuse_unless(
            not isinstance(value, OfSource), "it mixes the position with the encoder's output"
        )
        self._copies.add(self._origins([leaf]))
        self.position_weights.append(leaf)
        return self.positions.add_weight(f"weight_{len(self.positions.weights)}")

    def follow(self, step: Step, results: Sequence[object]) -> tuple[Slot, ...]:
        """Notes what the results of a call depend on, which has run and needs no token.

        The step has real tensors as its arguments, and slots for the numbers that vary. Returns the
        results' slots if the position program has got the call.
        """
        operands = tensors_in((step.args, step.kwargs))
        if not (step.reads or any(isinstance(self[x], OfPosition) for x in operands)):
            for x in tensors_in(results):
                self[x] = self._without_position(operands)
            return ()
        args, kwargs = map_leaves(self._position_operand, (step.args, step.kwargs))
        slots = tuple(self.positions.new_slot(is_size=type(x) is int) for x in results)
        self.positions.steps.append(replace(step, args=args, kwargs=kwargs, results=slots))
        for result, slot in zip(results, slots, strict=True):
            if isinstance(result, Tensor):
                self[result] = OfPosition(slot)
        return slots

    def run_and_follow(self, step: Step, values: Values) -> None:
        """Runs a step of the journal that needs no token."""

        def known(leaf: object) -> object:
            if type(leaf) is not Slot:
                return leaf
            return self.varying.get(leaf) or values[leaf.key]

        args, kwargs = map_leaves(known, (step.args, step.kwargs))
        # A write to a tensor of positions is repeated, but a table has only its last values.
        may_be_written = () if self.has_tables else OfPosition
        fixed = [x for x in tensors_in((args, kwargs)) if not isinstance(self[x], may_be_written)]
        versions = _versions(fixed)
        step.run(values)
        refuse_unless(versions == _versions(fixed), "it writes to a tensor in place")
        results = filled(step.results, values)
        slots = self.follow(replace(step, args=args, kwargs=kwargs), results)
        for own, slot, result in zip(step.results, slots, results, strict=False):
            if not isinstance(result, Tensor):
                self.varying[own] = slot

    def varies(self, slot: Slot, values: Values) -> bool:
        value = values[slot.key]
        return slot in self.varying or (
            isinstance(value, Tensor) and isinstance(self[value], OfPosition)
        )
