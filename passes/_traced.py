"""Respells a symbolically traced graph's layers as the ATen ops that export would give."""

import operator
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.node import Target
from torch.nn import functional
from torch.nn.utils import parametrize

from graph_quant._support.compat import torch_modules, torch_ops
from graph_quant._support.tensors import identity
from graph_quant.graph.constants import constant_of, source_of
from graph_quant.graph.editing import Builder, replace
from graph_quant.graph.nodes import aten
from graph_quant.graph.origins import Origin, origins_in

_FUNCTIONS: dict[Target, torch_ops.OpOverload] = {
    functional.linear: aten.linear.default,
    torch.addmm: aten.addmm.default,
    "addmm": aten.addmm.default,
    torch.mm: aten.mm.default,
    "mm": aten.mm.default,
    torch.matmul: aten.matmul.default,
    "matmul": aten.matmul.default,
    operator.matmul: aten.matmul.default,
    torch.relu: aten.relu.default,
    "relu": aten.relu.default,
    functional.relu: aten.relu.default,
    functional.silu: aten.silu.default,
    functional.gelu: aten.gelu.default,
}


class _Hoister:
    """A mover of tensors to the root, one buffer for each, so the model's layers can go."""

    def __init__(self, module: GraphModule) -> None:
        self._origins = origins_in(module) if any(module.children()) else {}
        self._names: dict[Hashable, str] = {}

    def __call__(self, anchor: Node, tensor: Tensor, source: str) -> Node:
        if identity(tensor) in self._names:
            return Builder(anchor).attribute(self._names[identity(tensor)])
        origin = self._origins.get(source)
        origin = origin or Origin.of(source, nn.Parameter(tensor, requires_grad=False))
        node = Builder(anchor).constant(tensor, origin)
        self._names[identity(tensor)] = str(node.target)
        return node


def _respell_module(node: Node, layer: nn.Module, hoist: Callable[..., Node]) -> Node | None:
    kind: type[nn.Module] = parametrize.type_before_parametrizations(layer)
    if torch_modules.has_forward_hooks(layer) or len(node.all_input_nodes) != 1:
        return None
    x, call = node.all_input_nodes[0], Builder(node).call

    def member(name: str) -> Node | None:
        tensor = getattr(layer, name)
        return None if tensor is None else hoist(node, tensor, f"{node.target}.{name}")

    if kind.forward is nn.Linear.forward:
        return call(aten.linear.default, x, member("weight"), member("bias"))
    if kind is nn.Embedding and layer.max_norm is None:
        return call(aten.embedding.default, member("weight"), x)
    if kind is nn.GELU:
        return call(aten.gelu.default, x, approximate=layer.approximate)
    if kind in (nn.ReLU, nn.SiLU) and not layer.inplace:
        return call(aten.relu.default if kind is nn.ReLU else aten.silu.default, x)
    return None


def _respell_function(node: Node) -> Node | None:
    args, kwargs = list(node.args), dict(node.kwargs)
    if not args and "input" in kwargs:
        args = [kwargs.pop("input")]
    if node.target is functional.embedding:
        leading = ("input", "weight", "padding_idx", "max_norm")
        given = dict(zip(leading, args, strict=False)) | kwargs
        if given.get("max_norm") is not None:
            return None
        return Builder(node).call(aten.embedding.default, given["weight"], given["input"])
    op = _FUNCTIONS.get(node.target)
    if op is None or kwargs.pop("inplace", False):
        return None
    names = [parameter.name for parameter in torch_ops.schema(op).arguments]
    if len(args) > len(names) or not set(kwargs) <= set(names):
        return None
    return Builder(node).call(op, *args, **kwargs)


def respell_traced(module: GraphModule) -> None:
    hoist = _Hoister(module)
    for node in list(module.graph.nodes):
        new = None
        if node.op == "call_module":
            new = _respell_module(node, module.get_submodule(node.target), hoist)
        elif node.op in ("call_function", "call_method"):
            new = _respell_function(node)
        elif "." in str(node.target) and (tensor := constant_of(node)) is not None:
            new = hoist(node, tensor, source_of(node))
        if new is not None:
            replace(node, new)
