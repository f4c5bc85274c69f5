"""Runs a frozen graph op by op from Python, where `torch.export` can follow it."""

import collections
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from graph_quant._support.calls import Function
from graph_quant._support.compat import torch_ops, torch_script, torch_trees
from graph_quant._support.errors import GraphQuantError
from graph_quant.capture.scripted.frozen import Frozen, constant, raises

# TorchScript holds these as numbers.
_DTYPES = [
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16),
    *(torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128, torch.bool),
    *(None, None, None, torch.bfloat16),
]
_NUMBERED: dict[str, Any] = {
    "ScalarType": _DTYPES,
    "Layout": [torch.strided],
    "MemoryFormat": [
        torch.contiguous_format,
        torch.preserve_format,
        torch.channels_last,
        torch.channels_last_3d,
    ],
}
_TAKE_A_NUMBER = ("add", "sub", "mul", "div")
# Computes the outputs of a node or a block, from the module and the values so far, by number.
_Code = Callable[[nn.Module, dict[int, object]], Sequence[object]]


def _divide(a: Any, b: Any, rounding: str | None = None) -> object:
    rounds_down = rounding == "floor" or (rounding == "trunc" and a >= 0 and b > 0)
    return a // b if rounds_down else None


_ON_SIZES: dict[str, Any] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "div": _divide,
    "detach": lambda a: a,
}


@dataclass(frozen=True)
class _Number:
    """A size or number that a trace holds as a tensor, where export could not follow it."""

    value: Any
    dtype: torch.dtype

    @classmethod
    def of(cls, value: object) -> "_Number":
        if isinstance(value, bool):
            return cls(value, torch.bool)
        return cls(value, torch.int64 if isinstance(value, int | torch.SymInt) else torch.float64)

    @staticmethod
    def read(x: object) -> Any:
        if isinstance(x, _Number):
            return x.value
        return x.item() if isinstance(x, Tensor) else x

    @staticmethod
    def as_tensor(x: Any) -> object:
        return torch.full((), x.value, dtype=x.dtype) if isinstance(x, _Number) else x


def _is_size(x: object) -> bool:
    if isinstance(x, _Number):
        return x.dtype == torch.int64
    return isinstance(x, int | str | torch.SymInt)


def _call_op(op: torch_ops.OpOverload, values: Sequence[object]) -> object:
    name = torch_ops.overload_packet_name(op)[1].rstrip("_")
    if name in _ON_SIZES and all(map(_is_size, values)):
        size = _ON_SIZES[name](*map(_Number.read, values))
        if size is not None:
            return _Number.of(size)
    given = list(values)
    if name in _TAKE_A_NUMBER and isinstance(given[0], torch.Tensor) and given[0].dim():
        given[1] = given[1].value if isinstance(given[1], _Number) else given[1]
    args, kwargs = [], {}
    for parameter, value in zip(torch_ops.schema(op).arguments, given, strict=True):
        value = torch_trees.tree_map(_Number.as_tensor, value)
        names = _NUMBERED.get(str(parameter.real_type).removeprefix("Optional[").rstrip("]"))
        value = names[value] if names and value is not None else value
        if not parameter.kwarg_only:
            args.append(value)
        elif not (parameter.has_default_value() and value == parameter.default_value):
            kwargs[parameter.name] = value
    return op(*args, **kwargs)


_ON_PLAIN_VALUES: dict[str, Function] = {
    **{
        name: getattr(operator, name)
        for name in "add sub mul neg floordiv eq ne lt le gt ge pow".split()
    },
    "div": operator.truediv,
    "remainder": operator.mod,
    "sqrt": lambda x: torch.sym_float(x) ** 0.5,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "__not__": operator.not_,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__contains__": operator.contains,
    "__getitem__": operator.getitem,
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "list": list,
}
_ON_ANY_VALUES: dict[str, Function] = {
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    **dict.fromkeys(("ListUnpack", "TupleUnpack", "unchecked_cast"), lambda x: x),
    "TupleIndex": operator.getitem,
    "Uninitialized": lambda: None,
    "NumToTensor": _Number.of,
    "Int": lambda x: torch.sym_int(_Number.read(x)),
    "Float": lambda x: torch.sym_float(_Number.read(x)),
    "ScalarImplicit": _Number.read,
    "len": lambda x: x.shape[0] if isinstance(x, Tensor) else len(x),
    "size": lambda x, axis=None: list(x.shape) if axis is None else x.shape[axis],
    "dim": lambda x: x.dim(),
    "numel": lambda x: x.numel(),
    "dtype": lambda x: _DTYPES.index(x.dtype),
    "device": lambda x: x.device,
    # A trace's form, whose further arguments are for cuDNN. Torch 2.10 cannot export it.
    "_convolution": lambda *values: _call_op(torch.ops.aten.convolution.default, values[:9]),
}


def _function_of(node: "torch.Node") -> Function:
    name = node.kind().partition("::")[2]
    if name == "TupleConstruct":
        fields = torch_script.script_field_names(node.output().type())
        if fields:
            return collections.namedtuple("Output", fields)
    if name in _ON_ANY_VALUES:
        return _ON_ANY_VALUES[name]
    takes_tensors = any(x.type().kind() == "TensorType" for x in node.inputs())
    if name in _ON_PLAIN_VALUES and not takes_tensors:
        return _ON_PLAIN_VALUES[name]
    if node.kind().startswith("prim::"):
        raise GraphQuantError(f"{node.kind()} has no form in a graph")
    op = torch_script.op_of(node)
    return lambda *values: _call_op(op, values)


def _numbers(values: Iterable["torch.Value"]) -> list[int]:
    return [value.unique() for value in values]


def _readers(value: "torch.Value") -> list["torch.Node"]:
    """Returns the nodes that read a value, directly or in a list."""
    readers = [use.user for use in value.uses()]
    lists = [node for node in readers if node.kind() == "prim::ListConstruct"]
    return readers + [use.user for node in lists for use in node.output().uses()]


def _store(root: nn.Module, frozen: Frozen, x: object, value: "torch.Value") -> Function:
    """Registers a constant's tensors on `root`, and returns what reads it from a copy of that."""
    if isinstance(x, list):
        getters = [_store(root, frozen, item, value) for item in x]
        return lambda module: [get(module) for get in getters]
    if isinstance(x, Tensor) and x.dim() == 0 and not frozen.is_named(x):
        x = _Number(x.item(), x.dtype)
    if not isinstance(x, Tensor):
        return lambda _: x
    name = frozen.name_of(x)
    *path, last = name.split(".")
    owner = root
    for part in path:
        if not hasattr(owner, part):
            owner.add_module(part, nn.Module())
        owner = getattr(owner, part)
    if any(frozen.is_parameter(x, reader) for reader in _readers(value)):
        setattr(owner, last, nn.Parameter(x.detach(), requires_grad=False))
    elif not hasattr(owner, last):
        owner.register_buffer(last, x.detach())
    return operator.attrgetter(name)


def _node_code(node: "torch.Node", root: nn.Module, frozen: Frozen) -> _Code:
    if node.kind() == "prim::Constant":
        get = _store(root, frozen, constant(node.output()), node.output())
        return lambda module, _: [get(module)]
    inputs = _numbers(node.inputs())
    if node.kind() == "prim::If":
        then, otherwise = (_block_code(side, root, frozen) for side in node.blocks())
        return lambda module, values: (then if values[inputs[0]] else otherwise)(module, values)
    function = _function_of(node)
    if node.outputsSize() > 1 or node.kind().endswith("Unpack"):
        return lambda _, values: function(*(values[key] for key in inputs))
    return lambda _, values: [function(*(values[key] for key in inputs))]


def _refuse(module: nn.Module, values: dict[int, object]) -> NoReturn:
    raise ValueError("the ScriptModule refuses this input")


def _block_code(block: "torch.Block", root: nn.Module, frozen: Frozen) -> _Code:
    if raises(block):
        return _refuse
    steps = [(_node_code(node, root, frozen), _numbers(node.outputs())) for node in block.nodes()]
    results = _numbers(block.outputs())

    def run(module: nn.Module, values: dict[int, object]) -> list[object]:
        for code, outputs in steps:
            values.update(zip(outputs, code(module, values), strict=False))
        return [values[key] for key in results]

    return run


def interpreted(frozen: Frozen) -> nn.Module:
    """Returns a Python module with the source's tensors, their names, and its signature."""
    method = frozen.methods["forward"]
    inputs = _numbers(method.graph.inputs())
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(x.name, kind) for x in method.schema.arguments]
    signature = inspect.Signature(parameters)

    def forward(*args: Any, **kwargs: object) -> object:
        given = signature.bind(*args, **kwargs).args
        results = code(given[0], dict(zip(inputs, given, strict=True)))
        return torch_trees.tree_map(_Number.as_tensor, results[0])

    vars(forward)["__signature__"] = signature
    # The code holds no tensor, so copies of the module share it through their class.
    module: nn.Module = type("Interpreted", (nn.Module,), {"forward": forward})()
    code = _block_code(method.graph, module, frozen)
    return module
