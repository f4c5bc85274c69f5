"""Quantized linear and embedding layers. Each is a subclass of the layer that it replaces."""

import functools
import traceback
from typing import Any, SupportsIndex

import torch
from torch import Tensor, fx, nn

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.hooks import Hook
from graph_quant._support.pickling import Reduced, class_named, name_of, pickled_as
from graph_quant.config import Scheme
from graph_quant.eager.deferral import with_later_ops_deferred
from graph_quant.eager.lazy_weight import READ_ONLY, LazyWeight, weight_of
from graph_quant.eager.matrices import Matrix
from graph_quant.ops import stock_ops
from graph_quant.quant.state import entries_of
from graph_quant.quant.weight import Form, QuantizedWeight

_SAVER = ("transformers.modeling_utils", "save_pretrained")
after_unpickling: Hook[[nn.Module], None] = Hook()


def saves_adapter_alone(model: nn.Module) -> bool:
    """Whether `save_pretrained` saves only an adapter, as after `load_adapter` or `add_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def _refuse_save_as_float() -> None:
    """Raises if the stock `save_pretrained` is asking a quantized layer for its state.

    That happens when only a part of the model was given to `quantize_dynamic`. The part does not
    know what holds it, so it looks at the call stack.
    """
    for frame, _ in traceback.walk_stack(None):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) != _SAVER:
            continue
        model = frame.f_locals["self"]
        if getattr(model, "hf_quantizer", None) is None and not saves_adapter_alone(model):
            raise GraphQuantError(
                f"no weights were saved, since only a part of this {type(model).__name__} was "
                "given to quantize_dynamic, and the folder would not load. Pass the whole model "
                'and name the part, as in gq.quantize_dynamic(model, {"encoder"})'
            )


class QuantizedLayer(nn.Module):
    """The base of all quantized layers.

    None is ever constructed: a float layer changes its class, so it keeps its hooks and attributes.
    """

    # Whether the float layer holds its weights with their inputs first.
    weights_are_transposed = False

    @classmethod
    def replaces(cls, kind: type) -> bool:
        """Whether `kind` is the stock class that this one stands in for."""
        return kind is cls.__bases__[-1]

    @classmethod
    def weight_names(cls, layer: nn.Module) -> list[str]:
        """Returns the names of the float layer's parameters that are quantized."""
        return ["weight"]

    @classmethod
    def reason_to_stay_float(cls, layer: nn.Module) -> str | None:
        return None

    @classmethod
    def taps_of(cls, layer: nn.Module) -> int:
        return 0

    @classmethod
    def as_matrix(cls, layer: nn.Module, weight: Tensor) -> Tensor:
        """Returns a float layer's weight as (out_features, in_features)."""
        return weight.T if cls.weights_are_transposed else weight

    @classmethod
    def form_of(cls, layer: nn.Module, weight: Tensor) -> Form:
        """Returns the form of a float layer's weight, with the default scheme."""
        blank = torch.empty(weight.shape, device="meta")
        rows, width = cls.as_matrix(layer, blank).shape
        transposed = cls.weights_are_transposed
        return Form(Scheme(), rows, width, weight.dtype, transposed, taps=cls.taps_of(layer))

    @classmethod
    def source_shape(cls, layer: nn.Module, form: Form) -> tuple[int, ...]:
        """Returns the shape of the float layer's weight."""
        return form.source_shape

    @classmethod
    def note_layout(cls, module: nn.Module) -> None:
        """Notes what the layer must know of its float weights, just before it loses them."""

    def adopt(self, matrices: dict[str, Matrix]) -> None:
        """Takes stored weights in place of the float ones of those names."""
        self.matrix = matrices["weight"]

    def release(self) -> None:
        """Drops the stored weights."""
        del self.matrix

    def matrices(self) -> dict[str, Matrix]:
        return {"weight": self.matrix}

    def quantized_weights(self) -> dict[str, QuantizedWeight]:
        return {
            name: matrix.quantized_weight(transposed=self.weights_are_transposed)
            for name, matrix in self.matrices().items()
        }

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        _refuse_save_as_float()
        for name, matrix in self.matrices().items():
            weight = matrix.quantized_weight(transposed=self.weights_are_transposed)
            # A tied weight is written once, since safetensors refuses shared tensors.
            is_written = matrix.is_tied and any(x is weight.codes for x in destination.values())
            if not is_written:
                destination.update(entries_of(prefix + name, weight))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else next(iter(kwargs.values()), None)
        if isinstance(x, fx.Proxy):
            # FX keeps torch's own layers whole too, but knows those by their package's name.
            tracer: Any = x.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        return super().__call__(*args, **kwargs)

    def __setstate__(self, state: dict[str, object]) -> None:
        nn.Module.__setstate__(self, state)
        # Each layer can load a state by itself.
        after_unpickling(self)

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        if "weight" not in name or name not in self.weight_names(self):
            return super().__setattr__(name, value)
        # Tying a weight to itself again changes nothing.
        if not (isinstance(value, LazyWeight) and value.matrix is self.matrices()[name]):
            raise GraphQuantError(READ_ONLY)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        classes = getattr(type(self), "made_from", (type(self),))
        return new_layer, tuple(map(name_of, classes)), vars(self)


@functools.cache
def quantized_class(quantized: Any, own: type) -> type[QuantizedLayer]:
    """Returns a class with the user's methods, whose `super()` reaches the quantized ones."""
    if issubclass(quantized, own):
        return quantized
    stock = next(filter(quantized.replaces, reversed(own.__mro__)), nn.Module)
    if issubclass(quantized, stock):
        bases = (own, quantized)
    elif own is stock:
        bases = (quantized, own)
    else:
        bases = (own, quantized_class(quantized, stock))
    members = {"made_from": (quantized, own), "__module__": __name__}
    return type(f"Quantized{own.__name__}", bases, members)


@pickled_as("layer")
def new_layer(quantized: str | type, own: str | type | None = None) -> object:
    return object.__new__(quantized_class(class_named(quantized), class_named(own or quantized)))


class _HasWeight(QuantizedLayer):
    @property
    def weight(self) -> Tensor:
        if torch.jit.is_scripting():
            return self.matrix.dequantized()
        else:
            return weight_of(self.matrix)


class QuantizedLinear(_HasWeight, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return self.matrix.linear(input, self.bias)


class QuantizedConv1D(QuantizedLayer):
    """GPT-2's linear, whose weight is (in_features, out_features)."""

    bias: Tensor
    weights_are_transposed = True

    @classmethod
    def replaces(cls, kind: type) -> bool:
        # By name, so as not to import transformers.
        return kind.__name__ == "Conv1D"

    @property
    def weight(self) -> Tensor:
        if torch.jit.is_scripting():
            return self.matrix.dequantized().t()
        else:
            return weight_of(self.matrix, transposed=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix.linear(x, self.bias)


class _Lookup(_HasWeight):
    @classmethod
    def reason_to_stay_float(cls, layer: nn.Module) -> str | None:
        return None if layer.max_norm is None else "max_norm changes its table while it runs"


class QuantizedEmbedding(_Lookup, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        rows = self.matrix.lookup(input)
        if not torch.jit.is_scripting():
            rows = with_later_ops_deferred(rows)
        return rows


class QuantizedEmbeddingBag(_Lookup, nn.EmbeddingBag):  # type: ignore[override]
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        rows, has_last = self.matrix.lookup(input), self.include_last_offset
        return stock_ops.bag(
            rows, input, offsets, self.mode, per_sample_weights, self.padding_idx, has_last
        )
