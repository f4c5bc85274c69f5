"""An example call of a model: its arguments, its flattened output, and how two runs compare."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_dynamo, torch_shapes, torch_trees
from graph_quant._support.copying import Isolation
from graph_quant._support.errors import GraphQuantError, check_depth
from graph_quant._support.quiet import quietly
from graph_quant._support.tensors import is_dense

_PLAIN_VALUES = (type(None), bool, int, float, str, torch.dtype, torch.device)
_NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


def map_tensors(
    value: object, change: Callable[[Tensor, str], object], name: str, depth: int = 0
) -> Any:
    """Rebuilds an input with `change(tensor, name)` in place of each tensor."""
    check_depth(depth, f"the input {name.partition('[')[0]}")
    if isinstance(value, Tensor):
        return change(value, name)
    if isinstance(value, _PLAIN_VALUES):
        return value
    if isinstance(value, Mapping):
        items = {
            key: map_tensors(item, change, f"{name}[{key!r}]", depth + 1)
            for key, item in value.items()
        }
        return items if type(value) is dict else type(value)(items)  # type: ignore[call-arg]
    if isinstance(value, list | tuple):
        parts = [
            map_tensors(item, change, f"{name}[{i}]", depth + 1) for i, item in enumerate(value)
        ]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    raise GraphQuantError(
        f"the input {name} is a {type(value).__name__}, and a graph takes only tensors, plain "
        "values, and lists, tuples and dicts of them; wrap the model in a module that takes "
        "those, or use quantize_dynamic"
    )


class Arguments(NamedTuple):
    args: Args
    kwargs: Kwargs

    def tensors(self) -> list[Tensor]:
        return [x for x in torch_trees.tree_flatten(tuple(self))[0] if isinstance(x, Tensor)]

    def run(self, model: Function) -> Any:
        """Calls the model on copies of the tensors, since it may write to them."""
        args, kwargs = torch_trees.tree_clone(tuple(self))
        return model(*args, **kwargs)

    def changed(self, change: Callable[..., Tensor]) -> "Arguments":
        return Arguments(*map_tensors(tuple(self), lambda x, _: change(x), ""))


def split_batch(batch: object) -> Arguments:
    """Returns the arguments in a batch: a tuple of them, a dict of keywords, or one tensor."""
    if isinstance(batch, Arguments):
        return batch
    if isinstance(batch, Mapping):
        return Arguments((), dict(batch))
    if isinstance(batch, Tensor) or hasattr(batch, "_fields"):
        return Arguments((batch,), {})
    if isinstance(batch, list | tuple):
        return Arguments(tuple(batch), {})
    raise GraphQuantError(
        "example inputs must be a tuple of arguments or a dict of keywords, "
        f"not {type(batch).__name__}"
    )


def each_batch(batches: object) -> Iterable[Arguments]:
    if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
        raise GraphQuantError(
            f"batches must be an iterable of batches, such as [(x,)], not {type(batches).__name__}"
        )
    empty = True
    for batch in batches:
        empty = False
        yield split_batch(batch)
    if empty:
        raise GraphQuantError("there are no batches; give at least one batch of example inputs")


@dataclass(frozen=True)
class Parameter:
    """A parameter of `forward`, with the example's value for it or else its default."""

    name: str
    value: object
    default: object = inspect.Parameter.empty


class Call:
    """An example call, bound to the model's signature, with a name for each of its tensors."""

    def __init__(
        self, model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        self.parameters = _bind(model, args, kwargs)
        self.args = {x.name: value for x, value in zip(self.parameters, args, strict=False)}
        # In the signature's order, which is the order that an exported program keeps.
        self.kwargs = {x.name: kwargs[x.name] for x in self.parameters if x.name in kwargs}
        self.names: list[str] = []
        self.tensors: list[Tensor] = []
        self._map(self._collect)
        if not self.tensors:
            raise GraphQuantError("the example inputs hold no tensor; pass them as (x,)")

    def _collect(self, tensor: Tensor, name: str) -> Tensor:
        if not tensor.is_cpu:
            raise GraphQuantError(
                f"the input {name} is on the device '{tensor.device}'; move it to the CPU"
            )
        if tensor.is_nested or tensor.layout != torch.strided:
            raise GraphQuantError(
                f"the input {name} is a nested or sparse tensor, and a graph takes only dense "
                "ones; make it dense, or use quantize_dynamic"
            )
        self.names.append(name)
        self.tensors.append(tensor.detach())
        return tensor

    def _map(self, change: Callable[[Tensor, str], Tensor]) -> tuple[list[object], Kwargs]:
        args = [map_tensors(value, change, name) for name, value in self.args.items()]
        return args, {name: map_tensors(value, change, name) for name, value in self.kwargs.items()}

    def run(self, module: Function, tensors: Iterable[Tensor]) -> Any:
        """Makes the same call with other tensors."""
        by_name = dict(zip(self.names, tensors, strict=True))
        args, kwargs = self._map(lambda _, name: by_name[name])
        return module(*args, **kwargs)


def _bind(
    model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[Parameter]:
    """Returns the model's parameters in its own order, with `*args` and `**kwargs` spelled out."""
    signature = torch_dynamo.signature_of(model)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise GraphQuantError(
            f"the example inputs do not fit {type(model).__name__}.forward: {error}"
        ) from None
    parameters = []
    for name, declared in signature.parameters.items():
        if declared.kind is declared.VAR_POSITIONAL:
            parameters += [Parameter(f"{name}_{i}", x) for i, x in enumerate(given.get(name, ()))]
        elif declared.kind is declared.VAR_KEYWORD:
            parameters += [Parameter(*item) for item in given.get(name, {}).items()]
        elif declared.default is declared.empty:
            parameters.append(Parameter(name, given[name]))
        else:
            default = declared.default if isinstance(declared.default, _PLAIN_VALUES) else None
            parameters.append(Parameter(name, given.get(name, default), default))
    return parameters


@dataclass(frozen=True)
class Leaf:
    index: int


@dataclass(frozen=True)
class Record:
    """An output that is built as `kind(**fields)`: a named tuple or a dataclass."""

    kind: type
    fields: dict[str, object]


def flatten_output(output: object) -> tuple[list[Any], object]:
    """Returns the tensors and numbers of an output, and its structure with a Leaf for each."""
    leaves: list[object] = []

    def visit(value: Any, depth: int) -> object:
        check_depth(depth, "the model's output")
        if isinstance(value, (Tensor, *_NUMBERS)):
            leaves.append(value)
            return Leaf(len(leaves) - 1)
        if isinstance(value, _PLAIN_VALUES):
            return value
        if isinstance(value, Mapping):
            items = {key: visit(item, depth + 1) for key, item in value.items()}
            return Record(type(value), items) if dataclasses.is_dataclass(value) else items
        if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
            names = getattr(value, "_fields", None) or [f.name for f in dataclasses.fields(value)]
            fields = {name: visit(getattr(value, name), depth + 1) for name in names}
            return Record(type(value), fields)
        if isinstance(value, list):
            return [visit(item, depth + 1) for item in value]
        # A tuple, or an object such as a KV cache that gives its tensors when iterated.
        if isinstance(value, Iterable):
            with contextlib.suppress(AttributeError, TypeError):
                return tuple(visit(item, depth + 1) for item in value)
        raise GraphQuantError(
            f"the model returns a {type(value).__name__}, which a graph cannot; have it return "
            "tensors (for a cache, pass use_cache=False), or use quantize_dynamic"
        )

    return leaves, visit(output, 0)


def named_tensors(output: object) -> dict[str, Tensor]:
    leaves, structure = flatten_output(output)

    def walk(part: object, name: str) -> Iterator[tuple[str, Tensor]]:
        part = part.fields if isinstance(part, Record) else part
        if isinstance(part, Leaf) and isinstance(leaves[part.index], Tensor):
            yield name or "output", leaves[part.index]
        elif isinstance(part, Mapping):
            for key, item in part.items():
                yield from walk(item, f"{name}.{key}" if name else str(key))
        elif isinstance(part, list | tuple):
            for index, item in enumerate(part):
                yield from walk(item, f"{name or 'output'}[{index}]")

    return dict(walk(structure, ""))


class NoFastPaths(TorchFunctionMode):
    """A mode that does nothing. Under any mode, stock attention runs as export sees it."""

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return func(*args, **kwargs or {})


@dataclass
class Outcome:
    leaves: list[Any]
    structure: object = None
    # The inputs after the call, and the memory that it wrote to.
    inputs: Sequence[Tensor] = ()
    written: frozenset[int] = frozenset()
    error: Exception | None = None


def outcome(
    module: Function, call: Call, tensors: Sequence[Tensor], isolation: Isolation
) -> Outcome:
    """Runs a call. The module's state may change, but not the inputs or the random generator."""
    inputs = [tensor.clone() for tensor in tensors]
    try:
        with quietly(), torch.no_grad(), NoFastPaths(), isolation.watch() as watch:
            leaves, structure = flatten_output(call.run(module, inputs))
    except Exception as error:
        return Outcome([], error=error)
    if any(map(torch_shapes.fake_mode_of, leaves)):
        return Outcome([], error=RuntimeError("the model has kept a tensor from its export"))
    if watch.written:
        # An output may be the state itself, which the next call changes.
        leaves = [x.clone() if isinstance(x, Tensor) and is_dense(x) else x for x in leaves]
    return Outcome(leaves, structure, inputs, frozenset(watch.written))


def unmasked(x: Tensor) -> Tensor:
    """Returns where a float tensor is neither huge nor infinite, as masked values are."""
    return x.abs() < torch.finfo(x.dtype).max / 2


def norm_of(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=torch.float64)


def is_close(a: object, b: object) -> bool:
    if isinstance(a, float) and isinstance(b, float):
        return is_close(*torch.tensor([a, b]))
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b) and a == b
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if not a.is_floating_point():
        return torch.equal(a, b) or (a.is_complex() and is_close(*map(torch.view_as_real, (a, b))))
    # Masks must match, and must not drown out the other values.
    ordinary = unmasked(a)
    if not torch.equal(ordinary, unmasked(b)):
        return False
    tolerance = 1e-3 if a.element_size() >= 4 else 5e-2
    a, b = a.where(ordinary, 0), b.where(ordinary, 0)
    return bool(norm_of(a - b) <= tolerance * norm_of(a))


def agree(expected: Outcome, found: Outcome) -> bool:
    if expected.error or found.error or expected.structure != found.structure:
        return False
    return all(map(is_close, (*expected.leaves, *expected.inputs), (*found.leaves, *found.inputs)))


def perturbed(tensors: Sequence[Tensor], *, integers_too: bool) -> list[Tensor]:
    """Returns inputs with other values, since two functions may well agree on zeros."""
    generator = torch.Generator().manual_seed(0)

    def change(x: Tensor) -> Tensor:
        if x.is_floating_point():
            noise = torch.rand(x.shape, generator=generator, device="cpu")
            return x.clone().add_(noise.to(x.dtype))
        # Vectors may be lengths or offsets, which must keep their order.
        if not (integers_too and x.dim() > 1 and x.numel()) or x.is_complex():
            return x
        return x.flip(-1) if x.any() else torch.ones_like(x)

    return [*map(change, tensors)]
