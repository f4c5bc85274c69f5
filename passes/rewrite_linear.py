"""Replaces each linear or convolution that reads a dequantized activation by the integer one."""

import dataclasses

from torch.fx import GraphModule

from graph_quant.config import Config, Scheme, config_or_default
from graph_quant.graph.constants import constant_of
from graph_quant.graph.editing import Builder, graph_pass, replace
from graph_quant.graph.layers import WeightStore
from graph_quant.graph.nodes import arguments
from graph_quant.ops import ops
from graph_quant.passes._linears import Quantization, plan_linears, read_round_trip
from graph_quant.passes.guard_gradients import guard_gradients
from graph_quant.record import add_layers


def _with_activations(scheme: Scheme, quantization: Quantization) -> Scheme:
    """The graph's own nodes say how the activation is quantized."""
    factors, size = constant_of(quantization.rotation), quantization.group_size
    scheme = dataclasses.replace(scheme, rotation=0 if factors is None else factors.shape[1])
    if not quantization.is_dynamic:
        return dataclasses.replace(scheme, activations="calibrated")
    if size == scheme.activation_group and scheme.activations != "calibrated":
        return scheme
    if size > 0:
        return dataclasses.replace(scheme, activations="group", group_size=size)
    return dataclasses.replace(scheme, activations="token" if size else "tensor")


@graph_pass
def rewrite_linear(module: GraphModule, config: Config | None = None) -> None:
    """linear(dequantize(codes, *qparams), w)  ->  graph_quant.linear(codes, *qparams, int8 w)"""
    plans = plan_linears(module, config_or_default(config))
    store, layers = WeightStore(module), []
    for plan in plans:
        site = plan.site
        x, bias = (arguments(site.node)[name] for name in ("input", "bias"))
        quantization = read_round_trip(x)
        if plan.reason_to_stay_float or quantization is None:
            reason = (
                plan.reason_to_stay_float or "insert_choose_qparams has not quantized its input"
            )
            layers.append(site.in_float(site.kind, reason))
            continue
        scheme = _with_activations(plan.scheme, quantization)
        stored = store.stored(
            site, (scheme, quantization.rotation and quantization.rotation.target)
        )
        given = dict(zip(("weight", "weight_scale", "weight_blocks"), stored[:3], strict=True))
        given |= {"bias": bias, "in_features": site.weight.shape[1], "dtype": site.weight.dtype}
        op = ops.convolution.default if site.taps else ops.linear.default
        replace(
            site.node, Builder(site.node).op(op, arguments(site.node) | vars(quantization) | given)
        )
        layers.append(site.quantized(site.kind, scheme, stored))
    add_layers(module, layers)
    guard_gradients(module)
