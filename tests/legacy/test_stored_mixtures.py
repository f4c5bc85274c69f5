"""Mixtures, mobile CNNs, adapters and compiled models, as format 2 stored them."""

import pytest
import safetensors.torch
import torch
import transformers
from native_loop import natively

import graph_quant as gq
import graph_quant.hf
from graph_quant._support.compat import torch_ops
from helpers import assert_close, ops
from tools.make_feature_fixtures import TEXTS
from tools.make_fixtures import FIXTURES, IDS
from tools.make_mixture_fixtures import EVERY_SETTING, FRAMES, Logits, Mobile

FOLDER = FIXTURES / "v2" / "mixtures"
EXPECTED = safetensors.torch.load_file(FOLDER / "expected.safetensors")
# Torch's own float ops may round otherwise on another CPU, which can move a code by one.
TOLERANCE = 3e-3
needs_the_writers_transformers = pytest.mark.skipif(
    tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27),
    reason="transformers does not read a newer version's pickles",
)


@pytest.mark.parametrize("file", sorted(x.name for x in FOLDER.glob("m*.*")))
def test_files_and_pickles(file):
    path = FOLDER / file
    kind, x = (Mobile, FRAMES) if file.startswith("mobile") else (Logits, IDS)
    if path.suffix == ".pt2" and torch.__version__ < "2.13":
        pytest.skip("torch does not read a newer torch's exported programs")
    if path.suffix == ".pickle":
        loaded = torch.load(path, weights_only=False)
    else:
        loaded = gq.load(path, model=kind() if path.suffix == ".safetensors" else None)
    assert gq.summary(loaded).quantized
    assert_close(loaded(x), EXPECTED[path.stem], TOLERANCE)


def test_a_folder_and_its_adapter():
    loaded = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "gpt_oss")
    assert_close(loaded(IDS).logits, EXPECTED["gpt_oss"], TOLERANCE)
    loaded.load_adapter(str(FOLDER / "adapter"))
    assert_close(loaded(IDS).logits, EXPECTED["adapter"], TOLERANCE)


@needs_the_writers_transformers
def test_a_compiled_language_model():
    loaded = torch.load(FOLDER / "compiled_gpt_oss.pickle", weights_only=False)
    assert_close(loaded(IDS).logits, EXPECTED["gpt_oss"], TOLERANCE)
    with natively(loaded):
        answers = loaded.generate_batch([[3, 4]], transformers.GenerationConfig(max_new_tokens=2))
    assert len(answers["req_0"].generated_tokens) == 2


@needs_the_writers_transformers
def test_a_compiled_embedder():
    loaded = torch.load(FOLDER / "compiled_embedder.pickle", weights_only=False)
    assert_close(loaded.encode(TEXTS, convert_to_tensor=True), EXPECTED["embedder"], TOLERANCE)


def test_a_config_with_every_setting():
    assert gq.Config.from_json((FOLDER / "config.json").read_text()) == EVERY_SETTING


def test_the_later_schemas_only_gain_defaulted_arguments():
    for line in (FOLDER / "schemas.txt").read_text().splitlines():
        released = torch._C.parse_schema(line)
        current = torch_ops.schema(getattr(ops, released.name.partition("::")[2]).default)
        assert current.is_backward_compatible_with(released), line
