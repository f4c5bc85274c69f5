"""A program's text, its bundled form, and what is kept of its steps."""

import torch

import graph_quant as gq
from graph_quant.program.native_steps import with_references
from graph_quant.program.program import ProgramBuilder, Step, needed_steps
from graph_quant.program.running import BoundProgram, bundled
from graph_quant.program.text import from_text, to_text
from graph_quant.quantized_graph.script_source import program_of
from helpers import assert_same_bits, mlp, ops


def native_steps():
    """Returns a builder with every kind of operand, its last tensor, and a size that it read."""
    builder = ProgramBuilder()
    x = builder.add_input("x")
    width = builder.add_input("width", is_size=True)
    y = builder.call("norm", x, builder.add_weight("gain"), None, 1e-5, True)
    y = builder.call("reshape", builder.call("activate", y, "relu"), [-1, width])
    rows = builder.call("sym_size", y, 0, is_size=True)
    y = builder.call("to", builder.call("reshape", y, [rows, 2, -1]), torch.bfloat16)
    return builder, y, rows


def test_a_program_survives_its_text():
    builder, y, _ = native_steps()
    program = builder.build([y])
    read = from_text(to_text(program), size_count=1)
    assert to_text(read) == to_text(program)
    x, gain = torch.randn(3, 8), torch.randn(8)
    # The text has the tensors first, and then the sizes.
    found = with_references(read).run(x, gain, 4)
    assert_same_bits(found, with_references(program).run(x, 4, gain))


def test_a_bundled_program_gives_the_bits_of_the_references():
    builder, y, _ = native_steps()
    program = builder.build([y])
    runnable = bundled(program)
    assert [step.op for step in runnable.steps].count(ops.run.default) == 1
    assert not any(step.is_native for step in runnable.steps)
    x, gain = torch.randn(3, 8), torch.randn(8)
    expected = with_references(program).run(x, 4, gain)
    assert_same_bits(runnable.run(x, 4, gain), expected)
    assert_same_bits(BoundProgram(program, runnable, [gain])(x, 4), expected)


def test_guards_and_effects_are_kept_with_what_they_read():
    builder = ProgramBuilder()
    x = builder.add_input("x")
    builder.guard(bool, builder.call(len, x))
    builder.call(print, builder.call(repr, x), has_effect=True)
    builder.call(abs, builder.call(sum, x))
    builder.steps.append(Step(id, (x,)))
    kept = needed_steps(builder.steps, builder.call(max, x))
    assert [step.op for step in kept] == [len, bool, repr, print, max]


def test_a_quantized_graph_prints_as_a_program():
    q = gq.quantize(mlp(), torch.randn(4, 32))
    program = program_of(q)
    lines = str(program).splitlines()
    assert lines[0] == "input %0 = input"
    assert {*program.weights.values()} == {name for name, _ in q.named_buffers()}
    for slot, name in program.weights.items():
        assert f"weight {slot} = {name}" in lines
    assert any(line.startswith("guard ") and "check_tensor(%0" in line for line in lines)
    assert any(" = dynamic_linear(" in line and "'gelu'" in line for line in lines)
    assert lines[-1].startswith("return %")
