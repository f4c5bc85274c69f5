"""Runs a model or its graph on real values, and compares what they give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_shapes
from graph_quant._support.copying import Isolation
from graph_quant._support.quiet import quietly
from graph_quant._support.tensors import is_dense
from graph_quant.capture.call import Call, flatten_output


class NoFastPaths(TorchFunctionMode):
    """Under any mode, stock attention takes the route that export sees."""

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
    """Changes the module's state as any call would, but not the inputs or the random generator."""
    inputs = [tensor.clone() for tensor in tensors]
    try:
        with quietly(), torch.no_grad(), NoFastPaths(), isolation.watch() as watch:
            leaves, structure = flatten_output(call.run(module, inputs))
    except Exception as error:
        return Outcome([], error=error)
    if any(map(torch_shapes.fake_mode_of, leaves)):
        return Outcome([], error=RuntimeError("the model has kept a tensor from its export"))
    # An output may be the state itself, which the next call changes.
    leaves = [
        x.clone() if isinstance(x, Tensor) and watch.written and is_dense(x) else x for x in leaves
    ]
    return Outcome(leaves, structure, inputs, frozenset(watch.written))


def is_close(a: object, b: object) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        numbers = isinstance(a, float) and isinstance(b, float)
        return is_close(*torch.tensor([a, b])) if numbers else type(a) is type(b) and a == b
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if not a.is_floating_point():
        return torch.equal(a, b) or (a.is_complex() and is_close(*map(torch.view_as_real, (a, b))))
    # Masks are huge or infinite. They must match, and must not drown out the other values.
    huge = torch.finfo(a.dtype).max / 2
    ordinary = a.abs() < huge
    if not torch.equal(ordinary, b.abs() < huge):
        return False
    tolerance = 1e-3 if a.element_size() >= 4 else 5e-2
    a, b = a.where(ordinary, 0), b.where(ordinary, 0)
    norms = (torch.linalg.vector_norm(x, dtype=torch.float64) for x in (a - b, a))
    return bool(next(norms) <= tolerance * next(norms))


def agree(expected: Outcome, found: Outcome) -> bool:
    if expected.error or found.error or expected.structure != found.structure:
        return False
    return all(map(is_close, (*expected.leaves, *expected.inputs), (*found.leaves, *found.inputs)))


def perturbed(tensors: Sequence[Tensor], integers_too: bool) -> list[Tensor]:
    """Other values, since two functions may well agree on an example of zeros."""
    generator = torch.Generator().manual_seed(0)

    def change(x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x.clone().add_(
                torch.rand(x.shape, generator=generator, device="cpu").to(x.dtype)
            )
        # Vectors may be lengths or offsets, which must keep their order.
        if not (integers_too and x.dim() > 1 and x.numel()) or x.is_complex():
            return x
        return x.flip(-1) if x.any() else torch.ones_like(x)

    return [*map(change, tensors)]
