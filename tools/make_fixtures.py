"""Writes the files of today's format version for tests/test_formats.py. Run it once a version."""

import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

import graph_quant as gq
from graph_quant.ops import read_schemas
from graph_quant.version import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "tests" / "fixtures"
IDS = torch.arange(12).view(3, 4)


class Sample(nn.Module):
    """Uses every op. Saved state_dicts belong to this model, so it must not change."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(16, 32), nn.Embedding(4, 32)
        self.rnn, self.norm = nn.GRU(32, 32, batch_first=True), nn.LayerNorm(32)
        self.q, self.k, self.gate, self.up, self.down = (nn.Linear(32, 32) for _ in range(5))
        self.last_norm, self.head = nn.LayerNorm(32), nn.Linear(32, 16, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids: Tensor) -> Tensor:
        x = self.norm(self.rnn(self.words(ids) + self.places(ids % 4))[0])
        q = self.q(x).unflatten(2, [2, 16]).transpose(1, 2)
        k = self.k(x).unflatten(2, [2, 16]).transpose(1, 2)
        heads = nn.functional.scaled_dot_product_attention(q, k, k)
        y = self.last_norm(heads.transpose(1, 2).flatten(2) + x)
        return self.head(self.down(nn.functional.silu(self.gate(y)) * self.up(y)) + x)


def quantized_forms() -> dict[str, Any]:
    """Each has fresh random weights."""
    mixed = {"down": {"weights": "uint4"}, "rnn": {"weights": "uint8", "weight_group_size": 16}}
    config = gq.Config(overrides=mixed)
    return {
        "graph": gq.quantize(Sample(), (IDS,), config=config),
        "explicit": gq.quantize(Sample(), (IDS,), config=gq.Config(fuse=False)),
        "calibrated": gq.calibrate(Sample(), [(IDS,)]),
        "dynamic": gq.quantize_dynamic(Sample(), config),
    }


def _drop_source_paths(file: Path) -> None:
    """TorchScript's debug records name the folders of the machine that saved it."""
    with zipfile.ZipFile(file) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in entries.items():
            if not name.endswith(".debug_pkl"):
                archive.writestr(name, data)


def main() -> None:
    folder = FIXTURES / f"v{FORMAT_VERSION}"
    folder.mkdir()
    torch.manual_seed(0)
    forms, expected = quantized_forms(), {}
    for name, q in forms.items():
        gq.save(q, folder / f"{name}.pt")
        safetensors.torch.save_file(q.state_dict(), folder / f"{name}.safetensors")
        expected[name] = q(IDS).detach()
    gq.save(forms["graph"], folder / "graph.pt2")
    gq.save(forms["graph"], folder / "portable.pt", portable=True)
    for file in folder.glob("*.pt"):
        _drop_source_paths(file)
    torch.save(forms["graph"], folder / "graph.pickle")
    expected["portable"] = gq.load(folder / "portable.pt")(IDS)
    safetensors.torch.save_file(expected, folder / "expected.safetensors")
    schemas = (f"graph_quant::{name}{signature}\n" for name, signature in read_schemas().items())
    (folder / "schemas.txt").write_text("".join(schemas))


if __name__ == "__main__":
    main()
