"""A quantized weight's entries in a state, and their reader. docs/format.md has the keys."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, first_few, require
from graph_quant._support.version import FORMAT_VERSION, check_format_version
from graph_quant.config import HALF, TABLE, Scheme
from graph_quant.formats.base import BLOCK_SIZES
from graph_quant.ops.checks import FLOAT_DTYPES
from graph_quant.quant.weight import PARTS, Form, QuantizedWeight

Stored = Tensor | QuantizedWeight

# Files hold indices into these lists, so they may only grow.
_WEIGHTS = ("int8", "uint8", "int4", "uint4", "float16")
_ACTIVATIONS = ("group", "token", "tensor", "calibrated", "none", "auto")
_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_ROTATIONS = (0, 1, 32, 64, 128)
_DAMAGED = "its scheme is damaged"
assert set(_DTYPES) == set(FLOAT_DTYPES)


def refusal(key: str, why: str) -> GraphQuantError:
    return GraphQuantError(f"cannot load {key}: {why}. The module is unchanged.")


@contextlib.contextmanager
def checking(key: str) -> Iterator[None]:
    """Turns an error of ours in the block into a refusal to load that key."""
    try:
        yield
    except GraphQuantError as error:
        raise refusal(key, f"{error}; save or copy the state again, with no casts") from None


def encode_form(form: Form) -> list[int]:
    scheme = form.scheme
    numbers = [
        *(FORMAT_VERSION, _WEIGHTS.index(scheme.weights), _ACTIVATIONS.index(scheme.activations)),
        *(scheme.group_size, scheme.weight_group_size or 0),
        *(*form.shape, _DTYPES.index(form.dtype), int(form.transposed), scheme.rotation),
    ]
    if form.experts:
        return [*numbers, form.taps, form.experts]
    return [*numbers, form.taps] if form.taps else numbers


def decode_form(numbers: list[int]) -> Form:
    check_format_version(numbers[0] if numbers else 0)
    require(len(numbers) in (10, 11, 12), _DAMAGED)
    version, weights, activations, group, weight_group = numbers[:5]
    out, width, dtype, transposed, rotation, taps, experts = [*numbers, 0, 0][5:12]
    require(
        version >= 2
        and weights in range(len(_WEIGHTS))
        and activations in range(len(_ACTIVATIONS))
        and group in BLOCK_SIZES
        and weight_group in (0, *BLOCK_SIZES)
        and dtype in range(len(_DTYPES))
        and transposed in (0, 1)
        and rotation in _ROTATIONS,
        _DAMAGED,
    )
    scheme = Scheme(
        _WEIGHTS[weights], _ACTIVATIONS[activations], group, weight_group or None, rotation
    )
    is_packed = scheme.activations != "none" and scheme.bits != 16
    require(is_packed or scheme in (TABLE, HALF), _DAMAGED)
    require(not (rotation and scheme.activations == "calibrated"), _DAMAGED)
    require(taps >= 0 and scheme.for_layer(taps) == scheme, _DAMAGED)
    require(experts >= 0 and not (experts and (taps or out % experts)), _DAMAGED)
    return Form(scheme, out, width, _DTYPES[dtype], bool(transposed), taps, experts)


def entries_of(key: str, value: Stored) -> dict[str, Tensor]:
    """Returns a weight's entries in a state.

    The scheme takes the parameter's own key, where its shape stops a float model's load.
    """
    if isinstance(value, Tensor):
        return {key: value}
    scheme = torch.tensor(encode_form(value.form), dtype=torch.int32, device="cpu")
    parts = value.tensors()
    if value.rotation is not None:
        # Weights share it, and safetensors refuses shared tensors.
        parts["rotation"] = value.rotation.clone()
    return {key: scheme, **{f"{key}.{part}": x for part, x in parts.items()}}


class StateReader:
    """A reader of a state, which checks what it reads and remembers the keys that it has used."""

    def __init__(self, state: Mapping[str, Tensor], prefix: str = "") -> None:
        self.state, self.prefix = state, prefix
        self.used: set[str] = set()
        self._weights: dict[str, QuantizedWeight] = {}

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.state

    def names(self) -> list[str]:
        return [key[len(self.prefix) :] for key in self.state if key.startswith(self.prefix)]

    def refusal(self, key: str, why: str) -> GraphQuantError:
        return refusal(self.prefix + key, why)

    def tensor(self, key: str) -> Tensor:
        if key not in self:
            raise self.refusal(key, "the state lacks it, though it has other parts of that weight")
        value = self.state[self.prefix + key]
        if not isinstance(value, Tensor) or value.is_meta:
            raise self.refusal(key, "it is not a tensor with values")
        self.used.add(key)
        return value.detach().cpu()

    def is_quantized(self, key: str) -> bool:
        return any(f"{key}.{part}" in self for part in PARTS)

    def _form(self, key: str) -> Form:
        numbers = self.tensor(key)
        with checking(self.prefix + key):
            require((numbers.dtype, numbers.dim()) == (torch.int32, 1), _DAMAGED)
            return decode_form(numbers.tolist())

    def dtype_of(self, key: str) -> torch.dtype | None:
        """Returns a tensor's dtype, or for a quantized weight that of the float weight."""
        if self.is_quantized(key):
            return self._form(key).dtype
        return self.tensor(key).dtype if key in self else None

    def get(self, key: str) -> Stored | None:
        if not self.is_quantized(key):
            return self.tensor(key) if key in self else None
        if key not in self._weights:
            form = self._form(key)
            weight = QuantizedWeight(form, **{x: self.tensor(f"{key}.{x}") for x in form.parts})
            with checking(self.prefix + key):
                weight.check()
            self._weights[key] = weight
        return self._weights[key]

    def quantized_keys(self) -> list[str]:
        """Returns all the keys of the quantized weights that have been read."""
        parts = [f"{key}.{part}" for key, x in self._weights.items() for part in x.form.parts]
        return [*self._weights, *parts]

    def check_shape(self, key: str, found: Sequence[int], wanted: Sequence[int]) -> None:
        if tuple(found) != tuple(wanted):
            raise self.refusal(
                key,
                f"it has shape {list(found)} in the state and {list(wanted)} here; "
                "build the module from the architecture that was saved",
            )

    def check_form(self, key: str, form: Form, shape: tuple[int, ...]) -> None:
        if not form.stands_for(shape):
            found = form.source_shape
            self.check_shape(key, (*found, form.taps) if form.taps else found, shape)
            raise self.refusal(key, "it is the weight of another convolution")

    def check_float(self, key: str, value: Tensor, like: Tensor) -> None:
        if like.is_floating_point() and not value.is_floating_point():
            raise self.refusal(key, f"it is {value.dtype} in the state, and a float here")


def check_keys(missing: list[str], unexpected: list[str]) -> None:
    """Raises for the keys that a strict load refuses, but before anything has changed."""
    kinds = {"Missing": missing, "Unexpected": unexpected}
    lists = [
        f"{kind} key(s) in state_dict: {first_few(keys, 8)}."
        for kind, keys in kinds.items()
        if keys
    ]
    if lists:
        raise GraphQuantError(
            f"{' '.join(lists)} The module is unchanged; build it from the architecture that was "
            "saved."
        )


def is_equal(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a is b or torch.equal(a, b.to(a.dtype))
    return isinstance(a, QuantizedWeight) and isinstance(b, QuantizedWeight) and a.equals(b)
