"""A replay keeps what is the same each time, but only while it is."""

import copy

import pytest
import torch
from zoo import ZOO

import graph_quant as gq
from graph_quant.engine.replay.fixed_values import Seen, with_fixed_values
from graph_quant.engine.replay.journal import Expected, Journal, TensorLike, expect
from graph_quant.program.program import Program, Slot, Step
from helpers import assert_close, calls_of


@torch.no_grad()
def test_rotary_tables_are_kept_until_their_angles_change():
    architecture = ZOO["dinov3_vit"]
    plain = gq.quantize_dynamic(architecture.build(), gq.Config(probe=False))
    fast, given = gq.compile(copy.deepcopy(plain)), architecture.inputs(1, 9)
    for _ in range(4):
        before = fast(**given).last_hidden_state
    with calls_of(Step, "run") as replayed, calls_of(Journal, "replay") as journals:
        assert fast(**given).last_hidden_state.equal(before)
    assert journals.called
    assert not {call.args[0].op for call in replayed.call_args_list} & {torch.cos, torch.sin}
    for model in (plain, fast):
        next(x for name, x in model.named_buffers() if "inv_freq" in name).data.mul_(5)
    assert_close(fast(**given).last_hidden_state, plain(**given).last_hidden_state)
    assert (before - plain(**given).last_hidden_state).norm() > 0.05 * before.norm()


def call(function, result, *args):
    return Step(function, args, results=(Slot(result),))


INPUT, TABLE, SUM = Slot(0), Slot(1), Slot(2)
MAKE, READ = call(torch.ones, 1, 3), call(torch.add, 2, INPUT, TABLE)
# The actions, the place of one that writes to the table, the result, and how many actions stay.
JOURNALS = {
    "only read": ([MAKE, READ], None, SUM, 1),
    "returned": ([MAKE, READ], None, TABLE, 2),
    "written from the input": ([MAKE, call(torch.Tensor.add_, 1, TABLE, INPUT), READ], 1, SUM, 3),
    "written before it is read": ([MAKE, call(torch.Tensor.add_, 1, TABLE, 1), READ], 1, SUM, 1),
    "written after it is read": ([MAKE, READ, call(torch.Tensor.add_, 1, TABLE, 1)], 2, SUM, 3),
}


@pytest.mark.parametrize("name", JOURNALS)
def test_a_table_is_kept_only_if_nothing_can_change_it(name):
    actions, writer, result, left = JOURNALS[name]
    tensors = {slot: torch.ones(3) for slot in (INPUT, TABLE, SUM)}
    writes = {
        step: {tensors[TABLE].data_ptr()} if index == writer else set()
        for index, step in enumerate(actions)
    }
    journal = Journal(Program({INPUT: "x"}, {}, tuple(actions), result), 0, 0, [])
    assert len(with_fixed_values(journal, Seen(tensors, writes)).program.steps) == left


def test_a_joined_guard_finds_a_wrong_shape_before_any_effect():
    tokens, effects = Slot(0, is_size=True), []
    pick, double = call(torch.nonzero, 1, INPUT), call(torch.add, 2, TABLE, TABLE)
    expected = Expected([TensorLike((3, 1), None, torch.int64)])
    guards = [Step(expect, ([slot], expected, tokens), is_guard=True) for slot in (TABLE, SUM)]
    steps = pick, guards[0], double, guards[1], Step(effects.append, (SUM,), has_effect=True)
    seen = Seen({slot: torch.ones(3) for slot in (INPUT, TABLE, SUM)}, {pick: set(), double: set()})
    journal = Journal(Program({tokens: "tokens", INPUT: "x"}, {}, steps, SUM), 0, 0, [])
    program = with_fixed_values(journal, seen).program
    assert len(program.guards) == 1
    with pytest.raises(RuntimeError):
        program.run(0, torch.tensor([1, 0, 1]))
    assert not effects
    assert program.run(0, torch.ones(3)).flatten().tolist() == [0, 2, 4]
