"""Builds the runtime alone, from the checkout that this folder is in."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parents[1] / "setup.py"))
