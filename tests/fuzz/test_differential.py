"""Every form of a random model against the float one, at other shapes than the example's.

GRAPH_QUANT_FUZZ=N runs N unseeded examples in place of the seeded few.
"""

import copy
import os
import re

import pytest
import torch
from hypothesis import Phase, event, given, settings
from hypothesis import strategies as st

import graph_quant as gq
from fuzz.programs import Model, inputs, programs, shapes
from graph_quant._support.tensors import is_dense
from helpers import assert_close, reloaded

EXAMPLES = int(os.environ.get("GRAPH_QUANT_FUZZ", 0))
pytestmark = pytest.mark.slow


def call(form, given):
    """The outputs, and the inputs as the call left them."""
    given = {name: x.clone() for name, x in given.items()}
    outputs = form(**given)
    return outputs, [*(y.clone() for y in outputs.values()), *given.values()]


def saved_forms(q, program, folder):
    for name in ("model.pt2", "model.safetensors"):
        gq.save(q, folder / name)
    with torch.device("meta"):
        skeleton = Model(program)
    return {
        "TorchScript": reloaded(q),
        "program": gq.load(folder / "model.pt2"),
        "safetensors": gq.load(folder / "model.safetensors", model=skeleton),
    }


# An example takes seconds, so shrinking one would take an hour.
@settings(max_examples=EXAMPLES or 5, derandomize=not EXAMPLES, phases=[Phase.generate])
@given(programs, shapes, st.lists(shapes, min_size=3, max_size=3))
@torch.no_grad()
def test_every_form_agrees(tmp_path_factory, program, example, others):
    model, first = Model(program), inputs(example, program.dtype)
    fused, unfused = (
        gq.quantize(model, (), first, config=gq.Config(fuse=x)) for x in (True, False)
    )
    adopted = copy.deepcopy(fused)
    adopted.load_state_dict(
        gq.quantize(model, (), first, config=gq.Config("uint8", "token")).state_dict()
    )
    exact = saved_forms(fused, program, tmp_path_factory.mktemp("fuzz"))
    close = {"unfused": unfused, "adopted": adopted, "portable": reloaded(fused, portable=True)}
    # An exported program runs the graph's nodes, whose last bits are not the native steps'.
    exported, by_nodes = exact.pop("program"), copy.deepcopy(fused)
    close["drop-in"] = gq.quantize_dynamic(model)
    close["compiled"] = gq.compile(gq.quantize_dynamic(model))
    for shape in (example, *others):
        given = inputs(shape, program.dtype)
        try:
            outputs, found = call(fused, given)
        except gq.GraphQuantError as refusal:
            # Only a branch, or a write whose reach depends on the sizes, may rule a shape out.
            assert shape != example
            assert re.search("holds only for input shapes|with such an example", str(refusal))
            assert any(
                step[0] in ("branch", "in place", "write through a view", "assign", "buffer")
                for step in program.steps
            )
            event("refused a shape")
            continue
        float_outputs, expected = call(model, given)
        assert_close(found, expected, 0.06)
        for name, y in float_outputs.items() if shape == example else ():
            assert not is_dense(y) or y.is_contiguous() == outputs[name].is_contiguous()
        for form in close.values():
            assert_close(call(form, given)[1], expected, 0.06)
        for form in exact.values():
            assert_close(call(form, given)[1], found, 1e-6)
        # Under any mode, a graph runs node by node.
        with torch.device("cpu"):
            of_nodes = call(by_nodes, given)[1]
        assert_close(call(exported, given)[1], of_nodes, 1e-6)
    assert "a fault in graph-quant" not in str(gq.summary(close["compiled"]))
