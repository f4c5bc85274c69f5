"""The float graph that a quantized one was made from, which it keeps without the weights.

A state with other schemes needs other nodes, so loading it runs the passes on this graph again.
"""

import dataclasses
from types import NoneType

import torch
from torch import fx
from torch.fx import GraphModule, Node
from torch.fx.node import Target

from graph_quant._support.compat import torch_modules
from graph_quant._support.pickling import Reduced
from graph_quant.config import Config
from graph_quant.graph.constants import origin_of
from graph_quant.graph.editing import Builder, find, graphs_of, replace, tidy
from graph_quant.graph.module import CapturedModule, copy_graph
from graph_quant.graph.nodes import arguments, aten, calls, module_path, set_module_path
from graph_quant.graph.weights import LayerNodes
from graph_quant.ops import WEIGHTED_OPS, ops
from graph_quant.passes._linears import FLOAT_PRODUCTS, layers_in, window_in
from graph_quant.passes._unfusing import Unfuser
from graph_quant.passes.pipeline import FUSE_WHILE_SHAPES_ARE_KNOWN, run_passes
from graph_quant.quantized_graph.pickles import PlainGraph, from_plain, to_plain
from graph_quant.quantized_graph.state_keys import weight_sites
from graph_quant.record import own_summary

# In the module's `meta`.
_KEPT = "graph_quant.float_graph"
# Among a pickle's attributes. It is None there if the graph had been edited.
_IN_PICKLE = "graph_quant_float_graph"


@dataclasses.dataclass(eq=False)
class _Kept:
    """A kept float graph. It never changes, so the copies of a module share it."""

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
        """Pickles as None. Only FX's own pickle gets here, and it discards `meta` as it loads."""
        return NoneType, ()


def _fingerprint(module: GraphModule) -> int:
    """Returns a hash that is equal for copies of a graph, whatever their nodes are named."""
    nodes = [node for graph in graphs_of(module) for node in graph.graph.nodes]
    indices: dict[Node, int] = {node: index for index, node in enumerate(nodes)}

    def described(node: Node) -> str:
        operands = fx.map_arg((node.args, node.kwargs), lambda source: f"%{indices[source]}")
        return f"{node.op} {node.target} {operands}"

    return hash(tuple(map(described, nodes)))


def is_float(module: GraphModule) -> bool:
    quantizers = (ops.choose_qparams.default, ops.quantize.default, *WEIGHTED_OPS)
    return not any(find(graph, *quantizers) for graph in graphs_of(module))


def settings_of(module: GraphModule) -> Config:
    """Returns the settings that the passes need, apart from the schemes that weights bring."""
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


class _Unquantizer(Unfuser):
    """An unfuser that turns each quantized weight into a float one on the meta device."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self._names: dict[Target, str] = {}

    def float_weight(self, node: Node, layer: LayerNodes, width: int) -> Node:
        codes = layer.codes
        builder = Builder(node)
        if codes.target not in self._names:
            origin = origin_of(codes)
            assert origin.form is not None
            stand_in = torch.empty(origin.form.shape, dtype=origin.form.dtype, device="meta")
            origin = dataclasses.replace(origin, form=None, rotation=None)
            self._names[codes.target] = str(builder.constant(stand_in, origin).target)
        return builder.attribute(self._names[codes.target])

    def product(self, node: Node, x: Node, layer: LayerNodes) -> Node:
        if arguments(node).get("dtype") == torch.float64 and calls(x, aten.to.dtype):
            x = x.all_input_nodes[0]
        weight = self.float_weight(node, layer, 0)
        window = window_in(node)
        linear = Builder(node).call(FLOAT_PRODUCTS[bool(window)], x, weight, layer.bias, *window)
        set_module_path(linear, module_path(layer.codes))
        return linear

    def embedding(self, node: Node) -> None:
        table = self.float_weight(node, layers_in(node)[0], 0)
        replace(node, Builder(node).call(aten.embedding.default, table, arguments(node)["indices"]))


def _has_foreign_readers(module: GraphModule) -> bool:
    """Whether a node of the user's own reads qparams, which a float graph does not have."""
    items = (item for node in find(module, ops.choose_qparams.default) for item in node.users)
    readers = (reader for item in items for reader in item.users)
    return any(not str(reader.target).startswith("graph_quant.") for reader in readers)


def _recovered_float_graph(module: GraphModule) -> CapturedModule | None:
    """Returns a float graph made by unfusing, for an old pickle that does not hold one."""
    if any(map(_has_foreign_readers, graphs_of(module))):
        return None
    duplicate = copy_graph(module)
    for graph in graphs_of(duplicate):
        _Unquantizer(graph).run()
        tidy(graph)
    return duplicate


def float_graph_of(module: GraphModule) -> CapturedModule | None:
    """Returns a copy of the float graph over the module's tensors, or None after a user's edit.

    The weights that the module has quantized are on the meta device.
    """
    kept = _current(module)
    if kept is None:
        return copy_graph(module) if is_float(module) else None
    if kept.graph is None:
        return _recovered_float_graph(module)
    duplicate = copy_graph(kept.graph)
    for part, owner in zip(graphs_of(duplicate), graphs_of(module), strict=True):
        held = torch_modules.members(owner)
        for name, _ in [*part.named_buffers(recurse=False, remove_duplicate=False)]:
            if name in held:
                setattr(part, name, held[name])
    return duplicate


def _drop_tensors(float_graph: CapturedModule, module: GraphModule) -> None:
    """Frees a float graph's constants, except those that a fusion has dropped from the module."""
    for part, owner in zip(graphs_of(float_graph), graphs_of(module), strict=True):
        weights = {site.weight_node.target for site in weight_sites(part)}
        for name, tensor in [*part.named_buffers(recurse=False, remove_duplicate=False)]:
            is_elsewhere = name in weights or hasattr(owner, name)
            setattr(part, name, tensor.detach().to("meta" if is_elsewhere else "cpu", copy=True))


def keep_float_graph(module: GraphModule, float_graph: CapturedModule) -> None:
    """Hands `float_graph` over to the module. Call it after the module's last change."""
    float_graph.meta.pop(_KEPT, None)
    _drop_tensors(float_graph, module)
    module.meta[_KEPT] = _Kept(float_graph, _fingerprint(module))


def _plain_float_graph(module: GraphModule) -> PlainGraph | None:
    """Returns the float graph for a pickle, after the fusions that need its fake tensors."""
    kept = _current(module)
    if kept is None:
        return None
    if kept.plain is None and (float_graph := float_graph_of(module)) is not None:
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
