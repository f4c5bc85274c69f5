"""Writes stored mixtures, mobile CNNs, adapters and compiled models. Run it once a format version.

Stored states and pickles belong to the classes in this file, so those must not change.
"""

from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

import graph_quant as gq
import graph_quant.hf
from graph_quant._support.version import FORMAT_VERSION
from graph_quant.ops.spec import SPECS
from tools.make_feature_fixtures import TEXTS
from tools.make_fixtures import FIXTURES, IDS

FRAMES = torch.arange(2 * 3 * 2 * 16 * 16.0).sin().view(2, 3, 2, 16, 16)
EVERY_SETTING = gq.Config(
    weights="uint4",
    skip=["*.k_proj"],
    overrides={"*.o_proj": {"weights": "int8"}},
    attention="int8",
    int8_share=0.1,
    reuse_prompts=64,
)


class Mobile(nn.Module):
    """Has 3D patches, and a depthwise convolution, pooling and activations that stay in float."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv3d(3, 32, (2, 2, 2), (2, 2, 2))
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.norm, self.mix = nn.BatchNorm2d(32), nn.Conv2d(32, 32, 1)
        self.excite = nn.Conv2d(32, 32, 1)

    def forward(self, frames: Tensor) -> Tensor:
        x = nn.functional.hardswish(self.norm(self.depthwise(self.patches(frames)[:, :, 0])))
        x = nn.functional.max_pool2d(self.mix(x), 2)
        x = x * nn.functional.hardsigmoid(self.excite(x.mean((2, 3), keepdim=True)))
        return nn.functional.silu(x)


class Logits(nn.Module):
    """A mixture with transposed experts, their biases and attention sinks."""

    def __init__(self) -> None:
        super().__init__()
        config = transformers.GptOssConfig(
            vocab_size=16,
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=16,
            num_local_experts=2,
            num_experts_per_tok=2,
            initializer_range=0.2,
        )
        self.model = transformers.GptOssForCausalLM(config)
        # A value this far above its row's others makes the table a rotated one.
        self.words = nn.Embedding(16, 128)
        self.words.weight.data[0, 0] = 100
        self.mix = nn.Linear(128, 16)

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.model(ids, use_cache=False).logits
        return logits + self.mix(self.words(ids))


def write_modules(folder: Path) -> dict[str, Tensor]:
    # With the endings of the files that each is stored in.
    modules = {
        "mobile_graph": (gq.quantize(Mobile(), FRAMES), "pt pt2 safetensors pickle"),
        "mixture_graph": (gq.quantize(Logits(), IDS), "pt safetensors pickle"),
        "mixture_dynamic": (gq.quantize_dynamic(Logits(), EVERY_SETTING), "safetensors"),
    }
    expected = {}
    for name, (q, endings) in modules.items():
        for ending in endings.split():
            save = torch.save if ending == "pickle" else gq.save
            save(q, folder / f"{name}.{ending}")
        expected[name] = q(FRAMES if name.startswith("mobile") else IDS)
    for name, ending in (("mobile", "pt2"), ("mixture", "pt")):
        path = folder / f"{name}_portable.{ending}"
        gq.save(modules[f"{name}_graph"][0], path, portable=True)
        expected[path.stem] = gq.load(path)(FRAMES if name == "mobile" else IDS)
    return expected


def write_language_model(folder: Path) -> dict[str, Tensor]:
    import peft

    q = gq.quantize_dynamic(Logits().model, EVERY_SETTING)
    q.save_pretrained(folder / "gpt_oss")
    expected = {"gpt_oss": q(IDS).logits}
    torch.save(gq.compile(q), folder / "compiled_gpt_oss.pickle")

    adapted = type(q).from_pretrained(folder / "gpt_oss")
    adapted.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    adapted.peft_config["default"].base_model_name_or_path = None
    adapted.save_pretrained(folder / "adapter")
    return expected | {"adapter": adapted.eval()(IDS).logits}


def write_embedder(folder: Path) -> dict[str, Tensor]:
    from sentence_transformers import SentenceTransformer

    source = (folder.parent / "features" / "embedder").relative_to(Path.cwd())
    model = gq.compile(SentenceTransformer(str(source), device="cpu"))
    torch.save(model, folder / "compiled_embedder.pickle")
    return {"embedder": model.encode(TEXTS, convert_to_tensor=True)}


@torch.no_grad()
def main() -> None:
    folder = FIXTURES / f"v{FORMAT_VERSION}" / "mixtures"
    folder.mkdir()
    torch.manual_seed(0)
    expected = write_modules(folder) | write_language_model(folder) | write_embedder(folder)
    outputs = {name: x.contiguous().clone() for name, x in expected.items()}
    safetensors.torch.save_file(outputs, folder / "expected.safetensors")
    (folder / "config.json").write_text(EVERY_SETTING.to_json() + "\n")
    schemas = (f"graph_quant::{x.name}{x.signature}\n" for x in SPECS.values() if x.is_native)
    (folder / "schemas.txt").write_text("".join(schemas))


if __name__ == "__main__":
    # Pickles must name the models by this module's own name.
    from tools import make_mixture_fixtures

    make_mixture_fixtures.main()
