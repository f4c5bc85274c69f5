"""Gives every product with a constant weight one spelling."""

from torch import Tensor
from torch.fx import GraphModule, Node

from graph_quant._support.compat import torch_modules
from graph_quant.config import Config, config_or_default
from graph_quant.graph.constants import origin_of
from graph_quant.graph.editing import Builder, find, graph_pass, replace
from graph_quant.graph.effects import changing_constants, is_functional, may_be_view
from graph_quant.graph.nodes import aten, calls, is_op, only_user, op_of, shape_of
from graph_quant.graph.weights import CHANGING, Site, site_of
from graph_quant.ops import stock_ops
from graph_quant.passes._linears import float_records
from graph_quant.passes._respelling import RULES, Outcome, respell_grouped_products
from graph_quant.passes._traced import respell_traced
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
                reason = (
                    "it has hooks"
                    if torch_modules.has_forward_hooks(layer)
                    else "a traced graph has no shapes for it; pass example_inputs to normalize"
                )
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
