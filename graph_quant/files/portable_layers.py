"""The portable form of a model from `quantize_dynamic`."""

from torch import nn

from graph_quant._support.compat import torch_modules
from graph_quant._support.copying import copy_model
from graph_quant.eager.matrices import Matrix


def portable_copy(model: nn.Module) -> nn.Module:
    model = copy_model(model)
    portable = {part: part.portable() for part in model.modules() if isinstance(part, Matrix)}
    for owner in list(model.modules()):
        for name, member in torch_modules.members(owner).items():
            if isinstance(member, Matrix):
                setattr(owner, name, portable[member])
    return model
