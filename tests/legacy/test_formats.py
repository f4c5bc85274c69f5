"""What every released format version saved still opens and gives the same outputs."""

import dataclasses
import importlib
import pickle

import pytest
import safetensors.torch
import torch
import transformers

import graph_quant as gq
from graph_quant._support.compat import torch_ops
from graph_quant._support.version import FORMAT_VERSION
from helpers import assert_close, ops
from tools.make_feature_fixtures import PIXELS, Convolutions
from tools.make_fixtures import FIXTURES, IDS, MIXED, STATES, Sample, quantized_forms, through

# Torch's own float ops may round otherwise on another CPU, which can move a code by one.
TOLERANCE = 3e-3


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request):
    return FIXTURES / f"v{request.param}"


def expected(folder, name):
    return safetensors.torch.load_file(folder / "expected.safetensors")[name.partition(".")[0]]


@pytest.mark.parametrize(
    "name", ["graph.pt", "explicit.pt", "calibrated.pt", "dynamic.pt", "portable.pt", "graph.pt2"]
)
def test_files(folder, name):
    if name.endswith("2") and torch.__version__ < "2.13":
        pytest.skip("torch does not read a newer torch's exported programs")
    loaded = gq.load(folder / name)
    assert_close(loaded(IDS), expected(folder, name), TOLERANCE)
    assert f"v{gq.summary(loaded).format_version}" == folder.name


def test_state_dicts(folder):
    for name, q in quantized_forms().items():
        q.load_state_dict(safetensors.torch.load_file(folder / f"{name}.safetensors"))
        assert_close(q(IDS), expected(folder, name), TOLERANCE)


def test_a_pickled_module(folder):
    loaded = torch.load(folder / "graph.pickle", weights_only=False)
    assert_close(loaded(IDS), expected(folder, "graph"), TOLERANCE)


def recorded(folder, name):
    return safetensors.torch.load_file(folder / "states" / "expected.safetensors")[name]


@pytest.mark.parametrize("entry_point", ["graph", "dynamic"])
@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("built_as_saved", [True, False])
@pytest.mark.slow
def test_states_of_other_schemes(folder, entry_point, name, built_as_saved):
    kind, config = STATES[name]
    # Format 1 does not say how activations were grouped, where weights have groups of their own.
    config = config if built_as_saved else gq.Config(group_size=config.group_size)
    q, name = through(entry_point, kind(), config), f"{entry_point}_{name}"
    q.load_state_dict(safetensors.torch.load_file(folder / "states" / f"{name}.safetensors"))
    assert_close(q(IDS), recorded(folder, name), TOLERANCE)


@pytest.mark.parametrize("name", ["dynamic_uint4", "dynamic_derived", "dynamic_float16"])
def test_a_pickled_drop_in(folder, name):
    loaded = torch.load(folder / f"{name}.pickle", weights_only=False)
    assert_close(loaded(IDS), recorded(folder, name), TOLERANCE)


def test_float16_and_calibrated_states_load_into_default_modules(folder):
    q = gq.quantize_dynamic(Sample())
    q.load_state_dict(safetensors.torch.load_file(folder / "states/dynamic_float16.safetensors"))
    assert_close(q(IDS), recorded(folder, "dynamic_float16"), TOLERANCE)
    q = gq.quantize(Sample(), IDS)
    q.load_state_dict(safetensors.torch.load_file(folder / "calibrated.safetensors"))
    assert_close(q(IDS), expected(folder, "calibrated"), TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["graph", "dynamic_uint4"])
def test_a_pickle_gives_a_state_and_a_file_that_load(folder, name, tmp_path):
    old = torch.load(folder / f"{name}.pickle", weights_only=False)
    q = through(name.partition("_")[0], Sample(), gq.Config())
    q.load_state_dict(old.state_dict())
    assert_close(q(IDS), old(IDS), 1e-6)
    old.load_state_dict(old.state_dict())
    assert_close(q(IDS), old(IDS), 1e-6)
    gq.save(old, tmp_path / "model.safetensors")
    assert_close(gq.load(tmp_path / "model.safetensors", model=Sample())(IDS), q(IDS), 1e-6)


@pytest.mark.parametrize(
    "path", ["graph.pickle", "resaved/convolutions_graph.pickle", "resaved/with_float_graph.pickle"]
)
def test_a_pickled_graph_takes_other_schemes(path):
    model, x = (Convolutions(), PIXELS) if "conv" in path else (Sample(), IDS)
    source = gq.quantize(model.eval(), x, config=gq.Config("uint8", "token"))
    old = torch.load(FIXTURES / "v2" / path, weights_only=False)
    for q in (pickle.loads(pickle.dumps(old)), old):
        q.load_state_dict(source.state_dict())
        assert_close(q(x), source(x), TOLERANCE)


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_tensor_files_and_folders(version):
    folder = FIXTURES / f"v{version}"
    for name in ("graph", "explicit", "calibrated", "dynamic"):
        loaded = gq.load(folder / f"{name}.whole.safetensors", model=Sample())
        assert_close(loaded(IDS), expected(folder, name), TOLERANCE)
    importlib.import_module("graph_quant.hf")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "pretrained")
    assert_close(loaded(IDS).logits, expected(folder / "pretrained", "logits"), TOLERANCE)


def test_a_config(folder):
    # Each format spelled out its defaults, and keeps them.
    kept = {"activations": "group"} if folder.name == "v1" else {"attention": "float32"}
    expected = dataclasses.replace(MIXED, **kept)
    assert gq.Config.from_json((folder / "config.json").read_text()) == expected


def test_released_schemas_only_gain_defaulted_arguments(folder):
    for line in (folder / "schemas.txt").read_text().splitlines():
        released = torch._C.parse_schema(line)
        current = torch_ops.schema(getattr(ops, released.name.partition("::")[2]).default)
        assert current.is_backward_compatible_with(released), line
