"""Writes the files of today's format for tests/state/test_formats.py. Run it once a version."""

from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

import graph_quant as gq
from graph_quant._support.version import FORMAT_VERSION
from graph_quant.ops.spec import SPECS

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


class Derived(nn.Module):
    """Its weights are transposed, sliced, normed or shared. It must not change either."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.attention = nn.Embedding(16, 32), nn.MultiheadAttention(32, 2)
        self.cell, self.mix = nn.LSTMCell(32, 32), nn.Conv1d(32, 32, 1)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
        # Its hook for older checkpoints cannot be pickled.
        self.normed._load_state_dict_pre_hooks.clear()
        self.right, self.left = (nn.Parameter(torch.randn(32, 32) / 6) for _ in range(2))
        self.gain, self.twice = nn.Parameter(torch.rand(32)), nn.Linear(32, 32)
        self.register_buffer("shift", torch.arange(32) / 32, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids) * (1 + self.gain) + self.shift
        memory = self.normed(x @ self.right) @ self.left.T
        x = self.attention(x, memory, memory)[0] + x
        x = self.mix(x.transpose(1, 2)).transpose(1, 2)
        return self.twice(self.twice(self.cell(x.flatten(0, 1))[0]).tanh())


MIXED = gq.Config(
    overrides={"down": {"weights": "uint4"}, "rnn": {"weights": "uint8", "weight_group_size": 16}}
)
# The states that each entry point saves: a name, then the model and its config.
STATES = {
    "uint8": (Sample, gq.Config(weights="uint8")),
    "int4": (Sample, gq.Config(weights="int4")),
    "uint4": (Sample, gq.Config(weights="uint4", group_size=16)),
    "partly_float": (Sample, gq.Config(skip=["rnn", "k", "head"], embeddings=False)),
    "derived": (Derived, gq.Config()),
    "derived_float": (Derived, gq.Config(skip=["right", "left", "mix", "attention", "cell"])),
}


def through(entry_point: str, model: nn.Module, config: gq.Config) -> Any:
    if entry_point == "graph":
        return gq.quantize(model.eval(), (IDS,), config=config)
    return gq.quantize_dynamic(model, config)


def quantized_forms() -> dict[str, Any]:
    """Each has fresh random weights."""
    return {
        "graph": gq.quantize(Sample(), (IDS,), config=MIXED),
        "explicit": gq.quantize(Sample(), (IDS,), config=gq.Config(fuse=False)),
        "calibrated": gq.calibrate(Sample(), [(IDS,)]),
        "dynamic": gq.quantize_dynamic(Sample(), MIXED),
    }


def write_states(folder: Path) -> None:
    forms = {
        f"{entry_point}_{name}": through(entry_point, kind(), config)
        for name, (kind, config) in STATES.items()
        for entry_point in ("graph", "dynamic")
    }
    forms["dynamic_float16"] = gq.quantize_dynamic(Sample(), dtype=torch.float16)
    (folder / "states").mkdir()
    for name, q in forms.items():
        state = {key: x.clone() for key, x in q.state_dict().items()}
        safetensors.torch.save_file(state, folder / "states" / f"{name}.safetensors")
    expected = {name: q(IDS).detach() for name, q in forms.items()}
    for name in ("dynamic_uint4", "dynamic_derived", "dynamic_float16"):
        torch.save(forms[name], folder / f"{name}.pickle")
    safetensors.torch.save_file(expected, folder / "states" / "expected.safetensors")
    (folder / "config.json").write_text(MIXED.to_json() + "\n")


def write_pretrained(folder: Path) -> None:
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=16, num_hidden_layers=1, tie_word_embeddings=True, **sizes
    )
    q = gq.quantize_dynamic(transformers.LlamaForCausalLM(config), gq.Config("uint4"))
    q.save_pretrained(folder / "pretrained")
    expected = {"logits": q(IDS).logits.detach()}
    safetensors.torch.save_file(expected, folder / "pretrained" / "expected.safetensors")


def main() -> None:
    folder = FIXTURES / f"v{FORMAT_VERSION}"
    folder.mkdir()
    torch.manual_seed(0)
    forms, expected = quantized_forms(), {}
    for name, q in forms.items():
        gq.save(q, folder / f"{name}.pt")
        safetensors.torch.save_file(q.state_dict(), folder / f"{name}.safetensors")
        gq.save(q, folder / f"{name}.whole.safetensors")
        expected[name] = q(IDS).detach()
    gq.save(forms["graph"], folder / "graph.pt2")
    gq.save(forms["graph"], folder / "portable.pt", portable=True)
    torch.save(forms["graph"], folder / "graph.pickle")
    expected["portable"] = gq.load(folder / "portable.pt")(IDS)
    safetensors.torch.save_file(expected, folder / "expected.safetensors")
    schemas = (f"graph_quant::{x.name}{x.signature}\n" for x in SPECS.values() if x.is_native)
    (folder / "schemas.txt").write_text("".join(schemas))
    write_states(folder)
    write_pretrained(folder)


if __name__ == "__main__":
    # Pickles must name the models by this module's own name.
    from tools import make_fixtures

    make_fixtures.main()
