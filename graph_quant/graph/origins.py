"""Where each constant of a graph came from, which gives its key in the `state_dict`."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, fx, nn

from graph_quant._support.tensors import identity
from graph_quant.quant.weight import Form
from graph_quant.state.entries import decode_form, encode_form
from graph_quant.state.places import Place

ORIGINS = "graph_quant.origins"
# As in the source's own state: required, absent but ours to add, or left out on purpose.
Listing = Literal["required", "optional", "unlisted"]
_WEIGHT_SUFFIX = re.compile(r"\.(parametrizations\.weight\..*|weight(_g|_v|_orig|_mask)?)$")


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
    # Of the weight whose codes these are.
    form: Form | None = None
    # The buffer of that weight's rotation, which weights share.
    rotation: str | None = None

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "Origin":
        return cls(
            name, Place((name,), tuple(tensor.shape)), is_parameter=isinstance(tensor, nn.Parameter)
        )

    def to_plain(self) -> dict[str, Any]:
        """For pickles, which then name none of these classes."""
        place = self.place and dataclasses.astuple(self.place)
        return {**vars(self), "place": place, "form": self.form and encode_form(self.form)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Origin":
        place, form = plain["place"], plain["form"]
        return cls(
            **{**plain, "place": place and Place(*place), "form": form and decode_form(form)}
        )


def layer_name(source: str) -> str:
    return _WEIGHT_SUFFIX.sub("", source)


def origins_in(model: nn.Module) -> dict[str, Origin]:
    """By each name of each parameter, buffer and tensor attribute."""
    listed = set(model.state_dict(keep_vars=True))
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    tensors.update(model.named_buffers(remove_duplicate=False))
    listings: dict[str, Listing] = {x: "required" if x in listed else "unlisted" for x in tensors}
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                tensors[f"{prefix}.{name}".lstrip(".")] = value
    tied: dict[Any, list[str]] = {}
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
    } | (model.meta.get(ORIGINS, {}) if isinstance(model, fx.GraphModule) else {})
