"""Writes .gq files, and opens them as modules. docs/format.md describes the files."""

import json
import shutil
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import safetensors.torch
import torch
from torch import Tensor, fx, nn

import graph_quant_runtime
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import axis_order, inverse
from graph_quant.capture.call import Call, flatten_output
from graph_quant.capture.signature import example_inputs
from graph_quant.files.lowering import agrees_roughly, example_call, lowerable, reference_run
from graph_quant.files.storage.files import real_path, scratch_folder
from graph_quant.files.streams import File, is_replaceable, name_of, write_atomically
from graph_quant.graph.guards import without_gradient
from graph_quant.program.program import Program, Slot, Step, slots_in
from graph_quant.program.text import to_text
from graph_quant.quantized_graph.standalone import NoProgram, Standalone, dtype_name, standalone
from graph_quant.record import PROGRAM_KEY, RECORD_KEY, Summary, attach_summary, summary
from graph_quant_runtime.graph import Graph, assembled
from graph_quant_runtime.program import FOLDER_PROGRAM, INTERFACE_KEY, Flags, SavedProgram

PROGRAM_VERSION = 1
_CHECKSUM_KEY = "graph_quant_crc32"
_DRAFTS = "drafts"


class _Stored(NamedTuple):
    """A tensor in a file, where an empty name is the program's own file."""

    file: str
    name: str
    tensor: Tensor


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(_bytes_of(tensor).numpy().data) if tensor.numel() else 0


def _entry(stored: _Stored, like: Tensor, checksum: int) -> dict[str, object]:
    layout = {"dtype": dtype_name(like.dtype), "shape": [*like.shape]}
    return {"file": stored.file, "name": stored.name, **layout, "crc32": checksum}


class _Weights:
    """Finds each weight by its bytes, so that a file stores only those that no other has."""

    def __init__(self, files: Mapping[str, Mapping[str, Tensor]]) -> None:
        self.own: dict[str, Tensor] = {}
        self.entries: list[dict[str, object]] = []
        self._by_checksum: dict[int, list[_Stored]] = {}
        self._unread: dict[tuple[str, str], dict[str, object]] = {}
        for file, tensors in files.items():
            for name, tensor in tensors.items():
                stored, checksum = _Stored(file, name, tensor), _checksum(tensor)
                self._by_checksum.setdefault(checksum, []).append(stored)
                self._unread[file, name] = _entry(stored, _bytes_of(tensor), checksum)

    def add(self, name: str, weight: Tensor) -> None:
        checksum = _checksum(weight)
        alike = self._by_checksum.setdefault(checksum, [])
        same = (x for x in alike if x.tensor.dtype == weight.dtype)
        stored = next((x for x in same if _bytes_of(x.tensor).equal(_bytes_of(weight))), None)
        if stored is None:
            alike.append(stored := _Stored("", f"{len(self.own)}.{name}", weight))
            # safetensors refuses tensors that share memory.
            is_whole = weight.nbytes == weight.untyped_storage().nbytes()
            self.own[stored.name] = weight if is_whole else weight.clone()
        self._unread.pop((stored.file, stored.name), None)
        self.entries.append(_entry(stored, weight, checksum))

    def add_unread(self) -> int:
        """Lists the other files' remaining tensors too, and returns how many those are.

        A weight may have been computed from one of them, so its checksum must hold as well.
        """
        self.entries += self._unread.values()
        return len(self._unread)


def _stored_program(saved: Standalone, weights: _Weights) -> Program:
    """Adds the weights, and returns a program that takes each as the file has it: contiguous."""
    program = saved.program
    used = [*program.inputs, *program.weights, *slots_in([x.results for x in program.steps])]
    first_index = max(slot.index for slot in used) + 1
    slots: dict[Slot, str] = {}
    steps = []
    for (slot, name), weight in zip(program.weights.items(), saved.weights, strict=True):
        # A product's last bits, and a convolution's layout, depend on the weight's strides.
        order = axis_order(weight)
        if not weight.is_contiguous():
            dense_slot = Slot(first_index + len(slots))
            steps.append(Step("permute", (dense_slot, inverse(order)), results=(slot,)))
            slot, weight = dense_slot, weight.permute(order)
        slots[slot] = name
        weights.add(name, weight.detach().contiguous())
    for _ in range(weights.add_unread()):
        slots[Slot(first_index + len(slots))] = "unread"
    return replace(program, weights=slots, steps=(*steps, *program.steps))


def write_program(
    path: Path,
    saved: Standalone,
    record: Summary,
    beside: Mapping[str, Mapping[str, Tensor]] | None = None,
) -> None:
    """Writes a .gq file. `beside` has the tensors of files in its folder, by their names."""
    weights = _Weights(beside or {})
    description = {
        "version": PROGRAM_VERSION,
        "steps": to_text(_stored_program(saved, weights)),
        "weights": weights.entries,
        "int8_cache": (record.config or {}).get("attention") == "int8",
    }
    if (drafts := saved.drafts) is not None:
        weights.own[_DRAFTS] = drafts
        description[_DRAFTS] = _entry(_Stored("", _DRAFTS, drafts), drafts, _checksum(drafts))
    metadata = {
        RECORD_KEY: record.to_json(),
        PROGRAM_KEY: json.dumps(description),
        INTERFACE_KEY: json.dumps(saved.interface),
    }
    metadata[_CHECKSUM_KEY] = str(zlib.crc32("".join(metadata.values()).encode()))
    path.write_bytes(safetensors.torch.save(weights.own, metadata))


def drafts_in(folder: Path) -> Tensor | None:
    """Returns the table of drafts in a folder's program, if any. No table can change a token."""
    try:
        with safetensors.safe_open(folder / FOLDER_PROGRAM, "pt") as file:
            drafts: Tensor = file.get_tensor(_DRAFTS).clone()
    except (OSError, safetensors.SafetensorError):
        return None
    return drafts if drafts.dtype == torch.int64 else None


def record_of(program: SavedProgram) -> Summary:
    return Summary.from_json(program.metadata(RECORD_KEY))


def describe_folder_program(folder: Path) -> str:
    """Returns the kind of a folder's program, or says why it has none that runs."""
    if not (folder / FOLDER_PROGRAM).exists():
        return "none"
    try:
        return graph_quant_runtime.load(folder).kind
    except GraphQuantError as error:
        return f"refused: {error}"


def _to_array(value: object, known: Mapping[str, Any]) -> object:
    if not (isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided):
        raise GraphQuantError(f"{known['name']} must be a dense tensor on the CPU device")
    expected = known.get("torch_dtype", known["dtype"])
    if expected not in (None, dtype_name(value.dtype)):
        raise GraphQuantError(f"{known['name']} must have dtype {expected}, not {value.dtype}")
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


class LoadedProgram(nn.Module):
    """A graph's .gq file as a module. It takes and gives tensors, and runs on torch's threads."""

    graph_quant_is_program = True

    def __init__(self, path: Path) -> None:
        super().__init__()
        program = SavedProgram(path, flags=Flags.TORCH_THREADS)
        interface = program.interface()
        if interface["kind"] != "graph":
            raise GraphQuantError(
                f"{path} is the program of a folder; give that to graph_quant_runtime.load"
            )
        self._graph = Graph(program, interface)
        attach_summary(self, record_of(program))
        self.eval()

    def forward(self, /, *args: object, **kwargs: object) -> Any:
        if torch.jit.is_tracing():
            raise GraphQuantError("a .gq file cannot be traced; save the graph as .pt")
        inputs = self._graph.flatten(args, kwargs)
        arrays = self._graph.run([*map(_to_array, inputs, self._graph.inputs)])
        outputs = []
        for array, known in zip(arrays, self._graph.outputs, strict=True):
            tensor = torch.from_numpy(array)
            outputs.append(tensor.bfloat16() if "torch_dtype" in known else tensor)
        return assembled(self._graph.result, [without_gradient(x, inputs) for x in outputs])

    def __deepcopy__(self, memo: dict[int, object]) -> "LoadedProgram":
        """Returns the module itself, since nothing can change it."""
        return self

    def __reduce__(self) -> NoReturn:
        raise GraphQuantError("a loaded .gq file cannot be pickled; pass its path, and load that")


def _check(module: fx.GraphModule, path: Path) -> None:
    """Checks a file against its graph, if that has an example."""
    loaded = LoadedProgram(path)
    example = summary(module).example
    if example is None or (reference := reference_run(module, example_call(module))) is None:
        return
    call = Call(loaded, *example_inputs(example))
    tensors, expected = reference
    try:
        found, _ = flatten_output(call.run(loaded, tensors))
    except GraphQuantError as error:
        raise NoProgram(f"its program fails ({first_line(error)})") from error
    wanted, given = ([x for x in own if isinstance(x, Tensor)] for own in (expected.leaves, found))
    if len(wanted) != len(given) or not all(map(agrees_roughly, wanted, given)):
        raise NoProgram("its program gives other outputs")


def save(module: nn.Module, file: File) -> None:
    module = lowerable(module, portable=False)
    if not isinstance(module, fx.GraphModule):
        raise GraphQuantError(
            "a .gq file needs a graph, such as quantize returns from the float model and an "
            "example; for a Hugging Face model, use save_pretrained and graph-quant export"
        )
    parent = (
        real_path(Path(name_of(file))).parent
        if is_replaceable(file)
        else Path(tempfile.gettempdir())
    )
    with scratch_folder(parent) as scratch:
        staged = scratch / "model.gq"
        try:
            write_program(staged, standalone(module), summary(module))
            _check(module, staged)
        except NoProgram as error:
            raise GraphQuantError(
                f"this graph cannot be a .gq file, since {error}; save it as .pt or .pt2"
            ) from error
        with staged.open("rb") as source:
            write_atomically(file, lambda stream: shutil.copyfileobj(source, stream))
