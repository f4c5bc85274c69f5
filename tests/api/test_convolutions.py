"""Convolutions through both entry points, the compiled engine and every saved form."""

import copy
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import graph_quant as gq
from helpers import (
    Net,
    assert_all_int8,
    assert_close,
    assert_same_bits,
    count,
    eager_notes,
    holding,
    ops,
    reloaded,
)

aten = torch.ops.aten
# A plain module's probe has the example's shapes in one entry point, and guessed ones in the other.
UNPROBED = gq.Config(probe=False)
LAYERS = {
    "1d": lambda: nn.Conv1d(32, 24, 3),
    "1d, strided and dilated": lambda: nn.Conv1d(20, 17, 4, 3, 2, 2, bias=False),
    "same, even": lambda: nn.Conv2d(8, 16, (2, 4), padding="same"),
    "same, even and wide": lambda: nn.Conv2d(48, 16, (2, 4), padding="same"),
    "reflect": lambda: nn.Conv2d(3, 48, 3, 2, (1, 2), padding_mode="reflect"),
    "circular 1x1": lambda: nn.Conv1d(32, 16, 1, padding=1, padding_mode="circular"),
    "padded 1x1": lambda: nn.Conv2d(32, 16, 1, padding=1),
    "strided 1x1": lambda: nn.Conv2d(32, 16, 1, 2),
    "patches": lambda: nn.Conv2d(3, 16, 4, 4),
    "groups": lambda: nn.Conv2d(64, 40, 3, groups=2),
    "transposed": lambda: nn.ConvTranspose1d(32, 12, 8, 4, 2, 1),
    "transposed, groups": lambda: nn.ConvTranspose2d(32, 34, 3, 2, 1, groups=2, dilation=2),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 16, 5), dim=2),
}


def input_for(layer, batch, size):
    return torch.randn(*batch, layer.in_channels, *[size] * len(layer.kernel_size))


def with_statistics(norm):
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 1.5)
    return norm


def residual_block():
    def forward(m, x):
        x = functional.max_pool2d(m.n1(m.stem(x)).relu_(), 2)
        y = m.n3(m.narrow(functional.silu(m.n2(m.wide(x)))))
        y += x
        return (m.last(y.relu_()) * m.gain + m.shift).relu()

    norms = {f"n{i}": with_statistics(nn.BatchNorm2d(32)) for i in (1, 2, 3)}
    layers = {"stem": nn.Conv2d(4, 32, 3), "wide": nn.Conv2d(32, 32, 3, padding=1, bias=False)}
    model = Net(forward, **norms, **layers, narrow=nn.Conv2d(32, 32, 1), last=nn.Conv2d(32, 8, 2))
    return holding(model, gain=torch.rand(1, 8, 1, 1) + 1, shift=torch.randn(8, 1, 1))


def assert_like_float(q, model, x):
    found, expected = q(x), model(x)
    assert_close(found, expected)
    assert found.stride() == expected.stride()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_both_entry_points_store_the_same_and_are_close(name):
    model = nn.Sequential(layer := LAYERS[name]()).eval()
    graph, eager = (
        gq.quantize(model, input_for(layer, [1], 11), config=UNPROBED),
        gq.quantize_dynamic(model, UNPROBED),
    )
    x = input_for(layer, [3], 14)
    for q in (graph, eager, gq.quantize_dynamic(model, gq.Config())):
        assert_all_int8(q)
        assert_like_float(q, model, x)
    assert_same_bits(
        dict(sorted(graph.state_dict().items())), dict(sorted(eager.state_dict().items()))
    )
    assert_same_bits(graph(x), eager(x))
    assert_same_bits(reloaded(eager)(x), eager(x))
    assert_close(eager(x[0]), model(x[0]))
    assert_close(eager[0].weight + 0, layer.weight)
    assert_close(reloaded(graph, portable=True)(x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_norms_activations_and_residuals_fold_in(layout):
    model, x = residual_block().to(memory_format=layout), torch.randn(2, 4, 14, 18)
    q = gq.quantize(model, torch.randn(1, 4, 12, 16), config=UNPROBED)
    assert (count(q, ops.dynamic_convolution), count(q, ops.dynamic_linear)) == (2, 2)
    left = {str(node.target) for node in q.graph.nodes}
    assert not [
        name for name in left if any(x in name for x in ("norm", "relu", "silu", "add", "mul"))
    ]
    assert count(q, aten.contiguous) <= 3
    compiled = gq.compile(gq.quantize_dynamic(model, UNPROBED))
    for form in (q, compiled, gq.quantize_dynamic(model, gq.Config())):
        assert_like_float(form, model, x)
    assert_same_bits(compiled(x), q(x))
    assert_same_bits(reloaded(q)(x), q(x))
    assert "norm" not in eager_notes(compiled)


def test_unfused_a_choose_qparams_node_feeds_it():
    q = gq.quantize(nn.Conv1d(32, 8, 3), torch.randn(1, 32, 9), config=gq.Config(fuse=False))
    (node,) = q.graph.find_nodes(op="call_function", target=ops.convolution.default)
    assert {x.args[0].target for x in node.args[1:3]} == {ops.choose_qparams.default}


@pytest.mark.slow
@torch.no_grad()
def test_states_and_files_carry_over(tmp_path):
    model, x = residual_block(), torch.randn(2, 4, 14, 18)
    graph, eager = gq.quantize(model, x, config=UNPROBED), gq.quantize_dynamic(model, UNPROBED)
    other = gq.quantize(residual_block(), x, config=gq.Config(rotate=False, skip=["wide"]))
    other.load_state_dict(eager.state_dict())
    assert_same_bits(other(x), graph(x))
    plain = gq.quantize_dynamic(
        Net(model.function, fc=nn.Linear(2, 2), **dict(residual_block().named_children()))
    )
    plain.load_state_dict(graph.state_dict(), strict=False)
    assert_same_bits(plain.wide(h := torch.randn(1, 32, 5, 5)), eager.wide(h))
    for q in (graph, eager):
        gq.save(q, tmp_path / "q.safetensors")
        assert_same_bits(gq.load(tmp_path / "q.safetensors", model=residual_block())(x), q(x))
        in_float = copy.deepcopy(q)
        in_float.load_state_dict(model.state_dict())
        assert_close(in_float(x), model(x), 1e-5)
        assert_same_bits(in_float.state_dict()["wide.weight"], model.wide.weight)
    gq.save(graph, tmp_path / "q.pt2")
    assert_same_bits(gq.load(tmp_path / "q.pt2")(x), graph(x))
    assert_close(reloaded(eager.wide, portable=True)(h), model.wide(h))


def test_a_state_of_another_convolution_is_refused():
    one, other = (gq.quantize_dynamic(nn.Conv1d(32, *x), gq.Config()) for x in ((8, 4), (16, 2)))
    with pytest.raises(gq.GraphQuantError, match="cannot load weight"):
        one.load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(nn.Conv1d(16, 16, 3, groups=16), "depthwise"), (nn.Conv1d(1, 16, 10, 5), "raw signal")],
)
def test_those_that_would_be_slower_stay_in_float(layer, reason):
    x = input_for(layer, [1], 20)
    fused, unfused = (gq.quantize(layer, x, config=gq.Config(fuse=f)) for f in (True, False))
    drop_in = gq.quantize_dynamic(layer, gq.Config())
    for q in (fused, unfused, drop_in):
        assert reason in gq.summary(q).left_in_float[0].reason
    assert_same_bits([unfused(x), drop_in(x)], [layer(x)] * 2)
    # Fusing gives a depthwise convolution our float kernel, which sums in another order.
    assert_close(fused(x), layer(x), 1e-6)


def test_torch_aos_default_spec_leaves_them_alone():
    model = nn.Sequential(nn.Conv1d(32, 8, 3), nn.Linear(4, 4))
    assert [x.name for x in gq.summary(gq.quantize_dynamic(model)).quantized] == ["1"]
    assert [x.name for x in gq.summary(gq.quantize_dynamic(model, {nn.Conv1d})).quantized] == ["0"]


class Causal(nn.Conv1d):
    def forward(self, x):
        return functional.conv1d(functional.pad(x, (2, 0)), self.weight, self.bias)


class Doubling(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, 2 * weight, bias)


@torch.no_grad()
def test_subclasses_keep_their_behaviour():
    model, x = nn.Sequential(Causal(32, 8, 3), Doubling(8, 8, 3)), torch.randn(2, 32, 9)
    q = gq.quantize_dynamic(model, gq.Config())
    assert_close(q(x), model(x))
    assert_same_bits(q[0](x), gq.quantize(model[0], x)(x))


@pytest.mark.parametrize("place", ["layer", "class"])
@torch.no_grad()
def test_a_patch_of_conv_forward_after_quantizing_is_heeded(place, monkeypatch):
    def circular(layer, x, weight, bias):
        return functional.conv1d(functional.pad(x, (1, 1), "circular"), weight, bias)

    model, x = nn.Sequential(nn.Conv1d(32, 16, 3, padding=1)), torch.randn(2, 32, 3)
    q, compiled = (gq.quantize_dynamic(model, gq.Config()) for _ in range(2))
    gq.compile(compiled)(x)
    if place == "class":
        monkeypatch.setattr(nn.Conv1d, "_conv_forward", circular)
    for layer in (model[0], q[0], compiled[0]) if place == "layer" else ():
        layer._conv_forward = types.MethodType(circular, layer)
    assert_all_int8(q)
    assert_close([q(x), compiled(x)], [model(x)] * 2)
    with pytest.raises(gq.GraphQuantError, match="patched _conv_forward"):
        reloaded(q)


@torch.no_grad()
def test_a_graph_of_a_transposed_convolution_with_an_output_size():
    def forward(m, x, skip):
        return m.up(x, output_size=skip.shape[2:]) + skip

    def inputs(side, *output_size):
        return torch.randn(2, 32, side, side + 1), torch.randn(2, 16, *output_size) / 9

    model = Net(forward, up=nn.ConvTranspose2d(32, 16, 3, 2, 1))
    q = gq.quantize(model, inputs(4, 8, 10))
    assert_all_int8(q)
    for form in (q, reloaded(q)):
        for given in (inputs(6, 12, 14), inputs(6, 11, 14), inputs(5, 9, 11)):
            assert_close(form(*given), model(*given))


def test_output_size_gradients_and_half_precision():
    layer, x = nn.ConvTranspose1d(32, 8, 3, 2), torch.randn(2, 32, 9, requires_grad=True)
    q = gq.quantize_dynamic(layer, gq.Config())
    found, expected = q(x, [20]), layer(x, [20])
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)))
    assert_close(gq.quantize_dynamic(layer, None, torch.float16)(x), layer(x))
    assert_close(q.bfloat16()(x.bfloat16()), layer.bfloat16()(x.bfloat16()))


@pytest.mark.slow
def test_compare_tune_calibrate_and_data_take_them():
    model, batches = residual_block(), [torch.randn(2, 4, 12, 12) for _ in range(4)]
    for q in (
        gq.quantize(model, batches[0], data=batches),
        gq.quantize_dynamic(model, gq.Config(), data=batches),
    ):
        report = gq.compare(model, q, batches)
        assert [30 < x.own_sqnr_db < 70 for x in report.layers] == [True] * 4
    config = gq.tune(model, batches, min_sqnr_db=report.outputs[0].sqnr_db + 2)
    assert config.skip or config.overrides
    assert_close(gq.calibrate(model, batches)(batches[1]), model(batches[1]))


@pytest.mark.parametrize(("channels", "side", "is_rotated"), [(3, 16, False), (8, 4, True)])
def test_patches_of_pixels_are_not_rotated(channels, side, is_rotated):
    model, x = nn.Conv2d(channels, 16, side, side), torch.randn(2, channels, 32, 32)
    for q in (gq.quantize(model, x), gq.quantize_dynamic(model, gq.Config())):
        assert ("rotated" in gq.summary(q).layers[0].scheme) == is_rotated
        assert_close(q(x), model(x))


@pytest.mark.parametrize(("example", "other"), [(1, 16), (16, 2)])
def test_the_batch_is_not_limited_by_torchs_choice_of_a_back_end(example, other):
    model = nn.Sequential(nn.Conv2d(3, 32, 7, 2, 3), nn.ReLU(), nn.Conv2d(32, 32, 1)).eval()
    q, x = gq.quantize(model, torch.randn(example, 3, 16, 16)), torch.randn(other, 3, 16, 16)
    assert_close(q(x), model(x))


@pytest.mark.parametrize("is_edited_first", [True, False])
def test_a_layer_pads_by_its_own_edited_list(is_edited_first):
    layer, x = nn.Conv1d(32, 32, 3, padding=1, padding_mode="reflect"), torch.randn(2, 32, 20)
    q = gq.quantize_dynamic(nn.Sequential(layer), gq.Config())
    # Some libraries make a convolution causal in this way.
    layer._reversed_padding_repeated_twice = q[0]._reversed_padding_repeated_twice = [2, 0]
    if is_edited_first:
        q = gq.quantize_dynamic(nn.Sequential(layer), gq.Config())
    assert_close(q(x), layer(x))
