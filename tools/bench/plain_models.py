"""Small models of the kinds that users write for themselves, with random weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_TABLE_ROWS = 20_000


def _perceptron(*widths: int) -> nn.Sequential:
    """Returns linear layers of these widths, each followed by a ReLU."""
    layers = nn.Sequential()
    for index in range(len(widths) - 1):
        layers.extend([nn.Linear(widths[index], widths[index + 1]), nn.ReLU()])
    return layers


class CrossRanker(nn.Module):
    """A deep and cross network that scores 256 features."""

    def __init__(self) -> None:
        super().__init__()
        self.tower = _perceptron(256, 512, 256)
        self.tower.insert(1, nn.BatchNorm1d(512))
        self.cross = nn.Linear(256, 256)
        self.head = nn.Linear(256, 1)

    def forward(self, features: Tensor) -> Tensor:
        deep = self.tower(features)
        crossed = deep + features * self.cross(deep)
        return torch.sigmoid(self.head(crossed))


class BagRecommender(nn.Module):
    """A DLRM: the dot products of dense features and eight bags of ten ids."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.EmbeddingBag(_TABLE_ROWS, 64, mode="sum") for _ in range(8))
        self.dense_tower = _perceptron(13, 512, 64)
        self.head = _perceptron(64 + 9 * 9, 1024, 512).append(nn.Linear(512, 1))

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        dense = self.dense_tower(numbers)
        # The quantized tables of torch.ao refuse other strides.
        pooled = [table(ids[:, field].contiguous()) / 8 for field, table in enumerate(self.tables)]
        vectors = torch.stack([dense, *pooled], dim=1)
        interactions = torch.bmm(vectors, vectors.transpose(1, 2))
        scores: Tensor = self.head(torch.cat([dense, interactions.flatten(1)], dim=1))
        return scores


class LstmTagger(nn.Module):
    """A bidirectional LSTM of two layers that gives each token one of 17 tags."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(_TABLE_ROWS, 128)
        self.lstm = nn.LSTM(128, 256, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(512, 17)

    def forward(self, ids: Tensor) -> Tensor:
        states, _ = self.lstm(self.words(ids))
        tags: Tensor = self.head(states)
        return tags


class _CausalBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.projections = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        projected = self.projections(self.attention_norm(x))
        by_head = projected.view(batch, length, 3, self.heads, width // self.heads)
        query, key, value = by_head.permute(2, 0, 3, 1, 4).unbind(0)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).reshape(batch, length, width))
        result: Tensor = x + self.feed_forward(x)
        return result


def _small_transformer() -> nn.Module:
    blocks = [_CausalBlock(width=384, heads=6) for _ in range(4)]
    return nn.Sequential(nn.Embedding(8000, 384), *blocks, nn.Linear(384, 32))


class PlainModel(NamedTuple):
    build: Callable[[], nn.Module]
    # Makes the arguments for a batch of that size.
    inputs: Callable[[int], tuple[Tensor, ...]]
    batch_sizes: tuple[int, int]


MODELS = {
    "ranker": PlainModel(CrossRanker, lambda batch: (torch.randn(batch, 256),), (1, 512)),
    "recommender": PlainModel(
        BagRecommender,
        lambda batch: (torch.randn(batch, 13), torch.randint(_TABLE_ROWS, (batch, 8, 10))),
        (1, 256),
    ),
    "tagger": PlainModel(
        LstmTagger, lambda batch: (torch.randint(_TABLE_ROWS, (batch, 30)),), (1, 16)
    ),
    "transformer": PlainModel(
        _small_transformer, lambda batch: (torch.randint(8000, (batch, 16)),), (1, 32)
    ),
}
