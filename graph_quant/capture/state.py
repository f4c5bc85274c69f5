"""Finds what a model changes in itself when it is called, so that its graph can do the same.

Tensors become the graph's own state. Anything else that every call changes, such as a counter, is
hidden while the model is exported, and the capture is refused if the model tries to read it.
"""

import dataclasses
import types
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_modules, torch_trees
from graph_quant._support.copying import Isolation
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.tensors import storage_of
from graph_quant.capture.call import Call, Outcome, outcome, perturbed

_MOST_LEVELS = 4
_MOST_ITEMS = 4096
_VALUES = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)
_OPAQUE = (Tensor, nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


class Unreadable:
    """A stand-in for hidden state. It allows updates, and any read refuses the capture."""

    def __init__(self, name: str) -> None:
        vars(self)["_name"] = name

    def _same(self, *args: object, **kwargs: object) -> "Unreadable":
        return self

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise cannot_keep(vars(self)["_name"])

    def __getattr__(self, name: str) -> "Unreadable":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        given = torch_trees.tree_flatten((args, kwargs))[0]
        next(x for x in given if isinstance(x, cls))._refuse()

    __add__ = __radd__ = __sub__ = __call__ = __getitem__ = __setitem__ = _same
    __setattr__ = __delitem__ = _same  # type: ignore[assignment, misc]
    __bool__ = __index__ = __int__ = __float__ = __len__ = __iter__ = __contains__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __mul__ = __rmul__ = _refuse
    __hash__ = object.__hash__


def cannot_keep(name: str) -> GraphQuantError:
    return GraphQuantError(
        f"the model keeps state in {name} that a graph cannot keep; hold it in a tensor of one "
        "shape, pass it in and return it, or use graph_quant.quantize_dynamic"
    )


def _parts(value: object, levels: int = _MOST_LEVELS) -> Iterator[Any]:
    """Yields the value and all that it holds."""
    yield value
    if not levels or isinstance(value, (*_VALUES, *_OPAQUE)):
        return
    if isinstance(value, dict | list | tuple | set | deque):
        yield len(value)
        items: Any = value.values() if isinstance(value, dict) else value
        inner = list(items) if len(value) <= _MOST_ITEMS else []
    else:
        inner = list(getattr(value, "__dict__", {}).values())
    for item in inner:
        yield from _parts(item, levels - 1)


def _is_same(a: object, b: object) -> bool:
    if type(a) is type(b) and isinstance(a, dict | list | tuple):
        # Their items are compared next.
        return True
    return a is b or (type(a) is type(b) and isinstance(a, _VALUES) and a == b)


class Snapshot:
    """Each parameter, buffer and attribute of a model, by its name."""

    def __init__(self, model: nn.Module) -> None:
        self.holders: dict[str, tuple[dict[str, Any], str]] = {
            f"{prefix}.{key}".lstrip("."): (holder, key)
            for prefix, module in model.named_modules()
            for holder in torch_modules.tensor_holders(module)
            for key in holder
            if not torch_modules.is_bookkeeping(module, key)
        }
        self.parts = {name: [*_parts(holder[key])] for name, (holder, key) in self.holders.items()}

    def value(self, name: str) -> Any:
        return self.parts.get(name, [None])[0]

    def put(self, name: str, value: object) -> None:
        holder, key = self.holders[name]
        holder[key] = value

    def changed_since(self, before: "Snapshot", written: frozenset[int] = frozenset()) -> set[str]:
        def differs(name: str) -> bool:
            old, new = before.parts.get(name, [None]), self.parts.get(name, [None])
            if len(old) != len(new) or not all(map(_is_same, old, new)):
                return True
            return bool(written) and any(
                isinstance(x, Tensor) and x.numel() and storage_of(x) in written for x in new
            )

        return set(filter(differs, {*self.parts, *before.parts}))


@dataclass
class State:
    # By attribute: its first value, which is a tensor or a nest of them.
    tensors: dict[str, Any] = field(default_factory=dict)
    hidden: set[str] = field(default_factory=set)
    # Whether the model changed at all, if only on its first call.
    is_any: bool = False

    def leaves(self) -> list[tuple[str, Tensor]]:
        """Returns each tensor once, with a name."""
        found: dict[int, tuple[str, Tensor]] = {}
        for name, value in self.tensors.items():
            for index, leaf in enumerate(torch_trees.tree_flatten(value)[0]):
                found.setdefault(id(leaf), (name if leaf is value else f"{name}.{index}", leaf))
        return list(found.values())

    def hiding(self, names: set[str]) -> "State":
        tensors = {name: value for name, value in self.tensors.items() if name not in names}
        return dataclasses.replace(self, tensors=tensors, hidden=self.hidden | names, is_any=True)


def _form(value: object) -> Any:
    """Returns the structure, shapes and dtypes of a tensor or a nest of them, and else None."""
    leaves, structure = torch_trees.tree_flatten(value)
    is_plain = all(isinstance(x, Tensor) and x.layout == torch.strided for x in leaves)
    return (structure, [(x.shape, x.dtype) for x in leaves]) if leaves and is_plain else None


def _first_value(cold: object, warm: object, copies: dict[int, Tensor]) -> object:
    """Returns the state's initial value, in the form that it has after a call.

    None is taken for zeros, and a smaller tensor is broadcast. The capture checks both guesses
    against the model.
    """
    if cold is None:
        return torch_trees.tree_map(torch.zeros_like, warm)
    cold_leaves, cold_structure = torch_trees.tree_flatten(cold)
    leaves, structure = torch_trees.tree_flatten(warm)
    if _form(cold) is None or cold_structure != structure:
        return None
    try:
        for old, new in zip(cold_leaves, leaves, strict=True):
            copies.setdefault(id(old), old.detach().to(new.dtype).expand(new.shape).clone())
    except RuntimeError:
        return None
    return torch_trees.tree_map(lambda old: copies[id(old)], cold)


def find_state(
    cold: nn.Module, call: Call, tensors: Sequence[Tensor], isolation: Isolation
) -> tuple[nn.Module, State, Outcome]:
    """Returns a warmed-up copy of the model, its state, and the outcome of its first call."""
    model = isolation.copy(cold)
    start = Snapshot(model)
    first = outcome(model, call, tensors, isolation)
    middle = Snapshot(model)
    if first.error or not (changed := middle.changed_since(start, first.written)):
        return model, State(), first
    forms = {name: _form(middle.value(name)) for name in changed}
    second = outcome(model, call, perturbed(tensors, integers_too=True), isolation)
    if second.error:
        second = outcome(model, call, tensors, isolation)
    end, origin = Snapshot(model), Snapshot(cold)
    state = State(is_any=True)
    copies: dict[int, Tensor] = {}
    for name in sorted(end.changed_since(middle, second.written) & end.parts.keys()):
        form = _form(end.value(name))
        is_steady = form is not None and form == forms.get(name, form)
        value = _first_value(origin.value(name), end.value(name), copies) if is_steady else None
        if value is None:
            state.hidden.add(name)
        else:
            state.tensors[name] = value
    _refuse_shared_memory(end, state, second.written)
    return model, state, first


def _refuse_shared_memory(end: Snapshot, state: State, written: frozenset[int]) -> None:
    """Refuses state that views other state, since as a copy it would no longer follow it."""
    owners: dict[int, Tensor] = {}
    for name in state.tensors:
        for leaf in torch_trees.tree_flatten(end.value(name))[0]:
            storage = storage_of(leaf)
            if storage in written and owners.setdefault(storage, leaf) is not leaf:
                raise cannot_keep(f"{name}, a view of another of its tensors,")
