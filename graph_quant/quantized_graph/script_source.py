"""Writes a graph's program as TorchScript source.

Tracing the graph would bake the example's sizes in, and scripting FX's own code loses its guards.
"""

import functools
import json
import math
import operator
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from graph_quant._support.compat import torch_ops
from graph_quant._support.errors import GraphQuantError
from graph_quant.graph import guards
from graph_quant.graph.editing import find
from graph_quant.graph.keywords import safe_name
from graph_quant.graph.module import Branch, copy_graph
from graph_quant.graph.nodes import aten
from graph_quant.ops import ops
from graph_quant.passes._public import has_run
from graph_quant.passes.lower_to_program import call_method, call_module, lower_to_program
from graph_quant.passes.skip_padding import pack_padding
from graph_quant.program.program import Program, Slot, Step
from graph_quant.program.running import bundled
from graph_quant.program.size_rules import text_of
from graph_quant.record import own_summary

_TEMPLATES: dict[Hashable, str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.floordiv: "{} // {}",
    operator.mod: "{} % {}",
    operator.eq: "{} == {}",
    operator.ne: "{} != {}",
    operator.lt: "{} < {}",
    operator.le: "{} <= {}",
    operator.gt: "{} > {}",
    operator.ge: "{} >= {}",
    operator.and_: "{} & {}",
    operator.or_: "{} | {}",
    operator.xor: "{} ^ {}",
    operator.matmul: "{} @ {}",
    operator.pow: "{} ** {}",
    operator.neg: "-{}",
    operator.invert: "~{}",
    operator.abs: "abs({})",
    torch.sym_not: "not {}",
    torch.sym_int: "int({})",
    torch.sym_float: "float({})",
    torch.sym_max: "max({}, {})",
    torch.sym_min: "min({}, {})",
    torch.sym_ite: "{1} if {0} else {2}",
    torch.sym_sum: "sum({})",
    math.trunc: "int({})",
    round: "int(round(float({})))",
    aten.sym_size.int: "{}.size({})",
    aten.sym_stride.int: "{}.stride({})",
    aten.sym_numel.default: "{}.numel()",
    aten.sym_storage_offset.default: "{}.storage_offset()",
    aten.lift_fresh_copy.default: "{}.clone()",
}
# TorchScript holds a dtype as an int, so it would take this for a view to a size.
_UNLOWERABLE = (aten.view.dtype,)
_HINTS = (aten.sym_constrain_range.default, aten.sym_constrain_range_for_size.default)
# TorchScript's `%` kills the process on a zero; its `//` raises.
_SAFE_MOD = "({0} - {0} // {1} * {1})"

# A guard as pairs of a failing condition and its message, both as source.
_Checks = list[tuple[str, str]]
# Gives the source of a value.
_Text = Callable[[Any], str]


def _tensor_checks(
    text: _Text, value: Slot, name: str, dtype: torch.dtype, sizes: list[int]
) -> _Checks:
    x = text(value)
    message = guards.tensor_message(name, dtype, sizes)
    wrong = [f"{x}.dim() != {len(sizes)}", f"{x}.dtype != {dtype}", f"not {x}.is_cpu"]
    wrong += [f"{x}.size({axis}) != {size}" for axis, size in enumerate(sizes) if size >= 0]
    found = f"{message + '; this one has shape '!r} + str({x}.shape) + {'. ' + guards.WAY_OUT!r}"
    return [(f"not isinstance({x}, Tensor)", repr(message)), (" or ".join(wrong), found)]


def _constant_checks(text: _Text, value: Slot, name: str, expected: object) -> _Checks:
    x = text(value)
    message = repr(guards.constant_message(name, expected))
    if expected is None:
        # TorchScript takes `is None` for false on a value of type Any.
        return [(f"not isinstance({x}, NoneType)", message)]
    kind = {torch.dtype: "int", torch.device: "torch.device"}.get(type(expected))
    kind = kind or type(expected).__name__
    return [(f"not isinstance({x}, {kind})", message), (f"{x} != {text(expected)}", message)]


def _items_checks(text: _Text, value: Slot, name: str, keys: list[Any]) -> _Checks:
    x = text(value)
    message = repr(guards.items_message(name, keys))
    wrong = [f"len({x}) != {len(keys)}"]
    wrong += [f"{key!r} not in {x}" for key in keys if isinstance(key, str)]
    return [(f"{x} is None", message), (" or ".join(wrong), message)]


def _not_all_checks(
    text: _Text, sizes: list[Slot], value: int, unless: list[Slot], condition: str
) -> _Checks:
    def all_equal(group: list[Slot]) -> str:
        return " and ".join(f"{text(size)} == {value}" for size in group) or "False"

    fails = f"{all_equal(sizes)} and not ({all_equal(unless)})"
    return [(fails, repr(guards.shape_message(condition)))]


def _size_checks(text: _Text, inputs: list[Slot], rule: str, condition: str) -> _Checks:
    def size(index: int, axis: int) -> str:
        return f"{text(inputs[index])}.size({axis})"

    holds = text_of(json.loads(rule), size, mod=_SAFE_MOD)
    return [(f"not {holds}", text(guards.shape_message(condition)))]


def _span(x: str) -> tuple[str, str]:
    """Returns the source of the bytes of its storage at which a tensor starts and ends."""
    steps = f"sum([({x}.size(axis) - 1) * {x}.stride(axis) for axis in range({x}.dim())])"
    offset, size = f"{x}.storage_offset()", f"{x}.element_size()"
    return f"{offset} * {size}", f"({offset} + {steps} + 1) * {size}"


def _apart_checks(text: _Text, written: Slot, others: list[Slot], name: str) -> _Checks:
    def overlaps(other: Slot) -> str:
        start, end = _span(text(written))
        other_start, other_end = _span(text(other))
        storage, other_storage = (f"{text(x)}.as_strided([0], [1], 0)" for x in (written, other))
        meets = f"{start} < {other_end} and {other_start} < {end}"
        return f"{text(other)}.numel() > 0 and {storage}.is_set_to({other_storage}) and {meets}"

    message = text(guards.overlap_message(name))
    return [(f"{text(written)}.numel() > 0 and {overlaps(other)}", message) for other in others]


def _gradient_guard(text: _Text, step: Step) -> list[str]:
    """Returns the guard's statements. Only a call that wants a gradient runs its Python op."""
    result = text(step.results[0])
    inputs = [*map(text, step.args[1])]
    is_wanted = " or ".join(f"{x}.requires_grad" for x in inputs)
    call = f"torch.ops.graph_quant.forbid_gradient({result}, [{', '.join(inputs)}])"
    return [
        f"{result} = {text(step.args[0])}",
        f"if isinstance({result}, Tensor) and ({is_wanted}): {result} = {call}",
    ]


def _guarded_run(text: _Text, step: Step) -> list[str]:
    """Returns the statements for a call of `run` that has guards, which raise as the others do."""
    steps, tensors, sizes = map(text, step.args)
    sizes = f"torch.jit.annotate(List[int], {sizes})"
    codes = "torch.jit.annotate(List[int], gq_run[0].long().tolist())"
    message = f"''.join([chr(gq_code) for gq_code in {codes}])"
    return [
        f"gq_run = torch.ops.graph_quant.run({steps}, {tensors}, {sizes}, 0, True)",
        f"if len(gq_run) > {len(step.results)}: raise RuntimeError({message})",
        *(f"{text(result)} = gq_run[{index}]" for index, result in enumerate(step.results)),
    ]


_GUARD_WRITERS: dict[Hashable, Callable[..., _Checks]] = {
    guards.check_tensor: _tensor_checks,
    guards.check_constant: _constant_checks,
    guards.check_items: _items_checks,
    guards.check_sizes: _size_checks,
    guards.check_apart: _apart_checks,
    guards.check_not_all: _not_all_checks,
    guards.check_shapes: lambda text, holds, condition: [
        (f"not {text(holds)}", repr(guards.shape_message(condition)))
    ],
    aten._assert_scalar.default: lambda text, holds, message: [
        (f"not {text(holds)}", repr(message))
    ],
}


def cannot_lower(what: object, why: str) -> GraphQuantError:
    return GraphQuantError(
        f"cannot lower {what} to TorchScript: {why}. "
        "Run the quantized module as it is, or save it as .pt2."
    )


def _annotation(kind: object) -> str:
    if kind is None or kind is Tensor:
        return "Tensor"
    if (origin := typing.get_origin(kind)) is None:
        return "Any" if kind is Any else str(getattr(kind, "__name__", kind))
    parts = [_annotation(part) for part in typing.get_args(kind) if part is not type(None)]
    name = origin.__name__.capitalize() if origin in (list, tuple, dict) else "Optional"
    return f"{name}[{', '.join(parts)}]"


def is_fused(module: fx.GraphModule) -> bool:
    settings = own_summary(module).config
    return bool(settings.get("fuse")) if settings else has_run("fuse", module)


def program_of(module: fx.GraphModule) -> Program:
    """Returns the program that a call of the graph runs. Its weights are the graph's attributes."""
    if is_fused(module) and (own_summary(module).config or {}).get("skip_padding"):
        module = copy_graph(module)
        pack_padding(module.graph)
    may_use_our_ops = is_fused(module) and not own_summary(module).portable
    return lower_to_program(module.graph, native_steps=may_use_our_ops)


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> type:
    make: Any = typing.NamedTuple
    return make(name, [(field, Tensor) for field in fields])


class Source:
    """A graph's source: `lines` is the body of a module class, and `names` are its globals."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self.names: dict[str, Any] = {
            "torch": torch,
            "Tensor": Tensor,
            "NoneType": type(None),
            "math": math,
        }
        self.names.update({n: getattr(typing, n) for n in "Any Dict List Optional Tuple".split()})
        self._program = bundled(program_of(module))
        self._is_captured = bool(find(module, guards.check_tensor))
        self._records = {
            x for step in self._program.steps if isinstance(step.op, type) for x in step.results
        }
        placeholders = module.graph.find_nodes(op="placeholder")
        parameters = ", ".join(["self", *map(self._parameter, placeholders)])
        # Each line, with the op that it came from.
        self.lines: list[tuple[str, object]] = [(f"def forward({parameters}):", None)]
        for step in self._program.steps:
            self.lines += [(f"    {line}", step.op) for line in self._statements(step)]
        self.lines.append((f"    return {self._value(self._program.outputs)}", None))

    def _is_tensor(self, value: object) -> bool:
        return isinstance(value, Slot) and not value.is_size and value not in self._records

    def _variable(self, slot: Slot) -> str:
        if slot in self._program.weights:
            return self._attribute(self._program.weights[slot])
        return self._program.inputs.get(slot, f"gq_v_{slot.index}")

    def _parameter(self, node: Node) -> str:
        kind = node.type
        if kind is None and node.args:
            kind = typing.Optional[Tensor] if node.args[0] is None else type(node.args[0])  # noqa: UP045
        default = f" = {self._value(node.args[0])}" if node.args else ""
        return f"{node.target}: {_annotation(kind)}{default}"

    def _global(self, value: object, stem: str) -> str:
        known = (name for name, x in self.names.items() if x is value)
        name = next(known, f"gq_{stem}_{len(self.names)}")
        self.names[name] = value
        return name

    def _value(self, value: object) -> str:
        if isinstance(value, Slot):
            return self._variable(value)
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        if isinstance(value, tuple):
            return f"({''.join(f'{self._value(item)}, ' for item in value)})"
        if isinstance(value, list):
            return f"[{', '.join(map(self._value, value))}]"
        if isinstance(value, Mapping):
            return self._dict(value)
        if value == -(2**63):
            return f"({1 - 2**63} - 1)"
        # Dtypes, layouts and memory formats print as their own names.
        return repr(value)

    def _dict(self, items: Mapping[Any, Any]) -> str:
        text = ", ".join(f"{key!r}: {self._value(item)}" for key, item in items.items())
        if all(map(self._is_tensor, items.values())):
            return f"{{{text}}}"
        return f"torch.jit.annotate(Dict[{type(next(iter(items))).__name__}, Any], {{{text}}})"

    def _index(self, index: object) -> str:
        if isinstance(index, tuple):
            return ", ".join(map(self._index, index))
        if isinstance(index, slice):
            parts = (index.start, index.stop, index.step)
            return ":".join("" if part is None else self._value(part) for part in parts)
        return "..." if index is Ellipsis else self._value(index)

    def _typed(self, value: object, kind: str) -> str:
        """Returns the source of a literal, in the type that an op's schema gives it."""
        if kind.startswith("Optional[") and value is not None:
            kind = kind[len("Optional[") : -1]
        if kind.startswith("List[") and isinstance(value, list | tuple):
            items = f"[{', '.join(self._typed(item, kind[5:-1]) for item in value)}]"
            is_plain = value and "Optional" not in kind
            return items if is_plain else f"torch.jit.annotate({kind}, {items})"
        if kind == "float" and value is not None and not isinstance(value, float):
            return f"float({self._value(value)})"
        return self._value(bool(value) if kind == "bool" and isinstance(value, int) else value)

    def _arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
        keywords = (f"{name}={self._value(value)}" for name, value in kwargs.items())
        return ", ".join([*map(self._value, args), *keywords])

    def _op_call(self, op: torch_ops.OpOverload, step: Step) -> str:
        if op in _UNLOWERABLE:
            raise cannot_lower(op, "TorchScript has no such op")
        kinds = {x.name: x.type.annotation_str for x in torch_ops.schema(op).arguments}
        given = [*map(self._typed, step.args, kinds.values())]
        given += [f"{name}={self._typed(x, kinds[name])}" for name, x in step.kwargs.items()]
        return f"torch.ops.{'.'.join(torch_ops.overload_packet_name(op))}({', '.join(given)})"

    def _attribute(self, target: str) -> str:
        path = "self"
        for part in target.split("."):
            path = f"{path}.{part}" if part.isidentifier() else f"getattr({path}, {part!r})"
        return path

    def _expression(self, step: Step) -> str:
        target, args, kwargs = step.op, step.args, step.kwargs
        if target is call_method:
            return f"{self._value(args[1])}.{args[0]}({self._arguments(args[2:], kwargs)})"
        if target is call_module:
            layer, args = args[0], args[1:]
            if isinstance(self._module.get_submodule(self._program.weights[layer]), Branch):
                operands = self._arguments(args[1:], {})
                then = f"{self._value(layer)}.then({operands})"
                otherwise = f"{self._value(layer)}.otherwise({operands})"
                return f"{then} if bool({self._value(args[0])}) else {otherwise}"
            return f"{self._value(layer)}({self._arguments(args, kwargs)})"
        if target is operator.getitem:
            return f"{self._value(args[0])}[{self._index(args[1])}]"
        if target is getattr:
            return f"{self._value(args[0])}.{args[1]}"
        if target is operator.mod and self._is_captured and isinstance(args[1], Slot):
            return _SAFE_MOD.format(*map(self._value, args))
        if target in _TEMPLATES:
            text = _TEMPLATES[target].format(*(f"({self._value(arg)})" for arg in args))
            # A captured graph applies Python's operators to sizes only, and these must stay ints.
            is_int_power = target is operator.pow and self._is_captured and isinstance(args[1], int)
            return f"int({text})" if is_int_power and args[1] >= 0 else text
        if isinstance(target, torch_ops.OpOverload):
            return self._op_call(target, step)
        if isinstance(target, type):
            return self._record(target, kwargs)
        return f"{self._global(target, 'function')}({self._arguments(args, kwargs)})"

    def _record(self, kind: type, fields: Mapping[str, object]) -> str:
        """Returns the source of an output object, without its class, which the loader may lack."""
        if not issubclass(kind, tuple):
            return self._dict(fields)
        is_plain = all(safe_name(name) == name for name in (kind.__name__, *fields))
        if not (is_plain and all(map(self._is_tensor, fields.values()))):
            return self._value(tuple(fields.values()))
        named = _named_tuple(kind.__name__, tuple(fields))
        return f"{self._global(named, 'record')}({self._arguments((), fields)})"

    def _statements(self, step: Step) -> list[str]:
        results = [*map(self._value, step.results)]
        if step.op in _HINTS:
            return []
        if step.op is operator.setitem:
            where, index, value = step.args
            return [f"{self._value(where)}[{self._index(index)}] = {self._value(value)}"]
        if step.op is guards.without_gradient:
            return _gradient_guard(self._value, step)
        if step.op is ops.run.default and step.is_guard:
            return _guarded_run(self._value, step)
        if write := _GUARD_WRITERS.get(step.op):
            checks = write(self._value, *step.args)
            lines = [f"if {fails}: raise RuntimeError({message})" for fails, message in checks]
            return lines + [f"{result} = {self._value(step.args[0])}" for result in results]
        expression = self._expression(step)
        if step.gives_list and results:
            return [f"{', '.join(results)}, = {expression}"]
        return [f"{results[0]} = {expression}" if results else expression]
