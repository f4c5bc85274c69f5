"""A call whose argument nests very deeply or contains itself runs, and is not replayed."""

import collections

import pytest
import torch
import transformers
from compiled_models import net_pair, tiny_pair

from graph_quant._support.errors import MOST_LEVELS
from graph_quant.engine.replay.call_state import Loop
from graph_quant.engine.replay.journal import Journal
from helpers import assert_close, calls_of


def nested(levels):
    value = []
    for _ in range(levels):
        value = [value]
    return value


def twice_in_itself(container):
    container.extend([container, container])
    return container


ARGUMENTS = {
    "past the limit": lambda: nested(MOST_LEVELS + 1),
    "past the stack": lambda: nested(3000),
    "list in itself": lambda: twice_in_itself([]),
    # Only pytree looks into it.
    "deque in itself": lambda: twice_in_itself(collections.deque()),
}
with_each_argument = pytest.mark.parametrize("make", ARGUMENTS.values(), ids=ARGUMENTS)
in_both_modes = pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])


@with_each_argument
@in_both_modes
def test_a_librarys_model_is_not_replayed(make, mode):
    plain, fast, inputs = tiny_pair("bert")
    given = inputs(2, 5) | {"extra": make()}
    with mode(), calls_of(Journal, "replay") as replays:
        for _ in range(6):
            assert_close(fast(**given).logits, plain(**given).logits, 0.01)
    assert not replays.called


@torch.no_grad()
def test_an_argument_within_the_limit_is_replayed():
    _, fast, inputs = tiny_pair("bert")
    given = inputs(2, 5) | {"extra": nested(MOST_LEVELS // 2)}
    with calls_of(Journal, "replay") as replays:
        for _ in range(6):
            fast(**given)
    assert replays.called


@with_each_argument
@in_both_modes
def test_a_users_model_runs(make, mode):
    plain, fast = net_pair(lambda self, x, extra: self.b(self.a(x).relu()))
    x, extra = torch.randn(3, 32), make()
    with mode():
        assert_close(fast(x, extra), plain(x, extra), 0.01)


def test_generate_takes_a_cache_that_contains_itself():
    plain, fast, inputs = tiny_pair("llama")
    prompt, logits = inputs(1, 5)["input_ids"], []
    for model in (plain, fast):
        cache = transformers.DynamicCache()
        cache.itself = cache
        # With the user's cache, a callback makes `generate` take the library's own loop.
        output = model.generate(
            prompt,
            past_key_values=cache,
            logits_processor=[lambda _, scores: scores.index_fill(1, torch.tensor([7]), 1e4)],
            max_new_tokens=4,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logits.append(output.logits)
        assert cache.layers[0].keys.is_contiguous()
    assert_close(logits[1], logits[0], 0.02)


def test_a_list_of_callbacks_that_contains_itself_counts_as_the_users_code():
    assert Loop(torch.nn.Identity(), (), {"logits_processor": twice_in_itself([])}).has_callbacks
