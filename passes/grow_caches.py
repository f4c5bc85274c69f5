"""Grows KV caches in place."""

from torch.fx import GraphModule

from graph_quant.graph.editing import Builder, drop_dead_nodes, find, replace
from graph_quant.graph.effects import exposed_values
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, rank_of, shape_of
from graph_quant.ops import ops
from graph_quant.passes._patterns import COPIES, KERNEL_FLOATS, uncopied


def grow_caches(module: GraphModule) -> None:
    """Replaces each concatenation that grows a KV cache by `append`.

    attention(q, cat([cache, k], 2), ...)  ->  attention(q, append(cache, k), ...)

    The result may share its memory with `cache`, so only the cache's owner may ask for this.
    """
    exposed = exposed_values(module.graph)
    for node in find(module, aten.cat.default):
        given = arguments(node)
        parts = given["tensors"]
        if not (len(parts) == 2 and rank_of(parts[1]) == 4 and given["dim"] in (2, -2)):
            continue
        is_read = any(
            calls(user, ops.attention.default) and node in user.args[1:3] for user in node.users
        )
        is_grown_once = not any(calls(user, ops.append.default) for user in parts[0].users)
        is_cache = (parts[0].op == "placeholder" and is_grown_once) or shape_of(parts[0]) == (0,)
        fits = dtype_of(parts[0]) == dtype_of(parts[1]) in KERNEL_FLOATS
        if is_read and is_cache and fits and node in exposed:
            # The op reads any strides.
            replace(node, Builder(node).call(ops.append.default, parts[0], uncopied(parts[1])))
    drop_dead_nodes(reversed(find(module, *COPIES)))
