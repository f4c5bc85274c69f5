"""Each architecture is held to floors of its own, and to its row in docs/architectures.md."""

import functools

import pytest
import transformers
from architectures import measure, published, textbook_db
from packaging.version import Version
from zoo import ZOO

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", ZOO)]
measured = functools.cache(measure)
# The page says why the native loop cannot take these.
IN_THE_LIBRARYS_LOOP = {"qwen3_vl"}
# On the measured text, rounding gives one token another expert, and later tokens attend to it.
UNSTABLE_ROUTING = {"qwen3_moe"}


@pytest.fixture(autouse=True)
def _with_a_recent_transformers():
    if Version(transformers.__version__) < Version(published()[1]):
        pytest.skip("the zoo is of a newer transformers")


def test_it_is_about_as_close_as_textbook_int8_and_generates_natively(name):
    found = measured(name)
    assert found.share > 0.9
    # Weights that are safe for AVX2's pairs cost up to 2 dB, and the two use other tokens.
    assert found.db > textbook_db(name) - (9 if name in UNSTABLE_ROUTING else 4.5)
    if ZOO[name].generates and name not in IN_THE_LIBRARYS_LOOP:
        assert (found.loop, found.outside) == ("native", 0)


def test_it_keeps_to_its_row(name):
    rows, version = published()
    found, row = measured(name), rows[name]
    assert found.share > row.share - 0.001
    # The probe's last bits differ between CPUs, and with them each weight's rounding.
    assert found.db > row.db - 3
    assert found.loop == row.loop
    # A later release of the library may add a few ops of its own.
    assert found.outside <= row.outside + (0 if transformers.__version__ == version else 8)
    if transformers.__version__ == version:
        assert {*found.commonest.split(", ")} <= {*row.commonest.split(", "), ""}
