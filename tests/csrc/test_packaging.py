"""Installs the project in the ways that users do, and runs it outside the checkout."""

import shutil
import sys

import pytest
from saved_programs import STORED

from helpers import ROOT, run, run_python
from tools.bench.serving import served
from tools.make_program_fixtures import MESSAGES

pytestmark = pytest.mark.toolchain

USE = """if True:
    import sys, torch, graph_quant as gq, graph_quant.passes
    from graph_quant.ops import native
    assert gq.__file__.startswith(sys.argv[1])
    model, x = torch.nn.Linear(40, 8), torch.randn(3, 40)
    gq.save(gq.quantize(model, (x,)), "model.pt")
    assert (gq.load("model.pt")(x) - model(x)).norm() < 0.03 * model(x).norm()
    print(native.current_path())"""


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(
        ".*", "*.so", "*.dll", "*.pt", "*.egg-info", "build", "dist", "__pycache__"
    )
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)


def install_and_use(requirement, tmp_path, **environment):
    site = tmp_path / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        site,
        requirement,
        **environment,
    )
    assert {path.name.split("-")[0] for path in site.iterdir()} == {
        "bin",
        "graph_quant",
        "graph_quant_runtime",
    }
    assert (site / "graph_quant" / "py.typed").exists()
    assert (
        "kernel path"
        in run(site / "bin" / "graph-quant", "info", cwd=tmp_path, PYTHONPATH=site).stdout
    )
    return run_python(USE, site, cwd=tmp_path, PYTHONPATH=site)


def test_a_wheel_built_from_the_sdist(source, tmp_path):
    run(sys.executable, "-m", "build", cwd=source, CXXFLAGS="-O0")
    (wheel,) = source.glob("dist/*-py3-none-*.whl")
    result = install_and_use(wheel, tmp_path)
    assert result.stdout.strip() not in ("reference", "float")
    assert "no native kernels" not in result.stderr
    # The checkout hides the installed package, and borrows its library.
    assert run_python(USE, source, cwd=source, PYTHONPATH=tmp_path / "site").stdout == result.stdout


def test_a_git_url_without_a_compiler(source, tmp_path):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *command, cwd=source)
    # Other sources, so that it cannot borrow the library of the install that runs these tests.
    (source / "graph_quant" / "csrc" / "path.h").write_text("")
    run("git", *identity, "commit", "-am", "other", cwd=source)
    result = install_and_use(f"git+file://{source}", tmp_path, CXX="no-such-compiler")
    assert result.stdout.strip() == "float"
    assert result.stderr.count("no native kernels") == 1


def test_the_slim_distribution_runs_the_stored_programs_alone(source, tmp_path):
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    install = python, "-m", "pip", "install", f"{source}/slim[serve]"
    failed = run(*install, check=False, CXX="no-such-compiler")
    assert "the runtime needs its kernels" in failed.stderr
    run(*install, CXXFLAGS="-O0")
    # It gets the newest tokenizers, which transformers does not admit.
    code = """if True:
        import importlib.util, sys, numpy as np, graph_quant_runtime as runtime
        assert not any(map(importlib.util.find_spec, ("torch", "transformers", "graph_quant")))
        embedder, reranker, chat = (runtime.load(f"{sys.argv[1]}/{x}") for x in sys.argv[2:])
        texts = ["a good film", "bad " * 30, "good " * 22] * 6
        print(embedder.encode(texts).round(3).tolist())
        print(reranker.predict([*zip(texts, sorted(texts))]).round(3).tolist())
        options = {"do_sample": True, "seed": 1, "max_new_tokens": 40}
        print(ascii("".join(chat.chat([{"role": "user", "content": "a"}], **options))))
        try:
            embedder.encode(texts[::-1], truncation=False)
        except runtime.GraphQuantError as error:
            print(error)"""
    arguments = STORED, "embedder", "reranker", "chat"
    found = run(python, "-c", code, *arguments, cwd=tmp_path).stdout
    assert found == run_python(code.replace("assert not any", "any"), *arguments).stdout
    assert "text 1 is longer" in found
    with served([python.with_name("graph-quant")], STORED / "chat") as server:
        form = {"type": "json_schema", "json_schema": {"schema": {"const": "yes"}}}
        request = {"model": str(STORED / "chat"), "messages": MESSAGES, "response_format": form}
        assert (
            server.client.chat.completions.create(**request).choices[0].message.content == '"yes"'
        )
