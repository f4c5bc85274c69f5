"""`nn.MultiheadAttention` with quantized projections."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from graph_quant._support.compat import torch_modules
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.lazy_weight import read_only
from graph_quant.eager.matrices import Matrix, matrix_of
from graph_quant.quant.weight import join

_JOINED = "in_proj_weight"
_PROJECTIONS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, float("-inf"))
    if not mask.is_floating_point():
        raise RuntimeError("a mask must have a boolean or floating-point dtype")
    return mask.to(dtype)


class QuantizedMultiheadAttention(QuantizedLayer, nn.MultiheadAttention):
    """Attention with a matrix each for q, k and v. `out_proj` is quantized as any linear is."""

    @classmethod
    def weight_names(cls, layer: nn.Module) -> list[str]:
        return [_JOINED] if layer._qkv_same_embed_dim else list(_PROJECTIONS)

    def adopt(self, matrices: dict[str, Matrix]) -> None:
        for name in (_JOINED, *_PROJECTIONS):
            torch_modules.own_parameters(self).pop(name, None)
        parts = list(matrices.values())
        if _JOINED in matrices:
            whole = matrices[_JOINED].quantized_weight()
            size = self.embed_dim
            parts = [matrix_of(whole.rows(i * size, (i + 1) * size)) for i in range(3)]
        self.q_matrix, self.k_matrix, self.v_matrix = parts

    def release(self) -> None:
        del self.q_matrix, self.k_matrix, self.v_matrix
        torch_modules.own_parameters(self).update(dict.fromkeys((_JOINED, *_PROJECTIONS)))

    def matrices(self) -> dict[str, Matrix]:
        parts = [self.q_matrix, self.k_matrix, self.v_matrix]
        if self._qkv_same_embed_dim:
            return {_JOINED: matrix_of(join([part.quantized_weight() for part in parts]))}
        return dict(zip(_PROJECTIONS, parts, strict=True))

    @property
    def q_proj_weight(self) -> Tensor:  # type: ignore[override]
        return read_only(self.q_matrix.dequantized())

    @property
    def k_proj_weight(self) -> Tensor:  # type: ignore[override]
        return read_only(self.k_matrix.dequantized())

    @property
    def v_proj_weight(self) -> Tensor:  # type: ignore[override]
        return read_only(self.v_matrix.dequantized())

    @property
    def in_proj_weight(self) -> Tensor:  # type: ignore[override]
        # Not optional to TorchScript, or the stock encoder layer would not compile.
        if not torch.jit.is_scripting() and not self._qkv_same_embed_dim:
            return None  # type: ignore[return-value]
        weights = [self.q_matrix.dense(), self.k_matrix.dense(), self.v_matrix.dense()]
        return read_only(torch.cat(weights).to(self.q_matrix.like.dtype))

    def _bias(self, index: int) -> Tensor | None:
        bias = self.in_proj_bias
        if bias is None:
            return None
        else:
            return bias.narrow(0, index * self.embed_dim, self.embed_dim)

    def _heads(self, x: Tensor, extra: Tensor | None, is_query: bool) -> Tensor:
        """Appends any extra keys, and splits (batch, length, embed) into heads on axis 1."""
        if extra is not None:
            x = torch.cat([x, extra.to(x.dtype).expand(x.size(0), 1, -1)], 1)
        if self.add_zero_attn and not is_query:
            x = functional.pad(x, [0, 0, 0, 1])
        return x.unflatten(2, [self.num_heads, self.head_dim]).transpose(1, 2)

    def _mask(
        self, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, keys: int, added: int
    ) -> Tensor | None:
        """Returns the two masks as one additive mask, which also covers the `added` keys."""
        batch, queries = q.size(0), q.size(2)
        mask: Tensor | None = None
        if attn_mask is not None:
            shape = (
                [queries, keys] if attn_mask.dim() == 2 else [batch * self.num_heads, queries, keys]
            )
            if list(attn_mask.shape) != shape:
                raise RuntimeError(
                    f"attn_mask has shape {attn_mask.shape}, but should have {shape}"
                )
            mask = _additive(attn_mask, q.dtype)
            if attn_mask.dim() == 3:
                mask = mask.reshape(batch, self.num_heads, queries, keys)
        if padding is not None:
            if padding.size(-1) != keys:
                raise RuntimeError(f"key_padding_mask must have shape [{batch}, {keys}]")
            hidden = _additive(padding, q.dtype).reshape(batch, 1, 1, keys)
            mask = hidden if mask is None else mask + hidden
        if mask is not None and added > 0:
            mask = functional.pad(mask, [0, added])
        return mask

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint; pass the causal attn_mask too")
        is_batched = query.dim() == 3
        q = self.q_matrix.linear(query, self._bias(0))
        k = self.k_matrix.linear(key, self._bias(1))
        v = self.v_matrix.linear(value, self._bias(2))
        if not is_batched:
            q, k, v = q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)
        elif not self.batch_first:
            q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
        keys = k.size(1)
        q = self._heads(q, None, is_query=True)
        k = self._heads(k, self.bias_k, is_query=False)
        v = self._heads(v, self.bias_v, is_query=False)
        mask = self._mask(attn_mask, key_padding_mask, q, keys, added=k.size(2) - keys)
        dropout = float(self.dropout) if self.training else 0.0

        weights: Tensor | None = None
        if need_weights:
            scores = q @ k.transpose(2, 3) / math.sqrt(self.head_dim)
            if mask is not None:
                scores = scores + mask
            probabilities = functional.dropout(scores.softmax(-1), dropout)
            heads = probabilities @ v
            probabilities = probabilities.mean(1) if average_attn_weights else probabilities
            weights = probabilities if is_batched else probabilities.squeeze(0)
        else:
            heads = functional.scaled_dot_product_attention(q, k, v, mask, dropout)
        joined = heads.transpose(1, 2).flatten(2)
        if not is_batched:
            joined = joined.squeeze(0)
        elif not self.batch_first:
            joined = joined.transpose(0, 1)
        return self.out_proj.forward(joined), weights
