"""Without the kernel library, models run on float copies of their weights."""

import pytest

from helpers import run_python

pytestmark = pytest.mark.slow

PROGRAM = """if True:
    import gc, sys, torch, graph_quant_runtime.library as library
    def missing(): raise OSError("it is missing")
    library.library_file = missing
    sys.path.insert(0, "tests")
    import graph_quant as gq
    from graph_quant.ops import float_path, native
    from helpers import assert_close, reloaded
    from tiny_models import tiny
    from torch import nn
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    assert native.current_path() == "float"

    def check(q, *args, **kwargs):
        found = q(*args, **kwargs)
        with gq.use_kernels("reference"):
            expected = q(*args, **kwargs)
        if not torch.is_tensor(found):
            found, expected = (next(iter(x.values())) for x in (found, expected))
        assert_close(found, expected, 0.04)
        assert not found.equal(expected)
"""


def test_it_gives_about_the_references_results_and_says_what_is_missing():
    code = """
    settings = {"bert": {}, "llama": {"weights": "uint4"}, "gpt2": {"rotate": False}}
    for name, config in settings.items():
        model, inputs = tiny(name)
        model.config.use_cache = False
        given, config = inputs(2, 9), gq.Config(probe=False, **config)
        check(gq.compile(gq.quantize_dynamic(model, config)), **given)
        check(reloaded(gq.quantize(model, (), given, config=config)), **given)
    layers = [nn.Conv2d(3, 64, 3, 2, 1), nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.ReLU()]
    layers += [nn.Conv2d(64, 128, 3, padding=1, groups=2), nn.BatchNorm2d(128), nn.ReLU()]
    model = nn.Sequential(*layers, nn.ConvTranspose2d(128, 32, 2, 2)).eval()
    model[4].running_mean.normal_(0, 0.1)
    x = torch.randn(2, 3, 11, 12)
    check(gq.quantize(model, (x,)), x)
    check(gq.quantize_dynamic(model, gq.Config()), x)
    """
    warning = run_python(PROGRAM + code).stderr
    assert warning.count("no native kernels (it is missing)") == 1
    assert "Install a wheel" in warning


def test_a_copy_follows_its_weight_and_goes_with_it():
    code = """
    q, other = (gq.quantize_dynamic(nn.Sequential(nn.Linear(128, 32))) for _ in range(2))
    x = torch.randn(3, 128)
    q(x)
    for own, new in zip(q.buffers(), other.buffers()):
        own.data.copy_(new)
    q[0].bias.data.copy_(other[0].bias)
    assert q(x).equal(other(x)) and len(float_path._copies) == 2
    del q, other, own, new
    gc.collect()
    assert not float_path._copies
    """
    run_python(PROGRAM + code)
