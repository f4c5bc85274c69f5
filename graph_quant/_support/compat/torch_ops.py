"""Ops and their schemas, and modes that watch them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_dispatch
from graph_quant._support.compat.torch_dispatch import OpOverload as OpOverload
from graph_quant._support.compat.torch_dispatch import Subclass
from graph_quant._support.compat.torch_trees import tree_flatten
from graph_quant._support.compat.versions import find

OPERATORS = (OpOverload, torch_dispatch.OpOverloadPacket)


@functools.cache
def schema(op: OpOverload) -> "torch.FunctionSchema":
    """Returns an op's schema. It is found by type, as its name is private and import needs it."""
    return next(x for x in vars(op).values() if isinstance(x, torch.FunctionSchema))


def overload_packet_name(op: OpOverload) -> tuple[str, str]:
    namespace, _, name = schema(op).name.partition("::")
    return namespace, name


@functools.cache
def size_arguments(op: OpOverload) -> frozenset[str]:
    """Returns the names of the arguments that are declared as `SymInt`, or as lists of them."""
    declared = str(schema(op)).partition("(")[2].rpartition(") ->")[0].split(", ")
    return frozenset(x.split()[1].partition("=")[0] for x in declared if x.startswith("SymInt"))


def out_of_place(op: OpOverload) -> OpOverload | None:
    """Returns the functional form of an in-place op, such as `add` for `add_`, if any."""
    packet = getattr(torch.ops.aten, overload_packet_name(op)[1].removesuffix("_"), None)
    return getattr(packet, schema(op).overload_name or "default", None)


def written_arguments(op: OpOverload, given: Callable[[], dict[str, Any]]) -> list[Any]:
    if not schema(op).is_mutable:
        return []
    names = [x.name for x in schema(op).arguments if x.alias_info and x.alias_info.is_write]
    return list(tree_flatten([given().get(name) for name in names])[0])


def draws_random_numbers(op: OpOverload, given: Callable[[], dict[str, Any]]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    values = given()
    switches = [values[name] for name in ("train", "training", "dropout_p") if name in values]
    return all(switch is None or bool(switch) for switch in switches)


@functools.cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    """Returns each argument's default, or None. It is cached, as reading a schema is slow."""
    return {parameter.name: parameter.default_value for parameter in schema(op).arguments}


def named_arguments(op: OpOverload, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    defaults = _defaults(op)
    return defaults | kwargs | dict(zip(defaults, args, strict=False))


def split_arguments(op: OpOverload, given: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Turns arguments by name back into (args, kwargs)."""
    declared = schema(op).arguments
    positional = [given[x.name] for x in declared if not x.kwarg_only]
    return positional, {x.name: given[x.name] for x in declared if x.kwarg_only}


class OpWatcher(torch_dispatch.TorchDispatchMode):
    """A dispatch mode that shows each op to `see` before it runs."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Returns False, or the first op would import Dynamo."""
        return False

    def see(self, op: OpOverload, given: Callable[[], dict[str, Any]]) -> None:
        raise NotImplementedError

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if isinstance(op, OpOverload):
            self.see(op, lambda: named_arguments(op, args, kwargs or {}))
        return op(*args, **kwargs or {})


def assume(condition: bool | torch.SymBool) -> None:
    torch._check(condition)


def assert_tensor(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def sequence_function(name: str) -> Function:
    """Returns what `nn.LSTM` or `nn.utils.rnn` calls, as a torch function mode sees it."""
    return getattr(find("recurrent layers", "torch:_VF"), name)


def make_storageless(
    cls: type[Subclass],
    shape: Sequence[int],
    dtype: torch.dtype,
    strides: Sequence[int] | None = None,
) -> Subclass:
    tensor: Subclass = torch_dispatch.new_wrapper(
        cls, shape, strides, dtype=dtype, device=torch.device("cpu")
    )
    return tensor


def is_traced() -> bool:
    """Whether this thread is being traced. Torch's own flag is up while any thread is."""
    return torch.compiler.is_compiling() and torch_dispatch.is_watched()
