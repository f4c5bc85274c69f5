"""The steps that only `decode` has, against their references."""

import pytest
import torch

from graph_quant.program.native_steps import FUNCTIONS, ROW_STEPS
from graph_quant.program.program import Slot
from graph_quant.program.text import step_text
from helpers import ops

X, INDICES, MASK = Slot(0), Slot(1), Slot(2)
CALLS = [
    *(("apply", X, name) for name in FUNCTIONS),
    *((name, X, other) for name in ("div", "maximum", "minimum") for other in (0.5, MASK)),
    ("fill", X, MASK, -3.0),
    ("fill", X, None, 0.0),
    ("mark", INDICES, 2, 12),
    ("pick", X, 12, INDICES),
    *(("reduce", X, *sizes, name) for name in ("sum", "max") for sizes in ((12, 1), (4, 9))),
    ("top_k", X, 12, 5),
]


def run(name, *operands):
    # Rounded, so that some values are equal and some are zero.
    x = (torch.randn(3, 1, 72) * 3).round() / 2
    x[0, 0, 5], x[1, 0, 7] = torch.nan, 30
    inputs = [x, torch.randint(12, (3, 1, 12)).float(), torch.randint(2, (3, 1, 72)).float()]
    steps = (
        step_text(3, "inputs") + step_text(1, name, operands) + step_text(0, "return", [Slot(3)])
    )
    return ops.run(steps, inputs, [])[0], [
        inputs[x.index] if type(x) is Slot else x for x in operands
    ]


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_a_step_gives_what_its_reference_does(call):
    found, operands = run(*call)
    torch.testing.assert_close(found, ROW_STEPS[call[0]](*operands), equal_nan=True)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (("pick", X, 12, X), "out of range"),
        (("mark", INDICES, 2, 3), "out of range"),
        (("top_k", X, 12, 13), "out of range"),
        (("reduce", X, 7, 1, "sum"), "stretches"),
        (("read_memory", None, 0, 1), "only decode"),
    ],
)
def test_a_damaged_program_is_refused(call, cause):
    with pytest.raises(RuntimeError, match=cause):
        run(*call)
