"""`Config`, the user's settings, and `Scheme`, what they come to for one weight."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, SupportsIndex

from graph_quant import formats
from graph_quant._support.errors import MOST_LEVELS, GraphQuantError, check_depth, depth_of
from graph_quant._support.pickling import Reduced, class_pickled_as, reduced
from graph_quant.formats.base import BLOCK_SIZES, Grouping, WeightFormat
from graph_quant.formats.four_bit import TWO_LEVEL_BLOCK

# The settings that an override may change, with their values.
_LAYER_CHOICES: dict[str, tuple[object, ...]] = {
    "weights": ("int8", "uint8", "int4", "uint4"),
    "activations": ("auto", "group", "token", "tensor"),
    "group_size": BLOCK_SIZES,
    "weight_group_size": (None, *BLOCK_SIZES),
    "rotate": (True, False),
}
_MODEL_CHOICES: dict[str, tuple[object, ...]] = {
    "embeddings": (True, False),
    "fuse": (True, False),
    "attention": ("auto", "float32", "bfloat16", "int8"),
    "skip_padding": (True, False),
    "probe": (True, False),
}
_FOUR_BIT_GROUP = 32
_MOST_COLOURS = 4
LARGEST_ROTATION = 128
# In smaller blocks, or in more of them, an outlier stays too near its size for one scale a token.
SMALLEST_ROTATION = _MOST_SMALL_BLOCKS = 32


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        known = ", ".join(map(repr, choices))
        raise GraphQuantError(f"Config: {name}={value!r} is not one of {known}")


def matches(pattern: str, name: str) -> bool:
    """Whether the glob matches the module's name or that of a module above it."""
    parts = name.split(".")
    return any(fnmatchcase(".".join(parts[: end + 1]), pattern) for end in range(len(parts)))


@dataclass(frozen=True)
class Scheme:
    """The way that one weight is stored, and that the activations which meet it are quantized.

    Beyond a Config's choices, `weights` may be "float16", and `activations` may be "calibrated"
    or, where they are not quantized, "none". In a stored scheme, "auto" means one scale a token.
    It keeps that name because a state of format 1 has groups where it was not told otherwise.
    """

    weights: str = "int8"
    activations: str = "group"
    group_size: int = 128
    weight_group_size: int | None = None
    # The block that inputs are rotated in; 1 if their channels are only scaled, 0 for neither.
    rotation: int = 0

    def fitted(self, width: int, *, is_smoothed: bool = False) -> "Scheme":
        """Returns what a Config's scheme comes to for rows of that width."""
        if self.activations == "none":
            return self
        # The largest power of two that divides the width, up to the asked block.
        block = min(width & -width, self.rotation)
        has_few_blocks = block >= SMALLEST_ROTATION and width <= _MOST_SMALL_BLOCKS * block
        is_rotated = block == LARGEST_ROTATION or has_few_blocks
        activations = self.activations
        if activations == "auto" and not (is_rotated and self.group_size == Scheme.group_size):
            activations = "group"
        is_scaled = is_smoothed or (self.rotation > 0 and self.bits == 4)
        rotation = block if is_rotated else int(is_scaled)
        return dataclasses.replace(self, activations=activations, rotation=rotation)

    def for_layer(self, taps: int, source_shape: Sequence[int] = ()) -> "Scheme":
        """Returns the scheme as a convolution can use it, given the shape of its own weight.

        One with taps has int8 weights, and one scale a position. Patches of pixels are not
        rotated: they are so smooth that their rounding errors are too, which filters pass over.
        """
        if taps and self.activations != "none":
            return Scheme(activations="token", rotation=self.rotation)
        reads_pixels = len(source_shape) > 3 and source_shape[1] <= _MOST_COLOURS
        return dataclasses.replace(self, rotation=0) if reads_pixels else self

    def format(self, width: int) -> WeightFormat:
        """Returns the format that stores a weight of this scheme, with rows of that width."""
        if self.activations == "none":
            return formats.HALF if self.bits == 16 else formats.TABLE
        if self.bits == 8:
            return formats.INT8 if self.weights == "int8" else formats.UINT8
        is_two_level = (
            (self.activation_group, self.weight_group) == (-1, TWO_LEVEL_BLOCK)
            and self.rotation >= SMALLEST_ROTATION
            and formats.TWO_LEVEL.takes(width)
        )
        return formats.TWO_LEVEL if is_two_level else formats.FOUR_BIT

    @property
    def grouping(self) -> Grouping:
        is_symmetric = self.weights in ("int8", "int4")
        return Grouping(self.weight_group or -1, self.block_size, is_symmetric)

    @property
    def bits(self) -> int:
        return {"int4": 4, "uint4": 4, "float16": 16}.get(self.weights, 8)

    @property
    def weight_group(self) -> int | None:
        """The number of weights that share a scale, or None for a whole channel."""
        return self.weight_group_size or (_FOUR_BIT_GROUP if self.bits == 4 else None)

    @property
    def activation_group(self) -> int:
        """The ops' `group_size`."""
        return {"group": self.group_size, "token": -1, "auto": -1}.get(self.activations, 0)

    @property
    def block_size(self) -> int:
        sizes = (BLOCK_SIZES[0], self.activation_group, self.weight_group or 0)
        return min(size for size in sizes if size > 0)

    def describe_as_table(self) -> str:
        if self.bits == 16:
            return self.weights
        unit = f"group {self.weight_group}" if self.weight_group else "row"
        return f"{self.weights} by {unit}{', rotated' if self.rotation > 1 else ''}"

    def __str__(self) -> str:
        if self.activations == "none":
            return self.describe_as_table()
        weights = f"group {self.weight_group}" if self.weight_group else "channel"
        group = f"group {self.group_size}"
        names = {"group": group, "calibrated": "tensor, calibrated", "auto": "token"}
        activations = names.get(self.activations, self.activations)
        change = {0: "", 1: "scaled "}.get(self.rotation, "rotated ")
        return f"{self.weights} by {weights}, {change}activations by {activations}"


# An embedding that no linear shares, and what `dtype=torch.float16` stores.
TABLE = Scheme("int8", "none")
HALF = Scheme("float16", "none")


@class_pickled_as("Config")
@dataclass(frozen=True)
class Config:
    """Settings for `quantize`, `calibrate` and `tune`. docs/api.md describes each."""

    weights: str = "int8"
    activations: str = "auto"
    skip: Sequence[str] = ()
    embeddings: bool = True
    fuse: bool = True
    group_size: int = 128
    weight_group_size: int | None = None
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    rotate: bool = True
    attention: str = "auto"
    skip_padding: bool = False
    probe: bool = True
    int8_share: float = 0.07
    reuse_prompts: int = 0

    def __post_init__(self) -> None:
        check_depth(depth_of(vars(self)), "the config")
        for name, choices in (_LAYER_CHOICES | _MODEL_CHOICES).items():
            _check_choice(name, getattr(self, name), choices)
        if type(self.int8_share) not in (int, float) or not 0 <= self.int8_share <= 1:
            raise GraphQuantError(f"Config: int8_share={self.int8_share!r} is not from 0 to 1")
        if type(self.reuse_prompts) is not int or self.reuse_prompts < 0:
            raise GraphQuantError(
                f"Config: reuse_prompts={self.reuse_prompts!r} is not a number of tokens"
            )
        is_single = isinstance(self.skip, str) or not isinstance(self.skip, Iterable)
        skip = (self.skip,) if is_single else tuple(self.skip)
        if not all(isinstance(pattern, str) for pattern in skip):
            raise GraphQuantError(f"Config: skip takes globs over module names, not {self.skip!r}")
        object.__setattr__(self, "skip", skip)
        object.__setattr__(self, "overrides", _checked_overrides(self.overrides))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        return reduced(self, vars(self))

    @property
    def has_four_bits(self) -> bool:
        kinds = [self.weights, *(changes.get("weights", "") for changes in self.overrides.values())]
        return any(Scheme(kind).bits == 4 for kind in kinds)

    @property
    def asks_for_narrow_attention(self) -> bool:
        return self.attention in ("bfloat16", "int8")

    def skips(self, name: str) -> bool:
        return any(matches(pattern, name) for pattern in self.skip)

    def names(self, name: str) -> bool:
        """Whether an override applies to that module."""
        return any(matches(pattern, name) for pattern in self.overrides)

    def scheme_for(self, name: str, *, is_head: bool = False) -> Scheme:
        """Returns the named layer's scheme, not yet fitted to a weight's width.

        Later overrides win. An output head stays at 8 bits unless an override says otherwise.
        """
        settings = {key: getattr(self, key) for key in _LAYER_CHOICES}
        if is_head and Scheme(self.weights).bits == 4:
            settings.update(weights="int8", weight_group_size=None)
        for pattern, changes in self.overrides.items():
            if matches(pattern, name):
                settings.update(changes)
        rotation = LARGEST_ROTATION if settings.pop("rotate") else 0
        return Scheme(**settings, rotation=rotation)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2)

    @classmethod
    def from_json(cls, text: str) -> "Config":
        try:
            settings = json.loads(text)
            check_depth(depth_of(settings), "the config")
        except RecursionError:
            check_depth(MOST_LEVELS + 1, "the config")
        except ValueError as error:
            raise GraphQuantError(f"the config is not valid JSON: {error}") from None
        known = [setting.name for setting in dataclasses.fields(cls)]
        _check_keys(settings, known, "the config")
        return cls(**settings)


def _check_keys(settings: object, known: Iterable[str], what: str) -> None:
    if not isinstance(settings, Mapping):
        raise GraphQuantError(f"{what} must map settings to values, not be {settings!r}")
    for key in settings:
        if key not in known:
            raise GraphQuantError(f"{what} has no setting {key!r}; it takes {', '.join(known)}")


def _checked_overrides(overrides: object) -> dict[str, dict[str, Any]]:
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
        raise GraphQuantError(f"Config: overrides must map globs to settings, not be {overrides!r}")
    for pattern, changes in overrides.items():
        _check_keys(changes, _LAYER_CHOICES, f"Config: the override {pattern!r}")
        for name, value in changes.items():
            _check_choice(name, value, _LAYER_CHOICES[name])
    return {pattern: dict(changes) for pattern, changes in overrides.items()}


def config_or_default(config: Config | None) -> Config:
    if config is not None and not isinstance(config, Config):
        raise GraphQuantError(f"config must be a graph_quant.Config, not {type(config).__name__}")
    return config or Config()
