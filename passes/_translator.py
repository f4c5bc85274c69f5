"""Finds which of a graph's nodes can be native steps, and translates those."""

import functools
import json
import math
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from graph_quant._support.calls import leaves_of
from graph_quant._support.compat import torch_ops
from graph_quant._support.tensors import inverse
from graph_quant.graph import guards
from graph_quant.graph.constants import constant_of
from graph_quant.graph.effects import may_be_view
from graph_quant.graph.nodes import (
    aten,
    calls,
    dtype_of,
    is_op,
    is_our_op,
    op_of,
    order_at,
    spec_of,
)
from graph_quant.graph.observed import Size
from graph_quant.ops import LAYER_OPS, ops, stock_ops, stock_sequences

# Importing each fills its part of the table.
from graph_quant.passes import _channel_rules, _element_rules, _tensor_rules  # noqa: F401
from graph_quant.passes._translation import (
    RULES,
    NoNativeStep,
    Operand,
    Rule,
    Translation,
    need,
)
from graph_quant.program import size_rules
from graph_quant.program.program import ProgramBuilder, Slot

_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
# The functions of sizes that the `number` step has, with its names for them.
SIZE_FUNCTIONS: dict[object, str] = {
    **{getattr(operator, x): x for x in "add floordiv mod mul pow sub truediv".split()},
    **{getattr(math, name): name for name in ("ceil", "floor", "trunc")},
    torch.sym_float: "to_float",
    torch.sym_int: "trunc",
    torch.sym_max: "maximum",
    torch.sym_min: "minimum",
}
SIZE_READERS = {aten.sym_size.int: "sym_size", aten.sym_numel.default: "sym_numel"}
# These give floats if they get floats, so their steps are right in a graph that has no dtypes.
_KEEP_FLOATS = frozenset(
    "abs add batch_norm bmm cat contiguous div exp flatten gelu hardsigmoid hardswish layer_norm "
    "leaky_relu linear log_softmax matmul mean mul neg permute relu relu6 reshape rsub select "
    "scaled_dot_product_attention sigmoid silu slice softmax squeeze stack sub sum tanh "
    "transpose unsqueeze".split()
)


def is_size(node: Node) -> bool:
    """Whether a node gives a number, such as a size."""
    if is_op(node):
        return not any("Tensor" in str(x.type) for x in torch_ops.schema(op_of(node)).returns)
    if isinstance(node.meta.get("val"), int | torch.SymInt | Size):
        return True
    is_arithmetic = node.op == "call_function" and node.target is not operator.getitem
    return is_arithmetic and dtype_of(node) is None and all(map(is_size, node.all_input_nodes))


def is_item(node: Node) -> bool:
    return calls(node, operator.getitem) and isinstance(node.args[1], int)


def _is_given_integer(node: Node) -> bool:
    value = node.meta.get("val")
    return node.op == "placeholder" and type(value) in (int, torch.SymInt, Size)


def _is_constant_operand(value: object) -> bool:
    if isinstance(value, int):
        return -(2**63) <= value < 2**63
    return value is None or isinstance(value, float | str) or value in _DTYPES


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu


def _may_have_other_layouts(graph: fx.Graph) -> bool:
    """Whether a value may be sparse or the like, which its dtype does not show."""
    constants = map(constant_of, graph.find_nodes(op="get_attr", sort=False))
    names = (op_of(node).__name__ for node in graph.nodes if is_op(node))
    has_other_constant = any(x is not None and not _is_plain(x) for x in constants)
    return has_other_constant or any("sparse" in x or "mkldnn" in x for x in names)


def _our_op(t: Translation) -> Operand:
    spec = spec_of(t.node)
    need(spec and spec.is_step)
    assert spec is not None
    # In a traced graph, it may turn out to be None.
    need(not calls(t.given.get("batch_sizes"), stock_sequences.batch_sizes_of))
    count = len(torch_ops.schema(spec.overload).returns)
    results = t.steps_giving(count, spec.name, *t.given.values())
    return results if count > 1 else results[0]


def _check_tensor(t: Translation) -> Node:
    x, name, dtype, sizes = t.given.values()
    # In TorchScript, it is the Python guard that tells the compiler the type of any other input.
    need(x.op == "placeholder" and x.type in (None, Tensor) and not x.args and dtype in _DTYPES)
    expected = guards.tensor_message(name, dtype, sizes)
    t.guard("check_tensor", x, dtype, sizes, expected, guards.WAY_OUT)
    return x


def _check_sizes(t: Translation) -> None:
    inputs, rule, condition = t.given.values()

    def value_of(rule: size_rules.Rule) -> Operand:
        if not isinstance(rule, list):
            return rule
        name, *operands = rule
        if name == "size":
            return t.step("sym_size", inputs[operands[0]], operands[1])
        return t.step("number", name, *map(value_of, operands))

    t.guard("require", value_of(json.loads(rule)), guards.shape_message(condition))


def _channel_norm(t: Translation) -> Operand:
    x, *terms, eps = t.given.values()
    return t.step("batch_norm", x, terms, eps, -1)


# The rules of functions other than ATen's ops. The steps of the first three check their operands.
_CHECKING_RULES: dict[object, Rule] = {
    guards.check_tensor: _check_tensor,
    guards.check_sizes: _check_sizes,
    stock_ops.bag: _tensor_rules.bag,
}
_OTHER_RULES: dict[object, Rule] = {
    ops.activate.default: lambda t: t.step("activate", *t.given.values()),
    stock_ops.channel_norm: _channel_norm,
    stock_ops.patches: _channel_rules.patches,
    stock_ops.quick_gelu: lambda t: t.step("activate", t.x, "quick_gelu"),
}


def _aten_name(node: Node) -> str:
    """Returns the name of a node's ATen op, or an empty string."""
    namespace, name = torch_ops.overload_packet_name(op_of(node)) if is_op(node) else ("", "")
    return name if namespace == "aten" else ""


class Translator:
    """The translator of one graph.

    The `exposed` nodes keep the strides that torch gives them, and `in_torch` stay torch's ops.
    With `has_torch`, so do the ops that torch runs faster.
    """

    def __init__(
        self,
        graph: fx.Graph,
        builder: ProgramBuilder,
        exposed: set[Node],
        in_torch: set[Node],
        *,
        has_torch: bool,
    ) -> None:
        self._has_torch = has_torch
        self._builder, self._exposed, self._in_torch = builder, exposed, in_torch
        self._takes_aten = not _may_have_other_layouts(graph)
        # In a traced graph, these have no dtype but are sure to be float tensors.
        self._floats: set[Node] = set()
        for node in graph.nodes:
            if calls(node, *LAYER_OPS, aten.layer_norm.default, stock_sequences.first_state):
                is_state = node.target is stock_sequences.first_state
                self._floats.add(node if is_state else node.all_input_nodes[0])
        self.is_native_size = functools.cache(self._is_native_size)

    def _is_tensor(self, node: Node) -> bool:
        if (constant := constant_of(node)) is not None and constant.requires_grad:
            return False
        return dtype_of(node) in _DTYPES or node in self._floats

    def _is_native_size(self, node: Node) -> bool:
        """Whether native steps can compute this size, wherever they need it."""
        if calls(node, *SIZE_READERS):
            return self._takes_aten and self._is_tensor(node.all_input_nodes[0])
        is_function = calls(node, *SIZE_FUNCTIONS, operator.neg) and len(node.args) <= 2
        return is_function and all(
            self._is_size_operand(x) if isinstance(x, Node) else type(x) in (int, float)
            for x in node.args
        )

    def _is_size_operand(self, node: Node) -> bool:
        return _is_given_integer(node) or self.is_native_size(node)

    def sources(self, operands: object) -> list[Node]:
        """Returns the nodes among the operands, with those that a size comes from in its place."""
        found: list[Node] = []
        for x in leaves_of(operands):
            if isinstance(x, Node):
                found += self.sources(x.args) if self.is_native_size(x) else [x]
        return found

    def _check_aten_call(self, t: Translation, name: str) -> None:
        node, given = t.node, t.given
        need(self._takes_aten and node not in self._in_torch)
        need(str(given.get("device") or "cpu") == "cpu")
        need(given.get("layout") in (None, torch.strided) and not given.get("pin_memory"))
        need(all(self._is_tensor(x) or self._is_size_operand(x) for x in node.all_input_nodes))
        dtypes = [dtype_of(x) for x in node.all_input_nodes if self._is_tensor(x)]
        if None in dtypes:
            are_floats = all(x is None or x.is_floating_point for x in dtypes)
            need(are_floats and (name in _KEEP_FLOATS or not name) and not given.get("dtype"))
        elif (result := dtype_of(node)) is not None:
            # The kernels take float32 for the default dtype.
            has_float = any(x and x.is_floating_point for x in dtypes) or "dtype" in given
            is_default = result.is_floating_point and not has_float
            need(result in _DTYPES and (result == torch.float32 or not is_default))

    def _in_torchs_order(self, t: Translation) -> Operand:
        """Returns an exposed result with the strides that torch would give it."""
        is_view = is_op(t.node) and may_be_view(t.node) and not calls(t.node, aten.einsum.default)
        is_like_torchs = is_view or is_our_op(t.node)
        if is_like_torchs or isinstance(t.result, list) or dtype_of(t.node) is None:
            return t.result
        order = order_at(t.node)
        need(order is not None)
        assert order is not None
        if order == sorted(order):
            return t.step("contiguous", t.result)
        dense = t.step("contiguous", t.step("permute", t.result, order))
        return t.step("permute", dense, inverse(order))

    def _translated(self, node: Node) -> Translation | None:
        name = _aten_name(node)
        rule = _CHECKING_RULES.get(node.target) or _OTHER_RULES.get(node.target) or RULES.get(name)
        if rule is None and not is_our_op(node):
            return None
        t = Translation(node, self._builder, has_torch=self._has_torch)
        if rule is not None and node.target not in _CHECKING_RULES:
            self._check_aten_call(t, name)
        t.result = (rule or _our_op)(t)
        if isinstance(t.result, list):
            wanted: list[Any] = [x.args[1] if is_item(x) else None for x in node.users]
            need(all(x is not None and 0 <= x < len(t.result) for x in wanted))
        elif node in self._exposed and node.target not in guards.GUARDS:
            t.result = self._in_torchs_order(t)
        for leaf in leaves_of([step.args for step in t.steps]):
            if isinstance(leaf, Node):
                need(not is_size(leaf) or self._is_size_operand(leaf))
            else:
                need(isinstance(leaf, Slot) or _is_constant_operand(leaf))
        return t

    def translate(self, node: Node) -> Translation | None:
        """Returns a node's native steps, or None. Nodes must come in the graph's order."""
        if node.op != "call_function":
            return None
        if is_item(node) and calls(node.args[0], ops.recurrent.default):
            self._floats.add(node)
        try:
            translation = self._translated(node)
        except NoNativeStep:
            return None
        gives_a_tensor = translation and isinstance(translation.result, Slot)
        if gives_a_tensor and dtype_of(node) is None and node.target is not ops.quantize.default:
            self._floats.add(node)
        return translation
