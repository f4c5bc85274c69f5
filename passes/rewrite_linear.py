"""Replaces each linear or convolution that reads a dequantized activation by the integer one."""

import dataclasses

from torch.fx import GraphModule

from graph_quant.config import Config, Scheme, config_or_default
from graph_quant.graph.constants import constant_of
from graph_quant.graph.editing import Builder, graph_pass, replace
from graph_quant.graph.nodes import arguments
from graph_quant.graph.weights import Storage, WeightBuffers, table_of
from graph_quant.ops import ops
from graph_quant.passes._linears import Quantization, product_weights, read_round_trip
from graph_quant.passes.guard_gradients import guard_gradients
from graph_quant.record import add_layers

_FLOAT_INPUT = "insert_choose_qparams has not quantized its input"


def _with_activations(scheme: Scheme, quantization: Quantization) -> Scheme:
    """Returns the scheme with the activation quantization that the graph's own nodes have."""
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
    """Quantizes the weight of each product whose input is quantized, and replaces the product.

    linear(dequantize(codes, *qparams), w)  ->  graph_quant.linear(codes, *qparams, int8 w)
    """
    table = table_of(product_weights(module, config_or_default(config)))
    buffers, layers = WeightBuffers(module), []
    for weight in table.weights:
        node, form = weight.site.node, weight.form
        quantization = read_round_trip(arguments(node)["input"])
        if weight.entry is None or quantization is None:
            layers.append(weight.float_record(weight.reason or _FLOAT_INPUT))
            continue
        scheme = _with_activations(weight.entry.scheme, quantization)
        rotation = str(quantization.rotation.target) if quantization.rotation else None
        stored, record = buffers.nodes(weight, Storage(scheme, rotation))
        given = arguments(node) | vars(quantization) | stored._asdict()
        given |= {"in_features": form.in_features, "dtype": form.dtype}
        op = ops.convolution.default if form.taps else ops.linear.default
        replace(node, Builder(node).op(op, given))
        layers.append(record)
    add_layers(module, layers)
    guard_gradients(module)
