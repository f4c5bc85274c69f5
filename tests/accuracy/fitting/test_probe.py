import copy
import gc
import math
import weakref

import pytest
import torch
import transformers
from tiny_models import tiny
from torch import nn
from zoo import ZOO

import graph_quant as gq
from graph_quant.accuracy.fitting import observing
from graph_quant.accuracy.fitting.measuring import InputStatistics
from graph_quant.accuracy.fitting.synthetic import pictures
from graph_quant.hf import QuantizationConfig
from graph_quant.quant.rotation import smoothing
from helpers import Net, assert_close, assert_same_bits, calls_of, mlp, relative_error, reloaded

PLAIN = gq.Config(probe=False)


def with_outliers(name):
    """A few channels of each norm are 60 times as large, and the next layers make up for that."""
    model, inputs = tiny(name)
    for block in model.modules():
        children = dict(block.named_children())
        norm = children.get("post_attention_layernorm", children.get("layernorm_after"))
        norm = children.get("final_layer_norm", norm)
        if norm is not None:
            readers = [x for key, x in block.named_modules() if key.endswith(READERS)]
            norm.weight.data[:3] *= 60
            for reader in readers:
                reader.weight.data[:, :3] /= 60
    return model, inputs


READERS = ("gate_proj", "up_proj", "fc1", "intermediate.dense")


def own_ratios(model, q, batch):
    rows = gq.compare(model, q, [batch]).layers
    return {row.name: row.own_sqnr_db for row in rows if row.name.endswith(READERS)}


@pytest.mark.parametrize("name", ["llama", "vit", "whisper"])
def test_tokens_pictures_and_sound_find_the_outliers(name):
    model, inputs = with_outliers(name)
    batch = inputs(4, 12)
    probed, plain = (gq.quantize_dynamic(model, config) for config in (gq.Config(), PLAIN))
    before, after = (own_ratios(model, q, batch) for q in (plain, probed))
    assert before
    for layer in before:
        assert after[layer] > before[layer] + 12, layer
    assert not gq.summary(probed).notes


@pytest.mark.slow
def test_both_entry_points_and_loading_store_the_same_weights(tmp_path):
    model, inputs = with_outliers("llama")
    expected = gq.quantize_dynamic(model, gq.Config()).state_dict()
    plain = gq.quantize_dynamic(model, PLAIN).state_dict()
    key = "model.layers.1.mlp.up_proj.weight.rotation"
    assert not torch.equal(expected[key], plain[key])
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=QuantizationConfig())
    for q in (gq.quantize(model, (), inputs(1, 3)), loaded):
        state = q.state_dict()
        assert_same_bits(
            {k: state[k] for k in expected if k in state},
            {k: expected[k] for k in expected if k in state},
        )
        assert key in state


def test_weights_that_are_cast_as_they_load_are_probed_too(tmp_path):
    model = with_outliers("llama")[0].bfloat16()
    model.save_pretrained(tmp_path)
    options = {"dtype": torch.float32}
    expected = gq.quantize_dynamic(type(model).from_pretrained(tmp_path, **options), gq.Config())
    q = type(model).from_pretrained(tmp_path, quantization_config=QuantizationConfig(), **options)
    assert_same_bits(dict(q.state_dict()), dict(expected.state_dict()))


def test_no_room_for_the_cast_weights_is_a_clear_error(tmp_path, monkeypatch):
    model = tiny("llama")[0].bfloat16()
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    options = {"dtype": torch.float32, "quantization_config": QuantizationConfig()}
    with pytest.raises(gq.GraphQuantError, match="TMPDIR"):
        type(model).from_pretrained(tmp_path, **options)


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.slow
def test_it_runs_on_every_architecture(name):
    assert "plain rounding without the probe, as the model" not in str(
        gq.summary(gq.quantize_dynamic(ZOO[name].build(), gq.Config()))
    )


def text_model():
    def forward(m, words, lengths, mask):
        return m.out(m.words(words) * mask[..., None] / lengths[:, None, None])

    model = Net(forward, words=nn.Embedding(50, 128), out=nn.Linear(128, 64))
    model.words.weight.data[4:, :2] *= 100
    model.out.weight.data[:, :2] /= 100
    return model


def test_an_example_gives_its_shapes_and_never_its_values():
    model, ids = text_model(), torch.randint(4, 50, (3, 7))
    call = ids, torch.ones(3, dtype=torch.int64), torch.ones(3, 7, dtype=torch.bool)
    other = ids[:2, :2] * 0, call[1][:2], call[2][:2, :2]
    settings = {"embeddings": False}
    q, same = (gq.quantize(model, x, config=gq.Config(**settings)) for x in (call, other))
    plain = gq.quantize(model, call, config=gq.Config(probe=False, **settings))
    assert_same_bits(q.state_dict(), same.state_dict())
    errors = [relative_error(x(*call), model(*call)) for x in (q, plain)]
    assert errors[0] < errors[1] / 4


def decibels_lost(seed):
    """The channels that are large on the probe are small on real inputs, and the reverse."""
    torch.manual_seed(seed)
    sizes = torch.logspace(-3, 3, 256)[torch.randperm(256)]
    model = Net(lambda m, x: m.layer(x * m.sizes), layer=nn.Linear(256, 256, bias=False))
    model.register_buffer("sizes", sizes)
    model.layer.weight.data *= torch.rand(256) + 0.1
    x = torch.randn(512, 256) / sizes**2
    probed, plain = (gq.quantize(model, x, config=config) for config in (gq.Config(), PLAIN))
    assert not torch.equal(probed(x), plain(x))
    errors = [relative_error(q(x), model(x)) for q in (probed, plain)]
    return 20 * math.log10(errors[0] / errors[1])


def test_inputs_that_are_unlike_the_probes_lose_three_decibels_at_worst():
    """The bound is on the expected noise. One layer's rounding scatters around that."""
    assert sum(map(decibels_lost, range(8))) / 8 < 3.1


def test_the_probe_leaves_no_trace():
    def forward(m, ids):
        m.calls += 1
        m.seen.add_(torch.rand(()))
        return m.out(m.words(ids))

    model = Net(forward, words=nn.Embedding(50, 64, max_norm=1), out=nn.Linear(64, 64), calls=0)
    model.register_buffer("seen", torch.zeros(()))
    hooked = []
    model.out.register_forward_hook(lambda *call: hooked.append(call))
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    q = gq.quantize_dynamic(model)
    assert not gq.summary(q).notes
    assert (model.calls, q.calls, float(q.seen), hooked) == (0, 0, 0, [])
    assert_same_bits(model.state_dict(), before)
    assert_same_bits(q.words.weight, before["words.weight"])
    assert_same_bits(torch.get_rng_state(), random_state)


def test_in_place_the_float_weights_are_freed_without_the_collector():
    model = tiny("llama")[0]
    storage = weakref.ref(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    gc.disable()
    try:
        gq.quantize_dynamic(model, inplace=True)
        assert storage() is None
    finally:
        gc.enable()


def test_without_an_input_rounding_is_plain_and_the_summary_says_why(caplog):
    q = gq.quantize_dynamic(model := mlp())
    assert "does not say which inputs it takes" in str(gq.summary(q))
    assert not caplog.text
    plain = gq.quantize_dynamic(model, PLAIN)
    assert_same_bits(q.state_dict(), plain.state_dict())
    assert not gq.summary(plain).notes

    fussy = Net(lambda m, x: m.fc(m.first(x).flatten(1)), first=nn.Conv2d(3, 64, 4), fc=mlp(64))
    assert "fails on synthetic input" in str(gq.summary(gq.quantize_dynamic(fussy)))
    rooted = Net(lambda m, x: m.fc(x.sqrt()), fc=mlp())
    assert "NaN" in str(gq.summary(gq.quantize(rooted, torch.rand(2, 32))))


def test_data_that_lacks_the_outliers_is_no_worse_than_the_probe():
    model, ordinary = text_model(), torch.randint(4, 50, (8, 16))
    model = nn.Sequential(model.words, model.out)
    config = gq.Config(embeddings=False)
    probed, fitted = (
        gq.quantize_dynamic(model, config, data=data) for data in (None, [ordinary % 4])
    )
    errors = [relative_error(q(ordinary), model(ordinary)) for q in (fitted, probed)]
    assert errors[0] < 1.15 * errors[1]


def test_a_table_with_an_outlier_is_rotated(quantize):
    model, ids = nn.Sequential(nn.Embedding(3, 256), nn.LayerNorm(256)), torch.arange(3)
    model[0].weight.data[:, 7] = 80
    config = gq.Config()
    q = gq.quantize(model, ids) if quantize.is_graph else gq.quantize_dynamic(model, config)
    plain = gq.quantize_dynamic(model, PLAIN)
    assert gq.summary(q).layers[0].scheme == "uint8 by row, rotated"
    assert relative_error(q(ids), model(ids)) < relative_error(plain(ids), model(ids)) / 3
    for form in (reloaded(q), reloaded(q, portable=True)):
        assert relative_error(form(ids), q(ids)) < 1e-5
    plain.load_state_dict(q.state_dict())
    # Fusing replaces torch's norm by ours, which sums in another order.
    assert relative_error(plain(ids), q(ids)) < 1e-6
    unfused = gq.quantize(model, ids, config=gq.Config(fuse=False)) if quantize.is_graph else q
    assert_same_bits(plain(ids), unfused(ids))


def edge_filters():
    """Their weights sum to zero, so on a flat area all that they give is rounding error."""
    model = nn.Sequential(nn.Conv2d(3, 64, 5, bias=False)).eval()
    model[0].weight.data -= model[0].weight.data.mean((2, 3), keepdim=True)
    return model


def test_a_narrow_convolution_makes_up_for_its_rounding(quantize):
    model, flat = edge_filters(), torch.randn(8, 3, 1, 1).expand(8, 3, 16, 16)
    q = (
        gq.quantize(model, flat, floor_db=None)
        if quantize.is_graph
        else gq.quantize_dynamic(model, gq.Config())
    )
    rounded = [x.state_dict() for x in (q, gq.quantize_dynamic(model, PLAIN))]
    sums = []
    for state in rounded:
        holder = gq.quantize_dynamic(model, PLAIN)
        holder.load_state_dict(state)
        sums.append(holder[0].weight.sum((2, 3)).norm())
    assert sums[0] < sums[1] / 2


@pytest.mark.parametrize("settings", [{"padding": 1}, {"groups": 2}])
def test_data_reaches_a_convolution_by_taps(quantize, settings):
    model = nn.Sequential(nn.Conv2d(128, 64, 3, **settings)).eval()
    sizes = torch.logspace(-2, 1, model[0].weight.shape[1]) ** 2
    model[0].weight.data /= sizes[:, None, None]
    x = torch.randn(4, 128, 9, 9) * sizes.repeat(model[0].groups)[:, None, None]
    fitted = (
        gq.quantize(model, x, config=PLAIN, data=[x])
        if quantize.is_graph
        else gq.quantize_dynamic(model, PLAIN, data=[x])
    )
    assert not gq.summary(fitted).notes
    plain = gq.quantize_dynamic(model, PLAIN)
    assert relative_error(fitted(x), model(x)) < relative_error(plain(x), model(x)) / 10


def deep_convolutions(offset):
    """The second layer's input has a large mean, which its bias takes away again."""
    layers = [nn.Conv2d(3, 32, 8, 8), nn.Conv2d(32, 32, 1)]
    layers += [nn.Conv2d(32 if index == 0 else 128, 128, 1) for index in range(8)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    layers[0].bias.data = offset * torch.randn(32)
    layers[1].bias.data = -layers[1].weight.data[..., 0, 0] @ layers[0].bias.data
    return nn.Sequential(*layers).eval()


@pytest.mark.slow
def test_a_small_convolution_that_causes_most_of_the_error_stays_in_float(quantize):
    x = pictures(2, (3, 64, 64), torch.Generator().manual_seed(5))

    def through(model, **settings):
        config = gq.Config(**settings)
        if quantize.is_graph:
            return gq.quantize(model, x, config=config, floor_db=None)
        return gq.quantize_dynamic(model, config)

    model = deep_convolutions(offset=30)
    q = through(model)
    (layer,) = gq.summary(q).left_in_float
    assert (layer.name, "much of the model's error" in layer.reason) == ("1", True)
    assert (
        relative_error(q(x), model(x))
        < relative_error(through(model, probe=False)(x), model(x)) / 4
    )
    assert not gq.summary(through(model, overrides={"1": {}})).left_in_float
    assert not gq.summary(through(deep_convolutions(offset=0))).left_in_float


def test_each_tower_of_a_model_of_two_kinds_of_input():
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2}
    vision = tower | {"image_size": 16, "patch_size": 4}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=tower, vision_config=vision))
    (note,) = gq.summary(gq.quantize_dynamic(model, gq.Config())).notes
    assert note.startswith("2 layer(s), such as visual_projection")


@pytest.mark.parametrize("outlier", [30, 3000])
def test_smoothing_uses_all_of_its_bound_on_outliers_far_from_the_rest(outlier):
    weight, input_rms = torch.randn(64, 32).sign(), torch.ones(32)
    input_rms[:2] = outlier
    factors = smoothing(input_rms, [weight], bits=8)
    growth = (weight / factors).square().sum() / weight.square().sum()
    assert growth.item() == pytest.approx(2, rel=0.01)
    assert factors.max() == 1


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_large_products_take_a_quicker_way_to_the_same_factors(name, monkeypatch):
    def factors():
        state = gq.quantize_dynamic(model).state_dict()
        return torch.cat([x.flatten() for key, x in state.items() if key.endswith("rotation")])

    model, _ = with_outliers(name)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (parameter.dim() == 1)
    expected = factors()
    monkeypatch.setattr(observing, "_PRODUCTS_FOR_A_CONVOLUTION", 0)
    with calls_of(observing, "_linear_as_convolution") as convolved:
        assert_close(factors(), expected, 1e-3)
    assert convolved.called
    assert len(expected.abs().unique()) > 10


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_channels_are_measured_at_any_scale_and_beside_rows_of_zeros(scale):
    rows, seen = torch.randn(4000, 8).sign() * torch.arange(1, 9), InputStatistics()
    rows[::7] = 0
    seen.add(rows * scale, len(rows), with_moments=True)
    assert_close(seen.rms, torch.arange(1, 9) / 8, 1e-5)
    assert_close(seen.moments / seen.moments.trace(), rows.T @ rows / rows.square().sum(), 1e-4)
