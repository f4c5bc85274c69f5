"""Gives every product with a constant weight one spelling, `aten.linear`."""

from typing import Any

from torch.fx import GraphModule, Node

from graph_quant.config import Config, config_or_default
from graph_quant.graph.editing import Builder, find, graph_pass, replace
from graph_quant.graph.effects import Memory, aliased_inputs
from graph_quant.graph.layers import site_of
from graph_quant.graph.nodes import aten, calls, dtype_of, is_op, only_user, shape_of
from graph_quant.passes._products import RULES
from graph_quant.passes._traced import respell_traced
from graph_quant.passes.fold_constants import fold_constants
from graph_quant.record import SKIPPED, Layer, add_layers

_PICKS = (aten.index.Tensor, aten.index_select.default)
_OUT_OF_PLACE = {
    aten.relu_.default: aten.relu.default,
    aten.gelu_.default: aten.gelu.default,
    aten.silu_.default: aten.silu.default,
    aten.add_.Tensor: aten.add.Tensor,
    aten.mul_.Tensor: aten.mul.Tensor,
}


def _respell_products(module: GraphModule, config: Config) -> list[Layer]:
    memory, left_in_float = Memory(module.graph), []
    for node in list(module.graph.nodes):
        target: Any = node.target
        rule = (
            RULES.get(target.overloadpacket) if is_op(node) and "out" not in node.kwargs else None
        )
        sites = [site for x in node.all_input_nodes if rule and (site := site_of(node, x))]
        if rule is None or not sites:
            continue
        site = max(sites, key=lambda site: site.weight.numel())
        is_linear = target is aten.linear.default
        if not is_linear and config.skips(site.name):
            outcome: Any = SKIPPED
        elif not memory.is_stable([site.weight_node for site in sites]):
            outcome = None if is_linear else "the model changes its weight while it runs"
        else:
            outcome = rule(node)
        if isinstance(outcome, Node):
            replace(node, outcome)
        elif outcome:
            left_in_float.append(site.in_float(target.overloadpacket.__name__, outcome))
    return left_in_float


def _unreached_weights(module: GraphModule) -> list[Layer]:
    """Weights that reach a product only through an index or a view, or that feed a product
    which has no rule, as a mixture's experts do."""
    layers = []
    for node in filter(is_op, module.graph.nodes):
        target: Any = node.target
        has_rule = target.overloadpacket in RULES
        is_unknown = target.namespace not in ("aten", "graph_quant") or "_mm" in target.__name__
        for operand in node.all_input_nodes if has_rule or is_unknown else ():
            source = operand
            while is_op(source) and (aliased_inputs(source) or calls(source, *_PICKS)):
                source = source.all_input_nodes[0]
            site = site_of(node, source)
            if (
                site
                and site.weight.is_floating_point()
                and sum(n > 1 for n in site.weight.shape) > 1
            ):
                if source is not operand:
                    layers.append(site.in_float("product", "its weight is picked while it runs"))
                elif not has_rule:
                    layers.append(site.in_float("product", f"{target} has no int8 form"))
    return layers


def _lift_reshape(linear: Node, memory: Memory) -> None:
    """reshape(linear(reshape(x))) -> reshape(linear(x)), where x's rows are the same rows."""
    inner, outer = linear.args[0], only_user(linear)
    reshapes = (aten.reshape.default, aten.view.default)
    if not (calls(inner, *reshapes) and calls(outer, *reshapes) and memory.is_stable(inner)):
        return
    before, after = shape_of(inner.args[0]), shape_of(inner)
    if before and after and before[-1] == after[-1]:
        lifted = Builder(linear).call(
            linear.target, inner.args[0], *linear.args[1:], **linear.kwargs
        )
        linear.replace_all_uses_with(lifted)


def _make_out_of_place(node: Node) -> None:
    """An in-place op on a value that nothing else reads hides no change, and blocks fusion."""
    while (user := only_user(node)) and user.target in _OUT_OF_PLACE and user.args[0] is node:
        if any(dtype_of(source) != dtype_of(node) for source in user.all_input_nodes):
            return
        node = Builder(user).call(_OUT_OF_PLACE[user.target], *user.args, **user.kwargs)
        replace(user, node)


@graph_pass
def normalize(module: GraphModule, config: Config | None = None) -> None:
    """addmm(bias, x, weight), x @ weight.T, nn.Linear, a 1x1 convolution ...  ->  linear"""
    respell_traced(module)
    fold_constants(module)
    add_layers(module, _respell_products(module, config_or_default(config)))
    add_layers(module, _unreached_weights(module))
    for linear in find(module, aten.linear.default):
        _make_out_of_place(linear)
    memory = Memory(module.graph)
    for linear in find(module, aten.linear.default):
        _lift_reshape(linear, memory)
