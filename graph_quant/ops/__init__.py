"""The ops of `torch.ops.graph_quant`, each declared by an `OpSpec`.

The specs are in this package's modules, except those of the ops that run a program.
"""

import importlib
import pkgutil

from graph_quant.ops.convolution import ConvolutionOp
from graph_quant.ops.linear import LinearOp
from graph_quant.ops.spec import SPECS, ops, ops_where

__all__ = ["LAYER_OPS", "LINEARS", "ON_CODES", "PRODUCTS", "WEIGHTED_OPS", "ops", "ops_where"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

LINEARS = ops_where(lambda spec: issubclass(spec, LinearOp))
PRODUCTS = ops_where(lambda spec: issubclass(spec, LinearOp | ConvolutionOp))
WEIGHTED_OPS = ops_where(lambda spec: spec.has_quantized_weight)
LAYER_OPS = ops_where(lambda spec: spec.is_layer)
ON_CODES = {spec.overload: spec.on_codes.overload for spec in SPECS.values() if spec.on_codes}
