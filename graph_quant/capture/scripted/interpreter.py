"""Runs a frozen graph op by op from Python, where `torch.export` can follow it."""

import collections
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graph_quant._support.calls import Function
from graph_quant._support.compat import torch_ops, torch_script, torch_trees
from graph_quant._support.errors import GraphQuantError
from graph_quant.capture.scripted.frozen import Frozen, constant

# TorchScript holds these as numbers.
DTYPES = [
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16),
    *(torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128, torch.bool),
    *(None, None, None, torch.bfloat16),
]
_NUMBERED: dict[str, Any] = {
    "ScalarType": DTYPES,
    "Layout": [torch.strided],
    "MemoryFormat": [
        torch.contiguous_format,
        torch.preserve_format,
        torch.channels_last,
        torch.channels_last_3d,
    ],
}
_TAKE_A_NUMBER = ("add", "sub", "mul", "div")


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
class Number:
    """A trace holds sizes and plain numbers as tensors, where export could not follow them."""

    value: Any
    dtype: torch.dtype

    @classmethod
    def of(cls, value: object) -> "Number":
        if isinstance(value, bool):
            return cls(value, torch.bool)
        return cls(value, torch.int64 if isinstance(value, int | torch.SymInt) else torch.float64)

    @staticmethod
    def read(x: object) -> Any:
        return x.value if isinstance(x, Number) else x.item() if isinstance(x, torch.Tensor) else x

    @staticmethod
    def as_tensor(x: Any) -> object:
        return torch.full((), x.value, dtype=x.dtype) if isinstance(x, Number) else x


def _is_size(x: object) -> bool:
    return (
        x.dtype == torch.int64 if isinstance(x, Number) else isinstance(x, int | str | torch.SymInt)
    )


def call_op(op: torch_ops.OpOverload, values: Sequence[object]) -> object:
    name = torch_ops.overload_packet_name(op)[1].rstrip("_")
    if name in _ON_SIZES and all(map(_is_size, values)):
        size = _ON_SIZES[name](*map(Number.read, values))
        if size is not None:
            return Number.of(size)
    given = list(values)
    if name in _TAKE_A_NUMBER and isinstance(given[0], torch.Tensor) and given[0].dim():
        given[1] = given[1].value if isinstance(given[1], Number) else given[1]
    args, kwargs = [], {}
    for parameter, value in zip(torch_ops.schema(op).arguments, given, strict=True):
        value = torch_trees.tree_map(Number.as_tensor, value)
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
    "NumToTensor": Number.of,
    "Int": lambda x: torch.sym_int(Number.read(x)),
    "Float": lambda x: torch.sym_float(Number.read(x)),
    "ScalarImplicit": Number.read,
    "len": lambda x: x.shape[0] if isinstance(x, Tensor) else len(x),
    "size": lambda x, axis=None: list(x.shape) if axis is None else x.shape[axis],
    "dim": lambda x: x.dim(),
    "numel": lambda x: x.numel(),
    "dtype": lambda x: DTYPES.index(x.dtype),
    "device": lambda x: x.device,
    # A trace's form, whose further arguments are for cuDNN. Torch 2.10 cannot export it.
    "_convolution": lambda *values: call_op(torch.ops.aten.convolution.default, values[:9]),
}


def _function_of(node: "torch.Node") -> Function:
    name = node.kind().partition("::")[2]
    if name == "TupleConstruct" and (
        fields := torch_script.script_field_names(node.output().type())
    ):
        return collections.namedtuple("Output", fields)
    if name in _ON_ANY_VALUES:
        return _ON_ANY_VALUES[name]
    takes_tensors = any(x.type().kind() == "TensorType" for x in node.inputs())
    if name in _ON_PLAIN_VALUES and not takes_tensors:
        return _ON_PLAIN_VALUES[name]
    if node.kind().startswith("prim::"):
        raise GraphQuantError(f"{node.kind()} has no form in a graph")
    op = torch_script.op_of(node)
    return lambda *values: call_op(op, values)


@dataclass(frozen=True)
class _Stored:
    name: str


@dataclass(frozen=True)
class _Constant:
    value: object

    def load(self, module: nn.Module) -> object:
        def loaded(x: object) -> object:
            return operator.attrgetter(x.name)(module) if isinstance(x, _Stored) else x

        return [*map(loaded, self.value)] if isinstance(self.value, list) else loaded(self.value)


class _If(NamedTuple):
    then: "_Block"
    otherwise: "_Block"


class _Step(NamedTuple):
    """One node. TorchScript numbers its values."""

    action: _Constant | _If | Function
    inputs: list[int]
    outputs: list[int]
    gives_several: bool


# From a constant and its value in the graph: what the steps hold in its place.
_Store = Callable[[object, "torch.Value"], object]


def _numbers(values: Iterable["torch.Value"]) -> list[int]:
    return [value.unique() for value in values]


def _step_of(node: "torch.Node", store: _Store) -> _Step:
    action: _Constant | _If | Function
    if node.kind() == "prim::Constant":
        action = _Constant(store(constant(node.output()), node.output()))
    elif node.kind() == "prim::If":
        action = _If(*(_Block(side, store) for side in node.blocks()))
    else:
        action = _function_of(node)
    outputs = _numbers(node.outputs())
    gives_several = len(outputs) > 1 or node.kind().endswith("Unpack")
    return _Step(action, _numbers(node.inputs()), outputs, gives_several)


class _Block:
    """Holds no tensor, so copies of the module share it."""

    def __init__(self, block: "torch.Block", store: _Store) -> None:
        self.inputs, self.outputs = _numbers(block.inputs()), _numbers(block.outputs())
        self.raises = any(node.kind() == "prim::RaiseException" for node in block.nodes())
        self.steps = [] if self.raises else [_step_of(node, store) for node in block.nodes()]

    def __deepcopy__(self, memo: dict[int, object]) -> "_Block":
        return self

    def run(self, module: nn.Module, values: dict[int, object]) -> list[object]:
        if self.raises:
            raise ValueError("the ScriptModule refuses this input")
        for action, inputs, outputs, gives_several in self.steps:
            operands = [values[key] for key in inputs]
            if isinstance(action, _Constant):
                results = [action.load(module)]
            elif isinstance(action, _If):
                results = (action.then if operands[0] else action.otherwise).run(module, values)
            else:
                results = action(*operands) if gives_several else [action(*operands)]
            values.update(zip(outputs, results, strict=False))
        return [values[key] for key in self.outputs]


class Interpreted(nn.Module):
    """Has the source's tensors under their own names, and the signature of its `forward`."""

    def __init__(self, frozen: Frozen) -> None:
        super().__init__()
        method = frozen.methods["forward"]
        self.graph_quant_code = _Block(method.graph, lambda x, value: self._store(frozen, x, value))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature(
            [inspect.Parameter(x.name, kind) for x in method.schema.arguments]
        )

        def forward(*args: Any, **kwargs: object) -> object:
            given, code = signature.bind(*args, **kwargs).args, args[0].graph_quant_code
            result = code.run(args[0], dict(zip(code.inputs, given, strict=True)))[0]
            return torch_trees.tree_map(Number.as_tensor, result)

        vars(forward)["__signature__"] = signature
        self.__class__ = type("Interpreted", (Interpreted,), {"forward": forward})

    def _store(self, frozen: Frozen, x: object, value: "torch.Value") -> object:
        if isinstance(x, list):
            return [self._store(frozen, item, value) for item in x]
        if not isinstance(x, Tensor):
            return x
        if x.dim() == 0 and not frozen.is_named(x):
            return Number(x.item(), x.dtype)
        *path, last = (name := frozen.name_of(x)).split(".")
        owner: nn.Module = self
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        readers = [use.user for use in value.uses()]
        readers += [
            use.user
            for node in readers
            if node.kind() == "prim::ListConstruct"
            for use in node.output().uses()
        ]
        if any(frozen.is_parameter(x, reader) for reader in readers):
            setattr(owner, last, nn.Parameter(x.detach(), requires_grad=False))
        elif not hasattr(owner, last):
            owner.register_buffer(last, x.detach())
        return _Stored(name)
