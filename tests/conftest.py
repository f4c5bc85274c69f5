import gc
import logging
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import graph_quant as gq
from graph_quant.engine import plans, strategy
from graph_quant.ops import native

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Under pytest's log capture, torch would build a record of every step of each export.
logging.getLogger("torch.__trace").disabled = True
if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker has a core. The tests of threads ask for their own.
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class _Faults(logging.Handler):
    def __init__(self):
        super().__init__()
        self.errors = []

    def emit(self, record):
        if record.exc_info:
            self.errors.append(record.exc_info[1])


@pytest.fixture(autouse=True)
def survived_faults():
    """Fails a test in which compiling logged an error and fell back to a slower way.

    Its results would still be right. A test that causes such an error takes it out of this list.
    """
    log, handler = logging.getLogger("graph_quant"), _Faults()
    level = log.level
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    yield handler.errors
    log.removeHandler(handler)
    log.setLevel(level)
    if handler.errors:
        raise AssertionError("compiling fell back after this error") from handler.errors[0]


@pytest.fixture(autouse=True)
def _fusing_tiny_models(request, monkeypatch):
    """Makes `compile` fuse and replay the tests' models, which are too small to gain by it."""
    if "real_costs" not in request.keywords:
        monkeypatch.setattr(plans, "is_worth_fusing", lambda trace: True)
        monkeypatch.setattr(strategy, "LEAST_REPLAYED_MODULES", 0)


@pytest.fixture(params=native.available_paths())
def path(request):
    """Runs the test on each kernel path, the reference included."""
    with gq.use_kernels(request.param):
        yield request.param


@pytest.fixture(params=["graph", "dynamic"])
def quantize(request):
    """Each entry point, as `quantize(model, *example_args, **example_kwargs)`."""

    def through(model, *args, **kwargs):
        if request.param == "graph":
            return gq.quantize(model, args, kwargs)
        return gq.quantize_dynamic(model)

    through.is_graph = request.param == "graph"
    return through


def pytest_collection_finish():
    """Export makes millions of objects, and each full collection would walk all of the imports."""
    gc.freeze()
    gc.set_threshold(50_000)
