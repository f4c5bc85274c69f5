"""The passes in the order that `quantize` runs them."""

from torch.fx import GraphModule

from graph_quant.config import Config
from graph_quant.passes.fuse_attention import fuse_attention
from graph_quant.passes.fuse_norm import fuse_norm
from graph_quant.passes.fuse_output_stage import fuse_output_stage
from graph_quant.passes.fuse_quantization import fuse_quantization
from graph_quant.passes.merge_linears import merge_linears
from graph_quant.passes.normalize import normalize
from graph_quant.passes.recognize_formulas import recognize_formulas
from graph_quant.passes.rewrite_embedding import rewrite_embedding
from graph_quant.passes.rewrite_linear import rewrite_linear
from graph_quant.passes.rewrite_recurrent import rewrite_recurrent
from graph_quant.passes.simplify import simplify


def prepare(module: GraphModule, config: Config) -> GraphModule:
    """Leaves a float graph with one spelling of each layer, ready for `insert_choose_qparams`."""
    return simplify(normalize(simplify(module), config))


def convert(module: GraphModule, config: Config) -> GraphModule:
    """What follows `insert_choose_qparams`."""
    for rewrite in (rewrite_linear, rewrite_embedding, rewrite_recurrent):
        rewrite(module, config)
    return fuse(module) if config.fuse else module


def fuse(module: GraphModule) -> GraphModule:
    """Runs every fusion."""
    for step in (
        recognize_formulas,
        fuse_attention,
        simplify,
        fuse_output_stage,
        merge_linears,
        fuse_norm,
        fuse_quantization,
    ):
        step(module)
    return module
