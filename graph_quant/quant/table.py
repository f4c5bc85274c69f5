"""The table of a model's weights. It decides how each is stored, checks it and rounds it.

The layers of `quantize_dynamic` and the nodes of a graph only say which weights they read.
"""

import abc
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch
from torch import Tensor

from graph_quant.config import TABLE, Config, Scheme
from graph_quant.quant.state import StateReader, Stored, is_equal
from graph_quant.quant.weight import Form, QuantizedWeight, check_weight
from graph_quant.record import LOADED_IN_FLOAT, NOT_A_PARAMETER, SKIPPED, Layer, byte_count

# What the user has asked for a layer. None leaves it in float.
Choice = Config | Scheme | None
READ_IN_FLOAT = "the model also reads its table in float"
ROUTER = "it is a router, and a small error in it would pick other experts"
TOO_SENSITIVE = "it is small, and in int8 it would cause much of the model's error"
RAW_FEATURES = (
    "its inputs seem to differ widely in size or to lie far from zero, which 8 bits would lose; "
    "an override that names it quantizes it"
)
WAY_OUT = "load it into the kind of module that saved it"


@dataclass(eq=False, kw_only=True)
class LayerWeight(abc.ABC):
    """One layer's use of one weight. It holds no values, so a float weight can be freed early."""

    # The layer's name and kind, as the summary gives them.
    layer: str
    kind: str
    # The weight's name in the float model, and its shape there.
    source: str
    source_shape: tuple[int, ...]
    # The float model's attribute that its products read. For a derived weight it is no parameter.
    attribute_path: str
    # Equal for tied weights that are laid out alike.
    key: Hashable
    # Its scheme is a placeholder, since the table decides that.
    form: Form
    choice: Choice
    is_parameter: bool = True
    # An override can ask for a matrix that is no parameter, if the source model has a name for it.
    can_be_named: bool = True
    is_head: bool = False
    # Why it cannot be quantized, whatever the choice.
    obstacle: str | None = None

    # The table gives it either an entry or a reason to stay in float.
    entry: "Entry | None" = field(default=None, repr=False)
    reason: str | None = None
    # The float values that a state has for it, if it stays in float.
    loaded: Tensor | None = field(default=None, repr=False)

    @abc.abstractmethod
    def tensor(self) -> Tensor:
        """Returns the float values, as the layer or the graph holds them."""

    @abc.abstractmethod
    def matrix(self) -> Tensor:
        """Returns the float values, as (out_features, in_features)."""

    @property
    def is_lookup(self) -> bool:
        return self.kind == "embedding"

    @property
    def is_convolution(self) -> bool:
        return len(self.source_shape) > 2 and not self.form.experts

    @property
    def is_overridden(self) -> bool:
        return isinstance(self.choice, Config) and self.choice.names(self.layer)

    @property
    def label(self) -> str:
        """The layer's name for messages, with the weight's where the layer has several."""
        return self.source.removesuffix("weight").removesuffix(".")

    def asked_scheme(self, config: Config) -> Scheme:
        """Returns the config's scheme for this weight, not yet fitted to its width."""
        scheme = config.scheme_for(self.layer, is_head=self.is_head)
        return scheme.for_layer(self.form.taps, self.source_shape)

    def rounded(
        self, scheme: Scheme, rotation: Tensor | None, feedback: Tensor | None = None
    ) -> QuantizedWeight:
        values = QuantizedWeight.of(self.matrix(), scheme, rotation, feedback)
        form = self.form
        return values.with_form(transposed=form.transposed, taps=form.taps, experts=form.experts)

    def adopt(self, entry: "Entry") -> None:
        self.entry, self.reason = entry, None

    def leave_in_float(self, reason: str) -> None:
        self.entry, self.reason = None, reason


@dataclass(eq=False)
class Entry:
    """One stored weight, which all the layers that are tied to it share."""

    # The first layer that reads it.
    owner: LayerWeight
    # The scheme as the config gives it, and as it comes out for this weight.
    asked: Scheme
    scheme: Scheme
    # Fitting may choose these. Otherwise they follow from the float weight.
    rotation: Tensor | None = None
    values: QuantizedWeight | None = None

    @classmethod
    def of(cls, owner: LayerWeight, values: QuantizedWeight) -> "Entry":
        """Returns the entry of a weight that is quantized already."""
        return cls(owner, values.scheme, values.scheme, values.rotation, values)

    @property
    def is_product(self) -> bool:
        """Whether the weight is multiplied by quantized activations."""
        return self.scheme.activations != "none" and not self.owner.is_lookup

    @property
    def is_fitted(self) -> bool:
        return self.rotation is not None or self.values is not None

    @property
    def smoothed_scheme(self) -> Scheme:
        """The scheme with factors for the input channels, even where it has no rotation."""
        return self.asked.fitted(self.owner.form.in_features, is_smoothed=True)

    def check(self) -> None:
        if self.values is None:
            check_weight(self.owner.matrix(), self.owner.source, self.scheme)

    def quantized(self) -> QuantizedWeight:
        if self.values is None:
            self.values = self.owner.rounded(self.scheme, self.rotation)
        return self.values


Weight = TypeVar("Weight", bound=LayerWeight)


class WeightTable(Generic[Weight]):
    """A model's weights and their entries. Making it reads no values, so meta tensors will do."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        self.weights = list(weights)
        self._entries: dict[tuple[Hashable, Scheme], Entry] = {}
        products = [weight for weight in self.weights if not weight.is_lookup]
        for weight in products:
            self._plan_product(weight)
        for weight in self.weights:
            if weight.is_lookup:
                self._plan_lookup(weight, [x for x in products if x.key == weight.key])

    @property
    def entries(self) -> list[Entry]:
        return [*dict.fromkeys(weight.entry for weight in self.weights if weight.entry)]

    def _assign(self, weight: Weight, asked: Scheme) -> None:
        entry = Entry(weight, asked, asked.fitted(weight.form.in_features))
        weight.entry = self._entries.setdefault((weight.key, asked), entry)

    def _plan_product(self, weight: Weight) -> None:
        weight.reason = _reason_to_stay_float(weight) if weight.choice else SKIPPED
        if weight.reason:
            return
        if isinstance(weight.choice, Config):
            self._assign(weight, weight.asked_scheme(weight.choice))
        elif weight.choice:
            self._assign(weight, weight.choice)

    def _plan_lookup(self, weight: Weight, tied_products: list[Weight]) -> None:
        """Plans an embedding. One that is tied to a linear shares its entry, asked for or not."""
        shared = next((product.entry for product in tied_products if product.entry), None)
        weight.reason = _reason_to_stay_float(weight)
        if weight.reason:
            return
        if shared:
            weight.entry = shared
        elif weight.choice is None:
            weight.reason = SKIPPED
        elif tied_products:
            weight.reason = READ_IN_FLOAT
        else:
            self._assign(weight, TABLE if isinstance(weight.choice, Config) else weight.choice)

    def leave_in_float(self, entry: Entry, reason: str) -> None:
        for weight in self.weights:
            if weight.entry is entry:
                weight.leave_in_float(reason)

    @torch.no_grad()
    def check(self) -> None:
        """Refuses a weight that cannot be quantized. Call it before the first change."""
        for entry in self.entries:
            entry.check()


def _reason_to_stay_float(weight: LayerWeight) -> str | None:
    if isinstance(weight.choice, Config) and weight.choice.skips(weight.layer):
        return SKIPPED
    # A fixed matrix, such as a mel filter bank, often meets values of a far wider range.
    is_wanted = weight.is_parameter or (weight.can_be_named and weight.is_overridden)
    return weight.obstacle or (None if is_wanted else NOT_A_PARAMETER)


def mark_heads(weights: Sequence[LayerWeight], table_keys: Collection[Hashable]) -> None:
    """Marks the output heads of a model that has embeddings: their tied linears, and the last."""
    linears = [weight for weight in weights if weight.kind == "linear"]
    for weight in linears:
        weight.is_head = weight.key in table_keys or (bool(table_keys) and weight is linears[-1])


def _shared_depth(name: str, other: str) -> int:
    are_equal = map(operator.eq, name.split("."), other.split("."))
    return sum(itertools.takewhile(bool, are_equal))


def find_routers(matrices: Mapping[str, Tensor], expert_counts: Mapping[str, int]) -> set[str]:
    """Returns the names of the matrices that pick the experts of the named mixtures.

    A router has a row for each expert. Of such matrices, it is the nearest in the module tree,
    and then the one that has the fewest other matrices in its own branch.
    """
    routers: set[str] = set()
    for mixture, count in expert_counts.items():
        depths = {
            name: _shared_depth(name, mixture)
            for name, matrix in matrices.items()
            if len(matrix) == count and not name.startswith(f"{mixture}.")
        }
        deepest = max(depths.values(), default=0)
        branch_sizes = {
            name: sum(_shared_depth(name, other) > deepest for other in matrices)
            for name, depth in depths.items()
            if depth == deepest
        }
        smallest = min(branch_sizes.values(), default=0)
        routers.update(name for name, size in branch_sizes.items() if size == smallest)
    return routers


def float_record(name: str, kind: str, weights: Sequence[Tensor], reason: str | None) -> Layer:
    count = sum(weight.numel() for weight in weights)
    return Layer(name, kind, count, byte_count(weights), reason=reason, dtype=str(weights[0].dtype))


def quantized_record(name: str, kind: str, weights: Sequence[QuantizedWeight]) -> Layer:
    # A layer's weights may differ in width, and so in scheme.
    describe = Scheme.describe_as_table if kind == "embedding" else Scheme.__str__
    schemes = dict.fromkeys(describe(weight.scheme) for weight in weights)
    return Layer(
        name,
        kind,
        parameters=sum(weight.form.size for weight in weights),
        bytes=sum(weight.nbytes for weight in weights),
        scheme="; ".join(schemes),
        dtype=str(weights[0].form.dtype),
    )


def _mismatch(stored: Form, weight: LayerWeight) -> str | None:
    own = weight.form
    if stored.transposed != own.transposed:
        return "it was quantized along its other axis"
    if (stored.taps, stored.shape) != (own.taps, own.shape):
        return "it belongs to another kind of convolution"
    if stored.experts != own.experts:
        return "it belongs to another number of experts"
    if stored.scheme == TABLE and not weight.is_lookup:
        return "it is an embedding's table"
    return None


class Adopter:
    """A load of stored weights into a table, for graphs, layers and folders alike.

    Tied weights stay tied where their stored values are equal. Unless it is to `assign`, the
    weights share no memory with the state.
    """

    def __init__(self, entries: StateReader, *, assign: bool) -> None:
        self._entries, self._assign = entries, assign
        # By the key of tied weights: each stored value, and what has become of it.
        self._adopted: dict[Hashable, list[tuple[Stored, Entry | Tensor]]] = defaultdict(list)

    def check(self, weight: LayerWeight, value: Stored) -> None:
        if not isinstance(value, Tensor) and (problem := _mismatch(value.form, weight)):
            raise self._entries.refusal(weight.source, f"{problem}; {WAY_OUT}")

    def _taken(self, weight: LayerWeight, value: Stored, dtype: torch.dtype) -> Entry | Tensor:
        known = self._adopted[weight.key]
        taken = next((taken for stored, taken in known if is_equal(stored, value)), None)
        if taken is None:
            if isinstance(value, Tensor):
                taken = value.to(dtype, copy=not self._assign)
            else:
                owned = value.map(Tensor.contiguous) if self._assign else value.clone()
                taken = Entry.of(weight, owned.with_form(dtype=dtype))
            known.append((value, taken))
        return taken

    def adopt(
        self, weight: LayerWeight, value: Stored, dtype: torch.dtype, reason: str = LOADED_IN_FLOAT
    ) -> None:
        """Gives the weight a stored value. `dtype` is that of the float weight from now on."""
        self.check(weight, value)
        taken = self._taken(weight, value, dtype)
        if isinstance(taken, Entry):
            weight.adopt(taken)
        else:
            weight.leave_in_float(reason)
            weight.loaded = taken
