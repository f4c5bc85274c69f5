"""Lowers an FX graph to a `Program`, with as many of its nodes as possible as native steps."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from torch import fx
from torch.fx import Node

from graph_quant._support.calls import Function, map_leaves
from graph_quant.graph.effects import (
    exposed_values,
    is_functional,
    is_pure,
    is_write_back,
    may_be_view,
)
from graph_quant.graph.guards import GUARDS
from graph_quant.graph.nodes import calls, function_of, is_op
from graph_quant.ops import stock_ops
from graph_quant.passes._translation import Translation
from graph_quant.passes._translator import (
    SIZE_FUNCTIONS,
    SIZE_READERS,
    Translator,
    is_item,
    is_size,
)
from graph_quant.passes.guard_gradients import passing_gradients
from graph_quant.program.native_steps import SIZE_STEPS
from graph_quant.program.program import Program, ProgramBuilder, Slot, Step

# Nodes in the graph's order. Those of a stretch have their translations, but for the items.
_Nodes = dict[Node, Translation | None]


def _stretches(graph: fx.Graph, translator: Translator) -> Iterator[tuple[_Nodes, _Nodes]]:
    """Yields each stretch of native steps, with the other nodes that must follow it.

    A node that needs nothing from the open stretch goes before it, so that stretches are long.
    """
    stretch: _Nodes = {}
    after: _Nodes = {}
    keeps_order = False
    for node in graph.nodes:
        translation = translator.translate(node)
        if translation:
            operands = [translation.result, *(step.args for step in translation.steps)]
            if any(x in after for x in translator.sources(operands)):
                yield stretch, after
                stretch, after, keeps_order = {}, {}, False
            stretch[node] = translation
            continue
        inputs = node.all_input_nodes
        source = stretch.get(inputs[0]) if is_item(node) else None
        has_effect = node.op != "placeholder" and not is_pure(node)
        # A write must follow every read.
        is_late = has_effect and (keeps_order or node.op == "output" or is_write_back(node))
        if source and isinstance(source.result, list):
            stretch[node] = None
        elif is_late or any(x in stretch or x in after for x in inputs):
            after[node] = None
            keeps_order |= has_effect
        else:
            yield {}, {node: None}
    yield stretch, after


def _is_worthwhile(stretch: _Nodes, translator: Translator) -> bool:
    """Whether one call of `run` is quicker than calls of the nodes. It needs a tensor, too."""
    translations = [x for x in stretch.values() if x]
    working = [x.node for x in translations if x.node.target not in GUARDS]
    computing = [x for x in working if not (is_op(x) and may_be_view(x))]
    sources = translator.sources([step.args for x in translations for step in x.steps])
    reads_a_tensor = any(x not in stretch and not is_size(x) for x in sources)
    is_long = len(computing) > 1 or (len(computing) == 1 and len(translations) > 2)
    return reads_a_tensor and (is_long or any(calls(x, stock_ops.bag) for x in working))


def call_method(name: str, owner: object, /, *args: object, **kwargs: object) -> object:
    return getattr(owner, name)(*args, **kwargs)


def call_module(module: Function, /, *args: object, **kwargs: object) -> object:
    return module(*args, **kwargs)


class Lowering:
    """The lowering of one graph into a builder. `slots` may have its inputs and attributes."""

    def __init__(self, builder: ProgramBuilder, slots: dict[Node, Slot]) -> None:
        self._builder, self._slots = builder, slots
        self._items: dict[Node, list[Slot]] = {}
        self._weights: dict[str, Slot] = {}
        self.outputs: Any = None

    def _with_slots(self, arguments: object) -> Any:
        return map_leaves(lambda x: self._slots[x] if isinstance(x, Node) else x, arguments)

    def _weight(self, name: str) -> Slot:
        if name not in self._weights:
            self._weights[name] = self._builder.add_weight(name)
        return self._weights[name]

    def _add_stretch(self, stretch: _Nodes, translator: Translator) -> None:
        # The `run` op returns only tensors, so each stretch computes the sizes that it needs.
        sizes: dict[str, Slot] = {}
        # The guards' conditions have much in common, and each size is computed only once.
        twins: dict[Slot, Slot] = {}

        def size(name: str, *operands: object) -> Slot:
            key = repr((name, operands))
            if key not in sizes:
                sizes[key] = self._builder.call(name, *operands, is_size=True)
            return sizes[key]

        def as_operand(x: object) -> Any:
            if isinstance(x, Slot):
                return twins.get(x, x)
            if not (isinstance(x, Node) and translator.is_native_size(x)):
                return self._with_slots(x)
            operands = map_leaves(as_operand, x.args)
            if x.target in SIZE_READERS:
                return size(SIZE_READERS[x.target], *operands)
            if x.target is operator.neg:
                return size("number", "sub", 0, *operands)
            return size("number", SIZE_FUNCTIONS[x.target], *operands)

        for node, translation in stretch.items():
            if translation is None:
                self.add(node)
                continue
            for step in translation.steps:
                args = map_leaves(as_operand, step.args)
                if step.op in SIZE_STEPS:
                    twins[step.results[0]] = size(str(step.op), *args)
                else:
                    self._builder.steps.append(replace(step, args=args))
            result = self._with_slots(translation.result)
            if isinstance(result, list):
                self._items[node] = result
            elif result is not None:
                self._slots[node] = result

    def _add_call(self, node: Node) -> None:
        args, kwargs = self._with_slots((node.args, node.kwargs))
        function: Function
        if node.op == "call_method":
            function, args = call_method, (node.target, *args)
        elif node.op == "call_module":
            function, args = call_module, (self._weight(str(node.target)), *args)
        else:
            function = function_of(node)
        self._slots[node] = self._builder.new_slot(is_size=is_size(node))
        results = (self._slots[node],) if node.users else ()
        is_guard, has_effect = function in GUARDS, not is_pure(node)
        self._builder.steps.append(
            Step(function, args, kwargs, results, is_guard=is_guard, has_effect=has_effect)
        )

    def add(self, node: Node) -> None:
        """Adds a node as a call from Python."""
        if node in self._slots:
            return
        if node.op == "placeholder":
            self._slots[node] = self._builder.add_input(str(node.target), is_size=is_size(node))
        elif node.op == "get_attr":
            self._slots[node] = self._weight(str(node.target))
        elif node.op == "output":
            self.outputs = self._with_slots(node.args[0])
        elif is_item(node) and node.args[0] in self._items:
            self._slots[node] = self._items[node.all_input_nodes[0]][cast(int, node.args[1])]
        else:
            self._add_call(node)

    def add_calls(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            self.add(node)

    def add_with_native_steps(
        self, graph: fx.Graph, *, exposed: set[Node], in_torch: set[Node], has_torch: bool = True
    ) -> None:
        """Adds all the nodes. `Translator` describes the keywords."""
        if not is_functional(graph):
            return self.add_calls(graph)
        translator = Translator(graph, self._builder, exposed, in_torch, has_torch=has_torch)
        for stretch, after in _stretches(graph, translator):
            calls_from_python = [*after]
            if not has_torch or _is_worthwhile(stretch, translator):
                self._add_stretch(stretch, translator)
            else:
                # Nodes compare by their places in the graph.
                calls_from_python = sorted([*stretch, *after])
            for node in calls_from_python:
                self.add(node)


def lower_to_program(graph: fx.Graph, *, native_steps: bool) -> Program:
    """Returns a program that does the graph's work. Its weights have the attributes' names."""
    builder = ProgramBuilder()
    lowering = Lowering(builder, {})
    if native_steps:
        exposed, in_torch = exposed_values(graph), passing_gradients(graph)
        lowering.add_with_native_steps(graph, exposed=exposed, in_torch=in_torch)
    else:
        lowering.add_calls(graph)
    return builder.build(lowering.outputs)


def lower_without_torch(graph: fx.Graph) -> Program:
    """Returns a program in which each node that can be a native step is one."""
    builder = ProgramBuilder()
    lowering = Lowering(builder, {})
    lowering.add_with_native_steps(graph, exposed=set(), in_torch=set(), has_torch=False)
    return builder.build(lowering.outputs)
