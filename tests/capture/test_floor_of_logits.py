import pytest
import torch

from graph_quant.capture.result_check import UnderFloor, check_floor


def test_only_an_offset_that_a_vocabulary_shares_is_passed_over():
    logits, inputs = torch.randn(2, 10_000), [torch.randn(3)]
    check_floor([(logits, logits + 5)], inputs, 10)
    for pair in ((logits, logits.flip(1) + 5), (logits[:, :768], logits[:, :768] + 5)):
        with pytest.raises(UnderFloor):
            check_floor([pair], inputs, 10)
