"""The tensors that a graph holds as attributes of its module."""

import re
from functools import reduce
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from graph_quant._support import compat

_SOURCES = "graph_quant.sources"


def attribute(module: nn.Module, target: Any) -> Any:
    return reduce(getattr, target.split("."), module)


def constant_of(node: Any) -> Tensor | None:
    if not isinstance(node, Node) or node.op != "get_attr":
        return None
    assert node.graph.owning_module is not None
    value = attribute(node.graph.owning_module, node.target)
    return value if isinstance(value, Tensor) else None


def source_of(node: Node) -> str:
    """The name, in the source model, of the tensor that this constant came from."""
    assert node.graph.owning_module is not None
    return str(node.graph.owning_module.meta.get(_SOURCES, {}).get(node.target, node.target))


def identity(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for tied tensors, and for equal views of one tensor."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.numel() == 0:
        return (id(tensor),)
    return tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()


def add_constant(module: fx.GraphModule, tensor: Tensor, source: str) -> str:
    """Registers a buffer on the root, where it is quickest to reach, and returns its name."""
    stem = re.sub(r"\W", "_", source, flags=re.ASCII).strip("_")
    stem = stem if stem[:1].isalpha() else f"layer_{stem}"
    sources = module.meta.setdefault(_SOURCES, {})
    name = stem
    while hasattr(module, name) or name in sources:
        name = f"{stem}_{len(sources)}" if name == stem else f"{name}_"
    module.register_buffer(name, tensor.detach())
    sources[name] = source
    return name


def drop_unused(module: fx.GraphModule) -> None:
    """Drops tensors and submodules that no node names. Below the root it changes only FX's
    own containers: the source model shares the layers."""
    used = {node.target for node in module.graph.nodes if node.op in ("get_attr", "call_module")}
    above = {target.rsplit(".", n)[0] for target in used for n in range(1, target.count(".") + 1)}

    def prune(owner: nn.Module, prefix: str) -> None:
        for name, member in compat.members(owner).items():
            if prefix + name in used:
                continue
            if prefix + name not in above:
                delattr(owner, name)
            elif type(member) is nn.Module:
                prune(member, f"{prefix}{name}.")

    prune(module, "")
