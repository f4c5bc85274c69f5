"""`save_pretrained`, `from_pretrained`, and the libraries that are built on them."""

import copy
import json
import pickle

import pytest
import safetensors.torch
import torch
import transformers
from tiny_models import NAMES, tiny, tokenizer

import graph_quant as gq
from graph_quant.hf import QuantizationConfig
from helpers import assert_close, assert_same_bits, full_disk, run_python

CONFIG = gq.Config("uint4", skip=["*.1.*"])


def outcomes(q):
    return {layer.name: layer.outcome for layer in gq.summary(q).layers}


@pytest.mark.parametrize("spec", [None, CONFIG])
@pytest.mark.parametrize("name", NAMES)
def test_a_saved_folder_gives_the_same_bits(name, spec, tmp_path):
    model, inputs = tiny(name)
    q, batch = gq.quantize_dynamic(model, spec), inputs(2, 7)
    q.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    assert len(list(tmp_path.glob("first/*.safetensors"))) > 1
    loaded, report = type(model).from_pretrained(tmp_path / "first", output_loading_info=True)
    assert not any(report.values())
    assert outcomes(loaded) == outcomes(q)
    assert sum(x.nbytes for x in loaded.buffers()) == sum(x.nbytes for x in q.buffers())
    for form in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        form.save_pretrained(tmp_path / "first")
        assert_same_bits(type(model).from_pretrained(tmp_path / "first")(**batch), q(**batch))
    assert [path.name for path in tmp_path.glob("first/model*")] == ["model.safetensors"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", NAMES)
def test_quantizing_while_loading(name, dtype, tmp_path):
    model, inputs = tiny(name)
    model.to(dtype).save_pretrained(tmp_path, max_shard_size="50KB")
    batch = {k: x.to(dtype) if x.is_floating_point() else x for k, x in inputs(2, 7).items()}
    q = type(model).from_pretrained(tmp_path, quantization_config=QuantizationConfig(CONFIG))
    expected = gq.quantize_dynamic(type(model).from_pretrained(tmp_path), CONFIG)
    assert outcomes(q) == outcomes(expected)
    assert q.state_dict().keys() == expected.state_dict().keys()
    assert_same_bits(q(**batch), expected(**batch))


def test_a_head_that_the_checkpoint_does_not_tie_stays_its_own(tmp_path):
    model, inputs = tiny("gpt2")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    model.save_pretrained(tmp_path)
    q = type(model).from_pretrained(tmp_path, quantization_config=QuantizationConfig())
    q.save_pretrained(tmp_path / "int8")
    batch = inputs(1, 5)
    for form in (q, type(model).from_pretrained(tmp_path / "int8")):
        assert_close(form(**batch).logits, model(**batch).logits, 0.04)


def test_a_nan_in_the_checkpoint_is_refused_by_name(tmp_path):
    model, _ = tiny("llama")
    model.model.layers[1].mlp.up_proj.weight.data[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(gq.GraphQuantError, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        type(model).from_pretrained(tmp_path, quantization_config=QuantizationConfig())


def test_another_head_on_a_saved_folder(tmp_path):
    model, inputs = tiny("bert")
    q, batch = gq.quantize_dynamic(model, gq.Config()), inputs(2, 5)
    q.save_pretrained(tmp_path)
    bare = transformers.AutoModel.from_pretrained(tmp_path)
    assert_same_bits(bare(**batch).last_hidden_state, q.bert(**batch).last_hidden_state)
    assert [layer.name for layer in gq.summary(bare).left_in_float] == ["pooler.dense"]


@pytest.mark.slow
def test_a_fresh_process_generates_the_same_and_fails_without_the_package(tmp_path):
    model, inputs = tiny("llama")
    q, ids = gq.quantize_dynamic(model), inputs(1, 5)["input_ids"]
    q.save_pretrained(tmp_path)
    code = f"""if True:
        import sys, torch, transformers
        load = transformers.AutoModelForCausalLM.from_pretrained
        for options in ({{}}, {{"ignore_mismatched_sizes": True}}):
            try:
                load(sys.argv[1], **options)
            except ValueError as error:
                print("refused" if "import graph_quant.hf" in str(error) else error)
        # Saving the config again drops the notice, and the weights must still be refused.
        transformers.AutoConfig.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
        config = transformers.AutoConfig.from_pretrained(sys.argv[2])
        try:
            load(sys.argv[1], config=config, ignore_mismatched_sizes=True)
        except RuntimeError:
            print("refused")
        import graph_quant.hf
        ids = torch.tensor({ids.tolist()})
        print(load(sys.argv[1]).generate(ids, max_new_tokens=6).tolist())"""
    expected = q.generate(ids, max_new_tokens=6).tolist()
    printed = run_python(code, tmp_path, tmp_path / "config").stdout.splitlines()
    assert printed == [*["refused"] * 3, str(expected)]


@pytest.mark.parametrize("lost", [("", ".codes", ".scale", ".blocks"), (".scale",), ("",)])
def test_a_folder_that_has_lost_tensors_is_refused(tmp_path, lost):
    model, file = tiny("llama")[0], tmp_path / "model.safetensors"
    gq.quantize_dynamic(model).save_pretrained(tmp_path)
    with safetensors.safe_open(file, "pt") as reader:
        gone = [f"model.layers.1.mlp.up_proj.weight{part}" for part in lost]
        kept = {key: reader.get_tensor(key) for key in set(reader.keys()) - set(gone)}
        file.write_bytes(safetensors.torch.save(kept, reader.metadata()))
    with pytest.raises(gq.GraphQuantError, match=r"layers\.1\.mlp\.up_proj\.weight"):
        type(model).from_pretrained(tmp_path)


def test_a_failed_save_leaves_the_old_folder(tmp_path):
    model = tiny("llama")[0]
    gq.quantize_dynamic(model, CONFIG).save_pretrained(tmp_path, max_shard_size="100KB")
    before, q = {x: x.read_bytes() for x in tmp_path.iterdir()}, gq.quantize_dynamic(model)
    with full_disk(), pytest.raises(gq.GraphQuantError, match="cannot write"):
        q.save_pretrained(tmp_path)
    assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before


def test_a_newer_format_is_refused(tmp_path):
    model = tiny("gpt2")[0]
    gq.quantize_dynamic(model).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["format_version"] = 99
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(gq.GraphQuantError, match="newer format"):
        type(model).from_pretrained(tmp_path)


def test_a_pipeline_from_a_folder(tmp_path):
    q = gq.quantize_dynamic(tiny("distilbert")[0])
    theirs = transformers.pipeline("text-classification", q, tokenizer=tokenizer(), device="cpu")
    theirs.save_pretrained(tmp_path)
    ours = transformers.pipeline("text-classification", str(tmp_path), device="cpu")
    assert gq.summary(ours.model).quantized
    assert ours("a good film") == theirs("a good film")


@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder"])
def test_sentence_transformers(kind, tmp_path):
    load = getattr(pytest.importorskip("sentence_transformers"), kind)
    model = tiny("bert")[0].bert if kind == "SentenceTransformer" else tiny("distilbert")[0]
    model.save_pretrained(tmp_path / "float")
    tokenizer().save_pretrained(tmp_path / "float")
    source = load(str(tmp_path / "float"), device="cpu")
    if kind == "SentenceTransformer":
        from sentence_transformers.sentence_transformer.modules import Dense

        source.append(Dense(64, 32))

    def run(m):
        if kind == "CrossEncoder":
            return m.predict([("a film", "was good"), ("the", "bad")], convert_to_tensor=True)
        return m.encode(["a good film", "the film was bad ."], convert_to_tensor=True)

    q = gq.quantize_dynamic(source)
    q.save(str(tmp_path / "saved"))
    loaded = load(str(tmp_path / "saved"), device="cpu")
    assert gq.summary(loaded).quantized
    assert_same_bits(run(loaded), run(q))
    options = {"quantization_config": QuantizationConfig()}
    assert gq.summary(load(str(tmp_path / "float"), device="cpu", model_kwargs=options)).quantized


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


@pytest.mark.parametrize("name", ["llama", "distilbert"])
@pytest.mark.parametrize("order", ["adapter first", "base first"])
def test_an_adapter_is_saved_and_loaded(peft, name, order, tmp_path):
    model, inputs = tiny(name)
    # The probe would see the adapter in one order and not in the other.
    spec = {torch.nn.Linear: gq.Config(probe=False)}
    base, batch = gq.quantize_dynamic(model, spec), inputs(2, 5)
    base.save_pretrained(tmp_path / "base")
    task, targets = ("CAUSAL_LM", "v_proj") if name == "llama" else ("SEQ_CLS", "v_lin")
    lora = peft.LoraConfig(task_type=task, target_modules=[targets], init_lora_weights=False)
    if order == "adapter first":
        adapted = gq.quantize_dynamic(peft.get_peft_model(model, lora), spec)
    else:
        adapted = peft.get_peft_model(copy.deepcopy(base), lora).eval()
    expected = adapted(**batch).logits
    assert not torch.allclose(expected, base(**batch).logits, atol=1e-5)
    adapted.save_pretrained(tmp_path / "adapter")
    fresh = [type(model).from_pretrained(tmp_path / "base") for _ in range(2)]
    fresh[0].load_adapter(str(tmp_path / "adapter"))
    wrapped = peft.PeftModel.from_pretrained(fresh[1], tmp_path / "adapter")
    assert_same_bits(wrapped(**batch).logits, expected)
    if task == "SEQ_CLS" and transformers.__version__.startswith("5.9."):
        pytest.skip("this version's load_adapter drops a trained head, for a float model too")
    assert_same_bits(fresh[0](**batch).logits, expected)
