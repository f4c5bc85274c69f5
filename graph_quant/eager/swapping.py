"""Turns a layer into its quantized class and back, where it stands."""

from typing import cast

from torch import nn

from graph_quant._support.compat import torch_modules
from graph_quant.eager.derived import fix_weights
from graph_quant.eager.kinds import kind_of
from graph_quant.eager.layers import QuantizedLayer, quantized_class
from graph_quant.eager.matrices import Matrix, matrix_of
from graph_quant.quant.table import Entry


class Matrices:
    """Gives each entry of a weight table one module, which the layers that read it share."""

    def __init__(self) -> None:
        self._made: dict[Entry, Matrix] = {}

    def of(self, entry: Entry) -> Matrix:
        if entry in self._made:
            self._made[entry].is_tied = True
        else:
            self._made[entry] = matrix_of(entry.quantized())
        return self._made[entry]


def make_quantized(layer: nn.Module, matrices: dict[str, Matrix]) -> None:
    if not isinstance(layer, QuantizedLayer):
        kind = kind_of(layer)
        fix_weights(layer)
        kind.note_layout(layer)
        for name in matrices:
            nn.Module.__delattr__(layer, name)
        layer.__class__ = quantized_class(cast(type, kind), cast(type, layer.__class__))
    assert isinstance(layer, QuantizedLayer)
    layer.adopt(matrices)


def make_float(layer: QuantizedLayer, weights: dict[str, nn.Parameter]) -> None:
    layer.release()
    layer.__class__ = getattr(layer, "made_from", type(layer).__bases__)[-1]
    torch_modules.own_parameters(layer).update(weights)
    if isinstance(layer, nn.RNNBase):
        torch_modules.remember_flat_weights(layer, torch_modules.recurrent_parameter_names(layer))


def dequantize(layer: QuantizedLayer) -> None:
    weights = {}
    for name, matrix in layer.matrices().items():
        weight = matrix.quantized_weight(layer.weights_are_transposed)
        values = weight.as_source(layer.source_shape(layer, weight.form))
        weights[name] = nn.Parameter(values.to(matrix.like.dtype).contiguous())
    make_float(layer, weights)
