"""Finds the layers that pick a mixture's experts."""

from torch import nn

from graph_quant.eager.experts import has_experts_interface


def _has_outputs(layer: nn.Module, count: int) -> bool:
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    return weight is not None and weight.dim() == 2 and len(weight) == count


def routers_in(model: nn.Module) -> set[nn.Module]:
    """A router lies beside its experts, has an output for each, and is its module's one matrix."""
    routers = set()
    for block in model.modules():
        for mixture in filter(has_experts_interface, block.children()):
            count = len(getattr(mixture, "down_proj", ()))
            for neighbour in block.children():
                matrices = [x for x in neighbour.parameters() if x.dim() > 1]
                if len(matrices) == 1:
                    routers |= {x for x in neighbour.modules() if _has_outputs(x, count)}
    return routers
