"""Fuses LayerNorm and RMSNorm with the quantization of their result."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, drop_dead_nodes, find, functional_pass, replace
from graph_quant.graph.effects import exposed_values
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of
from graph_quant.ops import ops
from graph_quant.passes._linears import read_quantization, read_rotation
from graph_quant.passes._patterns import KERNEL_FLOATS


def _read_norm(norm: Node) -> dict[str, Any] | None:
    """As the arguments of our op."""
    given, dtype = arguments(norm), dtype_of(norm)
    if calls(norm, ops.norm.default):
        return given
    if dtype not in KERNEL_FLOATS or len(given["normalized_shape"]) != 1:
        return None
    if isinstance(given["eps"], Node) or (given["eps"] is None and dtype != torch.float32):
        return None
    eps = torch.finfo(torch.float32).eps if given["eps"] is None else float(given["eps"])
    center = norm.target is aten.layer_norm.default
    return {"bias": None} | given | {"x": given["input"], "eps": eps, "center": center}


@functional_pass
def fuse_norm(module: GraphModule) -> None:
    """y = layer_norm(x); quantize(y, *choose_qparams(y))  ->  norm_quantize(x)

    An RMSNorm with no quantization after it goes to the native op too: ATen's is many ops.
    """
    exposed = exposed_values(module.graph)
    for norm in find(module, aten.layer_norm.default, aten.rms_norm.default, ops.norm.default):
        if (given := _read_norm(norm)) is None:
            continue
        sources = [norm, *(user for user in norm.users if read_rotation(user)[1])]
        readers = filter(None, (read_quantization(x) for source in sources for x in source.users))
        found = next((one for one in readers if one.is_dynamic and one.group_size), None)
        builder = Builder(norm)
        if not found:
            if norm.target is aten.rms_norm.default and norm not in exposed:
                replace(norm, builder.op(ops.norm.default, given))
            continue
        between = found.readers[1:]
        given |= {"group_size": found.group_size, "keep_values": not found.reads_alone}
        given["rotation"] = found.rotation and builder.moved(found.rotation)
        *quantized, values = builder.items(builder.op(ops.norm_quantize.default, given), 4)
        for old, new in zip((found.codes, found.scale, found.zero_point), quantized, strict=True):
            replace(old, new)
        drop_dead_nodes(between)
        replace(norm, values)
