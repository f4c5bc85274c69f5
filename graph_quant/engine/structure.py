"""Watches a model's tree of modules, in place of Dynamo's guards on it.

Those are thousands, and cost a small model as much as its products do.
"""

import itertools
import operator
import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from graph_quant._support.compat import torch_dynamo, torch_modules
from graph_quant.eager.matrices import Matrix
from graph_quant.engine.outside_state import LayerLists, Methods

# Dynamo's name for one of the modules. It knows the model by its argument's name.
_MODULE = re.compile(r"graph_quant_root((?:\._modules\['[^']+'\])*)")
_MEMBER = re.compile(r"(?:\.(\w+)(?:\['([^']+)'\])?)?")
_IMMUTABLE = (bool, int, float, str, type(None))
_dtype = operator.attrgetter("dtype")


def _layouts(tensors: list[Tensor]) -> list[Any]:
    return [(x.shape, x.stride(), x.device) for x in tensors]


class Structure:
    """The modules' classes, their own members by identity, and their parameters' layouts."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._version = model, torch_dynamo.dict_version()
        self._modules = list(model.modules())
        # Each object that is read here costs a cache miss. A Matrix changes only as a whole.
        layers = [x for x in self._modules if not isinstance(x, Matrix)]
        dicts = [vars(x)[name] for x in layers for name in torch_modules.MODULE_DICTS]
        self._filled, self._empty = [*filter(None, dicts)], [x for x in dicts if not x]
        self._members = [*map(dict, self._dicts())]
        self._versions = [*map(self._version, self._dicts())]
        # Setting `.data` changes no dict.
        self._sized: list[Tensor] = [x for x in model.parameters() if x.numel()]
        self._addresses, self._layouts = [*map(Tensor.data_ptr, self._sized)], _layouts(self._sized)
        self._kinds = self._current_kinds()
        self._objects = [*self._modules, *self._dicts(), *self._empty, *self._sized]
        self._methods = Methods(layers)
        self._layer_lists = LayerLists(
            value
            for layer in layers
            for name, value in vars(layer).items()
            if not torch_modules.is_bookkeeping(layer, name)
        )

    def _dicts(self) -> Any:
        return itertools.chain(map(vars, self._modules), self._filled)

    def _current_kinds(self) -> list[Any]:
        return [*map(type, self._modules), *map(_dtype, self._sized)]

    def is_unchanged(self) -> bool:
        # A copy touches each object in a tight loop, where the cache misses overlap.
        self._objects.copy()
        versions, addresses = (
            [*map(self._version, self._dicts())],
            [*map(Tensor.data_ptr, self._sized)],
        )
        if versions != self._versions:
            for now, before in zip(self._dicts(), self._members, strict=True):
                if [*now] != [*before] or any(map(operator.is_not, now.values(), before.values())):
                    return False
        if addresses != self._addresses and _layouts(self._sized) != self._layouts:
            return False
        self._versions, self._addresses = versions, addresses
        if not (self._methods.is_unchanged() and self._layer_lists.is_unchanged()):
            return False
        return not any(self._empty) and self._current_kinds() == self._kinds

    def watches(self, tensors: Iterable[Tensor]) -> bool:
        holders = (holder for x in self._modules for holder in torch_modules.tensor_holders(x))
        return set(map(id, tensors)) <= {id(x) for holder in holders for x in holder.values()}

    def _subject(self, source: str) -> Any:
        """None if this check covers the guard. Else something equal for guards on one object."""
        source = re.sub(r"\.__dict__\['(\w+)'\]", r".\1", source)
        if not (found := _MODULE.search(source)):
            return source
        module: Any = self._model
        for name in re.findall(r"'([^']+)'", found[1]):
            module = torch_modules.members(module)[name]
        before, after = source[: found.start()], source[found.end() :]
        if before.endswith("type(") and after.startswith(")"):
            return before, type(module), after
        member: Any = _MEMBER.match(after)
        attribute, item = member.groups()
        is_whole = not before and member.end() == len(after)
        if attribute is None or attribute in (
            "__dict__",
            *torch_modules.MODULE_DICTS,
            *torch_modules.HOOK_DETAILS,
        ):
            is_fixed = attribute == ("_buffers" if isinstance(module, Matrix) else "_parameters")
            return None if is_whole and (not item or is_fixed) else source
        if attribute not in vars(module):
            return source
        value = vars(module)[attribute]
        if is_whole and not item and isinstance(value, _IMMUTABLE):
            return None
        # Nothing in a compiled `forward` changes.
        if hasattr(type(value), "graph_quant_remove") and not vars(value)["_own_forward"]:
            return None
        return before, id(value), after[len(attribute) + 1 :]

    def guards_to_keep(self, guards: list[Any]) -> list[bool]:
        first_sources: dict[Any, str] = {}
        subjects = (self._subject(guard.name) for guard in guards)
        return [
            subject is not None
            and first_sources.setdefault((subject, guard.guard_type), guard.name) == guard.name
            for guard, subject in zip(guards, subjects, strict=True)
        ]
