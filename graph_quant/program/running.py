"""Runs a program's native steps: each stretch of them becomes one call of the `run` op.

That call has one parallel region and one arena of memory.
"""

import atexit
import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from graph_quant._support.calls import Function
from graph_quant._support.errors import require
from graph_quant.ops import native, ops
from graph_quant.ops.spec import OpSpec
from graph_quant.program.native_steps import FailedGuard, with_references
from graph_quant.program.program import Program, Slot, Step, slots_in
from graph_quant.program.text import from_text, to_text

_parsed = functools.lru_cache(64)(from_text)
_numbers = itertools.count(1)
# Weak references to each `Held`, by its number. The second is there only for its callback.
_held: dict[int, tuple[weakref.ref["Held"], weakref.ref["Held"]]] = {}
# No callback may run once torch is being torn down.
atexit.register(_held.clear)


class Held:
    """Weights that the kernels check once, and keep for as long as this object lives."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self.number = next(_numbers)
        self._is_native = False
        # Neither callback is Python code, since an interrupt that landed in one would be lost.
        forget = functools.partial(_held.pop, self.number)
        _held[self.number] = (
            weakref.ref(self, forget),
            weakref.ref(self, native.releaser(self.number)),
        )

    def ready(self) -> int:
        """Hands the tensors to the kernels once, and returns the `held` argument of an op.

        The op then takes these tensors as its last inputs.
        """
        if not self._is_native and native.current_path() not in (native.REFERENCE, native.FLOAT):
            ops.hold([torch.empty(0, device="cpu"), *self.tensors], self.number)
            self._is_native = True
        return self.number


def interpret(
    text: str,
    inputs: Sequence[Tensor],
    sizes: Sequence[int],
    held: int,
    more_steps: Mapping[str, Function] | None = None,
) -> list[Tensor]:
    """Runs a program's text one step at a time, from Python."""
    holder = _held[held][0]() if held in _held else None
    require(not held or holder is not None, f"no tensors are held under the number {held}")
    weights = holder.tensors if holder else []
    program = with_references(_parsed(text, len(sizes)), more_steps)
    outputs: list[Tensor] = program.run(*inputs, *weights, *sizes)
    return outputs


class ProgramOp(OpSpec):
    """An op that runs steps. Each step checks its own arguments, and handles autocast itself."""

    def describe(self) -> Any:
        return self.reference()

    @classmethod
    def register(cls) -> None:
        cls.implement("CompositeExplicitAutograd", cls.reference)
        cls.implement("AutocastCPU", cls.reference)
        cls.register_for_tracing()


class Run(ProgramOp, op="run"):
    """Runs a program of native steps.

    With `returns_refusal`, a guard that fails gives one result too many in place of an error. Each
    then has the message's bytes. Only TorchScript's own code can raise `torch.jit.Error`.
    """

    steps: str
    inputs: list[Tensor]
    sizes: list[int]
    held: int
    returns_refusal: bool

    def reference(self) -> list[Tensor]:
        try:
            return interpret(self.steps, self.inputs, self.sizes, self.held)
        except FailedGuard as refusal:
            if not self.returns_refusal:
                raise
            message = torch.tensor([*str(refusal).encode()], dtype=torch.uint8, device="cpu")
            return [message] * (len(_parsed(self.steps, len(self.sizes)).outputs) + 1)


class Hold(ProgramOp, op="hold"):
    """Gives the kernels a `Held` list of tensors. The reference needs no copy of it."""

    def reference(self) -> list[Tensor]:
        return []


def _as_one_call(steps: list[Step], weights: Mapping[Slot, str], read_later: set[Slot]) -> Step:
    """Returns the call of `run` for a stretch of native steps."""
    made = [slot for step in steps for slot in step.results]
    read = dict.fromkeys(slot for step in steps for slot in step.reads)
    for slot in made:
        read.pop(slot, None)
    sizes = [slot for slot in read if slot.is_size]
    # The weights come last, where `BoundProgram` can take them off.
    tensors = sorted((slot for slot in read if not slot.is_size), key=weights.__contains__)
    outputs = [slot for slot in made if slot in read_later]
    text = to_text(Program(dict.fromkeys(tensors + sizes, ""), {}, tuple(steps), outputs))
    return Step(
        ops.run.default,
        (text, tensors, sizes),
        results=tuple(outputs),
        gives_list=True,
        is_guard=any(step.is_guard for step in steps),
    )


def bundled(program: Program) -> Program:
    """Returns the same program with one call of `run` for each stretch of native steps."""
    read_later = set(slots_in(program.outputs))
    stretches: list[list[Step]] = []
    for is_native, backwards in itertools.groupby(reversed(program.steps), lambda x: x.is_native):
        steps = list(backwards)[::-1]
        stretches.append([_as_one_call(steps, program.weights, read_later)] if is_native else steps)
        read_later.update(slot for step in steps for slot in step.reads)
    return program.with_steps(step for steps in reversed(stretches) for step in steps)


def _run_with_held(held: Held, text: str, tensors: list[Tensor], sizes: list[int]) -> Any:
    return ops.run.default(text, tensors, sizes, held.ready())


class BoundProgram:
    """A program with its weights, as a function of its inputs, for repeated calls.

    `runnable` is the result of `bundled`, which callers keep since it takes time to make.
    """

    def __init__(self, program: Program, runnable: Program, weights: Sequence[Tensor]) -> None:
        self.program, self.weights = program, weights
        by_slot = dict(zip(program.weights, weights, strict=True))

        def holding_weights(step: Step) -> Step:
            if step.op is not ops.run.default:
                return step
            text, tensors, sizes = step.args
            # The dispatcher needs one tensor to find the kernel by.
            passed = max(1, sum(slot not in by_slot for slot in tensors))
            held = Held([by_slot[slot] for slot in tensors[passed:]])
            return replace(step, op=_run_with_held, args=(held, text, tensors[:passed], sizes))

        steps = tuple(map(holding_weights, runnable.steps))
        # Only the weights that no `run` holds are passed at each call.
        unheld = {x: program.weights[x] for step in steps for x in step.reads if x in by_slot}
        self._runnable = replace(runnable, weights=unheld, steps=steps)
        self._unheld = [by_slot[slot] for slot in unheld]

    def __call__(self, *inputs: object) -> Any:
        return self._runnable.run(*inputs, *self._unheld)

    def __repr__(self) -> str:
        return f"<a program of {len(self.program.steps)} steps>"
