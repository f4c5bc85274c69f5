"""The ops that csrc/schemas.inc declares. The native library reads the same file."""

import re
from pathlib import Path

_TEXT = (Path(__file__).parents[1] / "csrc" / "schemas.inc").read_text()


def _declared_by(macro: str) -> dict[str, str]:
    """Each op's signature, by its name."""
    entries = re.findall(macro + r'\(\s*(\w+),((?:\s*"[^"]*")+)\)', _TEXT)
    return {name: "".join(re.findall(r'"([^"]*)"', pieces)) for name, pieces in entries}


STEP_OPS = _declared_by("GQ_STEP_OP")
NATIVE_OPS = STEP_OPS | _declared_by("GQ_OP")
PYTHON_OPS = _declared_by("GQ_PYTHON_OP")
