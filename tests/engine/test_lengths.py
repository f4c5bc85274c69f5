import operator

from hypothesis import given
from hypothesis import strategies as st

from graph_quant.engine.replay.lengths import Horizon, length_or_int

numbers = st.integers(-40, 40)
comparisons = st.sampled_from([getattr(operator, x) for x in "eq ne lt le gt ge".split()])
formulas = st.sampled_from(
    [
        lambda n, c: n + c,
        lambda n, c: c - n,
        lambda n, c: -n * c,
        lambda n, c: max(n - c, 0),
        lambda n, c: abs(n - c) + n,
        lambda n, c: n // 3,
        lambda n, c: n % 4,
        lambda n, c: n * n,
        lambda n, c: n / 2,
        lambda n, c: len(range(n)),
        lambda n, c: n if isinstance(n, int) else c,
    ]
)


@given(st.integers(1, 40), formulas, numbers, comparisons, numbers)
def test_what_python_finds_out_holds_up_to_the_horizon(start, formula, constant, compare, limit):
    horizon = Horizon(512, start - 1)
    answer = compare(formula(length_or_int(start, 1, horizon), constant), limit)
    for tokens in range(-horizon.fewer, horizon.more + 1):
        assert compare(formula(start + tokens, constant), limit) is answer


def test_the_horizon_is_the_last_token_before_a_branch_turns():
    horizon = Horizon(512)
    assert length_or_int(5, 1, horizon) + 1 < 20
    assert (horizon.more, horizon.reason) == (13, "")
