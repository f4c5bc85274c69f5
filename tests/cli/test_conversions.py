"""The command on a PEFT adapter, and on a GGUF file."""

import pytest
import torch
import transformers
from tiny_models import tiny, tokenizer

import graph_quant as gq
import graph_quant.hf
from helpers import assert_close, relative_error

peft = pytest.importorskip("peft")
IDS = torch.tensor([[5, 6, 7, 8, 9]])


def trained_adapter(kind, folder, **settings):
    config = peft.LoraConfig(r=8, lora_alpha=32, init_lora_weights=False, **settings)
    model = peft.get_peft_model(kind.from_pretrained("base"), config).eval()
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("name", "folder", "settings"),
    [
        ("llama", "tuned", {"target_modules": ["v_proj"]}),
        ("llama", "base", {"target_modules": ["v_proj"], "task_type": "CAUSAL_LM"}),
        ("gpt2", "tuned", {"modules_to_save": ["lm_head"], "task_type": "CAUSAL_LM"}),
        ("distilbert", "tuned", {"target_modules": ["v_lin"], "task_type": "SEQ_CLS"}),
    ],
)
@pytest.mark.slow
def test_an_adapter_is_merged(command, name, folder, settings):
    base = tiny(name)[0]
    base.save_pretrained("base")
    tokenizer().save_pretrained("base")
    expected = trained_adapter(type(base), folder, **settings)(IDS).logits
    assert relative_error(base(IDS).logits, expected) > 0.1
    assert command(f"quantize {folder} -o out/")[0] == 0
    q = type(base).from_pretrained("out")
    assert not gq.summary(q).left_in_float
    assert_close(q(IDS).logits, expected)
    assert transformers.AutoTokenizer.from_pretrained("out").get_vocab() == tokenizer().get_vocab()


def test_an_adapter_that_merging_would_change_is_refused(command):
    base = tiny("gpt2")[0]
    base.save_pretrained("base")
    trained_adapter(type(base), "tuned", target_modules=["lm_head"])
    status, _, err = command("quantize tuned -o out/")
    assert (status, "adapter in tuned cannot be merged" in err) == (1, True)


@pytest.mark.slow
def test_an_embedders_adapter_is_merged(command):
    from sentence_transformers import SentenceTransformer

    transformers.BertModel(tiny("bert")[0].config).save_pretrained("base")
    tokenizer().save_pretrained("base")
    model, texts = SentenceTransformer("base", device="cpu"), ["a good film", "the film was bad"]
    before = model.encode(texts, convert_to_tensor=True)
    model.add_adapter(peft.LoraConfig(lora_alpha=512, init_lora_weights=False))
    model.save("tuned", create_model_card=False)
    expected = model.encode(texts, convert_to_tensor=True)
    assert relative_error(before, expected) > 0.1
    assert command("quantize tuned -o out/")[0] == 0
    q = SentenceTransformer("out", device="cpu")
    assert gq.summary(q).quantized
    assert_close(q.encode(texts, convert_to_tensor=True), expected)


def write_gguf(model, path):
    gguf, config = pytest.importorskip("gguf"), model.config
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    letters = [chr(x) for x in range(33, 127)]
    doubles = letters[: config.vocab_size - len(letters) - 1]
    words = ["<|endoftext|>", *letters, *(2 * x for x in doubles)]
    writer.add_token_list(words)
    writer.add_token_types([3] + [1] * (len(words) - 1))
    writer.add_token_merges([f"{x} {x}" for x in doubles])
    writer.add_eos_token_id(0)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        values = weight.half() if weight.dim() > 1 else weight
        writer.add_tensor(names.get_name(name, [".weight"]), values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.slow
def test_a_gguf_file_is_converted(command):
    # transformers does not read this size from the file.
    config = tiny("qwen3")[0].config
    config.head_dim = 128
    model = transformers.Qwen3ForCausalLM(config).eval()
    write_gguf(model, "model.gguf")
    status, _, err = command("quantize model.gguf -o out/")
    assert status == 0, err
    q = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert not gq.summary(q).left_in_float
    assert_close(q(IDS).logits, model(IDS).logits)
    assert transformers.AutoTokenizer.from_pretrained("out")("ab").input_ids == [65, 66]
