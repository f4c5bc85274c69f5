"""Each architecture is held to its row in docs/architectures.md."""

import pytest
import transformers
from architectures import measure, published
from packaging.version import Version
from zoo import ZOO


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_an_architecture_keeps_to_its_row(name):
    rows, version = published()
    if Version(transformers.__version__) < Version(version):
        pytest.skip("the table is of a newer transformers")
    found, row = measure(name), rows[name]
    assert found.share > max(row.share - 0.001, 0.9)
    # The probe's last bits differ between CPUs, and with them each weight's rounding.
    assert found.db > row.db - 3
    assert found.loop == row.loop
    # A later release of the library may add a few ops of its own.
    assert found.outside <= row.outside + (0 if transformers.__version__ == version else 8)
