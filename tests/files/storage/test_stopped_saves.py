"""A save that is killed, interrupted or fails leaves the old model or the new one."""

import errno
import itertools
import os
import shutil
import signal
import sys

import pytest
import torch
from tiny_models import tiny

import graph_quant as gq
import graph_quant.hf
import graph_quant_runtime as runtime
from helpers import assert_same_bits, files_of, mlp, run_python

CHANGES = ("os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir")
IDS = torch.tensor([[5, 6, 7]])


def stopped_at(step, save, number=9, events=CHANGES):
    """Saves in a child that gets the signal before that change to a file. True if it did."""
    if not hasattr(os, "fork"):
        pytest.skip("Windows has no fork")
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def watch(event, _):
            if event in events and next(steps) == step:
                os.kill(os.getpid(), number)

        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        sys.addaudithook(watch)
        try:
            save()
        finally:
            os._exit(int(sys.exc_info()[0] is not None))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -number)
    return status != 0


@pytest.fixture
def old_and_new():
    """They differ in their weights, their settings and their number of shards."""
    old, new = tiny("llama")[0], tiny("llama")[0]
    new.config.rms_norm_eps = 0.5
    new = type(new)(new.config).eval()
    return gq.quantize_dynamic(old), gq.quantize_dynamic(new)


def which_loads(folder, old, new):
    logits = type(old).from_pretrained(folder)(IDS).logits
    return {torch.equal(logits, q(IDS).logits): x for x, q in (("old", old), ("new", new))}[True]


@pytest.mark.slow
@pytest.mark.parametrize("new_shards", ["60KB", "1GB"], ids=["same", "fewer"])
def test_a_kill_at_any_step_leaves_one_whole_model(old_and_new, tmp_path, new_shards):
    (old, new), folder, found = old_and_new, tmp_path / "model", []
    old.save_pretrained(tmp_path / "old", max_shard_size="60KB")
    (tmp_path / "old" / "notes.md").write_text("mine")
    new.save_pretrained(tmp_path / "new", max_shard_size=new_shards)

    def save():
        new.save_pretrained(folder, max_shard_size=new_shards)

    for step in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "old", folder)
        if not stopped_at(step, save):
            break
        found.append(which_loads(folder, old, new))
        # The next save clears up after the killed one.
        save()
        assert files_of(folder).keys() == {*files_of(tmp_path / "new"), "notes.md"}
        assert not any(path.is_symlink() for path in folder.iterdir())
    assert found == sorted(found, reverse=True)
    assert {*found} == {"old", "new"}


def test_without_links_a_kill_never_leaves_a_mixture(old_and_new, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "this file system has no links")

    (old, new), folder, found = old_and_new, tmp_path / "model", set()
    monkeypatch.setattr(os, "link", refuse)

    def save():
        new.save_pretrained(folder, max_shard_size="60KB")

    for step in itertools.count():
        old.save_pretrained(folder, max_shard_size="60KB")
        if not stopped_at(step, save, events=["os.rename"]):
            break
        found.add(which_loads(folder, old, new) if (folder / "config.json").exists() else "none")
    assert found == {"old", "none"}
    assert which_loads(folder, old, new) == "new"


@pytest.mark.parametrize("function", ["fsync", "replace"])
def test_an_error_at_any_step_leaves_one_whole_model(old_and_new, tmp_path, monkeypatch, function):
    old, new = old_and_new
    original = getattr(os, function)
    for step in itertools.count():
        old.save_pretrained(tmp_path, max_shard_size="60KB")
        calls = itertools.count()

        def failing(*args, step=step, calls=calls, **kwargs):
            if next(calls) == step:
                raise OSError(errno.EIO, "Input/output error")
            return original(*args, **kwargs)

        with monkeypatch.context() as patch:
            patch.setattr(os, function, failing)
            # Python 3.10's pathlib holds its own reference.
            if hasattr(tmp_path, "_accessor"):
                patch.setattr(tmp_path._accessor, function, failing, raising=False)
            try:
                new.save_pretrained(tmp_path, max_shard_size="60KB")
                break
            except gq.GraphQuantError as error:
                assert "Input/output error" in str(error)
        assert which_loads(tmp_path, old, new) == "old" or function == "replace"
    assert step > 3
    assert which_loads(tmp_path, old, new) == "new"


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors", "folder"])
def test_sigterm_leaves_nothing_behind(tmp_path, name):
    is_folder = name == "folder"
    q = gq.quantize_dynamic(tiny("llama")[0] if is_folder else mlp())

    def save():
        return q.save_pretrained(tmp_path / name) if is_folder else gq.save(q, tmp_path / name)

    save()
    before = files_of(tmp_path)
    assert stopped_at(0, save, signal.SIGTERM, events=["os.chmod"])
    assert files_of(tmp_path) == before
    assert not [*tmp_path.rglob(".*")]


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    q = gq.quantize_dynamic(mlp())
    assert stopped_at(0, lambda: gq.save(q, tmp_path / "model.pt"), events=["os.rename"])
    assert [*tmp_path.glob(".*")]
    gq.save(q, tmp_path / "model.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_the_next_save_removes_what_a_process_that_has_ended_left(tmp_path):
    code = """if True:
        import os, pathlib, sys
        from graph_quant.files.storage import files
        with files.replacing(pathlib.Path(sys.argv[1])) as new:
            new.write_text("half")
            os._exit(0)"""
    run_python(code, tmp_path / "model.pt")
    assert [*tmp_path.glob(".*")]
    gq.save(gq.quantize_dynamic(mlp()), tmp_path / "model.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


def test_a_file_that_a_model_maps_is_replaced_or_on_windows_refused(tmp_path):
    x, file = torch.randn(2, 32), tmp_path / "model.gq"
    old, new = (gq.quantize(mlp(), (x,)) for _ in range(2))
    gq.save(old, file)
    running = runtime.load(file)
    if sys.platform == "win32":
        with pytest.raises(gq.GraphQuantError, match=r"model\.gq is in use"):
            gq.save(new, file)
    else:
        gq.save(new, file)
    assert_same_bits(torch.from_numpy(running(x.numpy())), old(x))
    del running
    gq.save(new, file)
    assert_same_bits(gq.load(file)(x), new(x))


@pytest.mark.parametrize("event", ["os.mkdir", "open", "os.rename"])
def test_saves_that_were_killed_before_their_folder_existed_leave_nothing(tmp_path, event):
    q = gq.quantize_dynamic(tiny("llama")[0])
    for step in range(4):
        shutil.rmtree(tmp_path / "model", ignore_errors=True)
        stopped_at(step, lambda: q.save_pretrained(tmp_path / "model"), events=[event])
    stopped_at(0, lambda: q.save_pretrained(tmp_path / "other"), events=["os.rename"])
    assert [*tmp_path.glob(".*")]
    (tmp_path / "model").mkdir(exist_ok=True)
    q.save_pretrained(tmp_path / "model")
    assert not [*tmp_path.rglob(".*")]


def test_files_are_flushed_through_a_handle_that_can_write(tmp_path, monkeypatch):
    def fsync_as_on_windows(handle):
        flushed.append(handle)
        os.write(handle, b"")

    q, x, flushed = gq.quantize_dynamic(mlp()), torch.randn(2, 32), []
    monkeypatch.setattr(os, "fsync", fsync_as_on_windows)
    gq.save(q, tmp_path / "model.pt")
    assert flushed
    assert_same_bits(gq.load(tmp_path / "model.pt")(x), q(x))
