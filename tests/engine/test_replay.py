"""A repeated call of a library's model skips its Python, for as long as that changes nothing."""

import contextlib
import copy
import ctypes
import functools
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from compiled_models import pair, tiny_pair
from tiny_models import tiny
from torch import nn
from torch.nn import functional as F
from transformers.models.bert import modeling_bert

import graph_quant as gq
from graph_quant.engine.recorder import Recorder
from helpers import assert_close, assert_same_bits, calls_of, eager_notes


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def replayed(call):
    """The result of a call that runs none of the model's Python."""
    for _ in range(6):
        call()
    with calls_of(Recorder, "call") as recorded:
        result = call()
    assert not recorded.called
    return result


@pytest.mark.parametrize("name", ["bert", "llama", "t5", "vit"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_a_replay_gives_what_the_recorded_call_gave(name, mode):
    _, fast, inputs = tiny_pair(name)
    given, other = inputs(3, 7), inputs(3, 7)
    with mode():
        expected = fast(**given)
        replayed(lambda: fast(**other))
        found = replayed(lambda: fast(**given))
    assert type(found) is type(expected)
    assert_same_bits(found[0], expected[0])
    if name == "llama":
        layers = [x.past_key_values.layers[1] for x in (found, expected)]
        assert vars(layers[0]).keys() == vars(layers[1]).keys()
        assert_same_bits(*(x.keys for x in layers))


@pytest.mark.parametrize("name", ["bert", "distilbert", "mpnet", "llama", "t5"])
@pytest.mark.parametrize("batch", [1, 3])
def test_one_journal_serves_longer_and_shorter_texts_with_the_recorded_bits(name, batch):
    plain, fast, inputs = tiny_pair(name)
    if name == "t5":
        plain, fast = plain.encoder, fast.encoder

    def given(length):
        return {key: x for key, x in inputs(batch, length).items() if "decoder" not in key}

    calls = [given(length) for length in (5, 3, 17, 40, 17, 6)]
    expected = [copy.deepcopy(fast)(**call)[0] for call in calls]
    for length in (9, 11):
        fast(**given(length))
    with calls_of(Recorder, "call") as recorded:
        found = [fast(**call)[0] for call in calls]
    assert not recorded.called
    assert_same_bits(found, expected)
    assert_close(fast(**(one_token := given(1)))[0], plain(**one_token)[0], 0.02)


def test_a_text_that_is_too_long_for_the_model_gives_the_models_error():
    plain, fast, inputs = tiny_pair("bert")
    replayed(lambda: fast(**inputs(1, 9)))
    given = inputs(1, plain.config.max_position_embeddings + 1)
    for model in (plain, fast):
        with pytest.raises(RuntimeError, match="size of"):
            model(**given)
    with pytest.raises((IndexError, RuntimeError), match="range"):
        fast(**inputs(1, 9) | {"input_ids": torch.full((1, 9), 10**6)})
    with calls_of(Recorder, "call") as recorded:
        fast(**inputs(1, 12))
    assert not recorded.called


def test_a_model_that_reads_the_length_as_a_number_gets_a_journal_for_each():
    plain, fast, inputs = tiny_pair("bert")
    for model in (plain, fast):
        layer(model).chunk_size_feed_forward = 2
    for length in (4, 8, 6):
        given = inputs(1, length)
        assert_close(
            replayed(lambda given=given: fast(**given)).logits, plain(**given).logits, 0.01
        )
    with pytest.raises(ValueError, match="multiple of the chunk size"):
        fast(**inputs(1, 5))


def test_a_length_that_the_model_keeps_is_a_plain_number():
    _, fast, inputs = tiny_pair("bert")
    stock = modeling_bert.BertIntermediate.forward

    def forward(self, hidden_states):
        self.last_shape, self.last_length = hidden_states.shape, hidden_states.shape[1]
        return stock(self, hidden_states)

    # With the library's globals, it counts as the library's code.
    own = types.FunctionType(forward.__code__, vars(modeling_bert), closure=forward.__closure__)
    with mock.patch.object(modeling_bert.BertIntermediate, "forward", own):
        for length in (5, 6, 7, 8):
            fast(**inputs(1, length))
            part = layer(fast).intermediate
            assert [*map(type, (*part.last_shape, part.last_length))] == [int] * 4
            assert part.last_length == length


def test_a_native_tracer_is_left_in_place():
    _, fast, inputs = tiny_pair("bert")
    given, lines, earlier = inputs(1, 5), [], sys.gettrace()
    tracer = ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(
        lambda *_: lines.append(1) or 0
    )
    ctypes.pythonapi.PyEval_SetTrace(tracer, ctypes.py_object(object()))
    try:
        replayed(lambda: fast(**given))
        lines.clear()
        inputs(1, 5)
    finally:
        sys.settrace(earlier)
    assert lines


def test_a_replay_follows_the_branch_that_the_values_choose():
    plain, fast, inputs = tiny_pair("bert")
    padded = inputs(3, 8)
    whole = padded | {"attention_mask": torch.ones(3, 8, dtype=torch.int64)}
    replayed(lambda: fast(**whole))
    for given in (padded, whole, padded):
        assert_close(fast(**given).logits, plain(**given).logits, 0.01)
    assert not torch.allclose(plain(**padded).logits, plain(**whole).logits, rtol=0.05)
    with pytest.raises((IndexError, RuntimeError), match="range"):
        fast(**whole | {"input_ids": whole["input_ids"] + 1000})


def layer(model):
    return model.bert.encoder.layer[0]


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) * 2 + 0.5)


def patched(owner, name):
    return lambda model: mock.patch.object(owner, name, doubled(getattr(owner, name)))


def another_attention(model):
    functions = transformers.AttentionInterface._global_mapping
    stock = functions["sdpa"]
    return mock.patch.dict(functions, sdpa=lambda *a, **k: (stock(*a, **k)[0] * 9, None))


def reverse_layers(model):
    layers = model.bert.encoder.layer
    layers[0], layers[1] = layers[1], layers[0]


def scale_with_other_data(model):
    weight = layer(model).output.LayerNorm.weight
    weight.data = torch.linspace(-2, 2, len(weight))


@contextlib.contextmanager
def other_code(model):
    function = transformers.activations.GELUActivation.forward
    stock, function.__code__ = function.__code__, nn.Identity.forward.__code__
    try:
        yield
    finally:
        function.__code__ = stock


# Each gives None, or a context that undoes it.
CHANGES = {
    "attribute": lambda m: setattr(layer(m).attention.self, "scaling", -3.0),
    "config": lambda m: setattr(m.config, "is_decoder", True),
    "function": lambda m: setattr(layer(m).intermediate, "intermediate_act_fn", nn.Sigmoid()),
    "class of a layer": lambda m: setattr(layer(m).output.LayerNorm, "__class__", nn.Tanh),
    "order": reverse_layers,
    "write": lambda m: layer(m).output.LayerNorm.weight.neg_(),
    "data": scale_with_other_data,
    "buffer": lambda m: setattr(m.bert.embeddings, "position_ids", torch.zeros(1, 512).long()),
    "hook": lambda m: layer(m).output.register_forward_hook(lambda *given: -given[2]),
    "global hook": lambda m: nn.modules.module.register_module_forward_hook(
        lambda module, _, y: y.cos() if isinstance(module, nn.LayerNorm) else y
    ),
    "method": patched(modeling_bert.BertIntermediate, "forward"),
    "function of torch": patched(F, "layer_norm"),
    "method of Tensor": patched(torch.Tensor, "contiguous"),
    "global": patched(modeling_bert, "apply_chunking_to_forward"),
    "registry": another_attention,
    "code": other_code,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_a_replay_is_followed(change):
    model, inputs = tiny("bert")
    for name, weight in model.named_parameters():
        if name.endswith("dense.weight"):
            nn.init.normal_(weight, std=0.15)
    (plain, fast), given, results = pair(model), inputs(3, 7), []
    before = replayed(lambda: fast(**given).logits)
    for model in (plain, fast):
        undo = CHANGES[change](model)
        with undo if hasattr(undo, "__exit__") else contextlib.nullcontext():
            results.append([model(**given).logits for _ in range(5)])
    assert_close(results[1], results[0], 0.03)
    assert (results[0][0] - before).norm() > 0.1 * before.norm()


def test_a_patch_with_no_ops_of_its_own_runs_at_every_call():
    _, fast, inputs = tiny_pair("bert")
    given = inputs(2, 5)
    with calls_of(modeling_bert, "apply_chunking_to_forward") as patch:
        for _ in range(8):
            fast(**given)
    assert patch.call_count == 16
    assert "the model's Python at each call, because it calls" in eager_notes(fast)


def test_an_array_that_the_model_holds_is_read_anew():
    plain, fast, inputs = tiny_pair("bert")
    given, switch = inputs(2, 5), np.zeros(1, bool)
    for model in (plain, fast):
        vars(model.config)["is_decoder"] = switch
    before = [fast(**given).logits for _ in range(5)][-1]
    switch[0] = True
    assert not fast(**given).logits.equal(before)
    assert_close(fast(**given).logits, plain(**given).logits, 0.01)


def test_adapters_are_followed():
    model, inputs = tiny("bert")
    config = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    plain = peft.get_peft_model(gq.quantize_dynamic(model), config).eval()
    fast, given = gq.compile(copy.deepcopy(plain)), inputs(2, 5)
    replayed(lambda: fast(**given))
    results = []
    for model in (plain, fast):
        layer(model.base_model.model).attention.self.value.scaling["default"] = 40.0
        results.append([model(**given).logits])
        with model.disable_adapter():
            results[-1].append(model(**given).logits)
    assert_close(results[1], results[0], 0.01)


def test_a_parameter_that_starts_to_be_trained_gets_its_gradient():
    _, fast, inputs = tiny_pair("bert")
    given, gain = inputs(2, 5), nn.Parameter(torch.ones(64), requires_grad=False)
    layer(fast).output.LayerNorm.weight = gain
    with torch.enable_grad():
        replayed(lambda: fast(**given))
        gain.requires_grad_()
        assert torch.autograd.grad(fast(**given).logits.sum(), gain)[0].any()


def test_the_outputs_of_two_replays_share_nothing():
    _, fast, inputs = tiny_pair("bert")
    given = inputs(2, 5) | {"output_hidden_states": True}
    first = replayed(lambda: fast(**given))
    expected = copy.deepcopy(first)
    for x in (first.logits, *first.hidden_states):
        x.zero_()
    assert_same_bits(fast(**given), expected)


def test_threads_share_the_journals():
    _, fast, inputs = tiny_pair("bert")
    calls = [inputs(2, 4 + n % 3) for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda given: fast(**given).logits, calls))
    assert_same_bits(found, [fast(**given).logits for given in calls])


def test_a_cache_that_requires_a_gradient_gets_it():
    _, fast, inputs = tiny_pair("llama")
    ids = inputs(1, 6)["input_ids"]
    cache = fast(ids[:, :5]).past_key_values
    with torch.enable_grad():
        replayed(lambda: fast(ids[:, 5:], past_key_values=copy.deepcopy(cache)))
        keys = cache.layers[0].keys.requires_grad_()
        logits = fast(ids[:, 5:], past_key_values=cache).logits
        assert torch.autograd.grad(logits.sum(), keys)[0].any()


def test_a_model_in_training_mode_is_not_replayed():
    _, fast, inputs = tiny_pair("llama")
    given = inputs(2, 5)
    for _ in range(4):
        fast.train()(**given)
    assert "it is in training mode" in eager_notes(fast)


def test_other_code_that_ran_once_does_not_hold_replays_back():
    _, fast, inputs = tiny_pair("bert")
    given = inputs(2, 5)
    fast(**given)
    with calls_of(modeling_bert, "apply_chunking_to_forward"):
        fast(**given)
    replayed(lambda: fast(**given))


def test_setting_what_is_set_already_stops_no_replay():
    """sentence-transformers calls `eval()` before each batch."""
    _, fast, inputs = tiny_pair("bert")
    given = inputs(1, 7)
    assert_same_bits(replayed(lambda: fast.eval()(**given)), fast(**given))
