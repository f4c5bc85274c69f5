"""The float layer that does what one node of a frozen graph does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant._support.compat import torch_ops, torch_script, torch_trees
from graph_quant.capture.scripted.frozen import constant, is_constant

_CONVOLUTIONS: dict[bool, tuple[Callable[..., nn.Module], ...]] = {
    False: (nn.Conv1d, nn.Conv2d),
    True: (nn.ConvTranspose1d, nn.ConvTranspose2d),
}
_PRODUCTS = ("linear", "matmul", "mm", "addmm", "bmm", "einsum", "embedding", "embedding_bag")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class _Recurrent(nn.Module):
    """Takes and gives what the op does."""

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


def weight_of(node: "torch.Node") -> Tensor | None:
    """The constant matrix that the node multiplies by or looks up in, if any."""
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
    return _filled(nn.Linear(weight.shape[1], len(weight), bias is not None), weight, bias)


def _convolution(given: dict[str, Any]) -> nn.Module | None:
    weight, bias, groups = given["weight"], given["bias"], given["groups"]
    transposed, rank = bool(given.get("transposed", "output_padding" in given)), weight.dim() - 2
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


def layer_for(node: "torch.Node") -> tuple[nn.Module | None, list[int]]:
    """With the places of the node's inputs that it takes. All the others must be constants."""
    name = node.kind().removeprefix("aten::")
    names = [parameter.name for parameter in torch_ops.schema(torch_script.op_of(node)).arguments]
    values = dict(zip(names, node.inputs(), strict=True))
    # A recurrent op also takes its first state.
    leading = names[:2] if name in _RECURRENT else names[:1]
    flowing = {"embedding": ["indices"], "addmm": ["mat1"]}.get(name, leading)
    if not all(is_constant(value) for key, value in values.items() if key not in flowing):
        return None, []
    given, layer = {key: constant(value) for key, value in values.items()}, None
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
    return layer, [*map(names.index, flowing)]
