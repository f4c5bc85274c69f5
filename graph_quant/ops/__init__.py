"""The ops of `torch.ops.graph_quant`. Each has an `OpSpec` in one of this package's modules."""

import importlib
import pkgutil

from graph_quant.ops.convolution import QuantizedConvolutionOp
from graph_quant.ops.linear import LinearOp
from graph_quant.ops.spec import ops, ops_where

__all__ = ["CONVOLUTIONS", "LAYER_OPS", "LINEARS", "WEIGHTED_OPS", "ops", "ops_where"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

LINEARS = ops_where(lambda spec: issubclass(spec, LinearOp))
CONVOLUTIONS = ops_where(lambda spec: issubclass(spec, QuantizedConvolutionOp))
WEIGHTED_OPS = ops_where(lambda spec: spec.has_quantized_weight)
LAYER_OPS = ops_where(lambda spec: spec.is_layer)
