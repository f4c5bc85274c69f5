"""Puts observers where the `choose_qparams` nodes are, and later folds them to constants."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node

from graph_quant._support.errors import GraphQuantError
from graph_quant.graph.editing import Builder, find, graph_pass, replace, replace_nested
from graph_quant.graph.nodes import arguments, aten, calls, module_path, set_arguments
from graph_quant.ops import ops, stock_ops
from graph_quant.passes._linears import qparams_constants, read_round_trip
from graph_quant.quant.observers import MinMaxObserver

_OBSERVED = "graph_quant.observer"


def _remove_rotations(module: GraphModule) -> None:
    """Removes the rotations before float linears. An integer weight is rotated already."""
    for back in find(module, ops.rotate.default):
        if found := read_round_trip(back):
            dequantized, rotated = back.all_input_nodes[0], found.readers[-1]
            given = arguments(dequantized) | {"dtype": arguments(back)["dtype"]}
            replace(back, Builder(back).op(ops.dequantize.default, given))
            if given["dtype"] == torch.float64:
                found.x = Builder(rotated).call(aten.to.dtype, found.x, torch.float32)
            replace(rotated, found.x)


def _feeds_a_convolution(node: Node) -> bool:
    between = (operator.getitem, ops.dequantize.default)
    return calls(node.args[0], stock_ops.patches) or any(
        calls(user, stock_ops.convolution, ops.convolution.default)
        or (calls(user, *between) and _feeds_a_convolution(user))
        for user in node.users
    )


@graph_pass
def insert_observers(
    module: GraphModule, observer: Callable[[], nn.Module] = MinMaxObserver
) -> None:
    """Adds an observer before each `choose_qparams`, for calibration.

    choose_qparams(x)  ->  observer(x); choose_qparams(x)

    Calibrated layers are not rotated, so an observer sees the activation itself. Convolutions
    other than 1x1 ones stay dynamic.
    """
    _remove_rotations(module)
    for chooser in find(module, ops.choose_qparams.default):
        if _feeds_a_convolution(chooser):
            continue
        name = f"observer_{chooser.name}"
        module.add_module(name, observer())
        with module.graph.inserting_before(chooser):
            chooser.meta[_OBSERVED] = module.graph.call_module(name, chooser.args[:1])


def _layer_of(chooser: Node) -> str:
    return module_path(chooser) or chooser.name


def _fixed_qparams(module: GraphModule, chooser: Node) -> tuple[float, int]:
    observer: Any = module.get_submodule(chooser.meta[_OBSERVED].target)
    where = f"the input of {_layer_of(chooser)}"
    if hasattr(observer, "min_val") and (observer.min_val > observer.max_val).any():
        raise GraphQuantError(f"no batch reached {where}; calibrate on batches that are not empty")
    scale, zero_point = observer.calculate_qparams()
    is_signed = getattr(observer, "quant_min", 0) < 0
    if scale.numel() != 1 or not 0 <= zero_point.item() <= 255 or is_signed:
        raise GraphQuantError(
            "calibration needs an observer that gives one scale and zero point for uint8 codes"
        )
    if not scale.isfinite().all():
        raise GraphQuantError(f"the batches gave NaN or an infinity at {where}; leave those out")
    return float(scale), int(zero_point)


@graph_pass
def fold_observers(module: GraphModule) -> None:
    """Replaces each observed `choose_qparams` by constants.

    observer(x); choose_qparams(x)  ->  the observer's scale and zero point
    """
    choosers = [node for node in find(module, ops.choose_qparams.default) if _OBSERVED in node.meta]
    # All are checked before the graph changes.
    fixed = {chooser: _fixed_qparams(module, chooser) for chooser in choosers}
    for chooser, qparams in fixed.items():
        module.graph.erase_node(chooser.meta[_OBSERVED])
        # One scale now serves the whole tensor.
        for reader in {reader for item in chooser.users for reader in item.users}:
            if calls(reader, ops.quantize.default, ops.dequantize.default):
                set_arguments(reader, block_size=[])
        replace_nested(chooser, qparams_constants(Builder(chooser), qparams, _layer_of(chooser)))
