"""Calls a saved graph with its own signature, though its program takes and gives flat lists."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graph_quant_runtime.errors import GraphQuantError, require
from graph_quant_runtime.program import MAX_RANK, Array, Interface, SavedProgram, can_pass

# An argument or a result as one kind with its content, such as {"array": 0} or {"list": [...]}.
Structure = dict[str, Any]
_CONSTANTS = (bool, int, float, str, type(None))


@functools.lru_cache(256)
def _record_class(fields: tuple[str, ...]) -> Callable[..., object]:
    return collections.namedtuple("Output", fields, rename=True)


def assembled(structure: Structure, arrays: Sequence[object]) -> Any:
    """Returns the result that a structure describes."""
    ((kind, content),) = structure.items()
    if kind == "array":
        return arrays[content]
    if kind == "constant":
        return content
    if kind in ("list", "tuple"):
        items = [assembled(item, arrays) for item in content]
        return items if kind == "list" else tuple(items)
    fields = {key: assembled(item, arrays) for key, item in content}
    return fields if kind == "dict" else _record_class(tuple(fields))(*fields.values())


def as_constant(value: object) -> object:
    """Returns a fixed argument as a file holds it. A dtype or a device is held by its name."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, _CONSTANTS) else str(value)


def _add_leaves(structure: Structure, value: Any, name: str, leaves: dict[int, object]) -> None:
    ((kind, content),) = structure.items()
    if kind == "array":
        leaves[content] = value
    elif kind == "constant":
        require(
            as_constant(value) == content,
            f"{name} was {content!r} when the model was captured, and is fixed at that",
        )
    elif kind == "items":
        keys = [key for key, _ in content]
        if isinstance(value, Mapping):
            fits = value.keys() == set(keys)
        else:
            fits = isinstance(value, list | tuple) and keys == [*range(len(value))]
        require(fits, f"{name} must have exactly the items {keys}, as when it was captured")
        for key, item in content:
            _add_leaves(item, value[key], f"{name}[{key!r}]", leaves)


def _as_array(value: object, name: str, dtype: str | None) -> Array:
    """Returns an input as the library takes it. The program checks its dtype and its shape."""
    try:
        array = np.asarray(value, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise GraphQuantError(f"{name} cannot be read as an array: {error}") from error
    # Python's own numbers have no width, so they take the input's if that keeps their kind.
    if isinstance(value, list | tuple | int | float) and can_pass(array):
        wanted = np.dtype(dtype or "float32")
        if np.can_cast(array.dtype, wanted, "same_kind"):
            narrowed = array.astype(wanted)
            array = narrowed if wanted.kind == "f" or (narrowed == array).all() else array
    if not can_pass(array):
        found = array.dtype if isinstance(value, np.ndarray) else type(value).__name__
        raise GraphQuantError(
            f"{name} must be an array of {dtype or 'numbers'} with at most {MAX_RANK} axes, "
            f"not {found}"
        )
    return array if array.flags.aligned else array.copy()


class Graph:
    def __init__(self, program: SavedProgram, interface: Interface) -> None:
        self._program = program
        self.inputs: list[dict[str, Any]] = interface["inputs"]
        self.outputs: list[dict[str, Any]] = interface["outputs"]
        self.result: Structure = interface["result"]
        self._parameters = {x["name"]: x["value"] for x in interface["parameters"]}
        self._defaults = {
            x["name"]: x["default"] for x in interface["parameters"] if "default" in x
        }

    def flatten(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        """Returns the values of the program's inputs, once it has checked the other arguments."""
        parameters = self._parameters
        given = dict(zip(parameters, args, strict=False))
        is_ambiguous = len(args) > len(parameters) or not given.keys().isdisjoint(kwargs)
        given = {**self._defaults, **given, **kwargs}
        if is_ambiguous or given.keys() != parameters.keys():
            raise GraphQuantError(
                f"the graph takes ({', '.join(parameters)}), and was given {len(args)} "
                f"argument(s) by position and ({', '.join(kwargs)}) by name"
            )
        leaves: dict[int, object] = {}
        for name, structure in parameters.items():
            _add_leaves(structure, given[name], name, leaves)
        return [leaves[index] for index in range(len(self.inputs))]

    def run(self, values: Sequence[object]) -> list[Array]:
        pairs = zip(values, self.inputs, strict=True)
        arrays = [_as_array(value, known["name"], known["dtype"]) for value, known in pairs]
        return self._program.run(arrays, len(self.outputs))

    def __call__(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        return assembled(self.result, self.run(self.flatten(args, kwargs)))
