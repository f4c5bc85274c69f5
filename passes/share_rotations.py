"""Joins the rotations of layers that were quantized one by one, so that they can be merged."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from graph_quant.graph.editing import find
from graph_quant.graph.nodes import arguments
from graph_quant.ops import LAYER_OPS


def share_rotations(
    module: GraphModule, tensor_of: Callable[[Node], Any]
) -> list[tuple[Node, Node]]:
    """Gives the layers that read one value the same node for equal rotations.

    Returns each node that it has kept, with one that it has replaced by that.
    """
    pairs: list[tuple[Node, Node]] = []
    earlier: dict[object, list[Node]] = {}
    for product in find(module, *LAYER_OPS):
        given = arguments(product)
        rotation = given["rotation"]
        known = earlier.setdefault(given["x"], [])
        if rotation is None or rotation in known:
            continue
        twin = next((x for x in known if torch.equal(tensor_of(x), tensor_of(rotation))), None)
        if twin is None:
            known.append(rotation)
        else:
            product.replace_input_with(rotation, twin)
            pairs.append((twin, rotation))
    return pairs
