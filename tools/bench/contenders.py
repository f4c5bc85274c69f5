"""Each contender writes a model to a file, and loads that file as a function.

A loaded function takes a dict of NumPy inputs and returns a function that runs on them, so
that converting the inputs is not timed.
"""

import contextlib
import copy
import functools
import io
import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import graph_quant as gq
from tools.common import torch_ao

Loaded = Callable[[dict[str, Any]], Callable[[], Any]]
OURS, FLOAT, CALIBRATED = "graph-quant", "fp32", "calibrated"


@dataclass
class Source:
    """`model` takes the tensors of `example` in order, and returns one tensor."""

    model: torch.nn.Module
    example: dict[str, torch.Tensor]
    calibration: list[dict[str, Any]]
    folder: Path
    hub_name: str | None = None

    @functools.cached_property
    def onnx_file(self) -> Path:
        path = self.folder / "float.onnx"
        axes = {0: "batch", 1: "length"} if self.hub_name else {0: "batch"}
        # The older exporter gives the patterns that ONNX Runtime's optimizer knows.
        torch.onnx.export(
            self.model,
            tuple(self.example.values()),
            str(path),
            input_names=list(self.example),
            output_names=["output"],
            dynamic_axes=dict.fromkeys([*self.example, "output"], axes),
            opset_version=17,
            dynamo=False,
        )
        return path

    @functools.cached_property
    def optimized_onnx_file(self) -> Path:
        from onnxruntime.transformers.optimizer import optimize_model

        path = self.folder / "optimized.onnx"
        optimize_model(str(self.onnx_file), "bert", 0, 0).save_model_to_file(str(path))
        return path


@dataclass
class Contender:
    family: str
    variant: str
    write: Callable[[Source, Path], object]
    read: Callable[[Path, int], Loaded]
    needs_transformer: bool = False

    @property
    def name(self) -> str:
        return f"{self.family}, {self.variant}" if self.variant else self.family

    def build(self, source: Source, folder: Path) -> None:
        folder.mkdir()
        logging.disable(logging.WARNING)
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            self.write(source, folder)


def _bind_torch(module: Any, threads: int) -> Loaded:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return lambda inputs: functools.partial(module, *map(torch.from_numpy, inputs.values()))


def _write_ours(source: Source, folder: Path) -> None:
    gq.save(gq.quantize(source.model, tuple(source.example.values())), folder / "model.pt")


def _read_ours(folder: Path, threads: int) -> Loaded:
    return _bind_torch(gq.load(folder / "model.pt"), threads)


def _torchao(model: Any) -> Any:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model = copy.deepcopy(model)
    quantize_(model, Int8DynamicActivationInt8WeightConfig())
    for module in model.modules():
        # torchao's printing helper does not pickle.
        vars(module).pop("extra_repr", None)
    return model


def _pickler(convert: Callable[[Any], Any]) -> Callable[[Source, Path], None]:
    return lambda source, folder: torch.save(convert(source.model), folder / "model.pkl")


def _read_pickle(folder: Path, threads: int) -> Loaded:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _bind_torch(torch.load(folder / "model.pkl", weights_only=False), threads)


def _write_onnx(optimize: bool, reduce_range: bool, source: Source, folder: Path) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(
        source.optimized_onnx_file if optimize else source.onnx_file,
        folder / "model.onnx",
        per_channel=True,
        reduce_range=reduce_range,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def read_onnx(folder: Path, threads: int) -> Loaded:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    return lambda inputs: lambda: session.run(None, inputs)[0]


def _write_openvino(static: bool, source: Source, folder: Path) -> None:
    import nncf
    import openvino

    model = openvino.convert_model(source.model, example_input=tuple(source.example.values()))
    if static:
        data = nncf.Dataset([list(batch.values()) for batch in source.calibration])
        model = nncf.quantize(
            model, data, model_type=nncf.ModelType.TRANSFORMER if source.hub_name else None
        )
    else:
        model = nncf.compress_weights(model)
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)


def _read_openvino(settings: dict[str, Any], folder: Path, threads: int) -> Loaded:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", **settings}
    request = (
        openvino.Core().compile_model(folder / "model.xml", "CPU", settings).create_infer_request()
    )
    infer = functools.partial(request.infer, share_inputs=True, share_outputs=True)
    return lambda inputs: lambda: infer(list(inputs.values()))[0]


def _write_ctranslate2(source: Source, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(source.hub_name).convert(str(folder), quantization="int8", force=True)


def _read_ctranslate2(folder: Path, threads: int) -> Loaded:
    import ctranslate2

    encoder = ctranslate2.Encoder(str(folder), compute_type="int8", intra_threads=threads)

    def bind(inputs: dict[str, Any]) -> Callable[[], Any]:
        rows = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
        ids = [row[mask > 0].tolist() for row, mask in rows]
        return lambda: encoder.forward_batch(ids).last_hidden_state

    return bind


_DYNAMIC = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}
_part = functools.partial
CONTENDERS = [
    Contender(OURS, "", _write_ours, _read_ours),
    Contender(FLOAT, "", _pickler(lambda model: model), _read_pickle),
    Contender("torch.ao", "", _pickler(torch_ao), _read_pickle),
    Contender("torchao", "", _pickler(_torchao), _read_pickle),
    *(
        Contender(
            "ONNX Runtime",
            f"{'optimizer' if optimize else 'plain'}{', reduce_range' if reduce else ''}",
            _part(_write_onnx, optimize, reduce),
            read_onnx,
            needs_transformer=optimize,
        )
        for optimize in (False, True)
        for reduce in (False, True)
    ),
    Contender("OpenVINO", "int8 weights", _part(_write_openvino, False), _part(_read_openvino, {})),
    Contender(
        "OpenVINO", "dynamic", _part(_write_openvino, False), _part(_read_openvino, _DYNAMIC)
    ),
    Contender(
        "OpenVINO", CALIBRATED, _part(_write_openvino, True), _part(_read_openvino, {}), True
    ),
    Contender("CTranslate2", "", _write_ctranslate2, _read_ctranslate2, True),
    # Its second thread costs short inputs more than it gives, whatever OpenMP's settings.
    Contender(
        "CTranslate2",
        "one thread",
        _write_ctranslate2,
        lambda folder, _: _read_ctranslate2(folder, 1),
        True,
    ),
]
