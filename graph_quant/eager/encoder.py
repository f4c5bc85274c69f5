"""`nn.TransformerEncoder` without its fast path, which reads the float weights."""

from typing import SupportsIndex

import torch
from torch import Tensor, nn

from graph_quant._support.pickling import Reduced, class_pickled_as, reduced


@class_pickled_as("PaddedTransformerEncoder")
class PaddedTransformerEncoder(nn.TransformerEncoder):
    """An encoder that gives zeros at padded positions wherever the fast path would."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        return reduced(self, vars(self))

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        x, padding = src, src_key_padding_mask
        for layer in self.layers:
            x = layer(x, mask, padding, is_causal is not None and is_causal)
        is_inference = not (self.training or torch.is_grad_enabled())
        if padding is not None and mask is None and src.dim() == 3 and is_inference:
            is_padding = padding.to(torch.bool)
            is_at_the_ends = (is_padding.cumsum(1) > 0).eq(is_padding).all()
            x = x.masked_fill((is_padding & is_at_the_ends).unsqueeze(2), 0)
        return x if self.norm is None else self.norm(x)


def leave_fast_paths(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            is_nested = getattr(module, "use_nested_tensor", False)
            if is_nested and type(module) is nn.TransformerEncoder:
                module.__class__ = PaddedTransformerEncoder
            module.use_nested_tensor = False
