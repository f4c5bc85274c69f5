"""The order of the passes, in stages, for `quantize` and for `compile`."""

import dataclasses
import inspect
import logging
from collections.abc import Callable, Sequence

from torch.fx import GraphModule

from graph_quant._support.tensors import storage_of
from graph_quant.config import Config
from graph_quant.graph.constants import constant_of, origins
from graph_quant.graph.editing import find, graph_pass, graphs_of, recompiling_once
from graph_quant.graph.effects import changing_constants
from graph_quant.graph.nodes import described, module_path, set_module_path
from graph_quant.graph.origins import ORIGINS, tensors_by_source
from graph_quant.graph.weights import NodeWeight, record_decisions, table_of
from graph_quant.passes._linears import product_weights
from graph_quant.passes.expand_dynamic_linears import expand_dynamic_linears
from graph_quant.passes.fuse_activations import fuse_activations
from graph_quant.passes.fuse_attention import fuse_attention, set_attention_precision
from graph_quant.passes.fuse_float_convolutions import (
    fuse_float_convolutions,
    fuse_unquantizable_convolutions,
)
from graph_quant.passes.fuse_norm import fuse_norm
from graph_quant.passes.fuse_output_stage import fuse_output_stage
from graph_quant.passes.fuse_quantization import fuse_quantization
from graph_quant.passes.fuse_rope import fuse_rope
from graph_quant.passes.guard_gradients import guard_gradients
from graph_quant.passes.keep_channels_last import keep_channels_last
from graph_quant.passes.merge_linears import merge_linears
from graph_quant.passes.narrow_lookups import narrow_lookups
from graph_quant.passes.normalize import normalize
from graph_quant.passes.recognize_attention import recognize_attention
from graph_quant.passes.recognize_formulas import recognize_formulas
from graph_quant.passes.rewrite_embedding import lookup_weights, rewrite_embedding
from graph_quant.passes.rewrite_experts import expert_weights, rewrite_experts
from graph_quant.passes.rewrite_linear import rewrite_linear
from graph_quant.passes.rewrite_recurrent import RECURRENT_OPS, RecurrentNode, rewrite_recurrent
from graph_quant.passes.share_rotations import share_rotations
from graph_quant.passes.simplify import simplify
from graph_quant.passes.skip_padding import zero_padding
from graph_quant.passes.skip_unread_rows import skip_unread_rows
from graph_quant.quant.raw_features import leave_raw_features_in_float
from graph_quant.quant.table import WeightTable
from graph_quant.record import attach_summary, log_surprises, own_summary, summary

Pass = Callable[..., GraphModule]

# These leave a float graph with one spelling of each layer.
PREPARE = (simplify, normalize, simplify)
# `insert_choose_qparams`, and the steps that need data, come between these two stages.
QUANTIZE_WEIGHTS = (rewrite_linear, rewrite_embedding, rewrite_recurrent, rewrite_experts)
_FUSE_LAYOUTS_AND_ATTENTION = (
    keep_channels_last,
    fuse_rope,
    recognize_attention,
    fuse_attention,
    simplify,
)
FUSE = (
    narrow_lookups,
    recognize_formulas,
    fuse_float_convolutions,
    *_FUSE_LAYOUTS_AND_ATTENTION,
    fuse_output_stage,
    skip_unread_rows,
    merge_linears,
    fuse_norm,
    fuse_quantization,
    fuse_activations,
)
# For a float graph that is to be pickled, since a pickle cannot infer the shapes of new nodes.
# These leave every weight that a state might quantize.
FUSE_WHILE_SHAPES_ARE_KNOWN = (
    recognize_formulas,
    fuse_unquantizable_convolutions,
    *_FUSE_LAYOUTS_AND_ATTENTION,
)
# A model from `quantize_dynamic` has its weights, and reaches the graph as whole layers.
FUSE_QUANTIZED_LAYERS = (simplify, expand_dynamic_linears, *FUSE)


def run_passes(module: GraphModule, stage: Sequence[Pass], config: Config) -> GraphModule:
    with recompiling_once(module):
        for one in stage:
            if "config" in inspect.signature(one).parameters:
                one(module, config)
            else:
                one(module)
    return module


def prepare(module: GraphModule, config: Config) -> GraphModule:
    return run_passes(module, PREPARE, config)


def weight_table(module: GraphModule, config: Config) -> WeightTable[NodeWeight]:
    """Returns the table of every float weight in a prepared graph and its branches."""
    weights = []
    for graph in graphs_of(module):
        weights += product_weights(graph, config) + lookup_weights(graph, config)
        weights += expert_weights(graph, config)
        for node in find(graph, *RECURRENT_OPS):
            weights += RecurrentNode(node).weights(config, changing_constants(graph))
    return table_of(weights)


def keep_raw_features_in_float(module: GraphModule, config: Config) -> None:
    """Marks the layers of a prepared graph that the quantizing passes are to leave alone."""
    table = weight_table(module, config)
    leave_raw_features_in_float(tensors_by_source(module), table)
    record_decisions(table)


def fuse(module: GraphModule, /) -> GraphModule:
    """Runs every fusion."""
    # Fusing puts more of the graph in our ops, so the gradient guards are placed again.
    return run_passes(module, (*FUSE, graph_pass(guard_gradients)), Config())


def convert(module: GraphModule, config: Config) -> GraphModule:
    """Runs the passes that follow `insert_choose_qparams`."""
    with recompiling_once(module):
        run_passes(module, QUANTIZE_WEIGHTS, config)
        if config.fuse:
            fuse(module)
        return set_attention_precision(module, config)


def finish(module: GraphModule, config: Config) -> GraphModule:
    """Converts, then cuts every tie to the source model and to the capture."""
    borrowed = set(map(storage_of, module.buffers()))
    convert(module, config)
    for part in graphs_of(module):
        forget_capture(part)
        for name, tensor in list(part.named_buffers(recurse=False)):
            if storage_of(tensor) in borrowed:
                # With its strides, on which a product's last bits and a layout depend.
                setattr(part, name, tensor.clone())
    record = own_summary(module)
    record.config = dataclasses.asdict(config)
    attach_summary(module, record)
    log_surprises(summary(module), config)
    return module


def fuse_quantized_layers(module: GraphModule, config: Config) -> GraphModule:
    """Fuses the capture of a model from `quantize_dynamic`, as `compile` fuses a recording."""
    share_rotations(module, constant_of)
    run_passes(module, FUSE_QUANTIZED_LAYERS, config)
    set_attention_precision(module, config)
    if config.skip_padding:
        zero_padding(module)
    return module


def with_skipped_padding(module: GraphModule, config: Config) -> GraphModule:
    if config.skip_padding:
        logger = logging.getLogger("graph_quant")
        for reason in zero_padding(module):
            logger.warning("This model's padding is still computed: %s.", reason)
    return module


def forget_capture(module: GraphModule) -> None:
    """Drops the capture's metadata, except plain data for the state's keys and later passes."""
    module.meta = {ORIGINS: origins(module)}
    for node in module.graph.nodes:
        path, value = module_path(node), described(node)
        node.meta = {"val": value} if value else {}
        set_module_path(node, path)
