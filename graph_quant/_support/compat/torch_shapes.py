"""Fake tensors and their symbolic sizes."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graph_quant._support.compat.torch_ops import OpOverload
from graph_quant._support.compat.versions import find
from graph_quant._support.locks import turn

if TYPE_CHECKING:
    # Slow to import, and a saved model needs none of it.
    import sympy

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _shape_env(tensors: Sequence[Tensor]) -> Any:
    return next((mode.shape_env for x in tensors if (mode := fake_mode_of(x))), None)


def shape_guards(fake_inputs: list[Tensor]) -> "list[sympy.Basic]":
    return [guard.expr for guard in _shape_env(fake_inputs).guards]


@contextlib.contextmanager
def recording_branches(
    fake_inputs: Sequence[Tensor], conditions: "list[sympy.Basic]"
) -> Iterator[None]:
    """Notes each question about sizes that is asked between ops, and not inside one.

    The guards alone would not do: they leave out what an earlier guard implies.
    """
    env = _shape_env(fake_inputs)
    tracer = find("export", "torch.fx.experimental.proxy_tensor:get_proxy_mode")
    evaluate = env.evaluate_sym_node

    def evaluate_and_note(node: Any, *args: Any, **kwargs: Any) -> "sympy.Basic":
        asked = node.expr
        answer = evaluate(node, *args, **kwargs)
        if node.is_bool() and asked.free_symbols and tracer() is not None:
            conditions.append(asked if answer else ~asked)
        return answer

    env.evaluate_sym_node = evaluate_and_note
    try:
        yield
    finally:
        del env.evaluate_sym_node


def interpret(analysis: object, symbols: dict[Any, Any], expression: "sympy.Basic") -> Any:
    return find("export", "torch.utils._sympy.interp:sympy_interp")(analysis, symbols, expression)


def equality(a: object, b: object) -> "sympy.Basic":
    return find("export", "sympy:Eq")(a, b)


def symbol_of(size: object) -> "sympy.Basic | int":
    """Returns a size's sympy expression, or the plain number."""
    if not isinstance(size, SYMBOLIC):
        return size
    expression = size.node.expr
    return size.node.pytype(expression) if not expression.free_symbols else expression


def first_symbol(size: object) -> "sympy.Basic | int":
    """Returns a size's expression from before any guard made it equal to something else."""
    return size.node._expr if isinstance(size, SYMBOLIC) else size


def depends_on_values(size: "sympy.Basic | int") -> bool:
    """Whether a sympy expression, or a plain number, depends on a tensor's values."""
    return any(symbol.name.startswith("u") for symbol in getattr(size, "free_symbols", ()))


def example_size(size: object) -> Any:
    return size.node.hint if isinstance(size, SYMBOLIC) else size


def real_tensors() -> AbstractContextManager[object]:
    return find("export", "torch._subclasses.fake_tensor:unset_fake_temporarily")()


def fake_mode_of(value: object) -> Any:
    return getattr(value, "fake_mode", None)


@contextlib.contextmanager
def shape_inference(fake_mode: Any) -> Iterator[None]:
    """Runs ops on fake tensors, without adding guards on the symbolic sizes."""
    shape_env = fake_mode.shape_env
    guards = shape_env.suppress_guards() if shape_env else contextlib.nullcontext()
    # Some of the kernels in C++ take no symbolic sizes.
    with turn(), fake_mode, guards, torch._C._EnablePythonDispatcher():
        yield


def depends_on_data(op: OpOverload) -> Exception:
    """Returns the error by which a fake kernel has `torch.compile` run the op eagerly."""
    kind = find("fake kernels", "torch._subclasses.fake_tensor:DataDependentOutputException")
    return kind(op)
