"""From a lifted graph and its constants to a function that runs it fused."""

import functools
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from graph_quant._support.compat import torch_ops
from graph_quant.config import Config
from graph_quant.engine.caches import note_growth
from graph_quant.engine.parts import Part, cut_out, stretches
from graph_quant.graph.editing import drop_dead_nodes, find
from graph_quant.graph.effects import may_be_view, may_write
from graph_quant.graph.module import as_function
from graph_quant.graph.nodes import calls, is_op
from graph_quant.ops import ops
from graph_quant.ops.run import Held
from graph_quant.passes.bundle_runs import bundle_runs
from graph_quant.passes.grow_caches import grow_caches, grown_caches
from graph_quant.passes.pipeline import FUSE_QUANTIZED_LAYERS, run_passes, with_attention_dtype
from graph_quant.passes.skip_padding import pack_padding, zero_padding


def _name_of(node: Node) -> str:
    if is_op(node):
        return torch_ops.overload_packet_name(node.target)[1]
    return str(getattr(node.target, "__name__", node.target))


def _listed(names: Counter[str]) -> str:
    return ", ".join(
        name if count == 1 else f"{name} x {count}" for name, count in names.most_common()
    )


class Lowering:
    """`returns_to_caller` says that the graph's outputs go to the user, and to no more code.
    `grows_caches` says that the graph will run under `separating_caches`."""

    def __init__(self, config: Config, returns_to_caller: bool, grows_caches: bool) -> None:
        self._config, self._returns_to_caller = config, returns_to_caller
        self._grows_caches = grows_caches
        self._graph, self._holder = fx.Graph(), types.SimpleNamespace()
        self._copies: dict[Node, Any] = {}
        self._unfused: Counter[str] = Counter()
        self._barriers: Counter[str] = Counter()
        self._reasons: list[str] = []

    @property
    def notes(self) -> list[str]:
        """What runs eagerly, and why."""
        kinds = {
            "no fused op covers": self._unfused,
            "fusions stop at writes and unknown calls": self._barriers,
        }
        lists = [f"{why}: {_listed(names)}" for why, names in kinds.items() if names]
        return [*lists, *(f"padding is computed: {why}" for why in dict.fromkeys(self._reasons))]

    def _attribute(self, value: Any) -> Node:
        name = f"constant_{len(vars(self._holder))}"
        setattr(self._holder, name, value)
        return self._graph.create_node("get_attr", name)

    def _fuse(self, part: Part, read_later: list[int]) -> None:
        run_passes(part, FUSE_QUANTIZED_LAYERS, self._config)
        if self._grows_caches:
            grow_caches(part, read_later)
        with_attention_dtype(part, self._config)
        if self._config.skip_padding and find(part, ops.attention.default):
            outputs: Any = part.graph.output_node().args[0]
            is_final = self._returns_to_caller
            kept = [outputs[index] for index in read_later] if is_final else outputs
            self._reasons += zero_padding(part, kept)
            pack_padding(part.graph)

    def _run(self, node: Any, part: Part, copies: dict[Node, Any]) -> Node:
        steps, tensors, sizes = node.args
        # The dispatcher needs one tensor to find the kernel by.
        count = max(1, sum(x.op != "get_attr" for x in tensors))
        held = self._attribute(Held([getattr(part, x.target) for x in tensors[count:]]))
        given: Any = fx.map_arg((tensors[:count], sizes), copies.__getitem__)
        number = self._graph.call_method("ready", (held,))
        return self._graph.call_function(ops.run.default, (steps, *given, number))

    def _add_part(self, nodes: list[Node], constants: dict[Node, Tensor]) -> None:
        part, inputs, outputs = cut_out(nodes, constants)
        inside = set(nodes)
        read_later = [
            index
            for index, node in enumerate(outputs)
            if any(user not in inside and user.op != "output" for user in node.users)
        ]
        self._fuse(part, read_later)
        grown = grown_caches(part)
        graph = bundle_runs(part.graph)
        given, copies = iter(inputs), {}
        for node in graph.nodes:
            if node.op == "placeholder":
                copies[node] = self._copies[next(given)]
            elif node.op == "get_attr":
                copies[node] = self._attribute(getattr(part, node.target))
            elif node.op == "output":
                results = fx.map_arg(node.args[0], copies.__getitem__)
                self._copies.update(zip(outputs, results, strict=True))
                for cache, places in grown.items():
                    views = [results[place] for place in places]
                    self._graph.call_function(note_growth, (self._copies[inputs[cache]], views))
            elif calls(node, ops.run.default):
                copies[node] = self._run(node, part, copies)
            else:
                copies[node] = self._graph.node_copy(node, copies.__getitem__)
                is_work = (
                    is_op(node)
                    and not may_be_view(node)
                    and isinstance(node.meta.get("val"), Tensor)
                )
                if is_work and node.target.namespace != "graph_quant":
                    self._unfused[_name_of(node)] += 1

    def lower(
        self, graph: fx.Graph, owner: Any, constants: dict[Node, Tensor]
    ) -> Callable[..., Any]:
        """The function takes the graph's inputs, less the constants. `owner` has its attributes."""

        def copy_of(node: Node) -> Any:
            return self._attribute(constants[node]) if node in constants else self._copies[node]

        for item in stretches(graph, constants):
            if isinstance(item, list):
                self._add_part(item, constants)
            elif item.op == "get_attr":
                self._copies[item] = self._attribute(getattr(owner, str(item.target)))
            else:
                self._copies[item] = self._graph.node_copy(item, copy_of)
                if item.op not in ("placeholder", "output") and (
                    may_write(item) or item.all_input_nodes
                ):
                    self._barriers[_name_of(item)] += 1
        drop_dead_nodes(self._graph.find_nodes(op="get_attr"))
        return functools.partial(as_function(self._graph), self._holder)
