"""The tensors that a graph holds as attributes of its module."""

import keyword
import operator
import re
from collections import Counter
from typing import Any

from torch import Tensor, fx, nn
from torch.fx import Node
from torch.fx.node import Argument, Target

from graph_quant._support.compat import torch_modules
from graph_quant.graph.origins import ORIGINS, Origin, Place

_DERIVED = "graph_quant.derived"


def attribute(module: nn.Module, target: Target) -> Any:
    return operator.attrgetter(str(target))(module)


def constant_of(node: Argument) -> Tensor | None:
    if not isinstance(node, Node) or node.op != "get_attr":
        return None
    value = attribute(owner_of(node), node.target)
    return value if isinstance(value, Tensor) else None


def origins(module: fx.GraphModule) -> dict[str, Origin]:
    """Returns the origin of each buffer that was ever added, by name and in that order."""
    table: dict[str, Origin] = module.meta.setdefault(ORIGINS, {})
    return table


def owner_of(node: Node) -> fx.GraphModule:
    assert node.graph.owning_module is not None
    return node.graph.owning_module


def origin_of(node: Node) -> Origin:
    """Returns a constant's origin. One that no pass has added is the source model's own."""
    module = owner_of(node)
    name = str(node.target)
    return origins(module).get(name) or Origin.of(name, attribute(module, name))


def source_of(node: Node) -> str:
    return origin_of(node).source


def derived_origin(node: Node, tensor: Tensor, *, is_reshaped: bool = False) -> Origin:
    """Returns the origin of a tensor that was made from this constant.

    Unless it is a plain view or a reshape of the source, it gets a numbered key of its own.
    """
    module = owner_of(node)
    origin = origin_of(node)
    base = attribute(module, node.target)
    if origin.place is None:
        return origin
    is_in_place = is_reshaped and not origin.place.transposed
    place = origin.place if is_in_place else origin.place.narrowed(base, tensor)
    if place is None:
        counts = module.meta.setdefault(_DERIVED, Counter())
        counts[origin.key] += 1
        key = f"{origin.key}#{counts[origin.key]}"
        place = Place((key,), tuple(tensor.shape))
    return Origin(
        origin.source, place, origin.listing, is_derived=True, is_parameter=origin.is_parameter
    )


def buffer_stem(source: str) -> str:
    stem = re.sub(r"\W", "_", source, flags=re.ASCII).strip("_")
    return stem if stem[:1].isalpha() else f"layer_{stem}"


def add_constant(module: fx.GraphModule, tensor: Tensor, origin: Origin, label: str = "") -> str:
    """Registers a buffer on the root, where it is quickest to reach, and returns its name."""
    name = stem = buffer_stem(label or origin.source)
    table = origins(module)
    while hasattr(module, name) or name in table or keyword.iskeyword(name):
        name = f"{stem}_{len(table)}" if name == stem else f"{name}_"
    module.register_buffer(name, tensor.detach())
    table[name] = origin
    return name


def drop_unused(module: fx.GraphModule) -> None:
    """Drops the tensors and submodules that no node names.

    Below the root it changes only FX's own containers, since the source model shares the layers.
    """
    used = {node.target for node in module.graph.nodes if node.op in ("get_attr", "call_module")}
    above = {target.rsplit(".", n)[0] for target in used for n in range(1, target.count(".") + 1)}

    def prune(owner: nn.Module, prefix: str) -> None:
        for name, member in torch_modules.members(owner).items():
            if prefix + name in used:
                continue
            if prefix + name not in above:
                delattr(owner, name)
            elif type(member) is nn.Module:
                prune(member, f"{prefix}{name}.")

    prune(module, "")
