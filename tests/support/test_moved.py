import importlib
import pickle

import pytest

import graph_quant as gq
from graph_quant._support.moved import MOVED


@pytest.mark.parametrize("old", MOVED)
def test_an_old_name_gives_the_same_module(old):
    assert importlib.import_module(old) is importlib.import_module(MOVED[old])
    assert importlib.import_module(old).__name__ == MOVED[old]


def test_a_pickle_finds_a_class_that_moved():
    assert pickle.loads(b"cgraph_quant.errors\nGraphQuantError\n.") is gq.GraphQuantError
    assert pickle.loads(b"cgraph_quant.observers\nMinMaxObserver\n.") is gq.observers.MinMaxObserver
