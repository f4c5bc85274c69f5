"""Lowers a quantized module to TorchScript or an exported program, and checks the result."""

import copy

import torch
from torch import Tensor, fx, nn

from graph_quant._support.compat import torch_dynamo, torch_modules, torch_script
from graph_quant._support.copying import Isolation, copy_model
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.capture.call import Call, Outcome, agree, flatten_output, outcome
from graph_quant.capture.signature import example_inputs
from graph_quant.eager.convolution import QuantizedConvolution
from graph_quant.eager.summary import current_summary
from graph_quant.engine.compiled import is_compiled
from graph_quant.files.portable import make_portable, portable_copy
from graph_quant.graph.constants import origins
from graph_quant.graph.keywords import safe_keywords
from graph_quant.graph.module import CapturedModule, with_own_state
from graph_quant.quantized_graph.script import finish_script, script_graph, with_guards
from graph_quant.record import METADATA, attach_summary, has_summary, own_summary, summary

# Another runtime may round, and so quantize, its activations differently.
_MOST_RELATIVE_ERROR = 0.5
_LEAST_VALUES = 8


def lowerable(module: nn.Module, *, portable: bool, for_torchscript: bool = True) -> nn.Module:
    """Returns the module or a copy: uncompiled, with its guards as nodes, and portable if asked."""
    if not isinstance(module, nn.Module):
        raise GraphQuantError(f"expected a quantized module, not {type(module).__name__}")
    if isinstance(module, fx.GraphModule):
        module = with_guards(module)
    if is_compiled(module):
        module = copy_model(module)
        torch_dynamo.uncompile(module)
    if not portable or summary(module).portable:
        return module
    if isinstance(module, torch.jit.ScriptModule):
        raise GraphQuantError(
            "a module that is already TorchScript cannot be made portable; "
            "pass portable=True with the quantized module that it came from"
        )
    if isinstance(module, fx.GraphModule):
        record = own_summary(module)
        module = copy.copy(module) if isinstance(module, CapturedModule) else copy.deepcopy(module)
        make_portable(module, for_torchscript=for_torchscript)
    else:
        module = portable_copy(_for_scripting(module))
        record = own_summary(module)
    record.portable = True
    attach_summary(module, record)
    return module


def _for_scripting(model: nn.Module) -> nn.Module:
    """Returns a copy with one record of its layers as they are now, and no parameter to train."""
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedConvolution) and torch_modules.overrides_convolution(layer):
            raise GraphQuantError(
                f"TorchScript would ignore the patched _conv_forward of {name or 'the model'}; "
                "save the model as .safetensors, and patch it again after loading"
            )
    if not has_summary(model) or summary(model).portable:
        return model
    record = current_summary(model)
    duplicate = copy_model(model)
    for part in duplicate.modules():
        vars(part).pop(METADATA, None)
    attach_summary(duplicate, record)
    return duplicate.requires_grad_(False)


def to_torchscript(module: nn.Module, *, portable: bool = False) -> torch.jit.ScriptModule:
    """Compiles a quantized module. With `portable`, the result needs only stock torch."""
    module = lowerable(module, portable=portable)
    if isinstance(module, torch.jit.ScriptModule):
        return module
    if isinstance(module, fx.GraphModule):
        return finish_script(script_graph(module))
    module = _for_scripting(module)
    try:
        return finish_script(torch_script.jit_script(module))
    except Exception as error:
        raise GraphQuantError(
            f"TorchScript cannot compile this model's Python code ({first_line(error)}); "
            "use graph_quant.quantize, which lowers from one example call"
        ) from error


def with_known_shapes(module: nn.Module, kind: str) -> CapturedModule:
    """Returns a lowerable module if it knows its shapes. `kind` names the file that needs them."""
    if isinstance(module, CapturedModule):
        return module
    if isinstance(module, fx.GraphModule):
        raise GraphQuantError(
            f"{kind} needs the shapes of the inputs, and a traced graph has none; run the passes "
            "on torch.export.export(model, args).module(), or save this graph as .pt"
        )
    raise GraphQuantError(
        f"{kind} needs a graph, such as quantize returns from the float model and an example; "
        "save this module as .pt"
    )


def example_call(module: fx.GraphModule) -> Call:
    """Returns the call that a graph was captured with, on tensors of zeros."""
    example = own_summary(module).example
    assert example is not None
    args, kwargs = example_inputs(example)
    return Call(module, args, safe_keywords(kwargs))


def reference_run(module: fx.GraphModule, call: Call) -> tuple[list[Tensor], Outcome] | None:
    """Returns made-up inputs and the graph's outcome on them, or None if it refuses them all."""
    generator = torch.Generator().manual_seed(0)

    def varied(x: Tensor) -> Tensor:
        if x.is_floating_point():
            return x.clone().copy_(torch.randn(x.shape, generator=generator))
        # A vector may hold offsets, which torch does not check.
        return x.clone().copy_(torch.randint(2, x.shape, generator=generator)) if x.dim() > 1 else x

    # First values that tell the inputs apart, then ones that fewer models refuse.
    for fill in (varied, torch.ones_like):
        tensors = [fill(x) for x in call.tensors]
        expected = outcome(with_own_state(module), call, tensors, Isolation(module, shares=False))
        if not expected.error:
            return tensors, expected
    return None


def agrees_roughly(expected: Tensor, found: Tensor) -> bool:
    """Whether two results are alike enough to rule out a wrong translation."""
    if expected.shape != found.shape or expected.dtype != found.dtype:
        return False
    if not expected.is_floating_point() or expected.numel() < _LEAST_VALUES:
        return True
    ordinary = expected.abs() < torch.finfo(expected.dtype).max / 2
    error = (found - expected)[ordinary].double().norm()
    return bool(error <= _MOST_RELATIVE_ERROR * expected[ordinary].double().norm())


def _native_outcome(module: fx.GraphModule, call: Call, tensors: list[Tensor]) -> Outcome:
    """Runs a graph as its callers do. Under the modes of `outcome`, it runs node by node."""
    inputs = [x.clone() for x in tensors]
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        leaves, structure = flatten_output(call.run(with_own_state(module), inputs))
    return Outcome(leaves, structure, inputs)


def check_lowered(module: fx.GraphModule, lowered: nn.Module, kind: str) -> None:
    """Checks a lowered module against its graph, if that has an example. Both keep their state."""
    if own_summary(module).example is None:
        return
    call = example_call(module)
    if (reference := reference_run(module, call)) is None:
        return
    tensors, expected = reference
    with torch_script.jit_unoptimized():
        found = outcome(lowered, call, tensors, Isolation(module, shares=False))
    for name, origin in origins(module).items():
        if origin.is_state and hasattr(lowered, name):
            getattr(lowered, name).copy_(getattr(module, name))
    # Lowering turns the model's output classes into tuples and dicts.
    found.structure = expected.structure
    is_whole = len(found.leaves) == len(expected.leaves)
    # A native step's last bits differ from a node's, which can move integer codes after it.
    if not (
        is_whole
        and (agree(expected, found) or agree(_native_outcome(module, call, tensors), found))
    ):
        what = f"fails ({first_line(found.error)})" if found.error else "gives other outputs"
        raise GraphQuantError(
            f"as {kind}, this module {what}, so nothing was saved; save it in another format, "
            "such as .safetensors"
        ) from found.error
