"""The back end of `torch.compile`, which setup.cfg registers as "graph_quant"."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from graph_quant._support.calls import Function
from graph_quant._support.compat import torch_dispatch
from graph_quant._support.errors import GraphQuantError
from graph_quant.config import config_or_default
from graph_quant.eager.deferral import call_or_defer
from graph_quant.eager.gradients import stayed_in_float
from graph_quant.engine.plans import Plans
from graph_quant.engine.recorder import Recorder, can_record, is_inside_a_call
from graph_quant.graph.nodes import retarget
from graph_quant.ops import LAYER_OPS


def _is_of_a_float_model(module: fx.GraphModule, inputs: Sequence[object]) -> bool:
    """Whether Dynamo's graph is a piece of a model that was not quantized.

    A piece of a quantized model has one of our ops, a parameter that stayed in float, or no weight.
    """
    parameters = [x for x in (*inputs, *module.parameters()) if isinstance(x, nn.Parameter)]
    has_our_ops = any(str(node.target).startswith("graph_quant.") for node in module.graph.nodes)
    is_quantized = has_our_ops or any(map(stayed_in_float, parameters))
    return not is_quantized and any(x.dim() > 1 for x in parameters)


def _refuse_float_model(*_: object) -> NoReturn:
    raise GraphQuantError(
        'the back end "graph_quant" takes a quantized model, since it cannot know when a float '
        'weight changes; use torch.compile(gq.quantize_dynamic(model), backend="graph_quant")'
    )


def _needs_gradient(module: fx.GraphModule, inputs: Sequence[object]) -> bool:
    tensors = [x for x in (*inputs, *module.parameters()) if isinstance(x, Tensor)]
    return torch.is_grad_enabled() and any(
        x.requires_grad and not stayed_in_float(x) for x in tensors
    )


def _run(module: fx.GraphModule, plans: Plans, *inputs: object) -> object:
    with torch.no_grad():
        forward = functools.partial(module.forward, *inputs)
        if torch_dispatch.reason_not_to_compile() or is_inside_a_call() or not can_record(plans):
            return forward()
        return Recorder(plans).call(forward)


def graph_quant(
    module: fx.GraphModule,
    inputs: Sequence[object],
    options: Mapping[str, Any] | None = None,
    **_: object,
) -> Function:
    """Compiles a graph of a model from `quantize_dynamic`. The option "config" is a `Config`."""
    if unknown := set(options or ()) - {"config"}:
        raise GraphQuantError(
            f"the back end graph_quant takes only the option 'config', not {min(unknown)!r}"
        )
    if _is_of_a_float_model(module, inputs):
        # Raised from here, Dynamo would wrap it in its own error, or run the model in float.
        return _refuse_float_model
    if _needs_gradient(module, inputs):
        return module.forward
    for node in [node for node in module.graph.nodes if node.target in LAYER_OPS]:
        node.args = (node.target, *node.args)
        retarget(node, call_or_defer)
    module.recompile()
    plans = Plans(config_or_default((options or {}).get("config")))
    return functools.partial(_run, module, plans)
