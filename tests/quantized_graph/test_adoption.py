"""One state for both entry points, and `load_state_dict` taking the stored schemes."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import fx, nn
from transformers.pytorch_utils import Conv1D

import graph_quant as gq
from graph_quant.quantized_graph import loading
from helpers import Net, assert_close, assert_same_bits, calls_of, count, mlp, ops, reloaded
from tools.make_fixtures import IDS, Derived, Sample, through

ENTRY_POINTS = ["graph", "dynamic"]


class Stock(nn.Module):
    """Layers that both entry points quantize."""

    def __init__(self):
        super().__init__()
        self.words, self.rnn = nn.Embedding(16, 24), nn.LSTM(24, 12, 2, bidirectional=True)
        self.attention, self.square = nn.MultiheadAttention(24, 2), Conv1D(24, 24)
        self.head = nn.Linear(24, 16, bias=False)
        self.head.weight = self.words.weight
        nn.init.normal_(self.square.weight, std=0.2)

    def forward(self, ids):
        x = self.words(ids)
        memory = self.rnn(x)[0]
        return self.head(self.square(self.attention(x, memory, memory)[0]) + x)


CONFIGS = {
    "default": gq.Config(),
    "uint8 by token": gq.Config("uint8", "token"),
    "uint4": gq.Config("uint4", group_size=16, overrides={"head": {"weights": "int4"}}),
    "float": gq.Config(skip=["*"]),
    "mixed": gq.Config(skip=["square", "k", "up", "attention", "right", "mix"], embeddings=False),
}


def outcomes(q):
    return {layer.name: layer.scheme for layer in gq.summary(q).layers}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("kind", [Sample, Stock, Derived])
@pytest.mark.slow
def test_a_state_of_any_config_loads_into_a_module_of_any_other(entry_point, kind):
    sources = {name: through(entry_point, kind(), config) for name, config in CONFIGS.items()}
    if (entry_point, kind) == ("dynamic", Derived):
        # Its normed layer cannot get back the parameters that it has lost.
        del sources["float"]
    for built, saved in itertools.product(sources, repeat=2):
        if "default" not in (built, saved) and (built, saved) != ("float", "mixed"):
            continue
        q, source = copy.deepcopy(sources[built]), sources[saved]
        assert not any(q.load_state_dict(source.state_dict()))
        # In a graph, a recurrent layer or a convolution that goes back to float is spelled anew.
        if entry_point == "graph" and saved in ("float", "mixed"):
            assert_close(q(IDS), source(IDS), 1e-3)
        else:
            assert_same_bits(q(IDS[:2]), source(IDS[:2]))
        assert {k: x for k, x in outcomes(q).items() if x} == {
            k: x for k, x in outcomes(source).items() if x
        }
        assert_same_bits(*(dict(sorted(m.state_dict().items())) for m in (q, source)))
        assert_same_bits(pickle.loads(pickle.dumps(q))(IDS), q(IDS))


def test_keys_are_the_sources_names_whatever_is_fused():
    model = Stock().eval()
    forms = [gq.quantize(model, IDS, config=gq.Config(fuse=fuse)) for fuse in (True, False)]
    states = [dict(sorted(q.state_dict().items())) for q in (*forms, gq.quantize_dynamic(model))]
    names = {name for name, _ in model.named_parameters()}
    for state in states:
        assert {key for key in state if key.rpartition(".")[0] not in names} == names
        assert list(state) == list(states[0])
        assert_same_bits(state, states[0])


def test_merged_linears_read_their_own_tensors():
    q = gq.quantize(Sample(), IDS)
    assert count(q, ops.linear) + count(q, ops.linear_quantize) + count(q, ops.dynamic_linear) == 5
    held = {x.data_ptr() for x in q.buffers()}
    assert all(q.state_dict()[f"{name}.weight.codes"].data_ptr() in held for name in "qk")


@pytest.mark.slow
@pytest.mark.parametrize("saver", ENTRY_POINTS)
def test_a_state_moves_between_the_entry_points(saver):
    model, config = Stock(), gq.Config("uint8")
    loader = next(name for name in ENTRY_POINTS if name != saver)
    q = through(loader, Stock(), gq.Config())
    q.load_state_dict(through(saver, model, config).state_dict())
    assert_same_bits(q(IDS), through(loader, model, config)(IDS))


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_a_float_models_own_state_loads(entry_point):
    model, q = Stock().eval(), through(entry_point, Stock(), gq.Config())
    q.load_state_dict(model.state_dict())
    assert not gq.summary(q).quantized
    assert_close(q(IDS), model(IDS), 1e-5)


@pytest.mark.slow
def test_calibration_is_adopted_by_a_graph_and_refused_by_the_drop_in():
    source = gq.calibrate(Derived().eval(), [IDS])
    q = gq.quantize(Derived().eval(), IDS)
    dynamic_state, before = copy.deepcopy(q.state_dict()), q(IDS)
    q.load_state_dict(source.state_dict())
    assert_same_bits(q(IDS), source(IDS))
    q.load_state_dict(dynamic_state)
    assert_same_bits(q(IDS), before)
    x = torch.randn(4, 32)
    with pytest.raises(gq.GraphQuantError, match=r"0\.weight: it is calibrated"):
        gq.quantize_dynamic(mlp()).load_state_dict(gq.calibrate(mlp(), [x]).state_dict())


def unsafe_pair(codes):
    codes = codes.clone()
    codes[0, 0, 0, :2] = 127
    return codes


def flipped_code(codes):
    codes = codes.clone()
    codes.view(-1)[5] ^= 1
    return codes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "damage", "cause"),
    [
        ("2.weight.blocks", lambda x: x.bfloat16(), "2.weight"),
        ("2.weight.blocks", torch.zeros_like, "2.weight: its codes and blocks"),
        ("2.weight.codes", unsafe_pair, "2.weight: two neighbouring"),
        ("2.weight.codes", flipped_code, "2.weight: its codes and blocks"),
        ("2.weight.codes", lambda x: x.view(torch.uint8), "2.weight"),
        ("2.weight.scale", lambda x: x * torch.nan, "2.weight: scale"),
        ("2.weight.scale", lambda x: x.half(), "2.weight: scale"),
        ("2.weight.scale", None, "2.weight.scale"),
        ("2.weight", None, "2.weight"),
        ("2.weight", lambda x: x.float(), "2.weight: its scheme"),
        ("2.weight", lambda x: x + 97, "newer format"),
        ("2.bias", lambda x: x[:3], "2.bias: it has shape"),
        ("2.bias", None, "Missing.*2.bias"),
        ("3.bias", lambda x: torch.ones(1), "Unexpected.*3.bias"),
    ],
)
def test_a_bad_state_is_refused_by_name_and_changes_nothing(quantize, key, damage, cause):
    x = torch.randn(4, 32)
    q, state = quantize(mlp(), x), dict(quantize(mlp(), x).state_dict())
    old = state.pop(key, None)
    state.update({key: damage(old)} if damage else {})
    before = q(x)
    with pytest.raises(gq.GraphQuantError, match=cause):
        q.load_state_dict(state)
    assert_same_bits(q(x), before)


def test_another_architectures_state_is_refused(quantize):
    x = torch.randn(4, 32)
    with pytest.raises(gq.GraphQuantError, match=r"2\.weight: it has shape \[9, 64\]"):
        quantize(mlp(), x).load_state_dict(quantize(mlp(out=9), x).state_dict())


def test_a_partial_state_and_a_module_inside_another(quantize):
    x = torch.randn(4, 32)
    q, source = quantize(mlp(), x), gq.quantize_dynamic(mlp(), gq.Config("uint8"))
    state = {f"0.{key}": value for key, value in source.state_dict().items()}
    first = {key: value for key, value in state.items() if key.startswith("0.0.")}
    missing = nn.Sequential(q).load_state_dict(first, strict=False).missing_keys
    assert sorted(missing) == ["0.2.bias", "0.2.weight"]
    assert [scheme.split()[0] for scheme in outcomes(q).values()] == ["uint8", "int8"]
    nn.Sequential(q).load_state_dict(state)
    assert_close(q(x), source(x), 1e-4)
    before = q(x)
    for tensor in state.values():
        tensor.zero_()
    assert_same_bits(q(x), before)


def test_one_layer_loads_by_itself():
    q, source = gq.quantize_dynamic(mlp()), gq.quantize_dynamic(mlp(), gq.Config("uint4"))
    q[0].load_state_dict(source[0].state_dict())
    assert_same_bits(q[0](x := torch.randn(4, 32)), source[0](x))


@pytest.mark.parametrize("kind", [Sample, Stock])
def test_a_state_with_the_same_schemes_is_copied_into_the_graph_as_it_is(kind):
    config = gq.Config(rotate=False, skip=["square", "k"], probe=False)
    q, model = through("graph", kind(), config), kind()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.1)
    source = through("graph", model, config)
    assert not torch.allclose(q(IDS), source(IDS))
    with calls_of(loading, "convert") as conversions:
        q.load_state_dict(source.state_dict())
    assert not conversions.called
    assert_same_bits(q(IDS), source(IDS))


def smoothed(spread, x):
    model = nn.Sequential(nn.Linear(128, 32))
    model[0].weight.data *= torch.logspace(-spread, spread, 128)
    # Without an override, such a first layer would stay in float.
    config = gq.Config(overrides={"0": {}})
    return gq.quantize(model, x, config=config, data=[x * torch.logspace(spread, -spread, 128)])


def calibrated(spread, x):
    return gq.calibrate(Net(lambda m, x: m.a(m.a(x)), a=nn.Linear(128, 128)), [x * (1 + spread)])


@pytest.mark.parametrize(("build", "part"), [(smoothed, "rotation"), (calibrated, "input_scale")])
def test_other_rotations_and_ranges_are_copied_in_too(build, part):
    x = torch.randn(64, 128)
    q, source = build(0, x), build(1, x)
    key = next(key for key in q.state_dict() if key.endswith(part))
    assert not q.state_dict()[key].equal(source.state_dict()[key])
    q(x)
    with calls_of(loading, "convert") as conversions:
        q.load_state_dict(source.state_dict())
    assert not conversions.called
    assert_same_bits(q(x), source(x))


def test_layers_that_share_a_rotation_can_take_two():
    x, config = torch.randn(8, 128), gq.Config(probe=False)
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)).eval()
    q = gq.quantize(model, x, config=config)
    source = gq.quantize(model, x, data=[x * torch.logspace(-1, 1, 128)])
    assert not torch.equal(*(source.state_dict()[f"{n}.weight.rotation"] for n in "01"))
    q.load_state_dict(source.state_dict())
    assert_same_bits(q(x), source(x))


def test_a_weight_that_is_held_in_several_forms():
    def build():
        def forward(m, x):
            return (
                m.fc(x) @ m.fc.weight + m.fc.weight.mean(0, keepdim=True) * x + m.fc.weight * x[:1]
            )

        return Net(forward, fc=nn.Linear(32, 32))

    x = torch.randn(32, 32)
    source, q = gq.quantize(build(), x, config=gq.Config("uint8")), gq.quantize(build(), x)
    q.load_state_dict(source.state_dict())
    assert_same_bits(q(x), source(x))


def test_branches_load():
    def build():
        def forward(m, x):
            return torch.cond(x.sum() > 0, lambda x: m.a(x), lambda x: m.b(m.a(x)), (x,))

        return Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16))

    x = torch.rand(2, 16)
    source, q = gq.quantize(build(), x, config=gq.Config("uint8", "token")), gq.quantize(build(), x)
    assert {key.split(".")[0] for key in q.state_dict()} == {"a", "b"}
    q.load_state_dict(source.state_dict())
    assert_same_bits([q(x), q(-x)], [source(x), source(-x)])


def test_a_graph_that_was_built_pass_by_pass():
    def build(config):
        graph = gq.passes.normalize(fx.symbolic_trace(nn.Sequential(nn.LayerNorm(32), mlp())))
        gq.passes.rewrite_linear(gq.passes.insert_choose_qparams(graph, config), config)
        return gq.passes.fuse(graph)

    source, q, x = build(gq.Config("uint4", "token")), build(gq.Config()), torch.randn(3, 32)
    assert {"0.weight", "1.0.weight.codes", "1.2.bias"} <= source.state_dict().keys()
    q.load_state_dict(source.state_dict())
    assert_same_bits(q(x), source(x))


def test_torchscript_refuses_another_scheme():
    x = torch.randn(3, 32)
    ours, theirs = (reloaded(gq.quantize(mlp(), x, config=gq.Config(w))) for w in ("int8", "uint8"))
    with pytest.raises(gq.GraphQuantError, match="another scheme"):
        ours.load_state_dict(theirs.state_dict())
