"""`load_state_dict` on a model from `quantize_dynamic`: each layer takes the stored scheme."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from graph_quant._support.compat import torch_modules
from graph_quant._support.pickling import pickled_as
from graph_quant.eager import format1, torch_ao
from graph_quant.eager.encoder import leave_fast_paths
from graph_quant.eager.kinds import (
    Matrices,
    has_quantized_class,
    is_unbuilt,
    make_float,
    make_quantized,
)
from graph_quant.eager.layers import QuantizedLayer, after_unpickling
from graph_quant.eager.plan import ModuleWeight, joined, ties_of, weights_of
from graph_quant.quant.state import StateReader, Stored, check_keys, is_equal
from graph_quant.quant.table import WAY_OUT, Adopter, float_record, quantized_record
from graph_quant.quant.weight import QuantizedWeight
from graph_quant.record import (
    LOADED_IN_FLOAT,
    Layer,
    attach_summary,
    has_own_summary,
    own_summary,
    summary,
)

_HAS_HOOK = "graph_quant_adopts_states"
# A hook leaves this key in the state for each submodule whose weights it has already loaded.
_DONE = "graph_quant_adopted"
# What the state has for each of a layer's weights.
_Values = dict[ModuleWeight, Stored]


@after_unpickling.provide
def adopt_states(module: nn.Module) -> None:
    """Lets the module's `load_state_dict` take quantized and float weights alike."""
    if not vars(module).get(_HAS_HOOK):
        vars(module)[_HAS_HOOK] = True
        module.register_load_state_dict_pre_hook(before_loading)


def check_layer_takes(entries: StateReader, weight: ModuleWeight, value: Stored) -> None:
    """Refuses a stored weight that the layer cannot run. `Adopter` has the checks of graphs too."""
    if isinstance(value, Tensor):
        entries.check_shape(weight.source, value.shape, weight.source_shape)
        entries.check_float(weight.source, value, like=torch.empty(0))
        return
    entries.check_form(weight.source, value.form, weight.source_shape)
    problem = weight.quantized_class.reason_to_stay_float(weight.module)
    if value.input_scale is not None:
        problem = "it is calibrated, and only a graph can run that"
    if problem:
        raise entries.refusal(weight.source, f"{problem}; {WAY_OUT}")


def _tied_names(root: nn.Module) -> dict[str, tuple[str, ...]]:
    """Maps each name of a tied weight to all its names, now or when it was quantized."""
    by_matrix: dict[Hashable, list[str]] = {}
    for name, layer in root.named_modules(remove_duplicate=False):
        if isinstance(layer, QuantizedLayer):
            for attribute, matrix in layer.matrices().items():
                by_matrix.setdefault(matrix, []).append(joined(name, attribute))
    tied: dict[str, tuple[str, ...]] = {}
    for names in (*summary(root).ties, *ties_of(root), *by_matrix.values()):
        group = tuple(dict.fromkeys(other for name in names for other in tied.get(name, [name])))
        tied.update(dict.fromkeys(group, group))
    return tied


def _loaded_record(old: Layer, values: _Values) -> Layer:
    """Returns a loaded layer's new line in the summary."""
    if quantized := [x for x in values.values() if isinstance(x, QuantizedWeight)]:
        return quantized_record(old.name, old.kind, quantized)
    floats = [x for x in values.values() if isinstance(x, Tensor)]
    return float_record(old.name, old.kind, floats, LOADED_IN_FLOAT)


class _Loader:
    """One load of a state. It checks the whole state, and only then changes the layers."""

    def __init__(
        self, root: nn.Module, state: dict[str, Tensor], prefix: str, *, assign: bool
    ) -> None:
        self._root, self._state, self._prefix, self._assign = root, state, prefix, assign
        self._entries = StateReader(state, prefix)
        self._adopter = Adopter(self._entries, assign=assign)
        self._matrices = Matrices()
        self._ties = _tied_names(root)
        self._layers: dict[str, tuple[nn.Module, list[ModuleWeight]]] = {}
        for name, layer in root.named_modules(remove_duplicate=False):
            if has_quantized_class(layer) and not is_unbuilt(layer):
                weights = weights_of(name, layer, self._ties)
                forms = {weight.attribute: weight.form for weight in weights}
                layer_prefix = f"{prefix}{name}." if name else prefix
                format1.migrate(state, layer_prefix, layer, forms)
                self._layers[name] = layer, weights
        # By name, the layers whose weights are to be swapped.
        self._changes: dict[str, _Values] = {}
        self._changed_keys: set[str] = set()
        self._missing: list[str] = []
        # The weights of the layers that the state leaves out.
        self._left_out: set[str] = set()

    def _find(self, key: str) -> Stored | None:
        """Returns the state's value for the key, or else for a name that is tied to it."""
        found = (self._entries.get(name) for name in (key, *self._ties.get(key, ())))
        return next((value for value in found if value is not None), None)

    def _is_tied_outside(self, layer: nn.Module) -> bool:
        """Whether the layer is loaded alone, and so cannot see the layer that it is tied to."""
        if layer is not self._root or not isinstance(layer, QuantizedLayer):
            return False
        return any(matrix.is_tied for matrix in layer.matrices().values())

    def _check_layer(self, name: str, layer: nn.Module, weights: list[ModuleWeight]) -> None:
        """Checks the state's weights for one layer, and notes those that are to be swapped."""
        found = {weight: self._find(weight.source) for weight in weights}
        values = {weight: value for weight, value in found.items() if value is not None}
        float_count = sum(isinstance(value, Tensor) for value in values.values())
        if not isinstance(layer, QuantizedLayer) and float_count == len(values):
            return
        for weight, value in values.items():
            check_layer_takes(self._entries, weight, value)
            self._adopter.check(weight, value)
        if not values:
            self._left_out.update(weight.source for weight in weights)
            if not self._is_tied_outside(layer):
                self._missing += [weight.source for weight in weights]
            return
        if float_count and self._is_tied_outside(layer):
            why = "it is tied to another layer, so it cannot go back to float alone"
            raise self._entries.refusal(weights[0].source, f"{why}; load the whole model")
        if len(values) < len(weights) or float_count not in (0, len(values)):
            raise self._entries.refusal(
                weights[0].source,
                "the state must have all the weights of this layer, all quantized or all in float",
            )
        self._changes[name] = values
        self._changed_keys.update(weight.source for weight in weights)

    def _check_the_rest(self) -> None:
        """Checks the tensors that torch loads, since it would stop half way at a bad one."""
        entries, changed = self._entries, self._changed_keys
        # The parameters behind a derived weight are dropped when its layer is quantized.
        dropped = tuple(
            joined(name, stem)
            for name in self._changes
            for stem in ("parametrizations.", "weight_")
        )
        own = {
            key: x
            for key, x in self._root.state_dict(keep_vars=True).items()
            if key not in changed and key.rpartition(".")[0] not in changed
            if key in entries or not key.startswith(dropped)
        }
        for key, like in own.items():
            is_left_out = key in self._left_out or key.rpartition(".")[0] in self._left_out
            if is_left_out or not isinstance(like, Tensor):
                continue
            value = self._find(key)
            if isinstance(value, QuantizedWeight):
                why = "it is quantized, and only a graph has an int8 form of it"
                raise entries.refusal(key, f"{why}; load it into a result of quantize")
            if value is None:
                # BatchNorm supplies this one to older states.
                if not key.endswith("num_batches_tracked"):
                    self._missing.append(key)
            elif not nn.parameter.is_lazy(like):
                entries.check_shape(key, value.shape, like.shape)
                entries.check_float(key, value, like)
                self._state.setdefault(self._prefix + key, value)
        is_strict = torch_modules.load_is_strict()
        if is_strict and not torch_modules.rewrites_states(self._root, before_loading):
            known = entries.used | own.keys()
            check_keys(self._missing, [key for key in entries.names() if key not in known])

    def _to_quantized(self, layer: nn.Module, values: _Values) -> None:
        matrices = {x.attribute: self._matrices.of(x.entry) for x in values if x.entry}
        if isinstance(layer, QuantizedLayer) and self._is_tied_outside(layer):
            matrices = {name: layer.matrices()[name].become(x) for name, x in matrices.items()}
        make_quantized(layer, matrices)
        adopt_states(layer)

    def _to_float(
        self, layer: nn.Module, values: _Values, parameters: dict[str, nn.Parameter]
    ) -> None:
        """Gives the layer float weights, and adds them to the model's `parameters`, by name."""
        for weight, value in values.items():
            assert isinstance(value, Tensor)
            assert weight.loaded is not None
            tied = (name for name in self._ties.get(weight.source, ()) if name in parameters)
            twin = next((name for name in tied if is_equal(value, self._find(name))), None)
            parameters[weight.source] = parameters[twin] if twin else nn.Parameter(weight.loaded)
            # It may have been found under a tied name, and torch looks under this one.
            self._state[self._prefix + weight.source] = value
        if isinstance(layer, QuantizedLayer):
            make_float(layer, {x.attribute: parameters[x.source] for x in values})

    def _swap_weights(self) -> None:
        everything = self._root.named_parameters(remove_duplicate=False)
        parameters = {name: x for name, x in everything if name not in self._changed_keys}
        for name, values in self._changes.items():
            for weight, value in values.items():
                stored_dtype = value.dtype if isinstance(value, Tensor) else value.form.dtype
                dtype = stored_dtype if self._assign else weight.form.dtype
                self._adopter.adopt(weight, value, dtype)
            layer, weights = self._layers[name]
            if any(weight.entry for weight in weights):
                self._to_quantized(layer, values)
            else:
                self._to_float(layer, values, parameters)
        for key in self._entries.quantized_keys():
            del self._state[self._prefix + key]

    def _update_records(self) -> None:
        for prefix, part in self._root.named_modules():
            if not has_own_summary(part):
                continue
            record = own_summary(part)
            for index, layer in enumerate(record.layers):
                if values := self._changes.get(joined(prefix, layer.name)):
                    record.layers[index] = _loaded_record(layer, values)
            attach_summary(part, record)

    def load(self) -> list[str]:
        """Loads the layers' weights, and returns their missing keys. Torch finds the others."""
        for name, (layer, weights) in self._layers.items():
            self._check_layer(name, layer, weights)
        self._check_the_rest()
        self._swap_weights()
        self._update_records()
        return [self._prefix + key for key in self._missing if key in self._left_out]


@pickled_as("before_loading")
def before_loading(
    module: nn.Module,
    state: dict[str, Tensor],
    prefix: str,
    metadata: dict[str, object],
    _strict: bool,
    missing: list[str],
    *_others: list[str],
) -> None:
    """Loads the weights of all layers below the module, and leaves the other tensors to torch."""
    if state.pop(prefix + _DONE, None) is not None:
        return
    with torch.no_grad():
        torch_ao.migrate(state, prefix, module)
        loader = _Loader(module, state, prefix, assign=torch_modules.load_assigns(metadata))
        missing.extend(loader.load())
    leave_fast_paths(module)
    for name, part in module.named_modules(remove_duplicate=False):
        if name and vars(part).get(_HAS_HOOK):
            state[f"{prefix}{name}.{_DONE}"] = torch.empty(0)
