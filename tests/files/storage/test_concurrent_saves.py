"""Saves and loads of one folder at the same time give one whole model, or a refusal."""

import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from tiny_models import tiny, tokenizer

import graph_quant as gq
import graph_quant.hf
from graph_quant.files.storage import files, folders, system
from graph_quant.hf import loading, saving
from helpers import assert_same_bits

IDS = torch.tensor([[5, 6, 7]])


def llama(**settings):
    model = tiny("llama")[0]
    model.config.update(settings)
    return gq.quantize_dynamic(type(model)(model.config), gq.Config(probe=False))


def once_after(monkeypatch, owner, name, action):
    function, actions = getattr(owner, name), [action]

    def call_and_act(*args, **kwargs):
        result = function(*args, **kwargs)
        while actions:
            actions.pop()()
        return result

    monkeypatch.setattr(owner, name, call_and_act)


@pytest.mark.parametrize("shards", ["60KB", "1GB"])
def test_a_save_between_the_int8_and_the_float_tensors_is_refused(tmp_path, monkeypatch, shards):
    old, new = llama(), llama()
    old.save_pretrained(tmp_path, max_shard_size=shards)
    save = lambda: new.save_pretrained(tmp_path, max_shard_size=shards)  # noqa: E731
    once_after(monkeypatch, loading, "Checkpoint", save)
    with pytest.raises(gq.GraphQuantError, match="load it again"):
        type(old).from_pretrained(tmp_path)
    assert_same_bits(type(old).from_pretrained(tmp_path)(IDS).logits, new(IDS).logits)


def test_a_save_between_the_config_and_the_weights_is_refused(tmp_path):
    llama().save_pretrained(tmp_path / "model")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "model")
    for folder in ("model", "other"):
        llama(rms_norm_eps=0.5).save_pretrained(tmp_path / folder)
    load = transformers.AutoModelForCausalLM.from_pretrained
    with pytest.raises(gq.GraphQuantError, match="its config included"):
        load(tmp_path / "model", config=config)
    assert load(tmp_path / "other", config=config).config.rms_norm_eps == config.rms_norm_eps


def test_a_save_between_an_embedders_modules_is_refused(tmp_path, monkeypatch):
    from sentence_transformers import SentenceTransformer

    tiny("bert")[0].save_pretrained(tmp_path / "float")
    tokenizer().save_pretrained(tmp_path / "float")
    q = gq.quantize_dynamic(SentenceTransformer(str(tmp_path / "float"), device="cpu"))
    save = lambda: q.save(str(tmp_path / "int8"), create_model_card=False)  # noqa: E731
    save()
    once_after(monkeypatch, type(q[1]), "__init__", save)
    with pytest.raises(gq.GraphQuantError, match="load it again"):
        SentenceTransformer(str(tmp_path / "int8"), device="cpu")


def test_threads_that_create_one_folder_leave_one_whole_model(tmp_path, monkeypatch):
    models, barrier, create = [llama() for _ in range(3)], threading.Barrier(3), folders._create
    monkeypatch.setattr(folders, "_create", lambda *paths: (barrier.wait(), create(*paths)))
    with ThreadPoolExecutor(3) as pool:
        [*pool.map(lambda q: q.save_pretrained(tmp_path / "new"), models)]
    logits = type(models[0]).from_pretrained(tmp_path / "new")(IDS).logits
    assert any(torch.equal(logits, q(IDS).logits) for q in models)
    assert not [*tmp_path.rglob(".*")]


@pytest.mark.parametrize("is_main_process", [False, True])
def test_a_host_that_sees_no_locks_leaves_a_running_save_alone(
    tmp_path, monkeypatch, is_main_process
):
    first, second = llama(), llama()

    def save_from_another_host():
        with monkeypatch.context() as patch:
            patch.setattr(system, "_lock", lambda *_, wait: None)
            patch.setattr(socket, "gethostname", lambda: "other")
            patch.setattr(files, "has_ended", lambda _: True)
            second.save_pretrained(tmp_path / "new", is_main_process=is_main_process)

    once_after(monkeypatch, saving, "add_notice", save_from_another_host)
    first.save_pretrained(tmp_path / "new")
    assert_same_bits(type(first).from_pretrained(tmp_path / "new")(IDS).logits, first(IDS).logits)


def test_another_hosts_scratch_folder_is_removed_after_a_day(tmp_path):
    (folder := tmp_path / ".graph_quant.1.1.abc.partial").mkdir()
    files.remove_abandoned(tmp_path)
    assert folder.exists()
    os.utime(folder, (0, time.time() - 25 * 3600))
    files.remove_abandoned(tmp_path)
    assert not folder.exists()


def test_the_lock_has_one_holder_at_a_time(tmp_path):
    holders, most = set(), []

    def hold(number):
        with files.locked(tmp_path):
            holders.add(number)
            time.sleep(0.001)
            most.append(len(holders))
            holders.remove(number)

    with ThreadPoolExecutor(4) as pool:
        [*pool.map(hold, range(100))]
    assert (max(most), [*tmp_path.iterdir()]) == (1, [])
