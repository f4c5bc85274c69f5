"""Follows what the tensors of one token's step depend on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from graph_quant._support.tensors import identity
from graph_quant.decoding.positions import Recipe
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.engine.layouts import leaves_of, map_leaves
from graph_quant.engine.replay.copies import Copies
from graph_quant.engine.replay.journal import Called, Frame
from graph_quant.engine.replay.lengths import Growing
from graph_quant.ops.run import Slot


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


@dataclass(frozen=True)
class _PositionOp:
    """An op from inside a plan, whose inputs depend on the position alone."""

    op: Callable[..., Tensor]
    args: Sequence[object]
    kwargs: dict[str, object]
    slot: int

    def __call__(self, frame: Frame) -> None:
        args, kwargs = map_leaves(frame.fill, (self.args, self.kwargs))
        frame.tensors[self.slot] = self.op(*args, **kwargs)


def tensors_in(tree: object) -> list[Tensor]:
    return [x for x in leaves_of([tree]) if isinstance(x, Tensor)]


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [x._version for x in tensors if not x.is_inference()]


class Dependence:
    """What depends on the position alone goes into the recipe."""

    def __init__(self, recipe: Recipe, copies: Copies) -> None:
        self.recipe, self._copies = recipe, copies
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

    def _add_to_recipe(self, action: Callable[[Frame], None], operands: Sequence[Tensor]) -> None:
        has_source = any(isinstance(self[x], OfSource) for x in operands)
        refuse_unless(not has_source, "it mixes the position with the encoder's output")
        self._copies.add(self._origins(operands))
        self.recipe.actions.append(action)

    def _has_position(self, operands: Sequence[Tensor]) -> bool:
        return any(isinstance(self[x], OfPosition) for x in operands)

    def follow_call(self, call: Called, frame: Frame, result_slots: list[int]) -> None:
        """Replays one of the journal's functions that needs no token."""
        templates = leaves_of((call.args, call.kwargs))
        operands = tensors_in([*map(frame.fill, templates)])
        # The recipe repeats a write to a tensor of positions, but a table has only its last values.
        may_be_written = () if self.recipe.rows or self.recipe.windows else OfPosition
        fixed = [x for x in operands if not isinstance(self[x], may_be_written)]
        versions = _versions(fixed)
        call.replay(frame)
        refuse_unless(versions == _versions(fixed), "it writes to a tensor in place")

        varies = self._has_position(operands) or Growing in map(type, templates)
        if varies:
            self._add_to_recipe(call.replay, operands)
            slots = (x.index for x in templates if type(x) is Slot)
            constants = (x for x in slots if isinstance(self[frame.tensors[x]], Constant))
            self.recipe.fixed.update({slot: frame.tensors[slot] for slot in constants})
        for slot in result_slots:
            self[frame.tensors[slot]] = (
                OfPosition(slot) if varies else self._without_position(operands)
            )

    def follow_op(
        self,
        op: Callable[..., Tensor],
        args: Sequence[object],
        kwargs: dict[str, object],
        result: object,
    ) -> None:
        """Of an op that has run, and needs no token."""
        operands = tensors_in((args, kwargs))
        if not self._has_position(operands):
            for x in tensors_in(result):
                self[x] = self._without_position(operands)
            return
        if not isinstance(result, Tensor):
            raise Refusal("it splits a tensor of positions")

        def as_template(x: object) -> object:
            value = self[x] if isinstance(x, Tensor) else None
            return Slot(value.slot) if isinstance(value, OfPosition) else x

        # The journal's own slots are not negative.
        slot = -1 - len(self.recipe.actions)
        templates = map_leaves(as_template, (args, kwargs))
        self._add_to_recipe(_PositionOp(op, templates[0], templates[1], slot), operands)
        self[result] = OfPosition(slot)
