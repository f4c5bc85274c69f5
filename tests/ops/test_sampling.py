import math

import pytest
import torch
import transformers as hf

from helpers import ops

NO_HIDDEN = torch.empty(0, 3, dtype=torch.int64)


def settings(penalty=1.0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    return torch.tensor([penalty, temperature, top_k, top_p, min_p], dtype=torch.float64)


PROCESSORS = {
    "penalty": hf.RepetitionPenaltyLogitsProcessor,
    "temperature": hf.TemperatureLogitsWarper,
    "top_k": hf.TopKLogitsWarper,
    "top_p": hf.TopPLogitsWarper,
    "min_p": hf.MinPLogitsWarper,
}


@pytest.mark.parametrize("width", [7, 1000])
@pytest.mark.parametrize(
    "chosen",
    [
        {"penalty": 1.3},
        {"temperature": 0.6},
        {"top_k": 1},
        {"top_k": 40},
        {"top_p": 0.0},
        {"top_p": 0.5},
        {"top_p": 0.98},
        {"min_p": 0.1},
        {"penalty": 0.7, "temperature": 1.5, "top_k": 300, "top_p": 0.9, "min_p": 0.02},
    ],
    ids=str,
)
def test_scores_are_those_of_the_librarys_processors(path, chosen, width):
    scores, texts = 2 * torch.randn(6, width), torch.randint(width, (6, 30))
    expected = scores
    for name, value in chosen.items():
        expected = PROCESSORS[name](value)(texts, expected)
    found = ops.adjust_scores(scores, texts, settings(**chosen), NO_HIDDEN)
    torch.testing.assert_close(found, expected)


def test_a_token_is_hidden_only_at_its_lengths(path):
    hidden = torch.tensor([[0, 0, 3], [1, 3, 4], [2, 4, 9], [99, 0, 9], [-1, 0, 9]])
    found = ops.adjust_scores(torch.ones(1, 4), torch.full((1, 3), -1), settings(2.0), hidden)
    assert found.tolist() == [[1, -math.inf, 1, 1]]


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_tokens_are_drawn_with_their_probabilities(path, varied):
    draws, scores = 3000, torch.full((600,), -math.inf)
    shares = {0: 0.1, 255: 0.3, 256: 0.05, 400: 0.35, 599: 0.2}
    scores[[*shares]] = torch.tensor([*shares.values()]).log() + 50
    numbers = {"seeds": torch.full((draws,), 7), "positions": torch.full((draws,), 7)}
    numbers[varied] = torch.arange(draws)
    tokens = ops.draw_tokens(scores.expand(draws, -1), *numbers.values())
    assert set(tokens.tolist()) == shares.keys()
    for token, share in shares.items():
        spread = math.sqrt(share * (1 - share) / draws)
        assert abs((tokens == token).float().mean() - share) < 4 * spread


def test_scores_with_no_distribution_give_no_token(path):
    scores = torch.tensor([[0, math.nan], [0, math.inf], [-math.inf, -math.inf], [-math.inf, 0]])
    zeros = torch.zeros(4, dtype=torch.int64)
    scores = ops.adjust_scores(scores, zeros[:, None], settings(top_k=1, top_p=0.5), NO_HIDDEN)
    assert ops.draw_tokens(scores, zeros, zeros).tolist() == [-1, -1, -1, 1]
