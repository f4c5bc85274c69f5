"""`OpSpec`, which declares all that the package knows about one op, and registers it with torch."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from graph_quant._support.calls import Function, Kwargs, leaves_of
from graph_quant._support.compat import torch_ops
from graph_quant._support.errors import GraphQuantError

# Importing it loads the library, which defines the schemas itself.
from graph_quant.ops import native  # noqa: F401

ops: Any = torch.ops.graph_quant
_library = torch.library.Library("graph_quant", "FRAGMENT")
# Each op's spec, by the op's name.
SPECS: dict[str, type["OpSpec"]] = {}


def _read_schemas() -> dict[str, tuple[str, str]]:
    """Maps each op's name to its macro and signature in the file that the library reads too."""
    text = (Path(__file__).parents[1] / "csrc" / "schemas.inc").read_text(encoding="utf-8")
    entries = re.findall(r'(GQ_\w+)\(\s*(\w+),((?:\s*"[^"]*")+)\)', text)
    return {
        name: (macro, "".join(re.findall(r'"([^"]*)"', pieces))) for macro, name, pieces in entries
    }


_SCHEMAS = _read_schemas()


class OpSpec:
    """The base of the classes that declare our ops: `class Rope(OpSpec, op="rope")`.

    An instance is one call. It has the schema's arguments as attributes, which are tensors when the
    op runs, and nodes when a pass reads it. The class's own attributes tell the passes what the op
    is like.
    """

    name: ClassVar[str]
    signature: ClassVar[str]
    overload: ClassVar[torch_ops.OpOverload]
    # Whether it has a native kernel, and whether that can be a step of a program.
    is_native: ClassVar[bool]
    is_step: ClassVar[bool]
    # Whether its `weight`, `weight_scale` and `weight_blocks` hold a quantized weight.
    has_quantized_weight = False
    # Whether it does the whole work of a quantized layer, from float values to float values.
    is_layer = False
    # The op that does the same work on an input that is quantized already.
    on_codes: "type[OpSpec] | None" = None
    # Whether it is a product that the passes may give a norm, an activation and a residual.
    takes_output_stage = False
    # The arguments that have a row for each token, if the op treats each of those rows alone.
    row_arguments: tuple[str, ...] = ()
    # Whether it is as quick on a slice of a larger tensor as on a dense one.
    reads_any_strides = False
    # Whether, under autocast, it gives the dtype that the float op in its place would.
    follows_autocast = False
    # What portable and ONNX files call in its place: a `staticmethod` with the same arguments.
    stock_form: Function | None = None

    def __init__(self, **arguments: Any) -> None:
        vars(self).update(arguments)

    def __init_subclass__(cls, op: str | None = None) -> None:
        if op is None:
            return
        macro, cls.signature = _SCHEMAS[op]
        if not hasattr(ops, op):
            _library.define(op + cls.signature)
        cls.name = op
        cls.overload = getattr(ops, op).default
        cls.is_native = macro != "GQ_PYTHON_OP"
        cls.is_step = macro == "GQ_STEP_OP"
        SPECS[op] = cls
        cls.register()

    def describe(self) -> Any:
        """Checks the arguments, and returns empty tensors with the results' shapes and dtypes."""
        raise NotImplementedError

    def reference(self) -> Any:
        """Computes the results in plain tensor operations. This defines the op."""
        raise NotImplementedError

    def why_rows_mix(self) -> str | None:
        """Returns why this call's rows affect each other in spite of `row_arguments`, or None."""
        return None

    def _checked_reference(self) -> Any:
        self.describe()
        return self.reference()

    def _under_autocast(self) -> Tensor:
        arguments = vars(self)
        dtype = torch.get_autocast_dtype("cpu")
        if (residual := arguments.get("residual")) is not None:
            dtype = torch.promote_types(dtype, residual.dtype)
            if (x := arguments.get("x")) is not None:
                arguments["x"] = x.to(torch.promote_types(dtype, x.dtype))
        with torch.autocast("cpu", enabled=False):
            result: Tensor = self.overload(*arguments.values())
        # Autocast leaves doubles alone.
        return result if result.dtype == torch.float64 else result.to(dtype)

    @classmethod
    def _kernel(cls, method: Callable[[Any], object], *given: object) -> object:
        arguments = torch_ops.named_arguments(cls.overload, given, {})
        _check_one_device(cls.name, arguments)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not cls.is_native):
            return method(cls(**arguments))

    @classmethod
    def register(cls) -> None:
        """Gives torch the op's Python kernels. A native one has the CPU key, and so comes first."""
        cls.implement("CompositeExplicitAutograd", cls._checked_reference)
        cls.register_for_tracing()
        if cls.follows_autocast:
            cls.implement("AutocastCPU", cls._under_autocast)

    @classmethod
    def register_for_tracing(cls) -> None:
        torch.library.register_fake(
            cls.overload, functools.partial(cls._kernel, cls.describe), lib=_library
        )
        # Results never require a gradient.
        _library.impl(cls.name, torch.library.fallthrough_kernel, "Autograd")

    @classmethod
    def implement(cls, dispatch_key: str, method: Callable[[Any], object]) -> None:
        _library.impl(cls.name, functools.partial(cls._kernel, method), dispatch_key)


def _check_one_device(name: str, arguments: Kwargs) -> None:
    devices = {str(value.device) for value in leaves_of(arguments) if isinstance(value, Tensor)}
    if len(devices) > 1:
        raise GraphQuantError(
            f"graph_quant::{name} got tensors on the devices {' and '.join(sorted(devices))}; "
            "move the input to the CPU"
        )


def ops_where(holds: Callable[[type[OpSpec]], object]) -> tuple[torch_ops.OpOverload, ...]:
    return tuple(spec.overload for spec in SPECS.values() if holds(spec))
