"""Nested lists, tuples and dicts, through torch's pytree."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from graph_quant._support.compat.versions import PrivateNames

_names = PrivateNames("nested inputs and outputs")
tree_flatten = _names.bind("torch.utils._pytree:tree_flatten")
tree_unflatten = _names.bind("torch.utils._pytree:tree_unflatten")


def tree_clone(tree: object) -> Any:
    return tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, tree)


def tree_map(change: Callable[[Any], Any], value: object) -> Any:
    leaves, structure = tree_flatten(value)
    return tree_unflatten([*map(change, leaves)], structure)
