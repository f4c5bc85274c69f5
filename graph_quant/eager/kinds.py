"""The quantized class of each float layer, and the changes of a layer between the two."""

from typing import cast

import torch
from torch import nn
from torch.nn.utils import parametrize

from graph_quant._support.compat import torch_modules
from graph_quant._support.pickling import class_pickled_as
from graph_quant.eager import convolution, experts, layers, own_experts, own_linear, recurrent
from graph_quant.eager.attention import QuantizedMultiheadAttention
from graph_quant.eager.layers import QuantizedLayer, quantized_class
from graph_quant.eager.matrices import Matrix, matrix_of
from graph_quant.quant.table import Entry


def has_derived_weights(layer: nn.Module) -> bool:
    return bool(torch_modules.weight_hooks(layer)) or parametrize.is_parametrized(layer)


def refresh_weights(layer: nn.Module) -> None:
    """Recomputes weights that hooks derive, which they do only when the layer is called."""
    training = layer.training
    layer.training = False
    try:
        for hook, _ in torch_modules.weight_hooks(layer):
            hook(layer, ())
    finally:
        layer.training = training


def fix_weights(layer: nn.Module) -> None:
    """Makes each derived weight a plain parameter with its current value."""
    for _, remove in torch_modules.weight_hooks(layer):
        remove()
    if parametrize.is_parametrized(layer):
        # Torch's own removal changes a class that the source model shares.
        with torch.no_grad():
            values = {name: getattr(layer, name) for name in layer.parametrizations}  # type: ignore[union-attr]
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
        for name, value in values.items():
            layer.register_parameter(name, nn.Parameter(value, requires_grad=False))


# Each quantized class, with its kind in the summary. Pickles label the classes by their names.
KINDS: dict[type[QuantizedLayer], str] = {
    layers.QuantizedLinear: "linear",
    layers.QuantizedConv1D: "linear",
    own_linear.QuantizedOwnTransposedLinear: "linear",
    own_linear.QuantizedOwnLinear: "linear",
    convolution.QuantizedConv1d: "convolution",
    convolution.QuantizedConv2d: "convolution",
    convolution.QuantizedConv3d: "convolution",
    convolution.QuantizedConvTranspose1d: "convolution",
    convolution.QuantizedConvTranspose2d: "convolution",
    QuantizedMultiheadAttention: "attention",
    experts.QuantizedExperts: "experts",
    experts.QuantizedTransposedExperts: "experts",
    own_experts.QuantizedOwnTransposedExperts: "experts",
    own_experts.QuantizedOwnExperts: "experts",
    layers.QuantizedEmbedding: "embedding",
    layers.QuantizedEmbeddingBag: "embedding",
    recurrent.QuantizedLSTM: "lstm",
    recurrent.QuantizedLSTMCell: "lstm",
    recurrent.QuantizedGRU: "gru",
    recurrent.QuantizedGRUCell: "gru",
    recurrent.QuantizedRNN: "rnn",
    recurrent.QuantizedRNNCell: "rnn",
}
for _kind in KINDS:
    class_pickled_as(_kind.__name__)(_kind)
# The kind of any other module that holds weight matrices.
BARE_WEIGHTS = "parameters"


def is_unbuilt(layer: nn.Module) -> bool:
    """Whether the layer is a lazy one that has not run yet."""
    return any(map(nn.parameter.is_lazy, layer.parameters()))


def has_quantized_class(layer: nn.Module) -> bool:
    return isinstance(layer, QuantizedLayer) or replacement_for(layer) is not None


def kind_of(layer: nn.Module) -> type[QuantizedLayer]:
    """Returns the quantized class that a layer has or could have. There must be one."""
    kind = next((kind for kind in KINDS if isinstance(layer, kind)), None) or replacement_for(layer)
    assert kind is not None
    return kind


def replacement_for(layer: nn.Module) -> type[QuantizedLayer] | None:
    """Returns the quantized class for a float layer, or None if it has none or is quantized."""
    if isinstance(layer, QuantizedLayer):
        return None
    found = next((kind for kind in KINDS if any(map(kind.replaces, type(layer).__mro__))), None)
    if found is layers.QuantizedConv1D:
        shape: tuple[int, ...] = getattr(getattr(layer, "weight", None), "shape", ())
        has_gpt2s_weight = len(shape) == 2 and shape[1] == getattr(layer, "nf", None)
        return found if has_gpt2s_weight and hasattr(layer, "bias") else None
    if found is experts.QuantizedExperts:
        if not experts.has_experts_interface(layer):
            return None
        return experts.QuantizedTransposedExperts if layer.is_transposed else found
    return found or own_linear.own_linear_class(layer) or own_experts.own_experts_class(layer)


class Matrices:
    """One module for each entry of a weight table, shared by the layers that read it."""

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
    for name, weight in layer.quantized_weights().items():
        values = weight.as_source(layer.source_shape(layer, weight.form))
        weights[name] = nn.Parameter(values.to(weight.form.dtype).contiguous())
    make_float(layer, weights)
