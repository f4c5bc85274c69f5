"""Where each constant of a graph came from, which gives its key in the `state_dict`."""

import dataclasses
import math
import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, fx, nn, strided

from graph_quant._support.tensors import identity
from graph_quant.ops.geometry import tap_rows
from graph_quant.ops.stock_ops import kernel_of
from graph_quant.quant.state import decode_form, encode_form
from graph_quant.quant.weight import Form

ORIGINS = "graph_quant.origins"
# As in the source's own state: required, absent but ours to add, or left out on purpose.
Listing = Literal["required", "optional", "unlisted"]
_WEIGHT_SUFFIX = re.compile(r"\.(parametrizations\.weight\..*|weight(_g|_v|_orig|_mask)?)$")


@dataclass(frozen=True)
class Place:
    """Some rows of a source tensor, which may be reshaped and then transposed."""

    # The source tensor's names. A tied one has several.
    names: tuple[str, ...]
    shape: tuple[int, ...]
    rows: tuple[int, int] | None = None
    transposed: bool = False
    # If not 0, it is a convolution's whole weight, as the matrix of a Form with that many taps.
    taps: int = 0
    # If not 0, it is a mixture's whole weight, with that many experts' matrices stacked.
    experts: int = 0

    @property
    def suffix(self) -> str:
        return f"[{self.rows[0]}:{self.rows[1]}]" if self.rows else ""

    @property
    def part_shape(self) -> tuple[int, ...]:
        return (self.rows[1] - self.rows[0], *self.shape[1:]) if self.rows else self.shape

    def to_source(self, constant: Tensor) -> Tensor:
        if constant.layout != strided:
            return constant
        if self.taps:
            groups = self.shape[0] // constant.shape[1]
            return kernel_of(constant, [*self.shape[2:]], groups, self.transposed).contiguous()
        if self.experts:
            matrices = constant.unflatten(0, (self.experts, -1))
            return (matrices.mT if self.transposed else matrices).contiguous()
        return (constant.T if self.transposed else constant).reshape(self.part_shape).contiguous()

    def from_source(self, part: Tensor, shape: tuple[int, ...]) -> Tensor:
        if part.layout != strided:
            return part
        if self.taps:
            return tap_rows(part.reshape(self.shape), self.shape[0] // shape[1], self.transposed)
        if self.experts:
            return (part.mT if self.transposed else part).reshape(shape)
        return part.reshape(shape[::-1]).T if self.transposed else part.reshape(shape)

    def narrowed(self, base: Tensor, view: Tensor) -> "Place | None":
        """Returns the place of `view` if it is whole rows of `base`, which is at this place."""
        if self.taps or self.experts:
            return None
        base = base.T if self.transposed else base
        transposed = view.dim() == 2 and not view.is_contiguous()
        view = view.T if transposed else view
        if not (base.is_contiguous() and view.is_contiguous() and view.dtype == base.dtype):
            return None
        if view.untyped_storage() is not base.untyped_storage() or not view.numel():
            return None
        offset = view.storage_offset() - base.storage_offset()
        row = math.prod(self.shape[1:])
        if offset % row or view.numel() % row or not 0 <= offset <= base.numel() - view.numel():
            return None
        first = (self.rows[0] if self.rows else 0) + int(offset) // row
        is_all = view.numel() == math.prod(self.shape)
        rows = None if is_all else (first, first + view.numel() // row)
        return Place(self.names, self.shape, rows, transposed)


@dataclass(frozen=True)
class Origin:
    # The name of a tensor in the source model, or of what this one is for.
    source: str
    # None for what the graph's own code makes.
    place: Place | None = None
    listing: Listing = "required"
    is_derived: bool = False
    # Whether it is, or was made from, a parameter; and whether each call changes it.
    is_parameter: bool = False
    is_state: bool = False
    # Whether the model's own op read this matrix transposed.
    is_flipped: bool = False
    # The form of the weight, if this constant is its codes.
    form: Form | None = None
    # The buffer of that weight's rotation, which weights share.
    rotation: str | None = None

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "Origin":
        place = Place((name,), tuple(tensor.shape))
        return cls(name, place, is_parameter=isinstance(tensor, nn.Parameter))

    @property
    def key(self) -> str:
        """The constant's first name in a `state_dict`."""
        return self.place.names[0] if self.place else self.source

    def to_plain(self) -> dict[str, Any]:
        """Returns plain data, so that a pickle names none of these classes."""
        place = self.place and dataclasses.astuple(self.place)
        return {**vars(self), "place": place, "form": self.form and encode_form(self.form)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Origin":
        place = plain["place"] and Place(*plain["place"])
        form = plain["form"] and decode_form(plain["form"])
        return cls(**{**plain, "place": place, "form": form})


def layer_name(source: str) -> str:
    return _WEIGHT_SUFFIX.sub("", source)


def _graph_origins(model: nn.Module) -> dict[str, Origin]:
    return model.meta.get(ORIGINS, {}) if isinstance(model, fx.GraphModule) else {}


def tensors_by_source(model: nn.Module) -> dict[str, Tensor]:
    """Returns a model's parameters and buffers, a graph's under their source names."""
    known = _graph_origins(model)
    named = (*model.named_parameters(), *model.named_buffers())
    return {known[name].source if name in known else name: x for name, x in named}


def origins_in(model: nn.Module) -> dict[str, Origin]:
    """Returns an origin for each name of each parameter, buffer and tensor attribute."""
    listed = set(model.state_dict(keep_vars=True))
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers(remove_duplicate=False))
    listings: dict[str, Listing] = {x: "required" if x in listed else "unlisted" for x in tensors}
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                tensors[f"{prefix}.{name}".lstrip(".")] = value
    tied: dict[Hashable, list[str]] = {}
    for name, tensor in tensors.items():
        tied.setdefault(identity(tensor), []).append(name)
    return {
        name: Origin(
            name,
            Place(tuple(names), tuple(tensors[name].shape)),
            listings.get(names[0], "optional"),
            is_parameter=any(isinstance(tensors[other], nn.Parameter) for other in names),
        )
        for names in tied.values()
        for name in names
    } | _graph_origins(model)
