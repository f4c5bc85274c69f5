"""The transformers integration, which an import registers. docs/transformers.md describes it."""

import transformers as _transformers  # noqa: F401

from graph_quant._support.errors import GraphQuantError as _GraphQuantError
from graph_quant._support.version import transformers_problem as _transformers_problem

if _problem := _transformers_problem():
    raise _GraphQuantError(f"{_problem}; upgrade transformers")

from graph_quant.eager.libraries import watch_new_modules as _watch_new_modules
from graph_quant.hf.config import QuantizationConfig
from graph_quant.hf.quantizer import Quantizer as _Quantizer  # noqa: F401

__all__ = ["QuantizationConfig"]

_watch_new_modules()
