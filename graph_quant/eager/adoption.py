"""`load_state_dict` on a model from `quantize_dynamic`: each layer takes the stored scheme."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant._support.compat import torch_modules
from graph_quant._support.pickling import pickled_as
from graph_quant.config import TABLE
from graph_quant.eager.encoder import leave_fast_paths
from graph_quant.eager.kinds import KINDS, has_quantized_class, is_unbuilt, kind_of
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.matrices import Matrix, matrix_of
from graph_quant.eager.plan import joined, ties_of
from graph_quant.eager.swapping import make_float, make_quantized
from graph_quant.legacy import layer_states
from graph_quant.quant.state import StateReader, Stored, check_keys, is_equal, owned
from graph_quant.quant.table import float_record, quantized_record
from graph_quant.quant.weight import Form, QuantizedWeight
from graph_quant.record import (
    LOADED_IN_FLOAT,
    attach_summary,
    has_own_summary,
    own_summary,
    summary,
)

_HAS_HOOK = "graph_quant_adopts_states"
# Left in the state for each module below one that has done the work for them.
_DONE = "graph_quant_adopted"


def adopt_states(module: nn.Module) -> None:
    if not vars(module).get(_HAS_HOOK):
        vars(module)[_HAS_HOOK] = True
        module.register_load_state_dict_pre_hook(before_loading)


def forms_of(layer: nn.Module) -> dict[str, Form]:
    """Of each weight that a layer has quantized, or could."""
    kind = kind_of(layer)
    transposed = kind.weights_are_transposed
    if isinstance(layer, QuantizedLayer):
        return {name: x.quantized_weight(transposed).form for name, x in layer.matrices().items()}
    return {name: kind.form_of(layer, getattr(layer, name)) for name in kind.weight_names(layer)}


def check_fit(entries: StateReader, key: str, value: Stored, layer: nn.Module, built: Form) -> None:
    kind = kind_of(layer)
    if isinstance(value, Tensor):
        entries.check_shape(key, value.shape, kind.source_shape(layer, built))
        return entries.check_float(key, value, torch.empty(0))
    entries.check_form(key, value.form, kind.source_shape(layer, built))
    problems = {
        "it is calibrated, and only a graph can run that": value.input_scale is not None,
        "it was quantized along its other axis": value.form.transposed != built.transposed,
        "it belongs to another kind of convolution": (value.form.taps, value.form.shape)
        != (built.taps, built.shape),
        "it belongs to another number of experts": value.form.experts != built.experts,
        "it is an embedding's table": value.scheme == TABLE and KINDS[kind] != "embedding",
    }
    problem = next((text for text, found in problems.items() if found), None)
    if problem := problem or kind.reason_to_stay_float(layer):
        raise entries.refusal(key, f"{problem}; load it into the kind of module that saved it")


@dataclass
class _Change:
    name: str
    layer: Any
    built: dict[str, Form]
    values: dict[str, Any]

    @property
    def is_to_float(self) -> bool:
        return isinstance(next(iter(self.values.values())), Tensor)


class _Loader:
    """Checks the whole state, and only then changes the layers."""

    def __init__(self, root: nn.Module, state: dict[str, Tensor], prefix: str) -> None:
        self.root, self.state, self.prefix = root, state, prefix
        self.entries = StateReader(state, prefix)
        modules = root.named_modules(remove_duplicate=False)
        self.layers = {
            name: (layer, forms_of(layer))
            for name, layer in modules
            if has_quantized_class(layer) and not is_unbuilt(layer)
        }
        self.missing: list[str] = []
        self._elsewhere: set[str] = set()
        groups: dict[Hashable, list[str]] = dict(enumerate([*summary(root).ties, *ties_of(root)]))
        for name, (layer, built) in self.layers.items():
            layer_states.migrate(state, f"{prefix}{name}." if name else prefix, layer, built)
            for part, matrix in (
                layer.matrices().items() if isinstance(layer, QuantizedLayer) else ()
            ):
                groups.setdefault(matrix, []).append(joined(name, part))
        self.ties: dict[str, list[str]] = {}
        for names in groups.values():
            for name in names:
                self.ties.setdefault(name, []).extend(names)

    def _find(self, key: str) -> Stored | None:
        found = (self.entries.get(name) for name in (key, *self.ties.get(key, ())))
        return next((value for value in found if value is not None), None)

    def _tied_to_the_unseen(self, layer: nn.Module) -> bool:
        if layer is not self.root or not isinstance(layer, QuantizedLayer):
            return False
        return any(matrix.is_tied for matrix in layer.matrices().values())

    def _change(self, name: str, layer: nn.Module, built: dict[str, Form]) -> _Change | None:
        found = {part: self._find(joined(name, part)) for part in built}
        values = {part: value for part, value in found.items() if value is not None}
        is_quantized = isinstance(layer, QuantizedLayer)
        if not is_quantized and all(isinstance(value, Tensor) for value in values.values()):
            return None
        for part, value in values.items():
            check_fit(self.entries, joined(name, part), value, layer, built[part])
        absent = [joined(name, part) for part in built if part not in values]
        if not values:
            # Loaded alone, a layer cannot see the other name under which a tied weight is stored.
            if not self._tied_to_the_unseen(layer):
                self.missing += absent
            self._elsewhere.update(absent)
            return None
        if self._tied_to_the_unseen(layer) and any(isinstance(x, Tensor) for x in values.values()):
            why = "it is tied to another layer, so it cannot go back to float alone"
            raise self.entries.refusal(joined(name, "weight"), f"{why}; load the whole model")
        if absent or len({isinstance(value, Tensor) for value in values.values()}) > 1:
            raise self.entries.refusal(
                joined(name, next(iter(built))),
                "the state must have all the weights of this layer, all quantized or all in float",
            )
        return _Change(name, layer, built, values)

    def _check_the_rest(self, changes: list[_Change]) -> None:
        """Torch loads the other tensors, but would stop half way at a bad one."""
        changed = {joined(one.name, part) for one in changes for part in one.built}
        # A derived weight's own parameters go when its layer is quantized.
        dropped = tuple(
            joined(one.name, stem) for one in changes for stem in ("parametrizations.", "weight_")
        )
        own = {
            key: x
            for key, x in self.root.state_dict(keep_vars=True).items()
            if key not in changed and key.rpartition(".")[0] not in changed
            if key in self.entries or not key.startswith(dropped)
        }
        for key, like in own.items():
            if not isinstance(like, Tensor) or {key, key.rpartition(".")[0]} & self._elsewhere:
                continue
            value = self._find(key)
            if isinstance(value, QuantizedWeight):
                why = "it is quantized, and only a graph has an int8 form of it"
                raise self.entries.refusal(key, f"{why}; load it into a result of quantize")
            if value is None:
                # BatchNorm supplies this one to older states.
                if not key.endswith("num_batches_tracked"):
                    self.missing.append(key)
            elif not nn.parameter.is_lazy(like):
                self.entries.check_shape(key, value.shape, like.shape)
                self.entries.check_float(key, value, like)
                self.state.setdefault(self.prefix + key, value)
        if torch_modules.load_is_strict() and not torch_modules.rewrites_states(
            self.root, before_loading
        ):
            known = self.entries.used | own.keys()
            check_keys(self.missing, [key for key in self.entries.names() if key not in known])

    def check(self) -> list[_Change]:
        changes = [x for name, one in self.layers.items() if (x := self._change(name, *one))]
        self._check_the_rest(changes)
        return changes

    def _shared(self, key: str, value: object, made: dict[str, Any]) -> Any:
        """What a tied name has become, if the state gives both the same values."""
        tied = (name for name in self.ties.get(key, ()) if name in made)
        return next((made[name] for name in tied if is_equal(value, self._find(name))), None)

    def apply(self, changes: list[_Change], assign: bool) -> None:
        made: dict[str, Any] = dict(self.root.named_parameters(remove_duplicate=False))
        for change in changes:
            for part in change.built:
                made.pop(joined(change.name, part), None)
        floats = {}
        for change in changes:
            members = {}
            for part, value in change.values.items():
                key = joined(change.name, part)
                dtype = value.dtype if change.is_to_float else value.form.dtype
                dtype = dtype if assign else change.built[part].dtype
                member = self._shared(key, value, made)
                if isinstance(member, Matrix):
                    member.is_tied = True
                elif change.is_to_float:
                    floats[self.prefix + key] = value
                    if member is None:
                        member = nn.Parameter(torch.empty_like(value, dtype=dtype))
                else:
                    member = matrix_of(owned(value, assign).with_form(dtype=dtype))
                    if self._tied_to_the_unseen(change.layer):
                        member = change.layer.matrices()[part].become(member)
                made[key] = members[part] = member
            if not change.is_to_float:
                make_quantized(change.layer, members)
                adopt_states(change.layer)
            elif isinstance(change.layer, QuantizedLayer):
                make_float(change.layer, members)
        for key in [key for key in self.entries.used if self.entries.is_quantized(key)]:
            for part in ("", *(f".{name}" for name in self.entries.get(key).tensors())):  # type: ignore[union-attr]
                del self.state[self.prefix + key + part]
        self.state.update(floats)


def _update_records(root: nn.Module, changes: list[_Change]) -> None:
    by_name = {change.name: change for change in changes}
    for prefix, part in root.named_modules():
        if not has_own_summary(part):
            continue
        record = own_summary(part)
        for index, layer in enumerate(record.layers):
            change = by_name.get(joined(prefix, layer.name))
            if change is None:
                continue
            values = [*change.values.values()]
            if change.is_to_float:
                record.layers[index] = float_record(layer.name, layer.kind, values, LOADED_IN_FLOAT)
            else:
                record.layers[index] = quantized_record(layer.name, layer.kind, values)
        attach_summary(part, record)


@pickled_as("before_loading")
def before_loading(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, object],
    _: bool,
    *lists: list[str],
) -> None:
    if state.pop(prefix + _DONE, False):
        return
    with torch.no_grad():
        loader = _Loader(module, state, prefix)
        changes = loader.check()
        loader.apply(changes, torch_modules.load_assigns(metadata))
    _update_records(module, changes)
    leave_fast_paths(module)
    weights = {
        joined(name, part)
        for name, (x, built) in loader.layers.items()
        if isinstance(x, QuantizedLayer)
        for part in built
    }
    lists[0].extend(prefix + key for key in loader.missing if key in weights)
    for name, part in module.named_modules(remove_duplicate=False):
        if name and vars(part).get(_HAS_HOOK):
            state[f"{prefix}{name}.{_DONE}"] = True
