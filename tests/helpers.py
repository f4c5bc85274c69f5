import contextlib
import io
import os
import pickletools
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import graph_quant as gq
from graph_quant.capture.call import named_tensors
from graph_quant.ops import native

ROOT = Path(__file__).parents[1]
ops = torch.ops.graph_quant
# What a graph raises in Python, and what it raises once lowered.
REFUSALS = (gq.GraphQuantError, torch.jit.Error)


class Net(nn.Module):
    """A model from a function of (self, *inputs) and the members that it uses."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if type(member) is torch.Tensor else member)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def mlp(width=32, hidden=64, out=16):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, out)).eval()


def relative_error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_close(found, expected, tolerance=0.03):
    """The same structure, shapes and dtypes, and a small relative L2 error."""
    if isinstance(expected, Mapping):
        assert list(found) == list(expected)
    found, expected = named_tensors(found), named_tensors(expected)
    assert len(found) == len(expected) > 0
    for a, (name, b) in zip(found.values(), expected.items(), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        assert torch.equal(a, b) or relative_error(a, b) < tolerance, name


def assert_same_bits(found, expected):
    pairs = zip(named_tensors(found).values(), named_tensors(expected).values(), strict=True)
    for a, b in pairs:
        if a.dtype.is_floating_point and a.dtype.itemsize == 1:
            a, b = a.float(), b.float()
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)


def code_tensors(q):
    tensors = q.state_dict().values()
    return [x for x in tensors if x.dtype in (torch.int8, torch.uint8)]


def assert_all_int8(q):
    record = gq.summary(q)
    assert record.quantized
    assert [layer for layer in record.left_in_float if layer.kind != "embedding"] == [], record
    assert code_tensors(q)


def count(q, op):
    """How many nodes call an overload of `op`."""
    return sum(getattr(node.target, "overloadpacket", None) is op for node in q.graph.nodes)


def reloaded(q, **options):
    buffer = io.BytesIO()
    gq.save(q, buffer, **options)
    if options.get("portable"):
        with zipfile.ZipFile(buffer) as archive:
            code = [archive.read(name) for name in archive.namelist() if name.endswith(".py")]
        assert not any(b"ops.graph_quant" in source for source in code)
    buffer.seek(0)
    return gq.load(buffer)


def on_every_path(function):
    """The reference's result, then each native path's."""
    results = []
    for path in native.available_paths():
        with gq.use_kernels(path):
            results.append(function())
    return results


@contextlib.contextmanager
def threads(number):
    before = torch.get_num_threads()
    torch.set_num_threads(number)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def needs_posix(feature):
    return pytest.mark.skipif(sys.platform == "win32", reason=f"Windows has no {feature}")


@contextlib.contextmanager
def full_disk():
    """No file can grow past 20 kB."""
    resource = pytest.importorskip("resource", reason="Windows has no limit on a file's size")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def run(*command, cwd=ROOT, check=True, **environment):
    result = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def run_python(code, *arguments, **options):
    return run(sys.executable, "-c", code, *arguments, **options)


def every_form(q, folder):
    """The graph, and each kind of file that holds its code."""
    gq.save(q, folder / "model.pt2")
    return [q, reloaded(q), gq.load(folder / "model.pt2")]


def holding(model, **buffers):
    for name, value in buffers.items():
        model.register_buffer(name, value)
    return model


def eager_notes(q):
    return "\n".join(gq.summary(q).eager)


def calls_of(owner, name):
    """A context that counts the calls of a function, which still runs."""
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def ops_run_by(work):
    """Their names. A dispatch mode would change how a model runs; the profiler does not."""
    with torch.profiler.profile() as profile:
        work()
    return [event.name for event in profile.events()]


def our_names_in(data):
    """Those that a pickle of protocol 2 imports from the package."""
    names = {argument for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    return {name for name in names if "graph_quant" in name}


def files_of(folder):
    """The bytes of each file below it, by its path from there."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
