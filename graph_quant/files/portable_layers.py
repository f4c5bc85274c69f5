"""The portable form of a model from `quantize_dynamic`."""

from collections import defaultdict

from torch import Tensor, nn

from graph_quant._support.compat import torch_modules
from graph_quant._support.copying import copy_model
from graph_quant.eager.convolution import QuantizedConvolution
from graph_quant.eager.matrices import Matrix, Table
from graph_quant.eager.recurrent import Direction
from graph_quant.files.portable_weight import Use, prepared_weight
from graph_quant.quant.portable import portable_weight


class PortableMatrix(Matrix):
    def __init__(self, table: Table, use: Use) -> None:
        super().__init__((table.out_features, table.in_features), table.like.dtype)
        stored = portable_weight(table.codes, table.scale, table.blocks, table.in_features)
        self.weight = prepared_weight(stored, table.rotation, use)

    def lookup(self, indices: Tensor) -> Tensor:
        rows: Tensor = self.weight.lookup(indices)
        return rows.to(self.like.dtype)

    def dense(self) -> Tensor:
        rows: Tensor = self.weight.dense()
        return rows

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = self.weight.linear(x, bias)
        return y


def _use_by(owner: nn.Module) -> Use:
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return Use.LOOKUPS
    needs_floats = isinstance(owner, Direction | QuantizedConvolution | nn.RNNBase | nn.RNNCellBase)
    # A mixture keeps its weights in a dict.
    return Use.FLOATS if needs_floats or isinstance(owner, nn.ModuleDict) else Use.LINEARS


def portable_copy(model: nn.Module) -> nn.Module:
    model = copy_model(model)
    places: dict[Table, list[tuple[nn.Module, str]]] = defaultdict(list)
    for owner in model.modules():
        for name, member in torch_modules.members(owner).items():
            if isinstance(member, Table):
                places[member].append((owner, name))
    for table, owners in places.items():
        matrix = PortableMatrix(table, max(_use_by(owner) for owner, _ in owners))
        for owner, name in owners:
            setattr(owner, name, matrix)
    return model
