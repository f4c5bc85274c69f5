"""Respells a graph of Dynamo's in the ATen ops that export would give.

Each distinct call runs once on fake tensors, and a model's layers repeat it. Tracing the whole
graph again would take longer than Dynamo did.
"""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from graph_quant._support.compat import torch_dynamo, torch_ops, torch_shapes
from graph_quant.graph.nodes import arguments, aten, signature

# These may return their input without calling any op.
_MAY_DO_NOTHING = frozenset(
    "contiguous to float half bfloat16 double long int bool cpu type_as dropout getitem".split()
)
_SIZE_READERS = ("size", "numel", "dim")


class Unfit(Exception):
    """The passes cannot take this graph. The message says why."""


@dataclass(frozen=True)
class _Value:
    """The index of one of a call's tensors and sizes: first its own, then each op's results."""

    index: int


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(value, found.append)
    return found


def _has_known_shape(value: Any) -> bool:
    sizes = map(torch_shapes.symbol_of, value.shape) if torch_shapes.fake_mode_of(value) else None
    return sizes is not None and not any(map(torch_shapes.depends_on_values, sizes))


def _all_are(kinds: tuple[type, ...], *given: Any) -> bool:
    return all(isinstance(x.meta.get("val"), kinds) for x in _leaves(given) if isinstance(x, Node))


def _is_tensor_call(node: Node, args: Any, kwargs: Any) -> bool:
    """Whether it is torch's own, and takes and gives only values whose shapes are known."""
    home = "torch" if node.op == "call_method" else str(getattr(node.target, "__module__", None))
    results = _leaves(torch_dynamo.example_value(node))
    return (
        node.op in ("call_function", "call_method")
        and home.startswith(("torch", "_operator"))
        and _all_are((Tensor, *torch_shapes.SYMBOLIC), args, kwargs)
        and bool(results)
        and all(map(_has_known_shape, results))
    )


def _tie_sizes(attention: Node) -> None:
    """Dynamo may have two symbols for one size. Asking whether they are equal makes it guard on
    that and use one, which fusing needs."""
    given = arguments(attention)
    query, key, value, mask = (x and x.meta["val"] for x in [*given.values()][:4])
    pairs = [*zip(key.shape, value.shape, strict=False), (query.shape[0], key.shape[0])]
    if mask is not None:
        pairs.append((mask.shape[-1], key.shape[-2]))
        if mask.dim() == 4:
            pairs.append((mask.shape[0], query.shape[0]))
    for a, b in pairs:
        if torch_shapes.example_size(a) == torch_shapes.example_size(b) is not None:
            torch_ops.assume(a == b)


class _Recorder(torch_ops.OpWatcher):
    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self.values, self.ops = list(inputs), []  # type: ignore[var-annotated]

    def place(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return _Value(max(i for i, x in enumerate(self.values) if x is value))
        if not isinstance(value, torch_shapes.SYMBOLIC):
            return value
        size = torch_shapes.symbol_of(value)
        if isinstance(size, int | float):
            return size
        for index, known in enumerate(self.values):
            if isinstance(known, torch_shapes.SYMBOLIC) and torch_shapes.symbol_of(known) == size:
                return _Value(index)
        for index, known in enumerate(self.values):
            for axis, length in enumerate(known.shape if isinstance(known, Tensor) else ()):
                if torch_shapes.symbol_of(length) == size:
                    self.ops.append((aten.sym_size.int, (_Value(index), axis), {}, length))
                    self.values.append(length)
                    return _Value(len(self.values) - 1)
        raise LookupError(size)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.inplace_view in op.tags:
            raise Unfit(f"{op} changes a tensor's shape in place")
        result = op(*args, **kwargs or {})
        if op.namespace != "prim":
            given: Any = fx.node.map_aggregate((args, kwargs or {}), self.place)
            if not all(isinstance(x, Tensor) for x in _leaves(result)):
                raise LookupError(op)
            self.ops.append((op, *given, result))
            self.values += _leaves(result)
        return result


class _Lifter:
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.lifted: dict[Node, Any] = {}
        self._sizes: dict[Any, Node] = {}
        self._recorded: dict[Any, Any] = {}
        self._signatures: dict[Node, Any] = {}

    def _add(self, target: Any, args: Any, kwargs: Any, value: Any) -> Any:
        is_size = isinstance(value, torch_shapes.SYMBOLIC)
        if is_size and isinstance(number := torch_shapes.symbol_of(value), int | float):
            return number
        if is_size and torch_shapes.symbol_of(value) in self._sizes:
            return self._sizes[torch_shapes.symbol_of(value)]
        node = self.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta["val"] = value
        if is_size:
            self._sizes[torch_shapes.symbol_of(value)] = node
        return node

    def _size(self, x: Node, axis: int) -> Any:
        size = x.meta["val"].shape[axis]
        return size if isinstance(size, int) else self._add(aten.sym_size.int, (x, axis), {}, size)

    def _read_size(self, name: str, args: Any, kwargs: Any, value: Any) -> Any:
        x, axis = args[0], [*args[1:], *kwargs.values()]
        if name != "size":
            return (
                value
                if isinstance(value, int)
                else self._add(aten.sym_numel.default, (x,), {}, value)
            )
        return (
            self._size(x, axis[0]) if axis else tuple(self._size(x, i) for i in range(len(value)))
        )

    def _record(self, node: Node, inputs: list[Node], args: Any, kwargs: Any) -> Any:
        """None if the call is not just ops on its inputs."""
        expected = torch_dynamo.example_value(node)
        mode, values = (
            torch_shapes.fake_mode_of(_leaves(expected)[0]),
            {x: x.meta["val"] for x in inputs},
        )
        # Nodes share their fakes, and the recorder tells its inputs apart by identity.
        with mode:
            values = {
                node: x.detach() if isinstance(x, Tensor) else x for node, x in values.items()
            }
        args, kwargs = fx.map_arg((args, kwargs), values.__getitem__)
        recorder = _Recorder([*values.values()])
        target: Any = node.target
        try:
            with mode, torch_ops.with_whole_ops(), recorder:
                if node.op == "call_method":
                    result = getattr(args[0], target)(*args[1:], **kwargs)
                else:
                    result = target(*args, **kwargs)
            placed = fx.node.map_aggregate(result, recorder.place)
        except Unfit:
            raise
        except Exception:
            return None
        pairs = zip(_leaves(result), _leaves(expected), strict=True)
        is_same = all(signature(a)[: 2 + b.dim()] == signature(b)[: 2 + b.dim()] for a, b in pairs)
        acts = recorder.ops or getattr(target, "__name__", target) in _MAY_DO_NOTHING
        return (recorder.ops, placed) if is_same and acts else None

    def _as_ops(self, node: Node, args: Any, kwargs: Any) -> Any:
        inputs = [*dict.fromkeys(x for x in _leaves((args, kwargs)) if isinstance(x, Node))]
        for x in inputs:
            if x not in self._signatures:
                self._signatures[x] = signature(x.meta["val"])
        layout = fx.map_arg((args, kwargs), lambda x: (..., inputs.index(x)))  # type: ignore[arg-type, return-value]
        key = (node.target, repr(layout), *map(self._signatures.get, inputs))
        if key not in self._recorded:
            self._recorded[key] = self._record(node, inputs, args, kwargs)
        if self._recorded[key] is None:
            return None
        ops, result = self._recorded[key]

        def filled(template: Any) -> Any:
            return fx.node.map_aggregate(
                template, lambda x: inputs[x.index] if isinstance(x, _Value) else x
            )

        for op, op_args, op_kwargs, value in ops:
            made = self._add(op, filled(op_args), filled(op_kwargs), value)
            if isinstance(value, list | tuple):
                inputs += [
                    self._add(operator.getitem, (made, i), {}, x) for i, x in enumerate(value)
                ]
            else:
                inputs.append(made)
        return filled(result)

    def _as_sizes(self, node: Node, args: Any, kwargs: Any) -> Any:
        """None unless the node only reads sizes, or works with them."""
        value, target = torch_dynamo.example_value(node), node.target
        if target is torch.Size:
            return tuple(args[0])
        if node.op == "call_method" and target in _SIZE_READERS:
            return self._read_size(str(target), args, kwargs, value)
        if not isinstance(value, torch_shapes.SYMBOLIC):
            return None
        is_float = target == "item" and isinstance(value, torch.SymFloat)
        if is_float and not torch_shapes.depends_on_values(torch_shapes.symbol_of(value)):
            # A float that Dynamo made dynamic, such as a norm's epsilon. This guards on its value.
            return float(value)  # type: ignore[arg-type]
        if node.op == "call_function" and _all_are(torch_shapes.SYMBOLIC, args, kwargs):
            return self._add(target, args, kwargs, value)
        return None

    def _kept(self, node: Node, args: Any, kwargs: Any) -> Any:
        kept = self.graph.create_node(node.op, node.target, args, kwargs, node.name)
        value = kept.meta["val"] = torch_dynamo.example_value(node)
        if node.op == "placeholder" and isinstance(value, torch_shapes.SYMBOLIC):
            self._sizes.setdefault(torch_shapes.symbol_of(value), kept)
            return (
                size
                if isinstance(size := torch_shapes.symbol_of(value), int)
                else self._sizes[size]
            )
        return kept

    def lift(self, node: Node) -> Any:
        given: Any = fx.map_arg((node.args, node.kwargs), self.lifted.__getitem__)
        args, kwargs = given
        is_item = node.target is operator.getitem and isinstance(args[0], list | tuple)
        if is_item and not isinstance(args[1], Node):
            return args[0][args[1]]
        made = self._as_sizes(node, args, kwargs)
        if made is None and _is_tensor_call(node, args, kwargs):
            made = self._as_ops(node, args, kwargs)
        return self._kept(node, args, kwargs) if made is None else made


def lift(module: fx.GraphModule, had_grad: bool) -> fx.Graph:
    """The result is to be run without gradients or autocast."""
    lifter = _Lifter()
    for node in module.graph.nodes:
        switch = torch_dynamo.mode_switch(node)
        if switch == ("autocast", True) or (switch == ("grad", True) and not had_grad):
            raise Unfit(f"the model turns {switch[0]} mode on")
        lifter.lifted[node] = None if switch else lifter.lift(node)
    for node in lifter.graph.find_nodes(
        op="call_function", target=aten.scaled_dot_product_attention.default
    ):
        _tie_sizes(node)
    return lifter.graph
