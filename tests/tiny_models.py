"""Small Hugging Face models with random weights, and inputs for them at any size."""

import copy

import torch
import transformers as hf

VOCABULARY = 120
_ENCODER = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 96,
}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def text(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, (batch, length)), "attention_mask": mask}


def translation(batch, length):
    return {**text(batch, length), "decoder_input_ids": text(batch, (length + 1) // 2)["input_ids"]}


def speech(batch, length):
    ids = text(batch, length)["input_ids"]
    return {"input_features": torch.randn(batch, 8, 20), "decoder_input_ids": ids}


def images(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 16, 16)}


_WHISPER = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 96}.items()
}
_WHISPER["decoder_start_token_id"] = 1
_MODELS = {
    "bert": (hf.BertForMaskedLM, {**_ENCODER, **_TOKENS}, text),
    "distilbert": (
        hf.DistilBertForSequenceClassification,
        {"dim": 64, "n_layers": 2, "n_heads": 4, "hidden_dim": 96, "num_labels": 16, **_TOKENS},
        text,
    ),
    "gpt2": (hf.GPT2LMHeadModel, {"n_embd": 64, "n_layer": 2, "n_head": 4, **_TOKENS}, text),
    "llama": (hf.LlamaForCausalLM, {**_ENCODER, **_TOKENS, "num_key_value_heads": 2}, text),
    "t5": (
        hf.T5ForConditionalGeneration,
        {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4, **_TOKENS},
        translation,
    ),
    "vit": (hf.ViTModel, {**_ENCODER, "image_size": 16, "patch_size": 4}, images),
    "whisper": (
        hf.WhisperForConditionalGeneration,
        {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 10, **_WHISPER, **_TOKENS},
        speech,
    ),
}
_PROJECTIONS = (
    *("query", "key", "value", "attention.output.dense", "q_lin", "k_lin", "v_lin", "out_lin"),
    *("q_proj", "k_proj", "v_proj", "c_attn", "query_key_value", "attn.q", "attn.k"),
)
NAMES = list(_MODELS)
_GROUPED = {**_ENCODER, **_TOKENS, "num_key_value_heads": 2, "head_dim": 16}
_DECODER = {"d_model": 64, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 96}
_M2M = {
    **_TOKENS,
    **_DECODER,
    "encoder_layers": 1,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 96,
}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 48, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
_DEEPSEEK = {**_ENCODER, **_TOKENS, **_LATENT, "v_head_dim": 16, "num_key_value_heads": 4}
# An image takes four positions, which this token marks.
IMAGE_TOKEN = 1
_LLAVA = {
    "text_config": {**_GROUPED, "model_type": "llama"},
    "vision_config": {**_ENCODER, "image_size": 8, "patch_size": 4},
    "image_token_index": IMAGE_TOKEN,
}
# Each has something that only the engine's tests need.
_MODELS |= {
    "mistral": (hf.MistralForCausalLM, {**_GROUPED, "sliding_window": 4}, text),
    "qwen3": (hf.Qwen3ForCausalLM, _GROUPED, text),
    "gemma": (hf.GemmaForCausalLM, _GROUPED, text),
    "neox": (hf.GPTNeoXForCausalLM, {**_ENCODER, **_TOKENS}, text),
    "bloom": (hf.BloomForCausalLM, {"hidden_size": 64, "n_head": 4, **_TOKENS}, text),
    "falcon": (hf.FalconForCausalLM, {**_ENCODER, **_TOKENS, "alibi": True}, text),
    "trocr": (hf.TrOCRForCausalLM, {**_TOKENS, **_DECODER}, text),
    "m2m_100": (hf.M2M100ForConditionalGeneration, _M2M, translation),
    "deepseek": (hf.DeepseekV3ForCausalLM, _DEEPSEEK, text),
    "llava": (hf.LlavaForConditionalGeneration, _LLAVA, text),
    "mpnet": (hf.MPNetModel, {**_ENCODER, **_TOKENS}, text),
}


def tiny(name):
    """(model, a function from (batch, length) to its keyword inputs)"""
    kind, settings, inputs = _MODELS[name]
    model = kind(kind.config_class(**settings)).eval()
    # The library's first weights are so small that attention would be all but even.
    for layer_name, layer in model.named_modules():
        if layer_name.endswith(_PROJECTIONS):
            torch.nn.init.normal_(layer.weight, std=64**-0.5)
    return model, inputs


def without_queries(model):
    """A copy whose attention is even."""
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if name.rpartition(".")[2] in ("q", "query", "q_lin", "q_proj", "c_attn"):
            layer.weight.data[:, : layer.weight.shape[0]] = 0
    return model


def tokenizer():
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *"the a film was good bad café .".split(),
    ]
    return hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
