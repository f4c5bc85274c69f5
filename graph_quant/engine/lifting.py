"""Finds the ATen ops behind one call of a torch function, without computing them."""

import inspect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graph_quant._support.calls import Args, Function, Kwargs, leaves_of, map_leaves
from graph_quant._support.compat import torch_dispatch, torch_ops
from graph_quant._support.compat.torch_ops import OpOverload
from graph_quant._support.tracing import tracing
from graph_quant.engine.inference import INDEXING, can_wait, infer
from graph_quant.engine.layouts import Layout, signature
from graph_quant.engine.memo import Memo
from graph_quant.graph.nodes import aten
from graph_quant.program.program import Slot, Step, slots_in
from graph_quant_runtime.locks import cached_property

# These read no values.
DESCRIPTIONS = frozenset(
    "__len__ device dim dtype element_size get_device is_complex is_contiguous is_cpu is_cuda "
    "is_floating_point is_meta is_mps is_nested is_quantized is_sparse layout ndim ndimension "
    "nelement numel requires_grad shape size stride".split()
)
# These may return their input without calling any op.
_MAY_DO_NOTHING = frozenset(
    "__getitem__ bfloat16 bool contiguous cpu double float half int long to type type_as".split()
)
# Tensor's other methods that are written in Python do more than call ops. If `__repr__` failed on
# a stand-in, it would leave the thread's dispatch keys changed.
_PYTHON_METHODS = frozenset(
    "__len__ __pow__ __rdiv__ __rmatmul__ __rpow__ __rsub__ __rtruediv__ norm pow split "
    "unflatten".split()
)
# The sizes that these are given are a plan's inputs. Other ops' numbers are fixed in a plan.
_TAKE_SIZES = {
    *(aten.reshape.default, aten.expand.default, aten.unflatten.int, aten.repeat.default),
    *(aten.slice.Tensor, aten.narrow.default, aten.pad.default, aten.constant_pad_nd.default),
}
_FIXED_SIZES = (0, -1, 2**63 - 1)


@dataclass(frozen=True, eq=False)
class Call:
    """The ATen ops behind one call of a torch function.

    Its values are numbered: first its tensor arguments, then each step's results.
    """

    steps: tuple[Step, ...]
    sizes: tuple[int, ...]
    layouts: tuple[Layout, ...]
    # Each result that is a view, with the value in whose memory it lies.
    views: tuple[tuple[int, int], ...]
    operand_count: int
    # What it returns, with a Slot for each tensor.
    result: Any
    # Whether the last value is to take the first argument's place.
    is_in_place: bool

    @cached_property
    def outline(self) -> Hashable:
        """A key for calls that differ only in their sizes. It is a string, which keeps its hash."""
        steps = [(x.op, x.args, x.kwargs, x.results) for x in self.steps]
        return repr((steps, [layout.outline for layout in self.layouts]))

    @cached_property
    def is_usual(self) -> bool:
        """Whether it only gives one new tensor."""
        return type(self.result) is Slot and not (self.is_in_place or self.has_indices)

    @cached_property
    def viewed_operands(self) -> list[int]:
        """The operands whose memory the call writes to, or that a result lies in."""
        viewed = {base for _, base in self.views if base < self.operand_count}
        return [0] if self.is_in_place else sorted(viewed)

    @cached_property
    def has_indices(self) -> bool:
        return any(step.op in INDEXING for step in self.steps)


class _CannotWait(Exception):
    pass


class _StandIn(Tensor):
    slot: Slot
    __torch_function__ = torch_dispatch.PASS_FUNCTIONS_ON

    @classmethod
    def __torch_dispatch__(cls, *_: object) -> object:
        raise _CannotWait


def _uses_default_dtype(arguments: list[object], results: Sequence[Layout]) -> bool:
    """Whether an op makes floats of integers alone. That dtype could change while it waits."""

    def is_inexact(dtype: object) -> bool:
        return isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)

    if any(is_inexact(x.dtype if isinstance(x, Tensor) else x) for x in arguments):
        return False
    has_fraction = any(isinstance(x, float | complex) for x in arguments)
    return has_fraction or any(is_inexact(x.dtype) for x in results)


class _Lifter(torch_ops.OpWatcher):
    """A dispatch mode that turns each op on stand-ins into a step."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.sizes: list[int] = []
        self.layouts: list[Layout] = []
        self.bases: list[int] = []
        self.was_called = self.is_in_place = False

    def stand_in(self, layout: Layout, base: int | None = None) -> _StandIn:
        tensor = torch_dispatch.without_memory(
            _StandIn, layout.shape, layout.strides, layout.dtype, tells_of_readers=False
        )
        tensor.slot = Slot(len(self.layouts))
        self.bases.append(len(self.layouts) if base is None else base)
        self.layouts.append(layout)
        return tensor

    def slot_of(self, value: object) -> object:
        if isinstance(value, Tensor) and not isinstance(value, _StandIn):
            raise _CannotWait
        return value.slot if isinstance(value, _StandIn) else value

    def _layout_of(self, value: object) -> object:
        slot = self.slot_of(value)
        return self.layouts[slot.index] if isinstance(slot, Slot) else value

    def _size_slot(self, number: object) -> object:
        if type(number) is not int or number in _FIXED_SIZES:
            return number
        self.sizes.append(number)
        return Slot(len(self.sizes) - 1, is_size=True)

    def _add_step(
        self, op: OpOverload, args: Args, kwargs: Kwargs, results: list[_StandIn], *, is_list: bool
    ) -> None:
        # The passes change strides, which a reshape does not mind.
        op = aten.reshape.default if op is aten.view.default else op
        op = aten.reshape_as.default if op is aten.view_as.default else op
        args, kwargs = map_leaves(self.slot_of, (args, kwargs))
        if op in _TAKE_SIZES:
            names = torch_ops.named_arguments(op, args, kwargs)
            sizes = torch_ops.size_arguments(op) - {"step"}
            args = tuple(
                map_leaves(self._size_slot, x) if name in sizes else x
                for name, x in zip(names, args, strict=False)
            )
        slots = tuple(x.slot for x in results)
        self.steps.append(Step(op, args, kwargs, slots, gives_list=is_list))

    def _write(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Tensor:
        """Lifts `x.add_(y)` as `x + y`, where that has the same shape and dtype."""
        target, twin = args[0], torch_ops.out_of_place(op)
        if twin is None or twin is op or self.steps or self.slot_of(target) != Slot(0):
            raise _CannotWait
        result = self.__torch_dispatch__(twin, (), args, kwargs)
        if result is not target:
            assert isinstance(result, _StandIn)
            layout = self.layouts[0]
            if not layout.is_dense or (result.shape, result.dtype) != (layout.shape, layout.dtype):
                raise _CannotWait
            if self.bases[-1] != result.slot.index:
                raise _CannotWait
            self.layouts[-1], self.is_in_place = layout, True
        return target

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        self.was_called = True
        if self.is_in_place:
            raise _CannotWait
        if op.namespace == "aten" and torch_ops.schema(op).is_mutable:
            return self._write(op, args, kwargs)
        if not can_wait(op, torch_ops.named_arguments(op, args, kwargs)):
            raise _CannotWait
        found = infer(op, *map_leaves(self._layout_of, (args, kwargs)))
        leaves = leaves_of((args, kwargs))
        if found is None or _uses_default_dtype(leaves, found.layouts):
            raise _CannotWait
        first = next(x for x in leaves if isinstance(x, _StandIn))
        if found.is_input:
            return first
        base = self.bases[first.slot.index] if found.is_view else None
        results = [self.stand_in(layout, base) for layout in found.layouts]
        self._add_step(op, args, kwargs, results, is_list=found.is_list)
        if not found.is_list:
            return results[0]
        return results if len(torch_ops.schema(op).returns) == 1 else tuple(results)


def name_of(function: Any) -> str:
    """Returns a function's name. A property's getter goes by the property's name."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def _lift(function: Function, args: Args, kwargs: Kwargs) -> Call | None:
    lifter, name = _Lifter(), name_of(function)
    is_python_method = inspect.isfunction(function) and function in vars(Tensor).values()
    if is_python_method and name not in _PYTHON_METHODS:
        return None
    args, kwargs = map_leaves(
        lambda x: lifter.stand_in(x) if isinstance(x, Layout) else x, (args, kwargs)
    )
    operand_count = len(lifter.layouts)
    try:
        torch_dispatch.push_dispatch_mode(lifter)
        with torch_dispatch.without_function_modes(), torch_dispatch.with_whole_ops():
            result = function(*args, **kwargs)
        if name in DESCRIPTIONS:
            signature(result)
        elif isinstance(result, Tensor):
            result = lifter.slot_of(result)
        else:
            result = type(result)([lifter.slot_of(x) for x in result])
            if not all(isinstance(x, Slot) for x in result):
                return None
    except Exception:
        # The real call then gives the real error.
        return None
    finally:
        torch_dispatch.pop_dispatch_mode(lifter)
    if not (lifter.was_called or name in DESCRIPTIONS or name in _MAY_DO_NOTHING):
        return None
    # It may return its first argument, if it computes nothing else.
    returned = [x.index for x in slots_in(list(result) if isinstance(result, tuple) else result)]
    returns_first = result == Slot(0) and bool(args) and isinstance(args[0], _StandIn)
    is_idle = returns_first and (lifter.is_in_place or not lifter.steps)
    if not is_idle and (lifter.is_in_place or min(returned, default=operand_count) < operand_count):
        return None
    return Call(
        tuple(lifter.steps),
        tuple(lifter.sizes),
        tuple(lifter.layouts),
        tuple((view, base) for view, base in enumerate(lifter.bases) if view != base),
        operand_count,
        result,
        is_in_place=lifter.is_in_place,
    )


_known: Memo[Hashable, Call | None] = Memo(2**13)


def lifted(function: Function, args: Args, kwargs: Kwargs) -> Call | None:
    """Returns the ops behind a call, or None if it cannot be deferred or would fail.

    Each tensor is given as its `Layout`.
    """
    key = function, signature((args, kwargs))
    if key in _known:
        return _known.get(key)
    # What runs on stand-ins is not the model's code.
    with tracing(None):
        return _known.keep(key, _lift(function, args, kwargs))
