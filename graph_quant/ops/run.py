"""The text of the `run` op's steps, and its reference, which calls them one by one."""

import functools
import itertools
import struct
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graph_quant.ops import native
from graph_quant.ops.checks import require
from graph_quant.ops.schemas import STEP_OPS

_BETWEEN: dict[str, Callable[..., Any]] = {
    "cat": torch.cat,
    "pad": torch.constant_pad_nd,
    "slice": torch.ops.aten.slice,
    "sym_size": Tensor.size,
    **{
        name: getattr(Tensor, name)
        for name in (
            "add contiguous flatten movedim mul permute reshape select split_with_sizes sub "
            "to transpose unflatten unsqueeze"
        ).split()
    },
}


@dataclass(frozen=True)
class Slot:
    """The index of a tensor or of a size: first the op's own, then each step's results."""

    index: int
    is_size: bool = False


def _token(operand: Any) -> str:
    if isinstance(operand, Slot):
        return f"{'#' if operand.is_size else '%'}{operand.index}"
    if isinstance(operand, list | tuple):
        return " ".join(["[", *map(_token, operand), "]"])
    if isinstance(operand, float):
        return f"~{struct.pack('>d', operand).hex()}"
    if isinstance(operand, str | torch.dtype):
        return f":{str(operand).removeprefix('torch.')}"
    return "_" if operand is None else str(int(operand))


def step_text(tensor_count: int, name: str, operands: Sequence[object] = ()) -> str:
    return " ".join([str(tensor_count), name, *map(_token, operands)]) + ";"


def _operands(tokens: Iterator[str]) -> Iterator[Any]:
    for token in tokens:
        mark, rest = token[0], token[1:]
        if mark == "]":
            return
        if mark in "%#":
            yield Slot(int(rest), mark == "#")
        elif mark == "[":
            yield list(_operands(tokens))
        elif mark == "~":
            yield struct.unpack(">d", bytes.fromhex(rest))[0]
        elif mark == ":":
            yield dtype if isinstance(dtype := vars(torch).get(rest), torch.dtype) else rest
        else:
            yield None if mark == "_" else int(token)


@functools.lru_cache(64)
def _parsed(text: str) -> list[tuple[str, list[Any]]]:
    lines = [line.split() for line in text.split(";") if line]
    return [(line[1], list(_operands(iter(line[2:])))) for line in lines if line[1] != "inputs"]


class Held:
    """Tensors that follow a run's own inputs, for as long as this object lives."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors, self.number, self._is_native = tensors, next(_numbers), False
        _held[self.number] = self
        weakref.finalize(self, native.release, self.number).atexit = False

    def ready(self) -> int:
        """The `held` argument."""
        if not self._is_native and native.current_path() != native.REFERENCE:
            torch.ops.graph_quant.hold([torch.empty(0, device="cpu"), *self.tensors], self.number)
            self._is_native = True
        return self.number


_numbers = itertools.count(1)
_held: "weakref.WeakValueDictionary[int, Held]" = weakref.WeakValueDictionary()


def hold(tensors: Sequence[Tensor], number: int) -> list[Tensor]:
    """Only the kernels need a copy of the list."""
    return []


def run(steps: str, inputs: Sequence[Tensor], sizes: Sequence[int], held: int = 0) -> list[Tensor]:
    return interpret(steps, inputs, sizes, held, {})


def interpret(
    steps: str,
    inputs: Sequence[Tensor],
    sizes: Sequence[int],
    held: int,
    more_steps: Mapping[str, Callable[..., object]],
) -> list[Tensor]:
    between = {**_BETWEEN, **more_steps}
    require(not held or held in _held, f"no tensors are held under the number {held}")
    tensors, sizes = [*inputs, *(_held[held].tensors if held else ())], list(sizes)

    def value(operand: object) -> Any:
        if isinstance(operand, Slot):
            return (sizes if operand.is_size else tensors)[operand.index]
        return [*map(value, operand)] if isinstance(operand, list) else operand

    outputs: list[Tensor] = []
    for name, operands in _parsed(steps):
        if name == "return":
            outputs += value(operands)
            continue
        require(
            name in STEP_OPS or name in between,
            f"the program has the step '{name}', which needs a newer graph-quant",
        )
        with torch.no_grad():
            result = (between.get(name) or getattr(torch.ops.graph_quant, name))(*value(operands))
        if name == "sym_size":
            sizes.append(result)
        else:
            tensors += [result] if isinstance(result, Tensor) else result
    return outputs
