"""The weights of a portable file, which are prepared as it loads."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import graph_quant as gq
from helpers import ROOT, Net, assert_close, assert_same_bits, ops_run_by, reloaded, run_python

INTEGER_PRODUCT = "onednn::qlinear_pointwise"
needs_x86 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="no integer product"
)


def wide():
    return nn.Sequential(nn.Linear(256, 384), nn.GELU(), nn.Linear(384, 16)).eval()


def portable(model, **settings):
    return reloaded(gq.quantize_dynamic(model, gq.Config(**settings)), portable=True)


@needs_x86
@pytest.mark.parametrize(
    ("settings", "products"),
    [({}, 1), ({"weights": "uint4"}, 1), ({"weights": "uint8"}, 0), ({"rotate": False}, 0)],
)
@pytest.mark.parametrize("is_graph", [True, False])
def test_no_call_decodes_a_weight(is_graph, settings, products):
    model, x = wide(), torch.randn(3, 5, 256)
    config = gq.Config(**settings)
    q = gq.quantize(model, x, config=config) if is_graph else gq.quantize_dynamic(model, config)
    loaded = reloaded(q, portable=True)
    assert_close(loaded(x), q(x))
    with torch.profiler.profile() as profile:
        loaded(x)
    names = [event.name for event in profile.events()]
    assert names.count(INTEGER_PRODUCT) == products
    # Of the weights' decoding, and of nothing else.
    assert "aten::narrow" not in names


@needs_x86
@pytest.mark.parametrize("rows", [1, 2, 7, 64])
def test_the_integer_sums_do_not_saturate(rows):
    layer = nn.Linear(2048, 272, bias=False)
    (weight,) = (x for x in portable(nn.Sequential(layer)).modules() if hasattr(x, "integers"))
    # Rows that rotate into the codes 255 and 1, where the weights are positive and negative.
    signs = weight.codes[:rows, 0].sign().float().unflatten(1, (-1, 128))
    x = (signs @ torch.kron(*weight.hadamard) / 128).flatten(1) / weight.rotation.flatten()
    assert_close(weight.linear(x, None), x @ weight.dense().T, 1e-5)


@needs_x86
def test_layers_that_read_one_input_quantize_it_once():
    layers = {name: nn.Linear(256, size) for name, size in zip("qkv", (384, 384, 16), strict=True)}
    model, x = Net(lambda m, x: (m.q(x), m.k(x), m.v(x)), **layers), torch.randn(3, 256)
    loaded = reloaded(gq.quantize(model, x), portable=True)
    for found, expected in zip(loaded(x), model(x), strict=True):
        assert_close(found, expected)
    names = ops_run_by(lambda: loaded(x))
    assert (names.count(INTEGER_PRODUCT), names.count("aten::amax")) == (2, 1)


def test_each_row_stands_alone():
    model, x = wide(), torch.randn(6, 256)
    loaded = portable(model)
    x[1, 3], x[2, 200], x[3], x[4] = torch.nan, torch.inf, 0, x[4] * 1e20
    found = loaded(x)
    assert found[1:3].isnan().all()
    for row in (0, 3, 4, 5):
        assert_close(found[row], model(x[row]))
    assert loaded(x[:0]).shape == (0, 16)


def test_a_gradient_passes():
    model, x = wide(), torch.randn(4, 256, requires_grad=True)
    with torch.enable_grad():
        found, expected = (torch.autograd.grad(m(x).sum(), x) for m in (portable(model), model))
    assert_close(found, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loaded_state_takes_effect(mode):
    first, second, x = wide(), wide(), torch.randn(4, 256)
    files = [io.BytesIO(), io.BytesIO()]
    for model, file in zip((first, second), files, strict=True):
        gq.save(gq.quantize_dynamic(model), file, portable=True)
        file.seek(0)
    with mode():
        loaded, other = map(gq.load, files)
        loaded.load_state_dict(other.state_dict())
        assert_close(loaded(x), second(x))


def test_copies_and_threads_give_the_same_bits():
    loaded, x = portable(wide()), torch.randn(4, 256)
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(loaded, [x] * 8)]
    for found in (*results, copy.deepcopy(loaded)(x), reloaded(loaded)(x)):
        assert_same_bits(found, loaded(x))


@pytest.mark.slow
@needs_x86
def test_the_machine_that_loads_the_file_chooses(tmp_path):
    model, x = wide(), torch.ones(2, 256)
    gq.save(gq.quantize(model, x), tmp_path / "model.pt", portable=True)
    code = f"""if True:
        import sys, torch
        from torch.jit._serialization import load
        model = load(sys.argv[1])
        with torch.profiler.profile() as profile:
            torch.save(model(torch.ones(2, 256)), sys.argv[2])
        print(any(event.name == "{INTEGER_PRODUCT}" for event in profile.events()))"""
    for capability, uses_integers in (("avx2", "True"), ("default", "False")):
        files = tmp_path / "model.pt", tmp_path / "output.pt"
        result = run_python(code, *files, ATEN_CPU_CAPABILITY=capability)
        assert result.stdout.strip() == uses_integers
        assert_close(torch.load(files[1]), model(x))


def test_a_stored_file_passes_the_screening():
    """It holds `nn.Linear(256, 272)` with the identity for a weight, and no bias."""
    x = torch.randn(3, 256)
    loaded = gq.load(ROOT / "tests/fixtures/v2/portable_prepared.pt")
    assert_close(loaded(x)[:, :256], x)
