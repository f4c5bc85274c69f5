import pickle

import pytest

import graph_quant as gq
from graph_quant.graph.origins import Place
from graph_quant.ops import stock_ops
from helpers import run_python


@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        ("errors", "GraphQuantError", gq.GraphQuantError),
        ("observers", "MinMaxObserver", gq.observers.MinMaxObserver),
        ("analysis.report", "Report", gq.Report),
        ("stock_ops", "linear", stock_ops.linear),
        ("portable.stock_ops", "patches", stock_ops.patches),
        ("state.places", "Place", Place),
    ],
)
def test_a_pickle_finds_what_has_moved(module, name, expected):
    assert pickle.loads(f"cgraph_quant.{module}\n{name}\n.".encode()) is expected


@pytest.mark.slow
def test_a_pickle_may_be_the_first_to_import_the_package():
    script = "import pickle; print(pickle.loads(b'cgraph_quant.state.places\\nPlace\\n.'))"
    assert "graph.origins.Place" in run_python(script).stdout
