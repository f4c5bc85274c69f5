"""The FX passes. Each changes a GraphModule in place, leaves it runnable and returns it.

docs/passes.md describes them. The names here are for users. The package itself imports the bare
passes from their own modules, and those only edit the graph.
"""

from graph_quant.passes._public import public_pass, with_example_inputs
from graph_quant.passes.fold_constants import fold_constants
from graph_quant.passes.fuse_attention import fuse_attention
from graph_quant.passes.fuse_norm import fuse_norm
from graph_quant.passes.fuse_output_stage import fuse_output_stage
from graph_quant.passes.fuse_quantization import fuse_quantization
from graph_quant.passes.insert_choose_qparams import insert_choose_qparams
from graph_quant.passes.insert_observers import fold_observers, insert_observers
from graph_quant.passes.merge_linears import merge_linears
from graph_quant.passes.normalize import normalize
from graph_quant.passes.pipeline import fuse
from graph_quant.passes.recognize_formulas import recognize_formulas
from graph_quant.passes.rewrite_embedding import rewrite_embedding
from graph_quant.passes.rewrite_experts import rewrite_experts
from graph_quant.passes.rewrite_linear import rewrite_linear
from graph_quant.passes.rewrite_recurrent import rewrite_recurrent
from graph_quant.passes.simplify import simplify
from graph_quant.passes.skip_unread_rows import skip_unread_rows

simplify = public_pass(simplify)
fold_constants = public_pass(fold_constants)
normalize = with_example_inputs(public_pass(normalize))
insert_choose_qparams = public_pass(insert_choose_qparams, needs=normalize, picks_layers=True)
insert_observers = public_pass(insert_observers, needs=insert_choose_qparams)
fold_observers = public_pass(fold_observers)
rewrite_linear = public_pass(rewrite_linear, needs=insert_choose_qparams)
rewrite_embedding = public_pass(rewrite_embedding, needs=normalize)
rewrite_recurrent = public_pass(rewrite_recurrent, needs=normalize, picks_layers=True)
rewrite_experts = public_pass(rewrite_experts, needs=normalize)
fuse = public_pass(fuse)
recognize_formulas = public_pass(recognize_formulas)
fuse_attention = public_pass(fuse_attention)
fuse_output_stage = public_pass(fuse_output_stage)
skip_unread_rows = public_pass(skip_unread_rows)
merge_linears = public_pass(merge_linears)
fuse_norm = public_pass(fuse_norm)
fuse_quantization = public_pass(fuse_quantization)

__all__ = [
    "fold_constants",
    "fold_observers",
    "fuse",
    "fuse_attention",
    "fuse_norm",
    "fuse_output_stage",
    "fuse_quantization",
    "insert_choose_qparams",
    "insert_observers",
    "merge_linears",
    "normalize",
    "recognize_formulas",
    "rewrite_embedding",
    "rewrite_experts",
    "rewrite_linear",
    "rewrite_recurrent",
    "simplify",
    "skip_unread_rows",
]
