"""The text in which the `run` and `decode` ops take a program. docs/format.md describes it."""

import itertools
import struct
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from graph_quant._support.calls import map_leaves
from graph_quant._support.errors import require
from graph_quant.program.native_steps import SIZE_STEPS
from graph_quant.program.program import Program, Slot, Step

_MOST_RESULTS = 2**20


def _token(operand: Any) -> str:
    if isinstance(operand, Slot):
        return repr(operand)
    if isinstance(operand, list | tuple):
        return " ".join(["[", *map(_token, operand), "]"])
    if isinstance(operand, float):
        return f"~{struct.pack('>d', operand).hex()}"
    if isinstance(operand, torch.dtype):
        return f":{str(operand).removeprefix('torch.')}"
    if isinstance(operand, str):
        return ":" + urllib.parse.quote(operand, safe="()+", errors="replace")
    return "_" if operand is None else str(int(operand))


def step_text(tensor_count: int, name: object, operands: Sequence[object] = ()) -> str:
    return " ".join([str(tensor_count), str(name), *map(_token, operands)]) + ";"


def to_text(program: Program) -> str:
    """Writes a program of native steps. The text numbers the values in the order they appear."""
    numbered: dict[Slot, Slot] = {}
    tensor_indices, size_indices = itertools.count(), itertools.count()

    def define(slots: Sequence[Slot]) -> int:
        """Numbers the slots, and returns how many of them are tensors."""
        for slot in slots:
            index = next(size_indices if slot.is_size else tensor_indices)
            numbered[slot] = Slot(index, is_size=slot.is_size)
        return sum(not slot.is_size for slot in slots)

    def renumbered(operands: object) -> Any:
        return map_leaves(lambda leaf: numbered[leaf] if type(leaf) is Slot else leaf, operands)

    lines = [step_text(define([*program.inputs, *program.weights]), "inputs")]
    lines += [
        step_text(define(step.results), step.op, renumbered(step.args)) for step in program.steps
    ]
    return "".join([*lines, step_text(0, "return", renumbered(program.outputs))])


def _operands(tokens: Iterator[str]) -> Iterator[Any]:
    for token in tokens:
        mark, rest = token[0], token[1:]
        if mark == "]":
            return
        if mark in "%#":
            yield Slot(int(rest), is_size=mark == "#")
        elif mark == "[":
            yield list(_operands(tokens))
        elif mark == "~":
            yield struct.unpack(">d", bytes.fromhex(rest))[0]
        elif mark == ":":
            dtype = vars(torch).get(rest)
            yield dtype if isinstance(dtype, torch.dtype) else urllib.parse.unquote(rest)
        else:
            yield None if mark == "_" else int(token)


def from_text(text: str, size_count: int) -> Program:
    """Reads a program that takes that many sizes, after its tensors. The text has no names."""
    tensors: list[Slot] = []
    sizes = [Slot(index, is_size=True) for index in range(size_count)]
    inputs: dict[Slot, str] = {}
    steps: list[Step] = []
    outputs: list[Slot] = []
    for line in filter(None, text.split(";")):
        count, name, *tokens = line.split()
        require(int(count) <= _MOST_RESULTS, f"the program is damaged at '{line}'")
        operands = tuple(_operands(iter(tokens)))
        results = [Slot(len(tensors) + index) for index in range(int(count))]
        tensors += results
        if name in SIZE_STEPS:
            results = [Slot(len(sizes), is_size=True)]
            sizes += results
        if name == "inputs":
            inputs = {slot: f"input_{index}" for index, slot in enumerate(results + sizes)}
        elif name == "return":
            outputs += operands
        else:
            steps.append(Step(name, operands, results=tuple(results)))
    return Program(inputs, {}, tuple(steps), outputs)
