"""Describes a transformers tokenizer for the runtime, and has the texts that test it."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from graph_quant_runtime.folder import TOKENIZER_FILE, read_text
from graph_quant_runtime.program import Interface

# Each would show a step that a library takes before or after its tokenizer.
TRIAL_TEXTS = [
    "The ferry left the harbour at dawn, and by noon we could see the cliffs of the north coast.",
    "Yes",
    "  Spaces  AROUND and\twithin ,\r\nand a line's end .\n",
    "Caf\u00e9, cafe\u0301, \u00c5NGSTR\u00d6M, \ufb01ne \u5317\u4eac \u0416\u0443 \U0001f600",
    "x = f(12345.678) # <b>isn't</b> &amp; [MASK] <s>",
]


def _rules(text: str) -> dict[str, object]:
    return {**json.loads(text), "padding": None, "truncation": None}


def describe_tokenizer(tokenizer: Any, folder: Path, max_length: int | None = None) -> Interface:
    """Returns the interface's entries for a tokenizer, or none if it is not of `tokenizers`."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return {}
    file, text = folder / TOKENIZER_FILE, backend.to_str()
    is_in_the_file = file.is_file() and _rules(
        type(backend).from_str(read_text(file)).to_str()
    ) == _rules(text)
    limit = {"truncation": bool(max_length), "max_length": max_length}
    return {
        "tokenizer": None if is_in_the_file else text,
        "tokenizers_version": tokenizers.__version__,
        # The runtime may meet another version of that library, and tries it on these.
        "trial_texts": [(x, tokenizer.encode(x, **limit)) for x in TRIAL_TEXTS],
        "splits_special_tokens": bool(tokenizer.split_special_tokens),
    }
