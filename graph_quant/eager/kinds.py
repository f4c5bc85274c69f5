"""Which quantized class stands in for which float layer."""

from torch import nn
from torch.nn.utils import parametrize

from graph_quant._support.pickling import class_pickled_as
from graph_quant.eager import convolution, experts, layers, recurrent
from graph_quant.eager.attention import QuantizedMultiheadAttention

# Each with the name that the summary gives its kind. Pickles know them by their classes' names.
KINDS: dict[type[layers.QuantizedLayer], str] = {
    layers.QuantizedLinear: "linear",
    layers.QuantizedConv1D: "linear",
    convolution.QuantizedConv1d: "convolution",
    convolution.QuantizedConv2d: "convolution",
    convolution.QuantizedConv3d: "convolution",
    convolution.QuantizedConvTranspose1d: "convolution",
    convolution.QuantizedConvTranspose2d: "convolution",
    QuantizedMultiheadAttention: "attention",
    experts.QuantizedExperts: "experts",
    experts.QuantizedTransposedExperts: "experts",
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


def float_class(layer: nn.Module) -> type:
    return parametrize.type_before_parametrizations(layer)


def is_unbuilt(layer: nn.Module) -> bool:
    """Whether it is a lazy layer that has not run yet."""
    return any(map(nn.parameter.is_lazy, layer.parameters()))


def has_quantized_class(layer: nn.Module) -> bool:
    return isinstance(layer, tuple(KINDS)) or replacement_for(layer) is not None


def kind_of(layer: nn.Module) -> type[layers.QuantizedLayer]:
    """The quantized class that a layer has or could have. It must have one."""
    kind = next((kind for kind in KINDS if isinstance(layer, kind)), None) or replacement_for(layer)
    assert kind is not None
    return kind


def replacement_for(layer: nn.Module) -> type[layers.QuantizedLayer] | None:
    """None for a layer that has none, or is quantized already."""
    if isinstance(layer, layers.QuantizedLayer):
        return None
    found = next((kind for kind in KINDS if any(map(kind.replaces, type(layer).__mro__))), None)
    if found is layers.QuantizedConv1D:
        shape: tuple[int, ...] = getattr(getattr(layer, "weight", None), "shape", ())
        is_gpt2s = (
            len(shape) == 2 and shape[1] == getattr(layer, "nf", None) and hasattr(layer, "bias")
        )
        return found if is_gpt2s else None
    if found is experts.QuantizedExperts:
        if not experts.has_experts_interface(layer):
            return None
        return experts.QuantizedTransposedExperts if layer.is_transposed else found
    return found
