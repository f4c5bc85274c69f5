"""A PEFT adapter that a quantized model would get only a part of is refused."""

import pytest
import torch
from tiny_models import tiny
from zoo import ZOO

import graph_quant as gq
from helpers import assert_close

peft = pytest.importorskip("peft")
IDS = torch.tensor([[11, 23, 101, 41, 110]])


def tied_tokens():
    model = tiny("gpt2")[0]
    settings = {"target_modules": ["c_attn"], "trainable_token_indices": [*range(100, 120)]}
    return model, settings, ["*wte", "lm_head"]


def experts():
    return ZOO["qwen3_moe"].build(), {"target_modules": "all-linear"}, ["*experts"]


@pytest.mark.parametrize("build", [tied_tokens, experts])
@torch.no_grad()
def test_it_is_refused_and_the_way_out_gives_the_whole_adapter(build, tmp_path):
    base, settings, skip = build()
    configs = gq.Config(probe=False), gq.Config(probe=False, skip=skip)
    refusing, skipping = (gq.quantize_dynamic(base, config) for config in configs)
    before = refusing(IDS).logits
    trained = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    for weight in trained.parameters():
        if weight.requires_grad:
            weight += 0.1 * torch.randn_like(weight)
    trained.save_pretrained(tmp_path)
    with pytest.raises(gq.GraphQuantError, match=r"merge the adapter.*skip="):
        peft.PeftModel.from_pretrained(refusing, tmp_path)
    assert refusing(IDS).logits.equal(before)
    whole = peft.PeftModel.from_pretrained(skipping, tmp_path)
    assert_close(whole(input_ids=IDS).logits, trained(input_ids=IDS).logits, 0.08)
