"""The float graph that a quantized one was made from, which it keeps without the weights.

A state with other schemes needs other nodes, so loading it runs the passes on this graph again.
"""

from dataclasses import dataclass
from types import NoneType

from torch import fx
from torch.fx import GraphModule, Node

from graph_quant._support.compat import torch_modules
from graph_quant._support.pickling import Reduced
from graph_quant.config import Config
from graph_quant.graph.editing import find, graphs_of
from graph_quant.graph.module import CapturedModule, copy_graph
from graph_quant.ops import WEIGHTED_OPS, ops
from graph_quant.passes.pipeline import FUSE_WHILE_SHAPES_ARE_KNOWN, run_passes
from graph_quant.quantized_graph.pickles import (
    PlainGraph,
    from_plain,
    recovered_float_graph,
    to_plain,
)
from graph_quant.quantized_graph.state_keys import weight_sites
from graph_quant.record import own_summary

# In the module's `meta`.
_KEPT = "graph_quant.float_graph"
# Among a pickle's attributes. It is None there if the graph had been edited.
_IN_PICKLE = "graph_quant_float_graph"


@dataclass(eq=False)
class _Kept:
    """Its graph never changes, so copies of a module share it."""

    # None for a pickle of an earlier release.
    graph: CapturedModule | None
    # Of the quantized graph, as our passes left it.
    fingerprint: int
    plain: PlainGraph | None = None

    def __copy__(self) -> "_Kept":
        return self

    def __deepcopy__(self, _: object) -> "_Kept":
        return self

    def __reduce__(self) -> Reduced:
        """Only FX's own pickle comes here, and that discards `meta` as it loads."""
        return NoneType, ()


def _fingerprint(module: GraphModule) -> int:
    """Equal for copies of a graph, whatever their nodes are named."""
    nodes = [node for graph in graphs_of(module) for node in graph.graph.nodes]
    places: dict[Node, int] = {node: index for index, node in enumerate(nodes)}

    def described(node: Node) -> str:
        operands = fx.map_arg((node.args, node.kwargs), lambda source: f"%{places[source]}")
        return f"{node.op} {node.target} {operands}"

    return hash(tuple(map(described, nodes)))


def is_float(module: GraphModule) -> bool:
    quantizers = (ops.choose_qparams.default, ops.quantize.default, *WEIGHTED_OPS)
    return not any(find(graph, *quantizers) for graph in graphs_of(module))


def settings_of(module: GraphModule) -> Config:
    """Those that the passes need beside the weights, which bring their own schemes."""
    recorded = own_summary(module).config
    if not recorded:
        return Config(fuse=not find(module, ops.quantize.default))
    names = recorded.keys() & {"fuse", "attention", "skip_padding"}
    return Config(**{name: recorded[name] for name in names})


def _current(module: GraphModule) -> _Kept | None:
    kept: _Kept | None = module.meta.get(_KEPT)
    return kept if kept and kept.fingerprint == _fingerprint(module) else None


def keeps_float_graph(module: GraphModule) -> bool:
    return _current(module) is not None


def float_graph_of(module: GraphModule) -> CapturedModule | None:
    """A copy over the module's own tensors, in which quantized weights are on the meta device.

    None if something other than our passes has changed the module since it was last in float.
    """
    kept = _current(module)
    if kept is None:
        return copy_graph(module) if is_float(module) else None
    if kept.graph is None:
        return recovered_float_graph(module)
    duplicate = copy_graph(kept.graph)
    for part, owner in zip(graphs_of(duplicate), graphs_of(module), strict=True):
        held = torch_modules.members(owner)
        for name, _ in [*part.named_buffers(recurse=False, remove_duplicate=False)]:
            if name in held:
                setattr(part, name, held[name])
    return duplicate


def _drop_tensors(float_graph: CapturedModule, module: GraphModule) -> None:
    """Leaves it only the constants that a fusion has made needless in the module."""
    for part, owner in zip(graphs_of(float_graph), graphs_of(module), strict=True):
        weights = {site.weight_node.target for site in weight_sites(part)}
        for name, tensor in [*part.named_buffers(recurse=False, remove_duplicate=False)]:
            is_elsewhere = name in weights or hasattr(owner, name)
            setattr(part, name, tensor.detach().to("meta" if is_elsewhere else "cpu", copy=True))


def keep_float_graph(module: GraphModule, float_graph: CapturedModule) -> None:
    """Comes after the module's last change, and takes `float_graph` over."""
    float_graph.meta.pop(_KEPT, None)
    _drop_tensors(float_graph, module)
    module.meta[_KEPT] = _Kept(float_graph, _fingerprint(module))


def _plain_float_graph(module: GraphModule) -> PlainGraph | None:
    kept = _current(module)
    if kept is None:
        return None
    if kept.plain:
        return kept.plain
    float_graph = float_graph_of(module)
    if float_graph is None:
        return None
    settings = settings_of(module)
    if settings.fuse:
        run_passes(float_graph, FUSE_WHILE_SHAPES_ARE_KNOWN, settings)
    _drop_tensors(float_graph, module)
    kept.plain = to_plain(float_graph)
    return kept.plain


def add_to_pickle(plain: PlainGraph, module: GraphModule) -> None:
    plain["attributes"][_IN_PICKLE] = _plain_float_graph(module)


def take_from_pickle(module: GraphModule) -> None:
    if _IN_PICKLE not in vars(module):
        module.meta[_KEPT] = _Kept(None, _fingerprint(module))
    elif plain := vars(module).pop(_IN_PICKLE):
        module.meta[_KEPT] = _Kept(from_plain(plain), _fingerprint(module), plain)
