"""Fuses LayerNorm and RMSNorm with the quantization of their result."""

from typing import Any

import torch
from torch.fx import GraphModule

from graph_quant.graph.editing import Builder, drop_dead_nodes, find, functional_pass, replace
from graph_quant.graph.nodes import arguments, aten, dtype_of
from graph_quant.ops import ops
from graph_quant.passes._linears import read_quantization, read_rotation


@functional_pass
def fuse_norm(module: GraphModule) -> None:
    """y = layer_norm(x); quantize(y, *choose_qparams(y))  ->  norm_quantize(x)"""
    for norm in find(module, aten.layer_norm.default, aten.rms_norm.default):
        given = arguments(norm)
        sources = [norm, *(user for user in norm.users if read_rotation(user)[1])]
        readers = filter(None, (read_quantization(x) for source in sources for x in source.users))
        found = next((one for one in readers if one.is_dynamic and one.group_size), None)
        is_float32 = dtype_of(norm) == torch.float32
        if not (found and is_float32 and len(given["normalized_shape"]) == 1):
            continue
        eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
        between, builder = found.readers[1:], Builder(norm)
        options: dict[str, Any] = {"eps": float(eps), "center": norm.target is aten.layer_norm.default}
        options |= {"group_size": found.group_size, "keep_values": not found.reads_alone}
        options |= {
            "x": given["input"],
            "rotation": found.rotation and builder.moved(found.rotation),
        }
        *quantized, values = builder.items(
            builder.op(ops.norm_quantize.default, given | options), 4
        )
        for old, new in zip((found.codes, found.scale, found.zero_point), quantized, strict=True):
            replace(old, new)
        drop_dead_nodes(between)
        replace(norm, values)
