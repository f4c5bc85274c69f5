"""Convolutions, compiled models, state, folders and embedders, as format 2 stored them."""

import pytest
import safetensors.torch
import torch
import transformers

import graph_quant as gq
import graph_quant.hf
from graph_quant._support.compat import torch_trees
from graph_quant.files.onnx.files import Session
from graph_quant.files.save_load import examine
from helpers import assert_close
from tools.make_feature_fixtures import PIXELS, TEXTS, Convolutions, arguments_of, logits_of
from tools.make_fixtures import FIXTURES

FOLDER = FIXTURES / "v2" / "features"
EXPECTED = safetensors.torch.load_file(FOLDER / "expected.safetensors")
# Torch's own float ops may round otherwise on another CPU, which can move a code by one.
TOLERANCE = 3e-3
ENDINGS = (".pt", ".pt2", ".pickle")
MODULES = sorted(x.name for x in FOLDER.iterdir() if x.suffix in ENDINGS and x.stem != "llama")


@pytest.mark.parametrize("file", MODULES)
def test_files_and_pickles(file):
    path = FOLDER / file
    if path.suffix == ".pt2" and torch.__version__ < "2.13":
        pytest.skip("torch does not read a newer torch's exported programs")
    loaded = torch.load(path, weights_only=False) if path.suffix == ".pickle" else gq.load(path)
    assert gq.summary(loaded).quantized
    found = loaded(*torch_trees.tree_clone(arguments_of(path.stem)))
    assert_close(found, EXPECTED[path.stem], TOLERANCE)


@pytest.mark.parametrize("name", ["convolutions_graph", "convolutions_dynamic"])
def test_the_tensors_of_convolutions(name):
    loaded = gq.load(FOLDER / f"{name}.safetensors", model=Convolutions())
    assert_close(loaded(PIXELS), EXPECTED[name], TOLERANCE)
    q = gq.quantize_dynamic(Convolutions(), gq.Config())
    q.load_state_dict(torch.load(FOLDER / f"{name}.state"))
    assert_close(q(PIXELS), EXPECTED[name], 0.02 if "graph" in name else TOLERANCE)


def test_an_onnx_file():
    session = Session(FOLDER / "convolutions_graph.onnx")
    # Its convolutions run in float.
    assert_close(session(PIXELS), EXPECTED["convolutions_graph"])


@pytest.mark.parametrize("name", ["llama", "wav2vec2", "marian", "t5"])
def test_folders(name):
    kind = getattr(
        transformers, transformers.AutoConfig.from_pretrained(FOLDER / name).architectures[0]
    )
    loaded = kind.from_pretrained(FOLDER / name)
    if name == "t5" and not kind._supports_sdpa:
        pytest.skip("its float16 outputs were recorded with an attention that this version lacks")
    assert_close(logits_of(loaded), EXPECTED[name], TOLERANCE)


def test_a_pickled_transformers_model_generates_and_saves(tmp_path):
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27):
        pytest.skip("transformers does not read a newer version's pickles")
    loaded = torch.load(FOLDER / "llama.pickle", weights_only=False)
    assert loaded.generate(torch.tensor([[3, 4]]), min_length=4, max_length=4).shape == (1, 4)
    loaded.save_pretrained(tmp_path)
    assert_close(logits_of(type(loaded).from_pretrained(tmp_path)), EXPECTED["llama"], TOLERANCE)


@pytest.mark.parametrize("name", ["embedder", "embedder_from_command"])
def test_embedders(name):
    from sentence_transformers import SentenceTransformer

    loaded = SentenceTransformer(str(FOLDER / name), device="cpu")
    assert gq.summary(loaded).quantized
    assert_close(loaded.encode(TEXTS, convert_to_tensor=True), EXPECTED[name], TOLERANCE)


# Format 2 also has pickles that name one restore function, and folders with checksums. These are
# the modules above, saved in those forms.
RESAVED = FIXTURES / "v2" / "resaved"


@pytest.mark.parametrize("name", ["convolutions_graph", "padded", "stateful"])
def test_pickles_that_name_one_restore_function(name):
    loaded = torch.load(RESAVED / f"{name}.pickle", weights_only=False)
    assert_close(loaded(*torch_trees.tree_clone(arguments_of(name))), EXPECTED[name], TOLERANCE)


def test_a_folder_with_checksums():
    assert examine(RESAVED / "llama").changed_files == []
    loaded = transformers.AutoModelForCausalLM.from_pretrained(RESAVED / "llama")
    assert_close(logits_of(loaded), EXPECTED["llama"], TOLERANCE)
