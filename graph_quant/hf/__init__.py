"""Importing this registers graph-quant with transformers. docs/transformers.md describes it."""

from graph_quant.eager.libraries import watch_new_modules as _watch_new_modules
from graph_quant.hf.config import QuantizationConfig
from graph_quant.hf.quantizer import Quantizer as _Quantizer  # noqa: F401

__all__ = ["QuantizationConfig"]

_watch_new_modules()
