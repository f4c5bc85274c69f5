"""Graph-mode dynamic quantization for PyTorch on CPUs. Importing it registers its ops."""

from graph_quant import hf_hooks, observers, passes  # noqa: F401
from graph_quant._support.errors import GraphQuantError

# Saved pickles name it.
from graph_quant._support.pickling import _restore  # noqa: F401
from graph_quant._support.version import __version__
from graph_quant.accuracy.compare import compare
from graph_quant.accuracy.report import Report
from graph_quant.accuracy.tune import tune
from graph_quant.api import calibrate, compile, quantize, quantize_dynamic
from graph_quant.config import Config
from graph_quant.eager.summary import current_summary as summary
from graph_quant.files.lowering import to_torchscript
from graph_quant.files.save_load import load, save
from graph_quant.fx_mode import convert_fx, prepare_fx
from graph_quant.old_names import provide_old_names
from graph_quant.ops.native import use_kernels
from graph_quant.quant.qparams import choose_qparams, dequantize_tensor, quantize_tensor

__all__ = [
    "Config",
    "GraphQuantError",
    "Report",
    "__version__",
    "calibrate",
    "choose_qparams",
    "compare",
    "compile",
    "convert_fx",
    "dequantize_tensor",
    "load",
    "observers",
    "passes",
    "prepare_fx",
    "quantize",
    "quantize_dynamic",
    "quantize_tensor",
    "save",
    "summary",
    "to_torchscript",
    "tune",
    "use_kernels",
]

provide_old_names()
