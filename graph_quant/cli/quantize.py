"""The `quantize` command: quantizes, saves, reloads, checks, and only then replaces."""

import argparse
import contextlib
import dataclasses
import math
import mimetypes
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import fx, nn

import graph_quant as gq
from graph_quant._support.errors import GraphQuantError, naming_write_errors
from graph_quant._support.tensors import identity
from graph_quant.accuracy.fitting.synthetic import writes_text
from graph_quant.api import Data
from graph_quant.capture import reusing_captures
from graph_quant.capture.call import Arguments
from graph_quant.capture.signature import ignore_keywords
from graph_quant.cli import export
from graph_quant.cli.checking import Check, advice, check, probed_inputs
from graph_quant.cli.hugging_face import Embed
from graph_quant.cli.model_inputs import Inputs
from graph_quant.cli.options import config_from, data_from, limits_from
from graph_quant.cli.result import Result
from graph_quant.cli.sources import Source, factory_file, load_source
from graph_quant.cli.tasks import check_labels
from graph_quant.files.onnx.files import Session, move_in_with_data
from graph_quant.files.storage import folders
from graph_quant.files.storage.files import (
    check_may_replace,
    files_in,
    prepare_to_replace,
    real_path,
    scratch_folder,
)
from graph_quant.files.storage.ownership import check_file_is_replaceable, not_ours
from graph_quant.files.streams import is_replaceable, suffix_of, write_atomically
from graph_quant.quantized_graph.standalone import NoProgram
from graph_quant.record import Summary, attach_summary, byte_count, own_summary

# Beside a config.json, transformers would read these in place of the model's own weights.
_WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")
_HELD_OUT_ONE_IN, _LEAST_TO_HOLD_OUT = 4, 8
_SAMPLES_FOR_BLAME = 8
_STEP_UP_DB = 3
# How a report starts as text, as JSON and as HTML.
_EARLIER_REPORT = re.compile(rb'\Aoutput +SQNR dB|\A{\s*"outputs": \[|<title>graph-quant report<')
_REPORT_START_BYTES = 1000


def _check_writable(path: Path) -> None:
    with naming_write_errors(path):
        target = real_path(path)
        if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
            raise GraphQuantError(f"cannot write {path}: its folder is missing or read-only")
        check_may_replace(target)


class _Destination:
    def __init__(self, name: str) -> None:
        self.path = Path(name)
        self.is_folder = name.endswith(("/", os.sep)) or self.path.is_dir()
        self.form = "folder" if self.is_folder else suffix_of(name)

    def check(self, *, is_portable: bool) -> None:
        """Refuses a destination that cannot be written."""
        if is_portable and self.form in ("folder", ".safetensors"):
            raise GraphQuantError(f"{self.path} would hold no ops, so it has no portable form")
        if is_portable and self.form == ".gq":
            raise GraphQuantError(f"{self.path} would run on our kernels, so it cannot be portable")
        if self.path.is_dir():
            _check_writable(self.path / "config.json")
            return folders.check_folder_is_replaceable(self.path)
        if self.path.exists() and (self.is_folder or not is_replaceable(self.path)):
            raise GraphQuantError(f"cannot write {self.path}: something else has that name")
        _check_writable(self.path)
        check_file_is_replaceable(self.path)
        is_in_a_model = self.path.with_name("config.json").exists() and any(
            self.path.parent.glob("*model*.index.json")
        )
        shadows = any(self.path.with_name(x).exists() for x in _WEIGHT_NAMES if x != self.path.name)
        if self.path.name in _WEIGHT_NAMES and (is_in_a_model or shadows):
            raise GraphQuantError(
                f"{self.path} would hide the weights of the model in that folder; name another"
            )

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """Gives a temporary path. A file keeps its name, which ONNX writes into a large model."""
        if self.is_folder:
            with folders.staging(self.path) as folder:
                yield folder
        else:
            with scratch_folder(real_path(self.path).parent) as scratch:
                yield scratch / self.path.name

    def size_of(self, staged: Path) -> int:
        folder = staged if self.is_folder else staged.parent
        return sum((folder / name).stat().st_size for name in files_in(folder))

    def replace_with(self, staged: Path) -> None:
        with naming_write_errors(self.path):
            if self.is_folder:
                return folders.commit(staged, self.path)
            # It may have appeared while the model was quantized.
            check_file_is_replaceable(self.path)
            if len(files_in(staged.parent)) > 1:
                return move_in_with_data(staged.parent, self.path)
            prepare_to_replace(staged, real_path(self.path))
            staged.replace(real_path(self.path))


def _report_writer(path: Path) -> Callable[[gq.Report], str]:
    writers: dict[str | None, Callable[[gq.Report], str]] = {
        "application/json": gq.Report.to_json,
        "text/plain": str,
    }
    kind = mimetypes.MimeTypes().guess_type(path.name.lower())[0]
    if kind not in (None, "text/html", *writers):
        raise GraphQuantError(f"a report cannot be {path.suffix}; name it .html, .json or .txt")
    return writers.get(kind, gq.Report.to_html)


def _check_report(path: Path) -> None:
    if path.is_dir():
        raise GraphQuantError(f"cannot write {path}: it is a folder; name a file")
    _check_writable(path)
    _report_writer(path)
    if path.is_file():
        with path.open("rb") as stream:
            start = stream.read(_REPORT_START_BYTES)
        if start and not _EARLIER_REPORT.search(start):
            raise not_ours(path)


def _check_paths(options: argparse.Namespace, destination: _Destination) -> None:
    """Refuses bad output paths, before the slow work."""
    inputs = (options.model, factory_file(options.model), options.config, options.data)
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, (destination.path, options.report)):
        if os.path.realpath(path) in taken:
            raise GraphQuantError(
                f"{path} is named twice, and would be overwritten; choose another"
            )
        taken.add(os.path.realpath(path))
    destination.check(is_portable=options.portable)
    if options.report:
        _check_report(options.report)


def _progress(message: str) -> None:
    print(f"{message} ...", file=sys.stderr, flush=True)


def _float_bytes(source: Source, name: str) -> int:
    """Returns the float model's size: its file's if it is frozen, as its weights are constants."""
    model = source.pretrained.whole if source.pretrained else source.model
    tensors = (*model.parameters(), *model.buffers())
    size = byte_count({identity(x): x for x in tensors}.values())
    return size or (Path(name).stat().st_size if Path(name).is_file() else 0)


def _split(inputs: Inputs) -> tuple[list[Arguments], Inputs]:
    """Splits the inputs into what to fit on and what to check on."""
    if len(inputs.calls) < _LEAST_TO_HOLD_OUT:
        return inputs.calls, inputs
    step = _HELD_OUT_ONE_IN
    held_out = dataclasses.replace(
        inputs, calls=inputs.calls[::step], samples=inputs.samples[::step]
    )
    return [call for index, call in enumerate(inputs.calls) if index % step], held_out


def _quantized(source: Source, config: gq.Config, data: Data) -> nn.Module:
    example = source.inputs.calls[0]
    if source.keeps_class:
        q = gq.quantize_dynamic(source.model, config, data=data)
    else:
        try:
            # The command's own check follows, on the saved file and on all the samples.
            q = gq.quantize(source.model, example, config=config, data=data, floor_db=None)
        except GraphQuantError as error:
            if source.pretrained and "quantize_dynamic" in str(error):
                raise GraphQuantError(f"{error} To use that here, write -o FOLDER/.") from error
            raise
    if isinstance(q, fx.GraphModule):
        ignore_keywords(q, source.inputs.ignored)
    record = own_summary(q)
    if not record.quantized:
        raise GraphQuantError(f"no layer was quantized, so nothing was written. {record}")
    record.source = source.name or record.source
    if not record.inputs:
        record.inputs = probed_inputs(source.model, example)
    attach_summary(q, record)
    return q


def _saved_and_reloaded(
    q: nn.Module, source: Source, path: Path, form: str, *, portable: bool
) -> tuple[Summary, nn.Module, Embed | None]:
    """Returns the summary of what was saved, the reloaded model, and any way to embed texts."""
    if source.pretrained and form == "folder":
        record = source.pretrained.save(q, path)
        return record, *source.pretrained.reload(path)
    gq.save(q, path, portable=portable)
    skeleton = source.model if form == ".safetensors" else None
    saved = Session(path) if form == ".onnx" else gq.load(path, model=skeleton, trust_code=True)
    return gq.summary(q), saved, None


def _notes_on_the_check(source: Source, found: Check) -> list[str]:
    notes = []
    if not found.has_other_shape:
        notes.append("the result was checked only at the example's shape, and may take no other")
    if source.inputs.is_noise:
        notes.append("noise says little about the error on real inputs; give --data")
    return notes


def _notes_on_using_it(source: Source, destination: _Destination) -> list[str]:
    pretrained = source.pretrained
    if pretrained and destination.is_folder:
        return [
            f"after `import graph_quant.hf`, {pretrained.loader}({str(destination.path)!r}) loads "
            "it; the speed above is after graph_quant.compile"
        ]
    if pretrained and pretrained.model.can_generate() and not source.keeps_class:
        return ["this file runs one step, with no cache; to generate, write -o FOLDER/"]
    return []


def _add_program(staged: Path, destination: _Destination, options: argparse.Namespace) -> str:
    """Adds a program to the folder if it can have one, and returns a note that says which."""
    _progress("writing and checking its program")
    try:
        kind = export.add_program(
            staged,
            options.context,
            trust_code=options.trust_code,
            draft_seconds=options.draft_seconds,
        )
    except NoProgram as reason:
        return f"the folder has no program for the runtime, since {reason}"
    return export.note_on_loading(destination.path, kind)


def _judge(
    result: Result, source: Source, q: nn.Module, config: gq.Config, options: argparse.Namespace
) -> None:
    calls = result.check.calls
    has_classes = not source.pretrained or source.pretrained.has_classes
    fault = result.limits.first_fault(result.check.judged, are_logits_classes=has_classes)
    if not options.report and not fault:
        return
    _progress("measuring the layers")
    report = gq.compare(source.model, q, calls if options.report else calls[-_SAMPLES_FOR_BLAME:])
    result.layers = report.layers
    if options.report:
        text = _report_writer(options.report)(report)
        write_atomically(options.report, lambda stream: stream.write(text.encode()))
    if fault:
        # For --min-sqnr: the floor, or else a step up from where the result is.
        reached = min(row.sqnr_db for row in result.check.judged)
        target = math.ceil(max(result.limits.floor_db, reached + _STEP_UP_DB))
        steps = advice(result.layers, config, target, is_fitted=bool(options.fit))
        result.error = f"{fault}, so {options.output} was not written. {steps}"
        if result.is_noise:
            result.error += " That is on noise; with real inputs in --data it may pass."


def _quantize(options: argparse.Namespace) -> Result:
    destination = _Destination(options.output)
    _check_paths(options, destination)
    config = config_from(options)
    data = data_from(options)
    source = load_source(
        options.model, data, destination.form, options.revision, trust_code=options.trust_code
    )
    if options.label_column and source.pretrained:
        check_labels(source.pretrained, source.inputs)
    if options.min_sqnr is not None:
        calls = [*source.inputs.calls, *source.inputs.padded]
        config = gq.tune(source.model, calls, min_sqnr_db=options.min_sqnr, config=config)
    fitted_on: Data = None
    inputs = source.inputs
    if options.fit:
        fitted_on, inputs = _split(inputs)
    elif options.fit is None and config.has_four_bits and writes_text(source.model):
        _progress("letting the model write text to fit on (--no-fit skips that)")
        fitted_on = "self"
    _progress("quantizing")
    q = _quantized(source, config, fitted_on)
    with destination.staged() as path:
        _progress(f"saving {destination.path}")
        record, saved, embed = _saved_and_reloaded(
            q, source, path, destination.form, portable=options.portable
        )
        _progress("checking what was saved")
        found = check(source, q, saved, inputs, embed)
        # A reloaded model may map its files, which are about to be moved.
        del saved, embed
        result = Result(
            output=options.output,
            record=record,
            check=found,
            limits=limits_from(options, config),
            is_noise=inputs.is_noise,
            float_bytes=_float_bytes(source, options.model),
            saved_bytes=destination.size_of(path),
            notes=[*(data.notes if data else ()), *_notes_on_the_check(source, found)],
        )
        _judge(result, source, q, config, options)
        if result.error is None:
            if destination.is_folder and not options.no_program:
                result.notes.append(_add_program(path, destination, options))
                result.saved_bytes = destination.size_of(path)
            destination.replace_with(path)
            result.notes += _notes_on_using_it(source, destination)
    return result


def run(options: argparse.Namespace) -> str | None:
    """Runs the command, and returns the error if the result is past a limit."""
    # A factory or a library may print.
    output = contextlib.redirect_stdout(sys.stderr) if options.json else contextlib.nullcontext()
    with output, reusing_captures():
        result = _quantize(options)
    print(result.to_json() if options.json else result)
    return result.error
