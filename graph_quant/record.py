"""The record of what was quantized, which travels with the module and into its files."""

import dataclasses
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.version import FORMAT_VERSION, __version__, check_format_version
from graph_quant.config import Config, matches

# The module's attribute that holds the record. A string survives copies, pickles and scripting.
METADATA = "graph_quant_metadata"
# The record's key in the metadata of a safetensors or ONNX file.
RECORD_KEY = "graph_quant"
# A further key, in a safetensors file that holds a whole model, and not a folder's weights.
TENSOR_INDEX_KEY = "graph_quant_tensors"
# A further key, in a .gq file.
PROGRAM_KEY = "graph_quant_program"
# The record's name among the extra files of a TorchScript or .pt2 archive.
ARCHIVE_RECORD = "graph_quant.json"
SKIPPED = "skipped by the settings"
NOT_BY_DEFAULT = "as in torch.ao, the default leaves it out; pass gq.Config() to quantize it"
NOT_A_PARAMETER = "its matrix is a buffer or a constant; an override that names it quantizes it"
NOT_REWRITTEN = "no pass has rewritten it"
LOADED_IN_FLOAT = "it was loaded in float"


@dataclass
class Layer:
    """One layer in the summary. It has a `scheme` if it was quantized and a `reason` if not."""

    name: str
    kind: str
    parameters: int
    bytes: int
    scheme: str | None = None
    reason: str | None = None
    # The name of the weight's buffer, in a graph.
    stored_in: str | None = None
    # The dtype of the float weight.
    dtype: str = "torch.float32"

    @property
    def outcome(self) -> str:
        return self.scheme or f"float: {self.reason}"


class InputRecord(TypedDict):
    name: str
    dtype: str
    # A dynamic size is None.
    shape: list[int | None]


class CaptureRecord(TypedDict):
    """The facts that a capture found by running the model, so that it can be made again."""

    # The rules of graph/size_rules.py, as pairs.
    rules: list[tuple[Any, Any]]
    # For each output, how its axes lie in memory.
    orders: list[list[int] | None]
    has_state: bool


@dataclass
class Summary:
    """The layers that were quantized or left in float, and what loading the model needs."""

    layers: list[Layer] = field(default_factory=list)
    config: dict[str, Any] | None = None
    portable: bool = False
    # How a captured graph was called, for building inputs without the example.
    example: dict[str, Any] | None = None
    # The tensors that a graph takes.
    inputs: list[InputRecord] = field(default_factory=list)
    # Keywords that a graph also takes and, like its source, does not read.
    ignored: list[str] = field(default_factory=list)
    # A classifier's labels, by index.
    labels: list[str] = field(default_factory=list)
    # The model's name, which holds no path.
    source: str | None = None
    capture: CaptureRecord | None = None
    # Each group of names that the source model gives to one weight.
    ties: list[list[str]] = field(default_factory=list)
    # The source model's tensors that a graph never reads, and so does not hold.
    unused: list[str] = field(default_factory=list)
    # The tensors of a .safetensors file that the model held in plain attributes.
    attributes: list[str] = field(default_factory=list)
    # Where `data` or the probe fell short, by layer.
    notes: list[str] = field(default_factory=list)
    # What the calls of a compiled model have run eagerly so far, and why.
    eager: list[str] = field(default_factory=list)
    format_version: int = FORMAT_VERSION
    library_version: str = __version__

    @property
    def quantized(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.scheme]

    @property
    def left_in_float(self) -> list[Layer]:
        return [layer for layer in self.layers if not layer.scheme]

    @property
    def dtype(self) -> torch.dtype:
        known = {str(dtype): dtype for dtype in (torch.half, torch.bfloat16, torch.double)}
        return known.get(next((layer.dtype for layer in self.quantized), ""), torch.float32)

    def to_json(self) -> str:
        return json.dumps({**vars(self), "layers": [vars(layer) for layer in self.layers]})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Summary":
        try:
            record = json.loads(text)
            check_format_version(record["format_version"], record.get("library_version"))
            layers = [Layer(**_known_fields(Layer, layer)) for layer in record["layers"]]
            return cls(**{**_known_fields(cls, record), "layers": layers})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise GraphQuantError(f"the graph-quant metadata is damaged ({error!r})") from None

    def __str__(self) -> str:
        schemes = Counter((layer.kind, layer.scheme) for layer in self.quantized)
        lines = [f"layers quantized: {len(self.quantized)}"]
        lines += [f"  {count} x {kind}: {scheme}" for (kind, scheme), count in schemes.items()]
        lines += [f"layers left in float: {len(self.left_in_float)}"]
        lines += [f"  {layer.name}: {layer.reason}" for layer in self.left_in_float]
        if self.notes:
            lines += ["where the data or the probe fell short:"]
            lines += [f"  {note}" for note in self.notes]
        if self.eager:
            lines += ["compiled, but run eagerly:"]
            lines += [f"  {note}" for note in self.eager]
        return "\n".join(lines)


def _known_fields(kind: type, record: dict[str, Any]) -> dict[str, Any]:
    names = {known.name for known in dataclasses.fields(kind)}
    return {name: value for name, value in record.items() if name in names}


def byte_count(tensors: Iterable[Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def has_own_summary(module: nn.Module) -> bool:
    """Whether the module itself has a record. A wrapper that forwards attributes does not."""
    is_script = isinstance(module, torch.jit.ScriptModule)
    return hasattr(module, METADATA) if is_script else METADATA in vars(module)


def has_summary(module: nn.Module) -> bool:
    return any(map(has_own_summary, module.modules()))


def own_summary(module: nn.Module) -> Summary:
    return Summary.from_json(getattr(module, METADATA)) if has_own_summary(module) else Summary()


def attach_summary(module: nn.Module, record: Summary) -> None:
    setattr(module, METADATA, record.to_json())


def add_layers(module: nn.Module, layers: Sequence[Layer]) -> None:
    """Adds layers to the module's record. One that is called many times is listed once."""
    record = own_summary(module)
    names = {layer.name for layer in layers}
    kept = [x for x in record.layers if x.reason != NOT_REWRITTEN or x.name not in names]
    merged = {(one.name, one.kind, one.stored_in): one for one in (*kept, *layers)}
    record.layers = list(merged.values())
    attach_summary(module, record)


def summary(module: nn.Module) -> Summary:
    """Returns the records of the module and its parts as one, as they were quantized or loaded."""
    whole = own_summary(module)
    whole.eager = []
    for prefix, part in module.named_modules():
        notes = getattr(vars(part).get("forward"), "graph_quant_notes", ())
        whole.eager += [f"{prefix or type(part).__name__}: {note}" for note in notes]
        if part is not module and has_own_summary(part):
            inner = own_summary(part)
            whole.portable |= inner.portable
            whole.notes += [f"{prefix}.{note}" for note in inner.notes]
            whole.ties += [[f"{prefix}.{name}" for name in names] for names in inner.ties]
            for layer in inner.layers:
                # A captured graph's branches already use the source model's names.
                if whole.example is None:
                    layer.name = f"{prefix}.{layer.name}".rstrip(".")
                whole.layers.append(layer)
    return whole


def joined_summaries(records: dict[str, Summary]) -> Summary:
    """Returns the first record with the layers of all, each under its key if there are several."""
    first = next(iter(records.values()))
    if len(records) == 1:
        return first
    layers = [
        dataclasses.replace(layer, name=f"{prefix}.{layer.name}")
        for prefix, record in records.items()
        for layer in record.layers
    ]
    return dataclasses.replace(first, layers=layers)


def log_surprises(record: Summary, config: Config) -> None:
    """Logs what the caller would not expect from `config`."""
    log = logging.getLogger("graph_quant")
    for pattern in (*config.skip, *config.overrides):
        if not any(matches(pattern, layer.name) for layer in record.layers):
            log.warning("The glob %r matches no layer.", pattern)
    unasked = [
        layer for layer in record.left_in_float if layer.reason not in (SKIPPED, NOT_BY_DEFAULT)
    ]
    if unasked:
        log.warning(
            "%d layer(s) stay in float, such as %s: %s. graph_quant.summary(q) lists them.",
            len(unasked),
            unasked[0].name or "the model's own weight",
            unasked[0].reason,
        )
    if not record.quantized:
        why = "every layer stays in float" if record.layers else "it found no layer to quantize"
        log.warning("graph-quant quantized nothing in this model: %s.", why)


def describe_source(record: Summary, model: nn.Module) -> None:
    """Records the model's name and labels, from a transformers config if any part has one."""
    configs = (vars(part).get("config") for part in model.modules())
    config = next((x for x in configs if hasattr(x, "name_or_path")), None)
    name = str(getattr(config, "name_or_path", ""))
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not os.path.exists(name)
    if name and not is_hub_name:
        name = os.path.basename(os.path.abspath(name))
    record.source = record.source or name or type(model).__name__
    labels = [str(x) for _, x in sorted((getattr(config, "id2label", None) or {}).items())]
    # transformers gives every model these two labels.
    is_default = labels == ["LABEL_0", "LABEL_1"] and "Classification" not in type(model).__name__
    record.labels = record.labels or ([] if is_default else labels)
