"""The models of the accuracy table through every interface, at sizes that nothing was tuned to."""

import copy
import functools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import graph_quant as gq
import graph_quant_runtime
from graph_quant._support.timing import median_seconds
from graph_quant.cli.hugging_face import Pretrained
from graph_quant.cli.repository import Repository
from tools.bench.contenders import read_onnx
from tools.common import markdown_table, torch_ao
from tools.model_table import MODELS

_THREADS = 2
_SHAPES = ((3, 37), (1, 300))
_PEERS = ("torch.ao", "ONNX Runtime")
Inputs = dict[str, Tensor]
# Given some inputs, returns the call to time.
Binder = Callable[[Inputs], Callable[[], object]]


class _FirstOutput(nn.Module):
    """Takes the inputs in order, and gives one tensor, as the peer's exporter wants."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, first: Tensor, second: Tensor | None = None) -> Any:
        given = dict(zip(self.names, (first, second), strict=False))
        if "input_features" in given and second is not None and torch.onnx.is_in_onnx_export():
            # Without a mask, Whisper calls an op that the peer's exporter lacks.
            given["decoder_attention_mask"] = torch.ones_like(second)
        return self.model(**given)[0]


def _inputs(model: Any, batch: int, length: int) -> Inputs:
    config, ids = model.config, torch.randint(1000, 20000, (batch, length))
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(batch, 3, config.image_size, config.image_size)}
    if model.main_input_name == "input_features":
        features = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
        return {"input_features": features, "decoder_input_ids": ids}
    if config.is_encoder_decoder:
        return {"input_ids": ids, "decoder_input_ids": ids[:, : length // 2].clone()}
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _by_name(model: Any) -> Binder:
    return lambda inputs: functools.partial(model, **inputs)


def _in_order(model: Any) -> Binder:
    return lambda inputs: functools.partial(model, *inputs.values())


def _on_arrays(model: Any) -> Binder:
    return lambda inputs: functools.partial(model, *(x.numpy() for x in inputs.values()))


def _in_onnx_runtime(folder: Path) -> Binder:
    bind = read_onnx(folder, _THREADS)
    names = ("first", "second")
    return lambda inputs: bind(dict(zip(names, map(Tensor.numpy, inputs.values()), strict=False)))


def _onnx_runtimes_own(model: nn.Module, example: Inputs, folder: Path) -> Binder:
    from onnxruntime.quantization import quantize_dynamic

    folder.mkdir()
    names = ["first", "second"][: len(example)]
    axes = {
        name: {0: "batch"} | ({} if x.is_floating_point() else {1: f"{name}_length"})
        for name, x in zip(names, example.values(), strict=True)
    }
    exported = folder / "float.onnx"
    options: dict[str, Any] = {"input_names": names, "dynamic_axes": axes, "dynamo": False}
    torch.onnx.export(model, (*example.values(),), str(exported), **options)
    # Its integer convolutions are slower than its float ones.
    quantize_dynamic(exported, folder / "model.onnx", ["MatMul", "Gather"], per_channel=True)
    return _in_onnx_runtime(folder)


def _contenders(model: Any, folder: Path) -> dict[str, Binder]:
    example = _inputs(model, 2, 24)
    wrapped = _FirstOutput(model, [*example]).eval()
    q, drop_in = gq.quantize(wrapped, (*example.values(),)), gq.quantize_dynamic(model)
    for name in ("model.pt", "model.gq", "model.onnx"):
        gq.save(q, folder / name)
    gq.save(q, folder / "portable.pt", portable=True)
    return {
        "torch.ao": _by_name(torch_ao(model)),
        "ONNX Runtime": _onnx_runtimes_own(wrapped, example, folder / "peer"),
        "drop-in": _by_name(drop_in),
        "compiled": _by_name(gq.compile(copy.deepcopy(drop_in))),
        "file": _in_order(gq.load(folder / "model.pt")),
        "runtime": _on_arrays(graph_quant_runtime.load(folder / "model.gq", threads=_THREADS)),
        "portable": _in_order(gq.load(folder / "portable.pt")),
        "ONNX": _in_onnx_runtime(folder),
    }


@torch.no_grad()
def run(rounds: int) -> dict[str, Any]:
    """results[model and shape][contender], in milliseconds"""
    torch.set_num_threads(_THREADS)
    results = {}
    for name in MODELS:
        pretrained = Pretrained(Repository(name))
        pretrained.drop_cache()
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            contenders = _contenders(pretrained.model, Path(folder))
            for shape in _SHAPES:
                inputs = _inputs(pretrained.model, *shape)
                calls = {label: bind(inputs) for label, bind in contenders.items()}
                seconds = median_seconds(calls, rounds=rounds, seconds_each=0.1, pause=0.1)
                label = "{} {}x{}".format(Path(name).name, *shape)
                results[label] = {contender: 1e3 * x for contender, x in seconds.items()}
                print(label, results[label], flush=True)
    return results


def table(results: dict[str, Any]) -> str:
    ours = [name for name in next(iter(results.values())) if name not in _PEERS]
    rows = []
    for label, ms in results.items():
        best = min(ms[peer] for peer in _PEERS)
        peers = (f"{ms[peer]:.1f}" for peer in _PEERS)
        rows.append([label, *peers, *(f"{best / ms[name]:.2f}x" for name in ours)])
    return markdown_table(["", *(f"{peer}, ms" for peer in _PEERS), *ours], rows)
