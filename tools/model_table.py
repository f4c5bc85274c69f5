"""Quantizes eight models from one example each, and measures the saved files at other shapes."""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any

import torch

import graph_quant as gq
from graph_quant._support.timing import median_seconds
from graph_quant.cli.hugging_face import Pretrained
from graph_quant.cli.model_inputs import inputs_for
from graph_quant.cli.repository import Repository
from tools.common import (
    BERT,
    DISTILBERT,
    MINILM,
    SMOLLM,
    markdown_table,
    photographs,
    publish,
    speech,
)

MODELS = [
    *(MINILM, BERT, DISTILBERT, "distilbert/distilgpt2", "google-t5/t5-small"),
    *("google/vit-base-patch16-224", "openai/whisper-tiny", SMOLLM),
]


def _real_batches(pretrained: Pretrained) -> list[dict[str, Any]]:
    """Photographs or speech, where the command line would make noise."""
    model = pretrained.model
    if model.main_input_name == "pixel_values":
        pixels = photographs(model.config.image_size) * 2 - 1
        return [{"pixel_values": x[None]} for x in pixels]
    if model.main_input_name == "input_features":
        extract = pretrained.feature_extractor
        features = extract(speech(), sampling_rate=16000, return_tensors="pt").input_features
        ids = model.generate(
            features, language="en", return_dict_in_generate=True, use_cache=True
        ).sequences
        return [{"input_features": features, "decoder_input_ids": ids[:, :n]} for n in (8, None)]
    return [call.kwargs for call in inputs_for(pretrained).calls]


def measure(name: str, folder: Path) -> dict[str, Any]:
    pretrained = Pretrained(Repository(name))
    pretrained.drop_cache()
    model, (example, *others) = pretrained.model, _real_batches(pretrained)
    # Other lengths where there are any, and a batch of 2.
    batches = [*others, {key: torch.cat([x, x]) for key, x in example.items()}]
    gq.save(gq.quantize(model, (), example), folder / "model.pt")
    saved = gq.load(folder / "model.pt")
    linears = [layer for layer in gq.summary(saved).layers if layer.kind == "linear"]
    output = gq.compare(model, saved, batches).outputs[0]
    grouped = gq.to_torchscript(gq.quantize(model, (), example, config=gq.Config(rotate=False)))
    runs = {label: functools.partial(m, **example) for label, m in (("float", model), ("q", saved))}
    with torch.no_grad():
        seconds = median_seconds(runs, rounds=3)
    return {
        "int8_share": sum(x.parameters for x in linears if x.scheme)
        / sum(x.parameters for x in linears),
        "output": output.name,
        "sqnr_db": output.sqnr_db,
        "unrotated_db": gq.compare(model, grouped, batches).outputs[0].sqnr_db,
        "float_mb": sum(x.nbytes for x in model.parameters()) / 1e6,
        "file_mb": (folder / "model.pt").stat().st_size / 1e6,
        "speed_up": seconds["float"] / seconds["q"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--write-docs", action="store_true", help="update the figures in docs/")
    options, rows = parser.parse_args(), []
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            r = measure(name, Path(folder))
        error, size = (
            f"{r['sqnr_db']:.1f} ({r['output']}); {r['unrotated_db']:.1f}",
            f"{r['float_mb']:.0f} to {r['file_mb']:.0f}",
        )
        rows.append(
            [Path(name).name, f"{r['int8_share']:.0%}", error, size, f"{r['speed_up']:.1f}x"]
        )
    header = ["model", "linear weights in int8", "dB; with `rotate=False`", "MB", "speed-up"]
    publish("accuracy.md", "models", markdown_table(header, rows), options.write_docs)


if __name__ == "__main__":
    main()
