"""What the measuring tools share."""

import csv
import json
import math
import platform
import re
import warnings
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BERT = "google-bert/bert-base-uncased"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT2 = "openai-community/gpt2"
MODERNBERT = "answerdotai/ModernBERT-base"
RESNET, MOBILENET = "microsoft/resnet-50", "timm/mobilenetv3_small_100.lamb_in1k"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM_BASE = "HuggingFaceTB/SmolLM2-135M"


def pretrained(name: str, kind: str = "AutoModel") -> tuple[Any, Any]:
    """(model in float32, tokenizer)"""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = getattr(transformers, kind).from_pretrained(name).float().eval()
    return model, transformers.AutoTokenizer.from_pretrained(name)


def torch_ao(model: Any, *layers: type) -> Any:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.ao.quantization.quantize_dynamic(model, set(layers or [torch.nn.Linear]))


def sst2(data: Path) -> list[str]:
    with (data / "sst2-dev.tsv").open(encoding="utf-8-sig", newline="") as file:
        return [
            row["sentence"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        ]


def speech() -> Any:
    """25 s of a LibriVox reading, at 16 kHz."""
    if not (files := sorted(SPEECH.glob("*.wav"))):
        raise SystemExit("this needs real speech: apt-get install pocketsphinx-testdata")

    def samples(path: Path) -> Any:
        with wave.open(str(path)) as file:
            return np.frombuffer(file.readframes(file.getnframes()), np.int16) / np.float32(2**15)

    return np.concatenate([*map(samples, files)])


def photographs(size: int) -> Any:
    """Four of scikit-image's, as a batch of values from 0 to 1."""
    import torch
    from skimage import data

    def resized(photograph: Any) -> Any:
        pixels = torch.from_numpy(photograph).permute(2, 0, 1)[None] / 255
        return torch.nn.functional.interpolate(
            pixels, (size, size), mode="bilinear", antialias=True
        )

    images = (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())
    return torch.cat([*map(resized, images)]).contiguous()


def sample_pictures() -> Any:
    """All of scikit-image's PNG and JPEG files, cut and normalized as for ImageNet."""
    import torch
    from PIL import Image, ImageOps
    from skimage import data

    def prepared(path: Path) -> Any:
        square = ImageOps.fit(Image.open(path).convert("RGB"), (256, 256))
        return torch.from_numpy(np.array(square)[16:240, 16:240]).permute(2, 0, 1) / 255

    files = sorted(x for x in Path(data.__file__).parent.iterdir() if x.suffix in (".png", ".jpg"))
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (torch.stack([*map(prepared, files)]) - mean) / spread


def image_classifier(name: str) -> Any:
    """One of timm's needs the extra of that name."""
    if name.startswith("timm/"):
        import timm

        return timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
    import transformers

    return transformers.AutoModelForImageClassification.from_pretrained(name).eval()


def sqnr_db(expected: Any, found: Any) -> float:
    expected, found = np.asarray(expected, np.float64), np.asarray(found, np.float64)
    noise = np.linalg.norm(expected - found)
    return 20 * math.log10(np.linalg.norm(expected) / noise) if noise else math.inf


def machine() -> str:
    import torch

    from graph_quant.ops import native

    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    found = [re.search(rf"{key}\s*: (.*)", text) for key in ("model name", "cpu family")]
    cpu = f"{found[0][1]} (family {found[1][1]})" if found[0] and found[1] else platform.processor()
    return f"{cpu}, kernel path `{native.current_path()}`, torch {torch.__version__}"


def markdown_table(header: Sequence[Any], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish(page: str, section: str, text: str, write_docs: bool) -> None:
    """Prints it with the machine's name. `write_docs` also puts it between the markers."""
    text = f"{text}\n\nOn {machine()}."
    print(f"\n## {section}\n\n{text}", flush=True)
    if write_docs:
        path = DOCS / page
        before, start, rest = path.read_text().partition(f"<!-- {section} -->\n")
        _, end, after = rest.partition(f"<!-- /{section} -->")
        if not end:
            raise SystemExit(f"{path} has no markers for {section}")
        path.write_text(f"{before}{start}{text}\n{end}{after}")


def update_json(path: Path, section: str, results: Any) -> None:
    def rounded(value: Any) -> Any:
        if isinstance(value, float):
            return float(f"{value:.4g}") if math.isfinite(value) else None
        if isinstance(value, dict):
            return {key: rounded(item) for key, item in value.items()}
        return [rounded(item) for item in value] if isinstance(value, list) else value

    content = json.loads(path.read_text()) if path.exists() else {}
    content[section] = rounded(results)
    path.write_text(json.dumps(content, indent=1) + "\n")
