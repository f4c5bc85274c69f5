"""`tools/run`, with a Python that only notes what it is asked to install."""

import shutil

import pytest

from helpers import ROOT, run

PYTHON = """#!/bin/sh
if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python"; exit; fi
echo "$*" >>"$LOG"
case "$*" in $FAILS) touch "$(dirname "$0")/half-installed"; exit 1 ;; esac
"""


@pytest.fixture
def set_up(tmp_path):
    (tmp_path / "graph_quant" / "csrc").mkdir(parents=True)
    (tmp_path / "graph_quant_runtime" / "include").mkdir(parents=True)
    (tmp_path / "tools").mkdir()
    for name in ("tools/run", "tools/native_build.py", "setup.cfg"):
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "python").write_text(PYTHON)
    (tmp_path / "python").chmod(0o755)

    def attempt(fails="nothing", extras="hf"):
        (log := tmp_path / "log").write_text("")
        settings = {"PYTHON": tmp_path / "python", "LOG": log, "FAILS": fails, "EXTRAS": extras}
        result = run(
            tmp_path / "tools/run", "echo", "ran", check=False, TORCH_VERSION="", **settings
        )
        return result.stdout == "ran\n", log.read_text().splitlines()

    return attempt


@pytest.mark.parametrize("step", ["*torch==*", "*--editable*"])
def test_an_interrupted_first_run_starts_again(set_up, tmp_path, step):
    assert not set_up(fails=step)[0]
    has_run, installs = set_up()
    assert (has_run, len(installs)) == (True, 2)
    assert not (tmp_path / ".venv/bin/half-installed").exists()


def test_each_set_of_extras_is_installed_once(set_up, tmp_path):
    assert [len(set_up(extras=x)[1]) for x in ("hf", "test", "hf", "test")] == [2, 1, 0, 0]
    (tmp_path / "graph_quant/csrc/new.h").write_text("changed")
    assert [len(set_up()[1]) for _ in range(2)] == [1, 0]
