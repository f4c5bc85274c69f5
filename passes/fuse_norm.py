"""Fuses LayerNorm and RMSNorm with the quantization of their result."""

import logging
from typing import Any

import torch
from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, find, functional_pass, replace
from graph_quant.graph.effects import exposed_values
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, is_contiguous
from graph_quant.ops import ops
from graph_quant.passes._linears import Quantization, read_quantization, read_rotation
from graph_quant.passes._patterns import KERNEL_FLOATS


def _reason_to_skip(norm: Node) -> str | None:
    if calls(norm, ops.norm.default):
        return None
    given, dtype = arguments(norm), dtype_of(norm)
    if dtype not in KERNEL_FLOATS:
        return f"the kernels do not take its dtype, {dtype}"
    if len(given["normalized_shape"]) != 1:
        return "it normalizes over several axes"
    if isinstance(given["eps"], Node):
        return "its epsilon is computed as the graph runs"
    if given["eps"] is None and dtype != torch.float32:
        return "it has the default epsilon of a 16-bit dtype"
    return None


def _has_channels(norm: Node) -> bool:
    return arguments(norm)["normalized_shape"][0] != 0


def _as_our_arguments(norm: Node) -> dict[str, Any]:
    given = arguments(norm)
    if calls(norm, ops.norm.default):
        return given
    return {
        "x": given["input"],
        "weight": given["weight"],
        "bias": given.get("bias"),
        "eps": torch.finfo(torch.float32).eps if given["eps"] is None else float(given["eps"]),
        "center": norm.target is aten.layer_norm.default,
    }


def _quantization_after(norm: Node) -> Quantization | None:
    """Returns the first quantization of a norm's result with dynamic qparams by row or group."""
    rotated = [user for user in norm.users if read_rotation(user)[1]]
    for source in (norm, *rotated):
        for user in source.users:
            found = read_quantization(user)
            if found and found.is_dynamic and found.group_size:
                return found
    return None


@functional_pass
def fuse_norm(module: GraphModule) -> None:
    """Fuses each norm with the quantization of its result.

    y = layer_norm(x); quantize(y, *choose_qparams(y))  ->  norm_quantize(x)

    A norm with no quantization after it goes to the native op too.
    """
    exposed = exposed_values(module.graph)
    for norm in find(module, aten.layer_norm.default, aten.rms_norm.default, ops.norm.default):
        if reason := _reason_to_skip(norm):
            logging.getLogger("graph_quant").debug("%s is not fused: %s.", norm.name, reason)
            continue
        given = _as_our_arguments(norm)
        found = _quantization_after(norm)
        builder = Builder(norm)
        if not found:
            # ATen's RMSNorm keeps its input's strides.
            is_rms = norm.target is aten.rms_norm.default
            keeps_strides = is_rms and norm in exposed and not is_contiguous(norm)
            if not (keeps_strides or calls(norm, ops.norm.default)) and _has_channels(norm):
                replace(norm, builder.op(ops.norm.default, given))
            continue
        given |= {"group_size": found.group_size, "keep_values": not found.reads_alone}
        given["rotation"] = found.rotation and builder.moved(found.rotation)
        *quantized, values = builder.items(builder.op(ops.norm_quantize.default, given), 4)
        found.replace_by(quantized)
        replace(norm, values)
