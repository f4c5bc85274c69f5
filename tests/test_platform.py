"""The whole product in brief, for a platform that is emulated or has only a wheel installed."""

import locale
import zlib

import pytest
import safetensors.torch
import torch
from native_loop import natively, new_pair, prompts, tokens
from torch import nn

import graph_quant as gq
import graph_quant_runtime as runtime
from graph_quant.ops import native
from helpers import assert_close, assert_same_bits, ops, reloaded
from tools.make_fixtures import FIXTURES


def test_it_has_all_its_kernels():
    assert "scalar" in native.available_paths()
    assert not native.paths_not_built()


def test_a_model_is_quantized_saved_and_loaded(tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 8)), torch.randn(5, 64)
    q = gq.quantize(model.eval(), (x,))
    assert_close(q(x), model(x), 0.03)
    for name in ("modèle.pt", "模型.gq"):
        gq.save(q, tmp_path / name)
        assert_same_bits(gq.load(tmp_path / name)(x), q(x))
    assert_same_bits(torch.from_numpy(runtime.load(tmp_path / "模型.gq")(x.numpy())), q(x))


def test_a_tiny_model_generates():
    plain, fast = new_pair("llama")
    given = prompts(9) | tokens(6)
    with natively(fast):
        assert fast.generate(**given).equal(plain.generate(**given))


def test_a_kernels_error_reaches_python():
    with pytest.raises(RuntimeError, match="graph_quant::activate: unknown activation 'swish'"):
        ops.activate(torch.ones(3), "swish")


def test_weights_from_x86_linux_give_the_same_integer_sums(path):
    state = safetensors.torch.load_file(FIXTURES / "v2" / "dynamic.safetensors")
    checksum = 0
    for name in sorted(x.removesuffix("blocks") for x in state if x.endswith("blocks")):
        codes, scale, blocks = (state[name + part] for part in ("codes", "scale", "blocks"))
        width = codes.shape[1] * (4 if codes.dim() == 4 else 8)
        x = (torch.arange(20 * width) ** 2 % 251).to(torch.uint8).view(20, width)
        qparams = torch.ones(()), torch.tensor(100, dtype=torch.int32)
        sums = ops.linear(x, *qparams, codes, torch.ones_like(scale), blocks, None, width, 0)
        checksum = zlib.crc32(sums.numpy().tobytes(), checksum)
    # As every path gives it on x86 Linux.
    assert checksum == 1173710598


def test_a_program_is_read_after_the_locale_has_changed():
    before = locale.setlocale(locale.LC_ALL)
    for name in ("", "C", before):
        locale.setlocale(locale.LC_ALL, name)
    model, x = nn.Sequential(nn.Linear(64, 7), nn.LeakyReLU(0.25)), torch.randn(5, 64)
    assert_close(reloaded(gq.quantize(model, (x,)))(x), model(x), 0.03)
