"""The programs that earlier releases stored still run, with their old results."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

import graph_quant as gq
import graph_quant.hf
from graph_quant.files.programs import PROGRAM_VERSION
from graph_quant.files.save_load import examine
from tools.make_program_fixtures import FIXTURES, ROWS, TEXTS, results

pytestmark = pytest.mark.parametrize("version", range(1, PROGRAM_VERSION + 1))


def test_the_runtime_gives_the_stored_results(version):
    expected, found = (
        np.load(FIXTURES / f"v{version}/expected.npz"),
        results(FIXTURES / f"v{version}"),
    )
    assert found.keys() == {*expected}
    for name in ("tokens", "answer"):
        assert found.pop(name) == expected[name].tolist()
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-4, atol=1e-6)


def test_graph_quant_and_the_libraries_open_them(version):
    folder = FIXTURES / f"v{version}"
    expected = np.load(folder / "expected.npz")
    tags = gq.load(folder / "graph.gq")(torch.from_numpy(ROWS))["tags"]
    np.testing.assert_allclose(tags, expected["tags"], rtol=1e-4)
    assert examine(folder / "graph.gq").summary.quantized
    embedder = SentenceTransformer(str(folder / "embedder"), device="cpu")
    assert ((embedder.encode_query(TEXTS) * expected["vectors"]).sum(1) > 0.999).all()
