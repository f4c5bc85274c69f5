"""Gives every product with a constant weight one spelling."""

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
from graph_quant.config import Config, config_or_default
from graph_quant.graph.constants import constant_of, origin_of, source_of
from graph_quant.graph.editing import Builder, find, graph_pass, replace
from graph_quant.graph.effects import changing_constants, is_functional, may_be_view
from graph_quant.graph.nodes import aten, calls, is_op, only_user, op_of, shape_of
from graph_quant.graph.origins import Origin, origins_in
from graph_quant.graph.weights import CHANGING, Site, site_of
from graph_quant.ops import stock_ops
from graph_quant.passes._linears import float_records
from graph_quant.passes._respelling import RULES, Outcome, respell_grouped_products
from graph_quant.passes.fold_constants import fold_constants
from graph_quant.passes.rewrite_recurrent import RECURRENT_OPS
from graph_quant.record import (
    NOT_A_PARAMETER,
    NOT_REWRITTEN,
    SKIPPED,
    Layer,
    add_layers,
    byte_count,
    own_summary,
)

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


_KINDS = {
    aten.embedding.default: "embedding",
    stock_ops.experts: "experts",
    **dict.fromkeys(RECURRENT_OPS, "recurrent"),
}
_PICKS = (aten.index.Tensor, aten.index_select.default)


def _is_wanted(site: Site, config: Config) -> bool:
    origin = origin_of(site.weight_node)
    return origin.is_parameter or (origin.place is not None and config.names(site.name))


def _respell_products(module: GraphModule, config: Config) -> list[Layer]:
    changing = changing_constants(module)
    left_in_float = []
    for node in [x for x in module.graph.nodes if is_op(x) and "out" not in x.kwargs]:
        rule = RULES.get(op_of(node).overloadpacket)
        sites = [site for x in node.all_input_nodes if rule and (site := site_of(node, x))]
        if rule is None or not sites:
            continue
        site = max(sites, key=lambda x: (x.weight_node not in changing, x.weight.numel()))
        # A rule may copy any constant that is not marked as state.
        is_unsafe = site.weight_node in changing or any(
            x.weight_node in changing and not origin_of(x.weight_node).is_state for x in sites
        )
        is_linear = node.target is aten.linear.default
        if not is_linear and config.skips(site.name):
            outcome: Outcome = SKIPPED
        elif is_unsafe:
            outcome = None if is_linear else CHANGING
        elif not is_linear and site.weight.dim() > 1 and not _is_wanted(site, config):
            outcome = NOT_A_PARAMETER
        else:
            outcome = rule(node)
        if isinstance(outcome, Node):
            replace(node, outcome)
        elif outcome:
            left_in_float.append(site.in_float(op_of(node).overloadpacket.__name__, outcome))
    return left_in_float


def _is_float_matrix(weight: Tensor) -> bool:
    return weight.is_floating_point() and sum(size > 1 for size in weight.shape) > 1


def _unreached_weights(module: GraphModule) -> list[Layer]:
    """Lists the weights that reach a product by an index or a view, or whose op has no rule."""
    layers = []
    for node in filter(is_op, module.graph.nodes):
        target = op_of(node)
        has_rule = target.overloadpacket in RULES
        is_unknown = target.namespace not in ("aten", "graph_quant") or "_mm" in target.__name__
        for operand in node.all_input_nodes if has_rule or is_unknown else ():
            source = operand
            while is_op(source) and (may_be_view(source) or calls(source, *_PICKS)):
                source = source.all_input_nodes[0]
            site = site_of(node, source)
            if not (site and _is_float_matrix(site.weight)):
                continue
            if source is not operand:
                layers.append(site.in_float("product", "its weight is picked while it runs"))
            elif not has_rule:
                layers.append(site.in_float("product", f"{target} has no int8 form"))
    return layers


def _lift_reshape(linear: Node) -> None:
    """Drops a reshape before a linear, where one follows it and the rows stay the same.

    reshape(linear(reshape(x)))  ->  reshape(linear(x))
    """
    inner, outer = linear.args[0], only_user(linear)
    if not (calls(inner, aten.reshape.default) and calls(outer, aten.reshape.default)):
        return
    before, after = shape_of(inner.args[0]), shape_of(inner)
    if before and after and before[-1] == after[-1]:
        operands = inner.args[0], *linear.args[1:]
        lifted = Builder(linear).call(op_of(linear), *operands, **linear.kwargs)
        linear.replace_all_uses_with(lifted)


def _not_yet_rewritten(module: GraphModule) -> list[Layer]:
    """Lists the layers that later passes rewrite, so the summary is whole without those."""
    layers = []
    for node in module.graph.nodes:
        if calls(node, *_KINDS):
            layers += float_records(node, _KINDS[node.target], NOT_REWRITTEN)
        elif node.op == "call_module":
            layer = module.get_submodule(node.target)
            if weights := [x for x in layer.parameters() if x.dim() > 1]:
                size = sum(x.numel() for x in weights)
                kind = type(layer).__name__.lower()
                reason = "a traced graph calls it as a module; export the model instead"
                layers.append(Layer(node.target, kind, size, byte_count(weights), reason=reason))
    known = {layer.name for layer in own_summary(module).layers}
    return [layer for layer in layers if layer.name not in known]


@graph_pass
def normalize(module: GraphModule, config: Config | None = None) -> None:
    """Respells each product with a constant weight as a linear or a convolution.

    addmm(bias, x, weight), x @ weight.T, nn.Linear, a 1x1 convolution ...  ->  linear

    Any other convolution gets its channels last, and its weight as a matrix.
    """
    respell_traced(module)
    # This must come before a transposed weight is folded into a new constant.
    respell_grouped_products(module)
    fold_constants(module)
    add_layers(module, _respell_products(module, config_or_default(config)))
    add_layers(module, _unreached_weights(module))
    add_layers(module, _not_yet_rewritten(module))
    if is_functional(module.graph):
        for linear in find(module, aten.linear.default):
            _lift_reshape(linear)
