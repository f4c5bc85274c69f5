"""Quantizes a ScriptModule: as a fused graph if that loses nothing, and else inside TorchScript."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant._support.compat import torch_ops, torch_script, torch_trees
from graph_quant._support.copying import script_copy
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.quiet import quietly
from graph_quant.capture.call import Arguments, is_close
from graph_quant.capture.result_check import UnderFloor, check_floor
from graph_quant.capture.scripted.frozen import Frozen, constant, is_constant, nodes_in
from graph_quant.capture.scripted.interpreter import interpreted
from graph_quant.config import Config, matches
from graph_quant.eager.convert import fill
from graph_quant.eager.plan import plan
from graph_quant.graph.origins import layer_name, tensors_by_source
from graph_quant.quant.raw_features import leave_raw_features_in_float
from graph_quant.record import METADATA, NOT_A_PARAMETER, Layer, Summary, log_surprises

_CONVOLUTIONS: dict[bool, tuple[Callable[..., nn.Module], ...]] = {
    False: (nn.Conv1d, nn.Conv2d),
    True: (nn.ConvTranspose1d, nn.ConvTranspose2d),
}
_PRODUCTS = ("linear", "matmul", "mm", "addmm", "bmm", "einsum", "embedding", "embedding_bag")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_NO_FORM = "this use of its weight has no int8 form in TorchScript; quantize the Python model"
_log = logging.getLogger("graph_quant")


class _Recurrent(nn.Module):
    """A recurrent layer with the signature of its ATen op."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor, hx: Tensor) -> tuple[Tensor, Tensor]:
        output, hidden = self.layer(x, hx)
        return output, hidden


class _LSTM(_Recurrent):
    def forward(self, x: Tensor, hx: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        output, (hidden, cell) = self.layer(x, (hx[0], hx[1]))
        return output, hidden, cell


def _weight_of(node: "torch.Node") -> Tensor | None:
    """Returns the constant matrix that the node multiplies by or looks up in, if any."""
    name = node.kind().removeprefix("aten::")
    if name in _PRODUCTS or name.startswith(("conv", "_convolution", *_RECURRENT)):
        for value in torch_trees.tree_flatten([*map(constant, node.inputs())])[0]:
            if isinstance(value, Tensor) and value.dim() > 1 and value.is_floating_point():
                return value
    return None


def _filled(layer: nn.Module, *tensors: Tensor | None) -> nn.Module:
    names = [name for name, _ in layer.named_parameters()]
    for name, tensor in zip(names, (x for x in tensors if x is not None), strict=True):
        setattr(layer, name, nn.Parameter(tensor.detach(), requires_grad=False))
    return layer


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Module | None:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    return _filled(nn.Linear(weight.shape[1], len(weight), bias=bias is not None), weight, bias)


def _convolution(given: dict[str, Any]) -> nn.Module | None:
    weight, bias, groups = given["weight"], given["bias"], given["groups"]
    transposed = bool(given.get("transposed", "output_padding" in given))
    rank = weight.dim() - 2
    if rank > 2:
        return None
    names = ["stride", "padding", "dilation"]
    if transposed:
        names.append("output_padding")
    options = {
        x: given[x] if isinstance(given[x], str) else (given[x] * rank)[:rank] for x in names
    }
    in_channels, out_channels = weight.shape[1] * groups, len(weight)
    if transposed:
        in_channels, out_channels = out_channels, in_channels
    kind = _CONVOLUTIONS[transposed][rank - 1]
    options |= {"groups": groups, "bias": bias is not None}
    return _filled(kind(in_channels, out_channels, weight.shape[2:], **options), weight, bias)


def _recurrent(name: str, given: dict[str, Any]) -> nn.Module | None:
    weights = given["params"]
    options = {key: given[key] for key in ("num_layers", "batch_first", "bidirectional")}
    options["bias"] = given["has_biases"]
    if name.startswith("rnn_"):
        options["nonlinearity"] = name.removeprefix("rnn_")
    kind = {"lstm": nn.LSTM, "gru": nn.GRU}.get(name, nn.RNN)
    layer = kind(weights[0].shape[1], weights[1].shape[1], **options)
    # An LSTM with a projection has more.
    if len(weights) != len([*layer.parameters()]) or given["train"]:
        return None
    return (_LSTM if name == "lstm" else _Recurrent)(_filled(layer, *weights))


def _layer_for(node: "torch.Node") -> tuple[nn.Module | None, list[int]]:
    """Returns a float layer that does the node's work, and the indices of the inputs it takes.

    There is no layer unless all the other inputs are constants.
    """
    name = node.kind().removeprefix("aten::")
    names = [parameter.name for parameter in torch_ops.schema(torch_script.op_of(node)).arguments]
    values = dict(zip(names, node.inputs(), strict=True))
    # A recurrent op also takes its first state.
    leading = names[:2] if name in _RECURRENT else names[:1]
    operands = {"embedding": ["indices"], "addmm": ["mat1"]}.get(name, leading)
    if not all(is_constant(value) for key, value in values.items() if key not in operands):
        return None, []
    given = {key: constant(value) for key, value in values.items()}
    layer = None
    with torch.device("meta"):
        if name == "linear":
            layer = _linear(given["weight"], given["bias"])
        elif name in ("matmul", "mm") and given[names[1]].dim() == 2:
            layer = _linear(given[names[1]].T, None)
        elif name == "addmm" and given["alpha"] == given["beta"] == 1:
            layer = _linear(given["mat2"].T, given["self"])
        elif name == "embedding":
            layer = _filled(nn.Embedding(*given["weight"].shape), given["weight"])
        elif "groups" in given:
            layer = _convolution(given)
        elif name in _RECURRENT and "batch_first" in given:
            layer = _recurrent(name, given)
    return layer, [*map(names.index, operands)]


def _config_for(name: str, layer: nn.Module, config: Config) -> Config | None:
    if config.skips(name) or (isinstance(layer, nn.Embedding) and not config.embeddings):
        return None
    changes = [x for pattern, x in config.overrides.items() if matches(pattern, name)]
    merged = {key: value for one in changes for key, value in one.items()}
    return dataclasses.replace(config, skip=(), overrides={"*": merged} if changes else {})


def _quantize_layers(
    layers: nn.ModuleDict, choices: dict[str, Config | None], frozen: Frozen
) -> dict[str, Layer]:
    """Quantizes the layers in place, and returns their records by key."""
    planned = plan(layers, choices)
    planned.table.check()
    leave_raw_features_in_float(frozen.source_tensors | tensors_by_source(layers), planned.table)
    fill(planned)
    records = (layer.current_record() for layer in planned.layers)
    return {record.name.partition(".")[0]: record for record in records}


def _quantize_in_script(frozen: Frozen, config: Config) -> Summary:
    """Inlines an int8 layer in place of each op of `frozen` that has one."""
    graphs = [method.graph for method in frozen.methods.values()]
    layers = nn.ModuleDict()
    choices: dict[str, Config | None] = {}
    sites = []
    records: list[Layer] = []
    for graph in graphs:
        for node in nodes_in(graph):
            if (weight := _weight_of(node)) is None:
                continue
            name = layer_name(frozen.name_of(weight))
            layer, operands = _layer_for(node)
            if layer is None or not (config.names(name) or frozen.is_parameter(weight, node)):
                kind = node.kind().partition("::")[2]
                reason = NOT_A_PARAMETER if layer else _NO_FORM
                records.append(Layer(name, kind, weight.numel(), weight.nbytes, reason=reason))
                continue
            # Names may not hold dots, and one weight may serve several calls.
            key = f"{name.replace('.', '/')} ({len(layers)})"
            layers[key] = layer.eval()
            choices[key] = _config_for(name, layer, config)
            sites.append((key, name, graph, node, operands))

    done = _quantize_layers(layers, choices, frozen)
    for key, name, graph, node, operands in sites:
        records.append(dataclasses.replace(done[key], name=name))
        if done[key].scheme:
            scripted = torch_script.jit_script(layers[key].eval())
            _, methods = torch_script.jit_freeze(scripted, keeps_methods=False)
            torch_script.inline_in_place_of(node, graph, methods["forward"].graph, operands)
    for graph in graphs:
        torch_script.clean_script_graph(graph)
    distinct = {(record.name, record.kind, record.outcome): record for record in records}
    return Summary([*distinct.values()], dataclasses.asdict(config))


def _outputs(module: nn.Module, call: Arguments) -> list[object]:
    with torch.no_grad(), torch_script.jit_unoptimized():
        return torch_trees.tree_flatten(call.run(module))[0]


def _checked_interpreter(frozen: Frozen, call: Arguments, expected: list[object]) -> nn.Module:
    try:
        module = interpreted(frozen).eval()
        found = _outputs(module, call)
    except Exception as error:
        raise GraphQuantError(first_line(error)) from error
    if len(found) != len(expected) or not all(map(is_close, expected, found)):
        raise GraphQuantError("its ops give other outputs when they are called from Python")
    return module


def _expected(source: torch.jit.ScriptModule, call: Arguments) -> list[object]:
    try:
        return _outputs(script_copy(source), call)
    except Exception as error:
        cause = str(error).strip().splitlines()[-1:]
        raise GraphQuantError(
            f"the model itself fails on the example inputs: {''.join(cause)}"
        ) from error


def quantize_script(
    source: torch.jit.ScriptModule,
    call: Arguments | None,
    config: Config,
    as_graph: Callable[[nn.Module], nn.Module],
    has_data: bool,
    floor_db: float | None,
) -> nn.Module:
    with quietly():
        frozen = Frozen(source)
    expected = _expected(source, call) if call else []
    if lost := frozen.beyond_one_graph:
        why = f"it has {lost}"
    elif call is None:
        why = "there is no example call"
    else:
        try:
            graph = as_graph(_checked_interpreter(frozen, call, expected))
        except UnderFloor:
            raise
        except GraphQuantError as error:
            why = f"it cannot be captured ({str(error).partition('. ')[0]})"
        else:
            if frozen.helpers:
                _log.warning("The method(s) %s are now part of forward.", ", ".join(frozen.helpers))
            return graph
    if has_data:
        raise GraphQuantError(
            f"data cannot reach the layers of this ScriptModule, as {why}; leave data out"
        )
    with quietly():
        record = _quantize_in_script(frozen, config)
    module = frozen.module
    torch_script.add_script_attribute(module, METADATA, record.to_json())
    if call:
        found = _outputs(script_copy(module), call)
        check_floor(zip(expected, found, strict=False), call.tensors(), floor_db)
    _log.warning("This ScriptModule stays one, with its layers in int8 but not fused, as %s.", why)
    log_surprises(record, config)
    return module
