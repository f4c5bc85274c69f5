"""Writes the stored forms that `make_fixtures` has no model for. Run it once a format version.

Stored states and pickles belong to the classes in this file, so those must not change.
"""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, fx, nn

import graph_quant as gq
from graph_quant._support.compat import torch_script, torch_trees
from graph_quant._support.version import FORMAT_VERSION
from graph_quant.cli import main as command
from tools.make_fixtures import FIXTURES, IDS, Sample

PIXELS = torch.arange(2 * 3 * 8 * 8.0).sin().view(2, 3, 8, 8)
ROWS = torch.arange(2 * 4 * 32.0).sin().view(2, 4, 32)
IS_REAL = torch.tensor([[True] * 4, [True, True, False, False]])
WAVE = torch.arange(400.0).sin()[None]
TEXTS = ["a good film", "the film was bad"]

_WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the a film was good bad".split()
_STACK = {
    "vocab_size": 16,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}


class Convolutions(nn.Module):
    """Has one of each kind: over patches, by tap, grouped, transposed, 1x1 and depthwise."""

    def __init__(self) -> None:
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, 32, 2, 2), nn.BatchNorm2d(32)
        self.taps = nn.Conv2d(32, 32, (3, 1), padding=(1, 0))
        self.grouped = nn.Conv2d(32, 32, (1, 3), padding=(0, 1), groups=2)
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.up, self.mix = nn.ConvTranspose2d(32, 16, 2, 2), nn.Conv1d(16, 4, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.norm(self.patches(pixels)).relu()
        x = self.depthwise(self.grouped(self.taps(x).relu())) + x
        return self.mix(self.up(x).flatten(2))


class Padded(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x: Tensor, is_real: Tensor) -> Tensor:
        q, k, v = (f(x).unflatten(2, [2, 16]).transpose(1, 2) for f in (self.q, self.k, self.v))
        heads = nn.functional.scaled_dot_product_attention(q, k, v, is_real[:, None, None])
        return self.out(heads.transpose(1, 2).flatten(2)) + x


class Stateful(nn.Module):
    """Branches on values, carries a state and writes to an input."""

    def __init__(self) -> None:
        super().__init__()
        self.then, self.otherwise = nn.Linear(32, 32), nn.Linear(32, 32)
        self.register_buffer("memory", torch.ones(32))

    def forward(self, x: Tensor, total: Tensor) -> Tensor:
        y = torch.cond(x.sum() > 0, lambda x: self.then(x), lambda x: self.otherwise(x), (x,))
        self.memory.mul_(0.5)
        total.add_(y)
        return y + self.memory


def arguments_of(name: str) -> tuple[Tensor, ...]:
    """Those that a fixture's outputs were recorded on, by the first word of its name."""
    return {
        "convolutions": (PIXELS,),
        "padded": (ROWS, IS_REAL),
        "stateful": (ROWS[0], ROWS[1]),
        "compiled": (IDS,),
    }.get(name.partition("_")[0], (ROWS,))


def _modules() -> dict[str, tuple[Any, str]]:
    """Each with the endings of the files that it is stored in."""
    mlp = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8)).eval()
    passed = gq.passes.insert_choose_qparams(gq.passes.normalize(fx.symbolic_trace(mlp)))
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 1)
    skipping = gq.Config(skip_padding=True)
    return {
        "convolutions_graph": (
            gq.quantize(Convolutions(), PIXELS),
            "pt pt2 onnx safetensors state pickle",
        ),
        "convolutions_dynamic": (
            gq.quantize_dynamic(Convolutions(), gq.Config()),
            "pt safetensors state pickle",
        ),
        "padded": (gq.quantize(Padded(), (ROWS, IS_REAL), config=skipping), "pt pt2 pickle"),
        "stateful": (gq.quantize(Stateful(), arguments_of("stateful")), "pt pt2 pickle"),
        "compiled": (gq.compile(gq.quantize_dynamic(Sample(), gq.Config())), "pickle"),
        "encoder": (gq.quantize_dynamic(encoder), "pt pickle"),
        "passes": (gq.passes.fuse(gq.passes.rewrite_linear(passed)), "pt pickle"),
        "scripted": (gq.quantize(torch_script.jit_script(mlp)), "pt"),
    }


def write_modules(folder: Path) -> dict[str, Tensor]:
    expected = {}
    for name, (q, endings) in _modules().items():
        for ending in endings.split():
            path = folder / f"{name}.{ending}"
            if ending == "pickle":
                torch.save(q, path)
            elif ending == "state":
                torch.save(q.state_dict(), path)
            else:
                gq.save(q, path)
        expected[name] = q(*torch_trees.tree_clone(arguments_of(name)))
    return expected


def _pretrained_models() -> dict[str, tuple[Any, Any]]:
    """Each with its `qconfig_spec`."""
    speech = transformers.Wav2Vec2Config(
        **_STACK,
        conv_dim=[32, 32],
        conv_kernel=[10, 2],
        conv_stride=[5, 2],
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    translation = transformers.MarianConfig(
        vocab_size=16,
        d_model=32,
        max_position_embeddings=16,
        pad_token_id=0,
        decoder_start_token_id=0,
        **{
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
        },
    )
    t5 = transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=16, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2
        )
    )
    with tempfile.TemporaryDirectory() as scratch:
        t5.save_pretrained(scratch)
        # Loaded so, it keeps some layers in float32.
        t5 = type(t5).from_pretrained(scratch, dtype=torch.float16)
    return {
        "llama": (transformers.LlamaForCausalLM(transformers.LlamaConfig(**_STACK)), None),
        "wav2vec2": (transformers.Wav2Vec2ForCTC(speech), gq.Config()),
        "marian": (transformers.MarianMTModel(translation), gq.Config()),
        "t5": (t5, None),
    }


def logits_of(model: Any) -> Tensor:
    if model.main_input_name == "input_values":
        return model(WAVE).logits
    decoder_inputs = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(IDS, **decoder_inputs).logits


def write_folders(folder: Path) -> dict[str, Tensor]:
    expected = {}
    for name, (model, spec) in _pretrained_models().items():
        q = gq.quantize_dynamic(model, spec)
        q.save_pretrained(folder / name, max_shard_size="8KB" if name == "llama" else "1GB")
        expected[name] = logits_of(q)
        if name == "llama":
            torch.save(q, folder / "llama.pickle")
    return expected


def write_embedders(folder: Path) -> dict[str, Tensor]:
    """One that sentence-transformers saved, and one that the command wrote."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    source = folder / "float"
    settings = transformers.BertConfig(**_STACK, max_position_embeddings=64)
    transformers.BertModel(settings).save_pretrained(source)
    transformers.BertTokenizer({word: i for i, word in enumerate(_WORDS)}).save_pretrained(source)
    model = SentenceTransformer(str(source), device="cpu")
    model.append(Dense(32, 16))
    model.save(str(source), create_model_card=False)
    gq.quantize_dynamic(model).save(str(folder / "embedder"), create_model_card=False)
    command(["quantize", str(source), "-o", f"{folder}/embedder_from_command/"])
    shutil.rmtree(source)
    return {
        name: SentenceTransformer(str(folder / name), device="cpu").encode(
            TEXTS, convert_to_tensor=True
        )
        for name in ("embedder", "embedder_from_command")
    }


def main() -> None:
    folder = FIXTURES / f"v{FORMAT_VERSION}" / "features"
    folder.mkdir()
    torch.manual_seed(0)
    expected = write_modules(folder) | write_folders(folder) | write_embedders(folder)
    outputs = {name: x.detach().contiguous().clone() for name, x in expected.items()}
    safetensors.torch.save_file(outputs, folder / "expected.safetensors")


if __name__ == "__main__":
    # Pickles must name the models by this module's own name.
    from tools import make_feature_fixtures

    make_feature_fixtures.main()
