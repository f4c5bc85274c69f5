"""A compiled model against the uncompiled one, while both are changed between their calls.

GRAPH_QUANT_FUZZ=N runs N unseeded examples in place of the seeded few.
"""

import contextlib
import copy
import os

import pytest
import torch
from compiled_models import pair
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import tiny
from torch import nn

from fuzz.programs import Model, inputs, programs, shapes, steps
from helpers import assert_close, eager_notes

EXAMPLES = int(os.environ.get("GRAPH_QUANT_FUZZ", 0))
pytestmark = pytest.mark.slow
modes = st.sampled_from([torch.no_grad, torch.no_grad, torch.inference_mode])


def tensors_in(result):
    cache = result.get("past_key_values")
    layers = getattr(cache, "self_attention_cache", cache).layers if cache else []
    cached = [x for layer in layers for x in (layer.keys, layer.values)]
    plain = [x for x in result.values() if isinstance(x, torch.Tensor)]
    return [*plain, *result.get("hidden_states", ()), *cached]


def sharing(tensors):
    addresses = [x.untyped_storage().data_ptr() for x in tensors]
    return [*map(addresses.index, addresses)]


def strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def some(model, kind, n):
    modules = [x for x in model.modules() if kind in type(x).__name__]
    return modules[n % len(modules)]


def keep_outputs(model, kept, n):
    some(model, "Linear", n).register_forward_hook(lambda _, __, y: kept.append(y))


def set_data(model, kept, n):
    weight = some(model, "Norm", n).weight
    weight.data = weight.data.flip(0) * 0.9


def edit_an_output(model, kept, n):
    with contextlib.suppress(RuntimeError):
        for x in kept[-1 - n :][:1]:
            x.mul_(-0.5)


def patch_forward(model, kept, n):
    layer = some(model, "Norm", n)
    layer.forward = lambda x, stock=layer.forward: stock(x).roll(1, -1)


# Each takes a model, the tensors that its caller holds, and a number.
CHANGES = {
    "nothing": lambda m, kept, n: None,
    "hook": lambda m, kept, n: some(m, "Linear", n).register_forward_hook(lambda *x: x[2] * 0.5),
    "keep": keep_outputs,
    "write": lambda m, kept, n: some(m, "Norm", n).weight.data.mul_(-0.9),
    "data": set_data,
    "parameter": lambda m, kept, n: setattr(
        some(m, "Norm", n), "weight", nn.Parameter(some(m, "Norm", n).weight.detach().cos())
    ),
    "epsilon": lambda m, kept, n: vars(some(m, "Norm", n)).update(eps=0.5, variance_epsilon=0.5),
    "edit": edit_an_output,
    "patch": patch_forward,
}
changes = st.tuples(st.sampled_from(list(CHANGES)), st.integers(0, 9))


class Twins:
    """The two models, each with all the tensors that it has given."""

    def __init__(self, model):
        self.models, self.kept = pair(model), ([], [])

    @torch.no_grad()
    def change(self, name, n):
        for model, kept in zip(self.models, self.kept, strict=True):
            CHANGES[name](model, kept, n)

    def call(self, given, mode, tolerance):
        results = []
        for model, kept in zip(self.models, self.kept, strict=True):
            with mode():
                own = copy.deepcopy(given)
                tensors = tensors_in(model(**own))
            results.append(tensors + [x for x in own.values() if isinstance(x, torch.Tensor)])
            kept += tensors
        expected, found = results
        assert {*map(type, self.kept[1])} == {torch.Tensor}
        assert_close([*found, *self.kept[1]], [*expected, *self.kept[0]], tolerance)
        assert [*map(strides, found)] == [*map(strides, expected)]
        assert sharing(self.kept[1]) == sharing(self.kept[0])
        assert "a fault" not in eager_notes(self.models[1])


@settings(max_examples=EXAMPLES or 40, derandomize=not EXAMPLES)
@given(programs, modes, st.lists(st.tuples(shapes, changes, st.none() | steps), max_size=6))
def test_a_model_of_random_steps(program, mode, turns):
    twins = Twins(Model(program))
    for shape, change, step in turns:
        with mode():
            twins.call(inputs(shape, program.dtype), mode, 0.04)
            twins.change(*change)
            for model in twins.models if step else ():
                model.program.steps[change[1] % len(program.steps)] = step
                model.linears[0], model.linears[2] = model.linears[2], model.linears[0]
                model.gain.data = model.gain.data.roll(1)


@settings(max_examples=EXAMPLES // 8 or 6, derandomize=not EXAMPLES)
@given(
    st.sampled_from(["bert", "distilbert", "gpt2", "llama", "mistral", "t5", "vit", "whisper"]),
    modes,
    st.lists(st.tuples(shapes, changes, st.booleans()), min_size=2, max_size=4),
)
def test_a_librarys_model_whose_calls_are_replayed(name, mode, turns):
    torch.manual_seed(0)
    model, make_inputs = tiny(name)
    twins = Twins(model)
    for shape, change, gives_states in turns:
        for turn in range(6):
            twins.call(make_inputs(*shape) | {"output_hidden_states": gives_states}, mode, 0.04)
            if turn == 4:
                twins.change(*change)
