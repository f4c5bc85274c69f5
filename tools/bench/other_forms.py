"""Convolutional models, TorchScript input and ONNX output, each beside what it would replace."""

import functools
import math
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

import graph_quant as gq
from graph_quant._support.timing import median_seconds
from tools.bench.contenders import CALIBRATED, CONTENDERS, OURS, Source, read_onnx
from tools.bench.encoder import LastHiddenState
from tools.common import (
    BERT,
    DOCS,
    MINILM,
    MOBILENET,
    MODERNBERT,
    image_classifier,
    markdown_table,
    photographs,
    pretrained,
    speech,
    sqnr_db,
    sst2,
)

_THREADS = 2
_BY_NAME = {contender.name: contender for contender in CONTENDERS}
_FLOAT_ONNX, _OPENVINO = "ONNX Runtime, float", f"OpenVINO, {CALIBRATED}"


class _Output(nn.Module):
    def __init__(self, model: Any, name: str) -> None:
        super().__init__()
        self.model, self.name = model, name

    def forward(self, x: Tensor) -> Any:
        return getattr(self.model(x), self.name)


def _convolutional() -> dict[str, Callable[[], tuple[nn.Module, Tensor]]]:
    def normalized(size: int) -> Tensor:
        mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return (photographs(size) - mean) / spread

    def classifier(name: str) -> Any:
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        return _Output(model, "logits"), normalized(224)

    def detr() -> Any:
        model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
        return _Output(model, "logits"), normalized(480)

    def whisper() -> Any:
        encoder = transformers.AutoModel.from_pretrained("openai/whisper-base").encoder
        extract = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-base")
        features = extract(speech(), sampling_rate=16000, return_tensors="pt").input_features
        return nn.Sequential(encoder.conv1, nn.GELU(), encoder.conv2, nn.GELU()), features

    def wav2vec2() -> Any:
        model = transformers.AutoModel.from_pretrained("facebook/wav2vec2-base-960h")
        samples = torch.from_numpy(speech()[: 4 * 80000]).view(4, -1)
        return model.feature_extractor, samples / samples.std()

    return {
        "ResNet-50": functools.partial(classifier, "microsoft/resnet-50"),
        "ResNet-18": lambda: (image_classifier("timm/resnet18.a1_in1k"), normalized(224)),
        "MobileNetV3-small": lambda: (image_classifier(MOBILENET), normalized(224)),
        "DETR, 480 x 480": detr,
        "Whisper-base's front end, 30 s": whisper,
        "wav2vec2's front end, 5 s": wav2vec2,
    }


def _measured(
    runs: dict[str, Any], inputs: list[Any], timed: Any, rounds: int, real: Any = ...
) -> dict[str, Any]:
    """The first of `runs` is the float model. Each binds NumPy inputs, as a contender does."""
    with torch.no_grad():
        outputs = {
            name: np.concatenate([np.array(run(x)()) for x in inputs])[real]
            for name, run in runs.items()
        }
        bound = {name: run(timed) for name, run in runs.items()}
        seconds = median_seconds(bound, rounds=rounds, seconds_each=0.3, pause=0.25)
    expected = next(iter(outputs.values()))
    return {
        name: {"ms": seconds[name] * 1e3, "db": sqnr_db(expected, outputs[name])} for name in runs
    }


def _in_torch(module: Any) -> Any:
    return lambda inputs: functools.partial(module, *map(torch.from_numpy, inputs.values()))


def _float_onnx(source: Source, folder: Path) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (folder / "model.onnx").symlink_to(source.onnx_file)
    return read_onnx(folder, _THREADS)


def _share(path: Path, model: nn.Module) -> float:
    return path.stat().st_size / sum(x.nbytes for x in model.parameters())


def _convolutions(model: nn.Module, samples: Tensor, folder: Path, rounds: int) -> dict[str, Any]:
    inputs = [{"x": x[None].contiguous().numpy()} for x in samples]
    source = Source(model.eval(), {"x": samples[:1].contiguous()}, inputs, folder)
    runs = {"fp32": _in_torch(model)}
    for name in (OURS, _OPENVINO):
        _BY_NAME[name].build(source, folder / name)
        runs[name] = _BY_NAME[name].read(folder / name, _THREADS)
    # What the wider convolutions gain.
    wide = [
        name
        for name, x in model.named_modules()
        if getattr(x, "kernel_size", None) and hasattr(x, "weight") and max(x.kernel_size) > 1
    ]
    runs["only 1x1 in int8"] = _in_torch(
        gq.quantize(model, samples[:1].contiguous(), config=gq.Config(skip=wide))
    )
    runs[_FLOAT_ONNX] = _float_onnx(source, folder)
    results = _measured(runs, inputs, inputs[0], rounds)
    results[OURS]["share"] = _share(folder / OURS / "model.pt", model)
    return results


def _encoder(name: str, data: Path | None, folder: Path, rounds: int) -> dict[str, Any]:
    if data is None:
        raise SystemExit("this section needs --data")
    model, tokenizer = pretrained(name)
    model, encoded = (
        LastHiddenState(model).eval(),
        tokenizer(sst2(data)[:24], padding=True, return_tensors="pt"),
    )
    example = {key: encoded[key][-2:] for key in ("input_ids", "attention_mask")}
    q = gq.quantize(model, (), example)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(model, tuple(example.values())).save(folder / "traced.pt")
    (folder / "ours").mkdir()
    gq.save(q, folder / "ours" / "model.onnx")
    runs = {
        "fp32": _in_torch(model),
        OURS: _in_torch(gq.to_torchscript(q)),
        "from a traced file": _in_torch(
            gq.to_torchscript(gq.quantize(folder / "traced.pt", (), example))
        ),
        "our ONNX file": read_onnx(folder / "ours", _THREADS),
        _FLOAT_ONNX: _float_onnx(Source(model, example, [], folder, name), folder),
    }
    text, ids = {key: encoded[key].numpy() for key in example}, np.arange(1000, 1128)[None]
    timed = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    results = _measured(runs, [text], timed, rounds, text["attention_mask"] > 0)
    results["our ONNX file"]["share"] = _share(folder / "ours" / "model.onnx", model)
    return results


def run_convolutions(rounds: int) -> dict[str, Any]:
    torch.set_num_threads(_THREADS)
    results = {}
    for label, make in _convolutional().items():
        with tempfile.TemporaryDirectory() as folder:
            results[label] = _convolutions(*make(), Path(folder), rounds)
    return results


def run_long_inputs(rounds: int) -> dict[str, Any]:
    torch.set_num_threads(_THREADS)
    model, tokenizer = pretrained(MODERNBERT)
    # It is repeated so that the batch is full however short the page is.
    text = (DOCS / "api.md").read_text() * 4
    ids = tokenizer(text, return_tensors="pt").input_ids[0, : 8 * 512].view(8, 512)
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    example = {name: x[:2, :160].clone() for name, x in batch.items()}
    wrapped = LastHiddenState(model).eval()
    runs = {"fp32": _in_torch(wrapped)}
    for attention in ("float32", "int8"):
        compiled = gq.compile(gq.quantize_dynamic(model, gq.Config(attention=attention)))
        runs[f"compiled, {attention} attention"] = _in_torch(LastHiddenState(compiled))
    with tempfile.TemporaryDirectory() as folder:
        peer, target = _BY_NAME["ONNX Runtime, plain"], Path(folder, "onnx")
        peer.build(Source(wrapped, example, [], Path(folder), MODERNBERT), target)
        runs["ONNX Runtime, int8"] = peer.read(target, _THREADS)
        inputs = {name: x.numpy() for name, x in batch.items()}
        first_row = {name: x[:1] for name, x in inputs.items()}
        return {"ModernBERT-base 8x512": _measured(runs, [first_row], inputs, rounds)}


def run_conversions(rounds: int, data: Path | None) -> dict[str, Any]:
    torch.set_num_threads(_THREADS)
    results = {}
    for label, name in {"MiniLM 1x128": MINILM, "BERT-base 1x128": BERT}.items():
        with tempfile.TemporaryDirectory() as folder:
            results[label] = _encoder(name, data, Path(folder), rounds)
    return results


def table(results: dict[str, Any]) -> str:
    def cell(name: str, found: dict[str, float]) -> str:
        is_float = name == _FLOAT_ONNX or math.isinf(found["db"])
        notes = [] if is_float else [f"{found['db']:.1f} dB"]
        notes += [f"{found['share']:.1%} of float's size"] if "share" in found else []
        digits = 2 if found["ms"] < 10 else 1
        figure = f"{found['ms']:.{digits}f}"
        return f"{figure} ({', '.join(notes)})" if notes else figure

    rows = [[label, *(cell(*item) for item in found.items())] for label, found in results.items()]
    return markdown_table(["ms, 2 threads", *next(iter(results.values()))], rows)
