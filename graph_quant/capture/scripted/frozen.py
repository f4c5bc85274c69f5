"""A ScriptModule's own copy, with its submodules inlined and its weights as constants."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from graph_quant._support.compat import torch_script
from graph_quant._support.copying import script_copy
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import identity, storage_of

# In a file that was frozen, only its reader tells a weight from any other constant.
_LAYERS = ("linear", "conv", "_convolution", "addmm", "embedding", "lstm", "gru", "rnn_")
# TorchScript gives these to every Sequential and ModuleDict.
_OF_CONTAINERS = ("__len__", "__contains__")
_FIXED_INPUTS = ("TensorType", "TupleType", "DictType")


def nodes_in(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from nodes_in(inner)


def is_constant(value: "torch.Value") -> bool:
    node = value.node()
    is_list = node.kind() == "prim::ListConstruct" and all(map(is_constant, node.inputs()))
    return is_list or node.kind() == "prim::Constant"


def constant(value: "torch.Value") -> Any:
    """Returns the value of a constant, or None for a value that is computed."""
    if value.node().kind() == "prim::ListConstruct":
        return [*map(constant, value.node().inputs())]
    return value.toIValue()


def raises(block: Any) -> bool:
    return any(node.kind() == "prim::RaiseException" for node in block.nodes())


def _is_tensors(kind: Any) -> bool:
    parts = [kind.getValueType()] if kind.kind() == "DictType" else kind.containedTypes()
    return kind.kind() in _FIXED_INPUTS and all(map(_is_tensors, parts))


class Frozen:
    def __init__(self, source: torch.jit.ScriptModule) -> None:
        if torch_script.script_has_hooks(source):
            raise GraphQuantError(
                "this ScriptModule has hooks of its own, which quantizing would lose; "
                "put it inside a module without any, and script that"
            )
        try:
            own = script_copy(source)
            self.module, self.methods = torch_script.jit_freeze(own)
        except Exception as error:
            raise GraphQuantError(
                f"TorchScript cannot freeze this module ({first_line(error)}); "
                "quantize the Python model that it came from"
            ) from error
        tensors = (*own.named_parameters(), *own.named_buffers())
        self._names = {identity(x): name for name, x in reversed(tensors)}
        self._owners = {storage_of(x): name for name, x in reversed(tensors)}
        self._parameters = set(map(storage_of, own.parameters()))
        self._buffers = set(map(storage_of, own.buffers()))
        # Holding them also keeps other tensors from getting their addresses.
        self.source_tensors: dict[str, Tensor] = dict(tensors)
        called = torch_script.methods_called_by_forward(own)
        self.helpers = [name for name in self.methods if name.startswith("_") and name in called]

    def is_named(self, tensor: Tensor) -> bool:
        return identity(tensor) in self._names

    def name_of(self, tensor: Tensor) -> str:
        """Returns the tensor's name in the source model, or makes one up."""
        number = len(self._names)
        owner = self._owners.get(storage_of(tensor), "constant")
        return self._names.setdefault(identity(tensor), f"{owner}_{number}")

    def is_parameter(self, tensor: Tensor, reader: "torch.Node") -> bool:
        if storage_of(tensor) in self._parameters | self._buffers:
            return storage_of(tensor) in self._parameters
        is_layer = reader.kind().removeprefix("aten::").startswith(_LAYERS)
        return is_layer and tensor.is_floating_point()

    @property
    def beyond_one_graph(self) -> str | None:
        """The first feature of the module that a captured graph would lose, if any."""
        if others := sorted(set(self.methods) - {"forward", *self.helpers, *_OF_CONTAINERS}):
            return f"the method {others[0]}"
        if "forward" not in self.methods:
            return "no forward method"
        method = self.methods["forward"]
        for argument in method.schema.arguments[1:]:
            if not _is_tensors(argument.type):
                return f"the argument {argument.name}, which is of type {argument.type}"
        for node in nodes_in(method.graph):
            if node.kind() == "prim::Loop":
                return "a loop"
            # A branch that raises is only a check.
            if node.kind() == "prim::If" and not any(map(raises, node.blocks())):
                return "a branch"
            if node.kind() in ("prim::GetAttr", "prim::SetAttr"):
                return f"the attribute {node.s('name')}, which it changes"
        return None
