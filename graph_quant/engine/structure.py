"""Watches a model's tree of modules, in place of Dynamo's guards on it.

Those are thousands, and cost a small model more than its products do.
"""

import operator
import re
from typing import Any

from torch import nn

from graph_quant._support import compat
from graph_quant.eager.matrices import Matrix

# The name under which Dynamo knows the model.
ROOT = "graph_quant_root"
_GUARDED = re.compile(rf"{ROOT}((?:\._modules\['[^']+'\])*)(?:\.(\w+)(\['[^']+'\])?)?")
_IMMUTABLE = (bool, int, float, str, type(None))


class Structure:
    """The modules' classes and their own members, by identity."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._version = model, compat.dict_version()
        self._modules = list(model.modules())
        self._dicts = [vars(x)[name] for x in self._modules for name in compat.MODULE_DICTS[:5]]
        self._types = [*map(type, self._modules)]
        self._members = [*map(dict, self._all_dicts())]
        self._versions = [*map(self._version, self._all_dicts())]

    def _all_dicts(self) -> list[Any]:
        return [*map(vars, self._modules), *self._dicts]

    def is_unchanged(self) -> bool:
        dicts = self._all_dicts()
        versions = [*map(self._version, dicts)]
        if versions != self._versions:
            for now, before in zip(dicts, self._members, strict=True):
                if [*now] != [*before] or any(map(operator.is_not, now.values(), before.values())):
                    return False
            self._versions = versions
        return [*map(type, self._modules)] == self._types

    def _covers(self, source: str) -> bool:
        if not (found := _GUARDED.fullmatch(source)):
            return False
        module: Any = self._model
        for name in re.findall(r"'([^']+)'", found[1]):
            module = compat.members(module)[name]
        attribute, item = found[2], found[3]
        if attribute in ("_parameters", "_buffers") and item:
            # Setting `.data` changes a parameter's dtype or shape, and no dict.
            value = compat.members(module)[item[2:-2]]
            return value is None or (isinstance(module, Matrix) and attribute == "_buffers")
        if attribute is None or attribute in (*compat.MODULE_DICTS, "__dict__"):
            return not item
        return not item and isinstance(vars(module).get(attribute, self), _IMMUTABLE)

    def guards_to_keep(self, guards: list[Any]) -> list[bool]:
        return [not self._covers(guard.name) for guard in guards]
