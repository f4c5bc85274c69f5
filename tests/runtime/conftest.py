import shutil

import pytest
from saved_programs import STORED

import graph_quant_runtime as runtime


@pytest.fixture
def stored(tmp_path):
    """A copy of the stored programs, which a test may change."""
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.fixture(scope="session")
def chat():
    return runtime.load(STORED / "chat", 2)


@pytest.fixture(scope="session")
def embedder():
    return runtime.load(STORED / "embedder", 2)
