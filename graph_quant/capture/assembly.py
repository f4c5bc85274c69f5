"""Assembles our module from one export: signature, constants, body, output and write-backs."""

import contextlib
import dataclasses
import json
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import Argument

from graph_quant._support.calls import Args, Kwargs
from graph_quant._support.compat import torch_shapes
from graph_quant._support.tensors import axis_order, identity
from graph_quant.capture.call import Call
from graph_quant.capture.export import PREFIX, REAL_OPS, cannot_capture, export
from graph_quant.capture.signature import add_inputs, build_output
from graph_quant.capture.sizes import Axis, Conditions, conditions_of, user_inputs
from graph_quant.capture.state import State, cannot_keep
from graph_quant.graph.constants import add_constant, attribute, constant_of, origin_of, origins
from graph_quant.graph.editing import Builder, infer_value, tidy
from graph_quant.graph.effects import STRIDE_READERS, may_be_view
from graph_quant.graph.guards import check_apart, check_sizes
from graph_quant.graph.keywords import accept_keywords, safe_name
from graph_quant.graph.module import Branch, CapturedModule
from graph_quant.graph.nodes import (
    aten,
    dtype_of,
    function_of,
    is_op,
    module_path,
    order_at,
    set_module_path,
    shape_of,
)
from graph_quant.graph.origins import Origin, origins_in
from graph_quant.program.size_rules import Rule, text_of

_NUMBER_CASTS = {torch.SymInt: torch.sym_int, torch.SymFloat: torch.sym_float}


def _source_name(exported_name: str) -> str:
    return "" if exported_name == PREFIX else exported_name.removeprefix(f"{PREFIX}.")


def _empty_module() -> CapturedModule:
    return CapturedModule(nn.Module(), fx.Graph()).eval()


def _add_tensor(module: CapturedModule, tensor: Tensor, origin: Origin) -> Node:
    return module.graph.get_attr(add_constant(module, tensor, origin))


@contextlib.contextmanager
def _appending(graph: fx.Graph) -> Iterator[Builder]:
    """Yields a builder that adds to the end of a graph which has no output yet."""
    end = graph.output(None)
    yield Builder(end)
    graph.erase_node(end)


def _copy_body(
    module: CapturedModule,
    exported: fx.GraphModule,
    inputs: Sequence[object],
    *,
    autocast: bool = False,
) -> Any:
    """Appends the nodes of `exported`, which reads `inputs`, and returns its result."""
    copies: dict[Node, Any] = {}
    for node, given in zip(exported.graph.find_nodes(op="placeholder"), inputs, strict=True):
        copies[node] = given
        if isinstance(given, Node) and "val" in node.meta:
            given.meta.setdefault("val", node.meta["val"])
    for node in exported.graph.nodes:
        if node.op == "get_attr":
            value = attribute(exported, node.target)
            copies[node] = (
                _add_tensor(module, value, Origin(node.name))
                if isinstance(value, Tensor)
                else value
            )
        elif node.op != "placeholder":
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.op == "output":
                return args[0]
            copies[node] = _copy_call(module, node, args, kwargs, autocast=autocast)
    raise AssertionError("a graph ends in its output")


def _copy_call(
    module: CapturedModule, node: Node, args: Args, kwargs: Kwargs, *, autocast: bool
) -> Any:
    target = function_of(node)
    name = getattr(target, "__name__", "")
    if target is operator.getitem and not isinstance(args[0], Node):
        return args[0][args[1]]
    if target is aten._assert_tensor_metadata.default:
        return None
    if name == "wrap_with_set_grad_enabled":
        _, body, *operands = args
        return _copy_body(module, body, operands, autocast=autocast)
    if name == "wrap_with_autocast":
        device, _, is_enabled, _, body, *operands = args
        autocast = is_enabled if device == "cpu" else autocast
        return _copy_body(module, body, operands, autocast=autocast)
    if name == "cond":
        copy = _add_branch(module, *args)
    elif any(isinstance(arg, nn.Module) for arg in args):
        raise cannot_capture(f"it uses the control-flow op {name}")
    else:
        if autocast and is_op(node) and not may_be_view(node):
            args, kwargs = _cast_like_result(module.graph, node, (args, kwargs))
        if target in STRIDE_READERS and (order := order_at(node.args[0])) is not None:
            with _appending(module.graph) as builder:
                args = (builder.in_order(args[0], order), *args[1:])
        copy = module.graph.call_function(REAL_OPS.get(target, target), args, kwargs)
    if (path := module_path(node)) is not None:
        set_module_path(copy, _source_name(path))
    if "val" in node.meta:
        copy.meta["val"] = node.meta["val"]
    # TorchScript must be told which kind of number comes out.
    if target is aten.item.default and (cast := _NUMBER_CASTS.get(type(node.meta.get("val")))):
        copy = module.graph.call_function(cast, (copy,))
        copy.meta["val"] = node.meta["val"]
    return copy


def _cast_like_result(graph: fx.Graph, node: Node, arguments: Any) -> Any:
    """Spells out autocast's casts: each op there ran in the dtype of its result."""
    dtype = dtype_of(node)
    if not (dtype and dtype.is_floating_point):
        return arguments

    def cast(source: Node) -> Node:
        given = dtype_of(source)
        if not (given and given.is_floating_point) or given == dtype:
            return source
        infer_value(result := graph.call_function(aten.to.dtype, (source, dtype)))
        return result

    return fx.map_arg(arguments, cast)


def _add_branch(
    module: CapturedModule,
    condition: Argument,
    then: fx.GraphModule,
    otherwise: fx.GraphModule,
    operands: Sequence[Any],
) -> Node:
    """Adds a `torch.cond`. Weights move into its sides, where passes see them as constants."""
    weights = [
        None if constant_of(x) is None or origin_of(x).is_state else constant_of(x)
        for x in operands
    ]
    variables = [x for x, weight in zip(operands, weights, strict=True) if weight is None]

    def build_side(exported: fx.GraphModule) -> CapturedModule:
        side = _empty_module()
        kinds = [Tensor if dtype_of(variable) else int for variable in variables]
        placeholders = iter([side.graph.placeholder(f"x{i}", kind) for i, kind in enumerate(kinds)])
        inputs = [
            next(placeholders) if weight is None else _add_tensor(side, weight, origin_of(operand))
            for operand, weight in zip(operands, weights, strict=True)
        ]
        side.graph.output(tuple(_copy_body(side, exported, inputs)))
        tidy(side)
        return side

    name = f"branch_{len(list(module.children()))}"
    module.add_module(name, Branch(build_side(then), build_side(otherwise)))
    return module.graph.call_module(name, (condition, *variables))


class Assembly:
    """The graph of one export, under construction. `finish` adds its guards and its output."""

    def __init__(
        self, model: nn.Module, call: Call, tensors: Sequence[Tensor], state: State
    ) -> None:
        self.model, self.call, self.tensors = model, call, tensors
        self.exported = export(model, call, tensors, state)
        self.source_origins = origins_in(model)
        self.module = _empty_module()
        # The equalities of sizes under which the state keeps its shape.
        self._state_sizes: list[Any] = []
        sizes = dict(zip(call.names, self.conditions().sizes, strict=True))
        self._checked = add_inputs(self.module.graph, call, sizes)
        with _appending(self.module.graph) as builder:
            # Export drops a `contiguous()` that the example did not need.
            self.inputs = [*map(builder.in_order, self._checked, map(axis_order, tensors))]
        self._add_body([self._add_state(name, leaf) for name, leaf in state.leaves()])
        self._drop_unread_state()
        for target, value in self._updates.items():
            self._make_state(target, value)

    def _add_state(self, name: str, first: Tensor) -> Node:
        origin = self.source_origins.get(name)
        if not (origin and origin.place and origin.place.shape == first.shape):
            origin = dataclasses.replace(Origin.of(name, first), listing="optional")
        return _add_tensor(self.module, first.clone(), dataclasses.replace(origin, is_state=True))

    def _add_constants(self) -> dict[str, Node]:
        """Adds the program's tensors, tied ones once, and returns their nodes by exported name."""
        program = self.exported.program
        stored = {**program.state_dict, **program.constants}
        by_identity: dict[Hashable, Node] = {}
        nodes: dict[str, Node] = {}
        for spec in program.graph_signature.input_specs:
            if spec.kind is InputKind.USER_INPUT:
                continue
            tensor = stored.get(spec.target)
            if not isinstance(tensor, Tensor):
                raise cannot_capture(f"{spec.target or spec.kind.name} is not a tensor")
            if identity(tensor) not in by_identity:
                name = _source_name(spec.target)
                origin = self.source_origins.get(name) or Origin(name)
                by_identity[identity(tensor)] = _add_tensor(self.module, tensor, origin)
            nodes[spec.target] = by_identity[identity(tensor)]
        # In a graph that is quantized already, each weight names the buffer of its rotation.
        table = origins(self.module)
        for name, origin in table.items():
            if origin.rotation:
                rotation = nodes[f"{PREFIX}.{origin.rotation}"]
                table[name] = dataclasses.replace(origin, rotation=str(rotation.target))
        return nodes

    def _add_body(self, state: list[Node]) -> None:
        program, replaced = self.exported.program, self.exported.replaced
        signature = program.graph_signature
        targets = dict(zip(signature.user_inputs, [*self.inputs, *state], strict=True))
        targets |= self._add_constants()
        nodes = [targets[spec.target or spec.arg.name] for spec in signature.input_specs]
        results = _copy_body(self.module, program.graph_module, nodes)
        for checked, placeholder in zip(self._checked, user_inputs(program), strict=False):
            checked.meta["val"] = placeholder.meta["val"]

        kinds = list(zip(signature.output_specs, results, strict=True))
        outputs = [x for spec, x in kinds if spec.kind is OutputKind.USER_OUTPUT]
        self.leaves = outputs[: len(outputs) - len(replaced)]
        # The new value of each input, buffer or tensor of the state that the model changes.
        self._updates = {targets[spec.target]: x for spec, x in kinds if spec.target in targets}
        for index, value in zip(replaced, outputs[len(self.leaves) :], strict=True):
            self._updates[state[index]] = value

    def _drop_unread_state(self) -> None:
        """Drops state that is only stored, such as the features that a hook keeps."""
        for target in [x for x in self._updates if x.op == "get_attr" and not x.users]:
            if target not in (*self.leaves, *self._updates.values()):
                del self._updates[target]

    def _make_state(self, target: Node, value: Node) -> None:
        """Makes an updated constant the graph's own state, which must keep its shape."""
        tensor = constant_of(target)
        if tensor is None:
            return
        origin = origin_of(target)
        shape = shape_of(value) or ()
        if (len(shape), dtype_of(value)) != (tensor.dim(), tensor.dtype):
            raise cannot_keep(origin.source)
        for new, old in zip(shape, tensor.shape, strict=True):
            if new != old and (isinstance(new, int) or torch_shapes.depends_on_values(new)):
                raise cannot_keep(origin.source)
            if new != old:
                self._state_sizes.append(torch_shapes.equality(new, old))
        if not origin.is_state:
            setattr(self.module, str(target.target), tensor.clone())
            origins(self.module)[str(target.target)] = dataclasses.replace(origin, is_state=True)

    def conditions(self) -> Conditions:
        return conditions_of(self.exported, len(self.tensors), self._state_sizes)

    def is_empty_without(self, axes: Iterable[Axis]) -> bool:
        """Whether the first output has no values when these axes of the inputs have none."""
        sizes = {(shape_of(self._checked[index]) or ())[axis] for index, axis in axes}
        shapes = filter(None, map(shape_of, self.leaves))
        return bool(sizes.intersection(next(shapes, ())))

    def results(self, values: dict[Node, Any]) -> Any:
        """Returns the outputs and the updates, given the value of each node."""
        updates = [(values[target], values[value]) for target, value in self._updates.items()]
        return fx.map_arg(self.leaves, values.__getitem__), updates

    def _add_checks(self, rules: list[tuple[Rule, Rule]]) -> None:
        # The body starts where the first input is made dense.
        layout_ops = (aten.contiguous.default, aten.permute.default)
        builder = Builder(next(x for x in self.module.graph.nodes if x.target in layout_ops))
        names = self.call.names
        for rule, shown in rules:
            text = text_of(shown, lambda i, axis: f"{names[i]}.shape[{axis}]")
            text = text[1:-1] if text.startswith("(") else text
            builder.call(check_sizes, self._checked, json.dumps(rule), text)
        for index, given in enumerate(self._checked):
            if self.inputs[index] in self._updates and len(self._checked) > 1:
                others = [other for other in self._checked if other is not given]
                builder.call(check_apart, given, others, names[index])

    def _apart_from_updates(self, builder: Builder, node: Any) -> Any:
        """Clones a value that may be a view of what a write-back overwrites."""
        source = node
        while isinstance(source, Node) and source not in self._updates and may_be_view(source):
            source = next(iter(source.all_input_nodes), None)
        is_tensor = isinstance(node, Node) and (dtype_of(node) or constant_of(node) is not None)
        is_view = is_tensor and isinstance(source, Node) and source in self._updates
        return builder.call(aten.clone.default, node) if is_view else node

    def finish(self, rules: list[tuple[Rule, Rule]], orders: Sequence[list[int] | None]) -> None:
        """Adds the guards, the write-backs, and the outputs in the memory `orders` given."""
        self._add_checks(rules)
        graph = self.module.graph
        with _appending(graph) as builder:
            leaves = [self._apart_from_updates(builder, leaf) for leaf in self.leaves]
            leaves = [
                x if order is None else builder.in_order(x, order)
                for x, order in zip(leaves, orders, strict=True)
            ]
            values = [self._apart_from_updates(builder, x) for x in self._updates.values()]
            values = [builder.call(aten.detach.default, value) for value in values]
        callers = dict(zip(self.inputs, self._checked, strict=True))
        for target, value in zip(self._updates, values, strict=True):
            graph.call_function(aten.copy_.default, (callers.get(target, target), value))
        graph.output(build_output(graph, self.exported.output_structure, leaves))
        tidy(self.module)
        accept_keywords(self.module, (safe_name(one.name) for one in self.call.parameters))
