import pytest
import torch
from torch import nn
from torch.nn import functional

import graph_quant as gq
from helpers import Net, assert_all_int8, assert_close, reloaded

# (function, the weight's shape, the input's shape after its batch)
PRODUCTS = {
    "linear": (lambda w, x: functional.linear(x, w), (24, 32), (5, 32)),
    "scalar bias": (lambda w, x: functional.linear(x, w, w[0, :1]), (24, 32), (32,)),
    "addmm": (lambda w, x: torch.addmm(w[0], x, w), (32, 32), (32,)),
    "addmm factors": (lambda w, x: torch.addmm(w[0], x, w, beta=3, alpha=0.5), (32, 24), (32,)),
    "addmm residual": (lambda w, x: torch.addmm(x, x, w, beta=2), (32, 32), (32,)),
    "mm": (lambda w, x: x.mm(w.t()), (24, 32), (32,)),
    "matmul": (lambda w, x: x @ w, (32, 32), (3, 5, 32)),
    "on the left": (lambda w, x: w @ x, (24, 32), (32, 5)),
    "vector input": (lambda w, x: w @ x[0], (24, 32), (32,)),
    "leading one": (lambda w, x: x @ w, (1, 32, 24), (5, 32)),
    "slice": (lambda w, x: x @ w[4:36, ::2], (40, 48), (32,)),
    "chunk": (lambda w, x: functional.linear(x, w.chunk(3)[1]), (72, 32), (32,)),
    "masked": (lambda w, x: x @ (w * (w > 0)), (32, 24), (32,)),
    "einsum": (lambda w, x: torch.einsum("bsd,od->bso", x, w), (32, 32), (5, 32)),
    "einsum split": (lambda w, x: torch.einsum("dhk,bsd->bhsk", w, x), (32, 4, 8), (5, 32)),
    "einsum join": (lambda w, x: torch.einsum("bhsk,khd->bsd", x, w), (8, 4, 24), (4, 5, 8)),
    "einsum implicit": (lambda w, x: torch.einsum("...d,da", x, w), (32, 24), (5, 32)),
    "tensordot": (lambda w, x: torch.tensordot(x, w, ([1, 2], [1, 0])), (8, 4, 24), (4, 8)),
    "1x1": (lambda w, x: functional.conv2d(x, w, w[:, 0, 0, 0]), (24, 32, 1, 1), (32, 5, 6)),
    "1x1 strided": (lambda w, x: functional.conv2d(x, w, stride=2), (24, 32, 1, 1), (32, 7, 6)),
    "1x1 unbatched": (
        lambda w, x: functional.conv1d(x[0], w, padding="same"),
        (24, 32, 1),
        (32, 6),
    ),
    "patch": (lambda w, x: functional.conv2d(x, w, stride=(4, 2)), (24, 3, 4, 2), (3, 13, 9)),
    "patch 3d": (lambda w, x: functional.conv3d(x, w, stride=2), (24, 3, 2, 2, 2), (3, 4, 6, 8)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_product_with_a_constant_is_quantized(name):
    function, weight, shape = PRODUCTS[name]
    model = Net(lambda m, x: function(m.w, x), w=torch.randn(weight))
    q = gq.quantize(model, (torch.randn(1, *shape),))
    assert_all_int8(q)
    assert all(x.numel() < 100 for x in q.buffers() if x.is_floating_point())
    for batch in (1, 4):
        x = torch.randn(batch, *shape)
        assert_close(reloaded(q)(x), model(x))


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.Conv2d(4, 4, 1, groups=2), "narrow groups"),
        (nn.Conv3d(2, 4, 2), "3D"),
        (Net(lambda m, x: x @ m.w, w=torch.randn(4, 8, 8)), "batch of matrices"),
        (Net(lambda m, x: torch.einsum("bhsd,hde->bhse", x, m.w), w=torch.randn(4, 8, 8)), "batch"),
        (Net(lambda m, x: x @ m.w, w=torch.randn(8)), "vector"),
    ],
)
def test_the_rest_stays_in_float_with_its_reason(layer, reason, caplog):
    model, x = nn.Sequential(layer), torch.randn(2, 4, 8, 8)
    q = gq.quantize(model, (x,))
    (left,) = gq.summary(q).left_in_float
    assert left.name.startswith("0")
    assert reason in left.reason
    assert reason in caplog.text
    assert_close(reloaded(q)(x), model(x), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("padding", [None, 3])
def test_embedding_bag(mode, padding):
    model = nn.Sequential(nn.EmbeddingBag(9, 24, mode=mode, padding_idx=padding))
    nn.init.normal_(model[0].weight)
    ids, offsets = torch.randint(9, (4, 6)), torch.tensor([0, 0, 7, 20])
    for q in (gq.quantize(model, (ids[:1, :3],)), gq.quantize_dynamic(model, {nn.EmbeddingBag})):
        assert_all_int8(q)
        assert_close(reloaded(q)(ids), model(ids))
    flat = (ids.flatten(), offsets, *([torch.rand(24)] if mode == "sum" else []))
    for q in (gq.quantize(model[0], flat), gq.quantize_dynamic(model[0], {nn.EmbeddingBag})):
        assert_close(reloaded(q)(*flat), model[0](*flat))
