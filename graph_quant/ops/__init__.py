"""Registers `torch.ops.graph_quant`.

Each op has a reference in plain tensor operations, which defines it, and a `describe_` function
that checks its arguments and gives its outputs' shapes. The native kernels, where they are
loaded and selected, take the CPU dispatch key and so come first.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from graph_quant._support.calls import Function
from graph_quant._support.compat import torch_ops
from graph_quant._support.errors import GraphQuantError

# Importing `native` loads the library, which defines the schemas itself.
from graph_quant.ops import (
    attention,
    cache,
    convolution,
    decode,
    embedding,
    experts,
    gradient,
    linear,
    native,  # noqa: F401
    norm,
    output_stage,
    padding,
    pages,
    pool,
    qparams,
    recurrent,
    rope,
    rotate,
    run,
    sampling,
)
from graph_quant.ops.autocast import AUTOCAST_KERNELS
from graph_quant.ops.schemas import NATIVE_OPS, PYTHON_OPS

_REFERENCES = (
    output_stage,
    attention,
    cache,
    convolution,
    embedding,
    experts,
    linear,
    norm,
    padding,
    pages,
    pool,
    qparams,
    recurrent,
    rope,
    rotate,
    sampling,
)
_PROGRAM_OPS: dict[str, Callable[..., list[torch.Tensor]]] = {
    "run": run.run,
    "hold": run.hold,
    "decode": decode.decode,
}
_library = torch.library.Library("graph_quant", "FRAGMENT")

ops: Any = torch.ops.graph_quant


def _check_one_device(name: str, arguments: tuple[object, ...]) -> None:
    flat = (x for value in arguments for x in (value if isinstance(value, list) else [value]))
    devices = {str(value.device) for value in flat if isinstance(value, torch.Tensor)}
    if len(devices) > 1:
        raise GraphQuantError(
            f"graph_quant::{name} got tensors on the devices {' and '.join(sorted(devices))}; "
            "move the input to the CPU"
        )


def _kernel(name: str, *steps: Function) -> Function:
    """Runs the steps on the full argument list: the dispatcher leaves out trailing defaults."""
    defaults = [
        argument.default_value
        for argument in torch_ops.schema(getattr(ops, name).default).arguments
    ]

    def kernel(*given: object) -> object:
        arguments = (*given, *defaults[len(given) :])
        _check_one_device(name, arguments)
        with torch.no_grad():
            return [step(*arguments) for step in steps][-1]

    return kernel


def _register(name: str) -> None:
    module = next(module for module in _REFERENCES if hasattr(module, f"describe_{name}"))
    describe, reference = getattr(module, f"describe_{name}"), getattr(module, name)
    _library.impl(name, _kernel(name, describe, reference), "CompositeExplicitAutograd")
    torch.library.register_fake(f"graph_quant::{name}", _kernel(name, describe), lib=_library)
    # Inference only: results never require grad.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    if name in AUTOCAST_KERNELS:
        cast = functools.partial(AUTOCAST_KERNELS[name], getattr(ops, name).default)
        _library.impl(name, _kernel(name, cast), "AutocastCPU")


def _register_as_it_is(name: str) -> None:
    """A run's steps check their own arguments, and each meets autocast as it would alone."""
    for key in ("CompositeExplicitAutograd", "AutocastCPU"):
        _library.impl(name, _PROGRAM_OPS[name], key)
    torch.library.register_fake(f"graph_quant::{name}", _PROGRAM_OPS[name], lib=_library)
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")


for _name, _signature in NATIVE_OPS.items():
    if not hasattr(ops, _name):
        _library.define(_name + _signature)
    (_register_as_it_is if _name in _PROGRAM_OPS else _register)(_name)

for _name, _signature in PYTHON_OPS.items():
    if not hasattr(ops, _name):
        _library.define(_name + _signature)
    _library.impl(_name, getattr(gradient, _name), "CompositeImplicitAutograd")
