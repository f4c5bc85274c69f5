"""Runs the programs that graph-quant saves, without torch or transformers."""

from graph_quant_runtime.errors import GraphQuantError
from graph_quant_runtime.generation_options import GenerationOptions
from graph_quant_runtime.model import Model, load
from graph_quant_runtime.version import __version__

__all__ = ["GenerationOptions", "GraphQuantError", "Model", "__version__", "load"]
