"""The plan of a model: its layers, and their weight table. It works on the meta device."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.tensors import identity
from graph_quant.eager.experts import StackedWeights
from graph_quant.eager.kinds import (
    BARE_WEIGHTS,
    KINDS,
    has_derived_weights,
    has_quantized_class,
    is_unbuilt,
    kind_of,
    refresh_weights,
    replacement_for,
)
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.selection import Spec, select
from graph_quant.quant.table import (
    ROUTER,
    Choice,
    Entry,
    LayerWeight,
    WeightTable,
    find_routers,
    float_record,
    mark_heads,
)
from graph_quant.quant.weight import Form, reason_to_stay_float
from graph_quant.record import Layer

_OTHER_PRODUCTS = (nn.ConvTranspose3d, nn.Bilinear)
_OF_AN_ADAPTER = "it belongs to a PEFT adapter"


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


@dataclass(eq=False, kw_only=True)
class ModuleWeight(LayerWeight):
    """A weight that is an attribute of a layer."""

    module: nn.Module
    attribute: str
    quantized_class: type[QuantizedLayer]

    def tensor(self) -> Tensor:
        weight: Tensor = getattr(self.module, self.attribute)
        return weight

    def matrix(self) -> Tensor:
        return self.quantized_class.as_matrix(self.module, self.tensor())


@dataclass(eq=False)
class PlannedLayer:
    """A float layer, whose weights will all be quantized or all stay in float."""

    module: nn.Module
    record: Layer
    # Empty if the layer has no quantized class.
    weights: list[ModuleWeight] = field(default_factory=list)

    @property
    def entries(self) -> dict[str, Entry]:
        """The table's entries for the weights that are to be quantized, by attribute."""
        return {weight.attribute: weight.entry for weight in self.weights if weight.entry}

    def current_record(self) -> Layer:
        reason = next((weight.reason for weight in self.weights if weight.reason), None)
        return dataclasses.replace(self.record, reason=reason) if reason else self.record


@dataclass
class ModelPlan:
    # Each float layer that has weight matrices.
    layers: list[PlannedLayer]
    table: WeightTable[ModuleWeight]
    ties: list[list[str]]


def unsupported_layer(name: str, layer: nn.Module) -> Layer | None:
    """Returns the record of a module with no quantized class, if it has matrices of its own."""
    if isinstance(layer, parametrize.ParametrizationList):
        return None
    class_name = parametrize.type_before_parametrizations(layer).__name__
    if isinstance(layer, _OTHER_PRODUCTS):
        kind, candidates = class_name.lower(), [layer.weight]
    else:
        kind, candidates = BARE_WEIGHTS, list(layer.parameters(recurse=False))
    weights = [x for x in candidates if not nn.parameter.is_lazy(x) and x.dim() > 1]
    # A class token or a gain is a vector, whatever axes of 1 it has. A position table is not.
    weights = [x for x in weights if kind != BARE_WEIGHTS or x.numel() > max(x.shape)]
    reason = f"quantize_dynamic has no int8 form of {class_name}"
    return float_record(name, kind, weights, reason) if weights else None


def _weight_of(
    name: str, layer: nn.Module, attribute: str, form: Form, shape: Sequence[int], key: Hashable
) -> ModuleWeight:
    kind = kind_of(layer)
    return ModuleWeight(
        module=layer,
        attribute=attribute,
        quantized_class=kind,
        layer=name,
        kind=KINDS[kind],
        source=joined(name, attribute),
        attribute_path=joined(name, attribute),
        source_shape=tuple(shape),
        key=key,
        form=form,
        choice=None,
    )


def weights_of(name: str, layer: nn.Module, ties: Mapping[str, Hashable]) -> list[ModuleWeight]:
    """Lists the weights that a layer has quantized, or could. `ties` has tied ones' keys."""
    kind = kind_of(layer)
    if isinstance(layer, QuantizedLayer):
        forms = {part: weight.form for part, weight in layer.quantized_weights().items()}
    else:
        parts = kind.weight_names(layer)
        forms = {part: kind.form_of(layer, getattr(layer, part)) for part in parts}
    weights = []
    for part, form in forms.items():
        key = ties.get(joined(name, part), joined(name, part))
        weights.append(_weight_of(name, layer, part, form, kind.source_shape(layer, form), key))
    return weights


def _planned(
    name: str, layer: nn.Module, choice: Choice, obstacle: str | None
) -> PlannedLayer | None:
    quantized_class = replacement_for(layer)
    if quantized_class is None:
        record = unsupported_layer(name, layer)
        if record and obstacle:
            record.reason = obstacle
        return PlannedLayer(layer, record) if record else None
    kind = KINDS[quantized_class]
    if is_unbuilt(layer):
        if not choice and kind == "convolution":
            return None
        raise GraphQuantError(f"{name or 'the model'} has no weights yet; run the model once first")

    refresh_weights(layer)
    tensors = {part: getattr(layer, part) for part in quantized_class.weight_names(layer)}
    obstacles = [
        obstacle,
        quantized_class.reason_to_stay_float(layer),
        *map(reason_to_stay_float, tensors.values()),
    ]
    is_derived = has_derived_weights(layer)
    are_parameters = is_derived or all(isinstance(x, nn.Parameter) for x in tensors.values())
    weights = []
    for part, tensor in tensors.items():
        form = quantized_class.form_of(layer, tensor)
        arrangement = form.transposed, form.taps, getattr(layer, "groups", 1)
        # A derived weight is freed at once, and the next may get its address.
        key = object() if is_derived else (identity(tensor), *arrangement)
        weight = _weight_of(name, layer, part, form, tensor.shape, key)
        weight.choice = choice
        weight.is_parameter = are_parameters
        weight.obstacle = next(filter(None, obstacles), None)
        weights.append(weight)
    return PlannedLayer(layer, float_record(name, kind, [*tensors.values()], None), weights)


def _routers_in(model: nn.Module) -> list[nn.Module]:
    counts = {
        name: kind.count_of(layer)
        for name, layer in model.named_modules()
        if has_quantized_class(layer) and issubclass(kind := kind_of(layer), StackedWeights)
    }
    matrices = {
        name: x
        for name, x in model.named_parameters()
        if not nn.parameter.is_lazy(x) and x.dim() == 2
    }
    names = find_routers(matrices, counts)
    return [model.get_submodule(name.rpartition(".")[0]) for name in names]


def adapters_in(model: nn.Module) -> set[nn.Module]:
    """Returns the layers that PEFT trains and saves, which its wrappers list in an attribute."""
    return {
        layer
        for wrapper in model.modules()
        for name in getattr(type(wrapper), "adapter_layer_names", ())
        if isinstance(adapter := getattr(wrapper, name, None), nn.Module)
        for layer in adapter.modules()
    }


def _refuse_unsupported(selected: list[tuple[str, nn.Module, Choice]]) -> None:
    """Says why a spec that selects layers has selected no weight."""
    if any(choice and isinstance(layer, QuantizedLayer) for _, layer, choice in selected):
        raise GraphQuantError("these layers are quantized already; use the model as it is")
    asked = [layer for _, layer, choice in selected if choice and replacement_for(layer) is None]
    leaves = [layer for layer in asked if not any(layer.children())]
    kinds = {parametrize.type_before_parametrizations(layer).__name__ for layer in leaves}
    if kinds:
        raise GraphQuantError(
            f"quantize_dynamic cannot quantize {', '.join(sorted(kinds))}; it takes linear, "
            "attention, embedding and recurrent layers, experts and convolutions"
        )


@torch.no_grad()
def plan(model: nn.Module, spec: Spec, dtype: torch.dtype = torch.int8) -> ModelPlan:
    selected = select(model, spec, dtype)
    obstacles = dict.fromkeys(_routers_in(model), ROUTER)
    obstacles |= dict.fromkeys(adapters_in(model), _OF_AN_ADAPTER)
    found = (
        _planned(name, layer, choice, obstacles.get(layer)) for name, layer, choice in selected
    )
    layers = [layer for layer in found if layer]
    weights = [weight for layer in layers for weight in layer.weights]
    if not any(weight.choice for weight in weights):
        _refuse_unsupported(selected)
    mark_heads(weights, {weight.key for weight in weights if weight.is_lookup})
    return ModelPlan(layers, WeightTable(weights), ties_of(model))


def ties_of(model: nn.Module) -> list[list[str]]:
    """Returns each group of names that lead to one parameter."""
    names: dict[Hashable, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        key = id(parameter) if nn.parameter.is_lazy(parameter) else identity(parameter)
        names[key].append(name)
    return [group for group in names.values() if len(group) > 1]
