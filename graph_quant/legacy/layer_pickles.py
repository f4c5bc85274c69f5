"""Gives the modules in a format-1 pickle of `quantize_dynamic` what today's have."""

from torch import nn

from graph_quant._support.compat import torch_modules
from graph_quant.config import Scheme
from graph_quant.legacy.weights import infer_scheme
from graph_quant.quant.state import encode_form
from graph_quant.quant.weight import Form


def _activations_of(matrix: nn.Module) -> Scheme:
    size = vars(matrix).get("group_size", Scheme.group_size)
    if size > 0:
        return Scheme(group_size=size)
    return Scheme(activations="token" if size else "tensor")


def migrate_matrix(matrix: nn.Module) -> None:
    members = vars(matrix)
    if "form_numbers" in members:
        return
    like = matrix.get_buffer("like")
    del matrix.like
    matrix.like = nn.Parameter(like, requires_grad=False)
    codes, scale, blocks = [*matrix.buffers(), None, None][:3]
    matrix.register_buffer("rotation", None)
    assert codes is not None
    rows, width = members["out_features"], members["in_features"]
    scheme = infer_scheme(codes, scale, blocks, width, _activations_of(matrix))
    members["form_numbers"] = encode_form(Form(scheme, rows, width, like.dtype))
    # Nothing tells which parameters were left in float, so every output would need `detach`.
    members["passes_gradients"] = False


def migrate_biases(layer: nn.Module, biases: dict[str, nn.Parameter | None]) -> None:
    """Only a recurrent layer's directions had them."""
    for name, bias in biases.items():
        torch_modules.own_parameters(layer).setdefault(name, bias)
