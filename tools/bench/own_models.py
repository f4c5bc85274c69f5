"""Users' own small models through each interface, against torch.ao and ONNX Runtime."""

import copy
import functools
import logging
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import graph_quant as gq
from graph_quant._support.timing import median_seconds
from tools.bench.contenders import read_onnx
from tools.bench.plain_models import MODELS
from tools.bench.turns import in_turns, median_ms
from tools.bench.worker import Worker
from tools.common import markdown_table, sqnr_db

ONNX_RUNTIME = "ONNX Runtime"
_THREADS = 2
Example = tuple[Tensor, ...]


def _saved(model: nn.Module, example: Example, folder: Path) -> Any:
    gq.save(gq.quantize(model, example), folder / "model.pt")
    return gq.load(folder / "model.pt")


def _traced(model: nn.Module, _example: Example, _folder: Path) -> Any:
    graph = torch.fx.symbolic_trace(model)
    gq.passes.rewrite_linear(graph)
    gq.passes.rewrite_embedding(graph)
    gq.passes.rewrite_recurrent(graph)
    return torch.jit.script(gq.passes.fuse(graph))


def _torch_ao_fx(model: nn.Module, example: Example, _folder: Path) -> Any:
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    mapping = quantization.QConfigMapping().set_global(quantization.default_dynamic_qconfig)
    for kind in (nn.Embedding, nn.EmbeddingBag):
        mapping.set_object_type(kind, quantization.float_qparams_weight_only_qconfig)
    graph = quantize_fx.convert_fx(quantize_fx.prepare_fx(copy.deepcopy(model), mapping, example))
    return torch.jit.script(graph)


def _onnx_runtime(model: nn.Module, example: Example, folder: Path) -> Any:
    from onnxruntime.quantization import quantize_dynamic

    names = [f"input_{index}" for index in range(len(example))]
    torch.onnx.export(
        model,
        example,
        str(folder / "float.onnx"),
        input_names=names,
        output_names=["output"],
        dynamic_axes={name: {0: "batch"} for name in [*names, "output"]},
        opset_version=17,
        dynamo=False,
    )
    quantize_dynamic(folder / "float.onnx", folder / "model.onnx", per_channel=True)
    return read_onnx(folder, _THREADS)


# Each makes a callable model from the float one, an example and an empty folder.
_FORMS: dict[str, Callable[[nn.Module, Example, Path], Any]] = {
    "float": lambda model, *_: model,
    "torch.ao": lambda model, *_: torch.ao.quantization.quantize_dynamic(model),
    "torch.ao FX": _torch_ao_fx,
    ONNX_RUNTIME: _onnx_runtime,
    "saved": _saved,
    "graph": lambda model, example, _: gq.quantize(model, example),
    "traced": _traced,
    "drop-in": lambda model, *_: gq.quantize_dynamic(model),
    "compiled": lambda model, *_: gq.compile(gq.quantize_dynamic(model)),
}


class _Served:
    """Some forms of one model, inside a worker."""

    def __init__(self, name: str, forms: list[str]) -> None:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        torch.set_num_threads(_THREADS)
        torch.manual_seed(0)
        self._inputs = MODELS[name].inputs
        model, example = MODELS[name].build().eval(), self._inputs(4)
        with tempfile.TemporaryDirectory() as folder:
            self._forms = {form: _FORMS[form](model, example, Path(folder)) for form in forms}
        torch.set_grad_enabled(False)

    def _call(self, form: str, batch: int) -> Callable[[], Any]:
        torch.manual_seed(batch)
        inputs = self._inputs(batch)
        if form != ONNX_RUNTIME:
            return functools.partial(self._forms[form], *inputs)
        arrays = {f"input_{index}": x.numpy() for index, x in enumerate(inputs)}
        run: Callable[[], Any] = self._forms[form](arrays)
        return run

    def output(self, form: str, batch: int) -> Any:
        return torch.as_tensor(self._call(form, batch)()).numpy()

    def seconds(self, form: str, batch: int) -> float:
        return median_seconds({"": self._call(form, batch)}, rounds=1, seconds_each=0.1)[""]


def run(rounds: int, names: Iterable[str] = MODELS) -> dict[str, Any]:
    """Returns results[model and batch size]["ms" or "db"][form]."""
    results = {}
    for name in names:
        # ONNX Runtime has threads of its own, and so gets a process of its own.
        in_torch = [form for form in _FORMS if form != ONNX_RUNTIME]
        workers = dict.fromkeys(in_torch, Worker(_Served, name, in_torch))
        workers[ONNX_RUNTIME] = Worker(_Served, name, [ONNX_RUNTIME])
        for batch in MODELS[name].batch_sizes:
            outputs = {form: workers[form].ask("output", form, batch) for form in _FORMS}
            expected = outputs.pop("float")
            calls = {
                form: functools.partial(workers[form].ask, "seconds", form, batch)
                for form in _FORMS
            }
            results[f"{name}, batch {batch}"] = {
                "ms": median_ms(in_turns(calls, rounds, pause=0.1)),
                "db": {form: sqnr_db(expected, found) for form, found in outputs.items()},
            }
        for worker in set(workers.values()):
            worker.close()
    return results


def table(results: dict[str, Any]) -> str:
    rows, ratios = [], []
    for label, result in results.items():
        ms = result["ms"]
        best_peer = min(ms["torch.ao"], ms[ONNX_RUNTIME])
        ratios.append(
            [
                best_peer / ms["saved"],
                ms["torch.ao FX"] / ms["traced"],
                ms["drop-in"] / ms["compiled"],
            ]
        )
        rows.append([label, *(f"{ms[x]:.3g}" for x in _FORMS), *(f"{x:.2f}x" for x in ratios[-1])])
    means = (f"**{statistics.geometric_mean(x):.2f}x**" for x in zip(*ratios, strict=True))
    rows.append(["geometric mean", *[""] * len(_FORMS), *means])
    speed_ups = ["saved, over the best peer", "traced, over torch.ao FX", "compiled, over drop-in"]
    return markdown_table(["ms", *_FORMS, *speed_ups], rows)
