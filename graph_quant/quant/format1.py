"""Weights of format 1, which did not store their schemes."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from graph_quant.config import HALF, TABLE, Scheme
from graph_quant.formats import block_size_of
from graph_quant.formats.base import PackedWeight
from graph_quant.quant.state import checking
from graph_quant.quant.weight import Form, QuantizedWeight


def infer_scheme(
    codes: Tensor, scale: Tensor | None, blocks: Tensor | None, width: int, built: Scheme
) -> Scheme:
    """Infers the scheme from the tensors. Only the activations' grouping comes from `built`."""
    if scale is None:
        return HALF
    if blocks is None:
        return TABLE
    block = block_size_of(PackedWeight(codes, scale, blocks), width)
    if codes.dim() == 3:
        zero_points = blocks.transpose(0, 1).flatten(1)[:, : len(scale)] & 15
        weights = "int4" if (zero_points == 8).all() else "uint4"
    else:
        weights = "int8" if codes.dtype == torch.int8 else "uint8"
    has_groups = codes.dim() == 3 or blocks.shape[2] == 2
    scheme = Scheme(weights, weight_group_size=block if has_groups else None)
    if not has_groups and block < scheme.group_size:
        return dataclasses.replace(scheme, group_size=block)
    activations = "group" if built.activations in ("none", "auto") else built.activations
    group = built.group_size if has_groups and built.group_size >= block else scheme.group_size
    return dataclasses.replace(scheme, activations=activations, group_size=group)


def read_weight(key: str, parts: Sequence[Tensor | None], built: Form) -> QuantizedWeight:
    """Returns the checked weight of (codes, scale, blocks). It may have more rows than `built`."""
    codes, scale, blocks = parts
    assert codes is not None
    with checking(key):
        scheme = infer_scheme(codes, scale, blocks, built.in_features, built.scheme)
        rows = (codes if scale is None else scale).shape[:1] or (0,)
        form = dataclasses.replace(built, scheme=scheme, out_features=rows[0])
        weight = QuantizedWeight(form, codes, scale, blocks)
        weight.check()
    return weight
