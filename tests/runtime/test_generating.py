"""`generate` and `chat`, against a compiled model of the same folder."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from saved_programs import STORED
from tiny_models import tiny

import graph_quant as gq
import graph_quant.hf
import graph_quant_runtime as runtime
from graph_quant import GraphQuantError
from graph_quant.cli.export import add_program
from graph_quant.files.programs import drafts_in
from graph_quant_runtime.program import SavedProgram
from graph_quant_runtime.sequence import TokenSequence
from helpers import calls_of, ops
from tools.make_program_fixtures import MESSAGES, quantized, save_chat_model

PROMPT = [7, 30, 99, 7, 30, 41, 8]


def compiled_from(folder):
    return gq.compile(transformers.AutoModelForCausalLM.from_pretrained(folder))


@pytest.fixture(scope="module")
def compiled():
    return compiled_from(STORED / "chat")


def tokens_of(model, prompt, seed=0, **options):
    ids = torch.tensor([prompt])
    torch.manual_seed(seed)
    return model.generate(ids, attention_mask=ids * 0 + 1, **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.3, "prompt_lookup_num_tokens": 3},
        {"do_sample": True, "seed": 5},
        {"do_sample": True, "seed": 2**40 + 3, "temperature": 0.6, "top_k": 0, "top_p": 0.8},
        {"do_sample": True, "seed": -1, "top_k": 9, "min_p": 0.3},
        {"eos_token_id": [*range(0, 258, 3)], "min_new_tokens": 9},
        {"eos_token_id": [*range(0, 258, 3)], "min_length": 20},
        {"suppress_tokens": [*range(130)], "begin_suppress_tokens": [*range(130, 250)]},
        {"max_new_tokens": None, "max_length": 12},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_tokens_are_the_compiled_models(chat, compiled, options):
    options = {"max_new_tokens": 70} | options
    assert [*chat.generate(PROMPT, **options)] == tokens_of(compiled, PROMPT, **options)


@pytest.mark.parametrize(
    ("name", "settings"), [("mistral", {"attention": "int8"}), ("gpt2", {"weights": "uint4"})]
)
def test_other_models_and_settings_without_a_tokenizer(tmp_path, name, settings):
    quantized(tiny(name)[0], **settings).save_pretrained(tmp_path, max_shard_size="40kB")
    add_program(tmp_path, 60, trust_code=False)
    ours, options = runtime.load(tmp_path), {"min_new_tokens": 53, "max_new_tokens": 53}
    assert [*ours.generate(PROMPT, **options)] == tokens_of(
        compiled_from(tmp_path), PROMPT, **options
    )
    with pytest.raises(GraphQuantError, match=r"context of 60 .* larger --context"):
        ours.generate([5] * 60)
    with pytest.raises(GraphQuantError, match="had no tokenizer"):
        ours.tokenize("text")


def test_a_chat_is_the_librarys_text_in_whole_characters(chat, compiled):
    tokenizer = transformers.AutoTokenizer.from_pretrained(STORED / "chat")
    tools = [{"type": "function", "function": {"name": "<é>"}}]
    prompt = tokenizer.apply_chat_template(
        MESSAGES, tools, add_generation_prompt=True, return_dict=False
    )
    for count in range(30, 36):
        options = {"do_sample": True, "seed": count, "max_new_tokens": count}
        expected = tokens_of(compiled, prompt, **options)
        pieces = [*chat.chat(MESSAGES, tools=tools, **options)]
        assert "".join(pieces) == tokenizer.decode(expected, skip_special_tokens=True)
        assert "".join(pieces) == chat.detokenize(expected)
        assert len(pieces) > 1


def test_options_default_to_the_folders_and_the_length_to_the_context(stored, chat):
    defaults = {"do_sample": True, "temperature": 3, "max_new_tokens": 9999, "num_beams": 2}
    (stored / "chat" / "generation_config.json").write_text(json.dumps(defaults))
    edited = runtime.load(stored / "chat")
    with pytest.raises(GraphQuantError, match="num_beams, from the folder's generation config"):
        edited.generate(PROMPT)
    found = [*edited.generate(PROMPT, num_beams=1, seed=1)]
    assert found == [
        *chat.generate(PROMPT, do_sample=True, temperature=3, seed=1, eos_token_id=None)
    ]
    assert len(PROMPT + found) == 512
    assert len({(*edited.generate(PROMPT, num_beams=1, max_new_tokens=9),) for _ in range(3)}) == 3
    assert [*chat.generate(PROMPT, max_new_tokens=0)] == []


def test_threads_share_steps_and_get_their_own_tokens(chat):
    def work(seed):
        options = {"do_sample": True, "seed": seed, "min_new_tokens": 200, "max_new_tokens": 200}
        return [*chat.generate(PROMPT[: 1 + seed], **options)]

    alone = [*map(work, range(6))]
    abandoned = chat.generate(PROMPT)
    next(abandoned)
    with calls_of(SavedProgram, "decode") as decode, ThreadPoolExecutor(6) as pool:
        assert [*pool.map(work, [*range(6)] * 3)] == alone * 3
    assert max(len(call.args[2]) for call in decode.call_args_list) > 1


def test_a_folder_that_reuses_prompts_gives_the_same_tokens(tmp_path):
    save_chat_model(tmp_path, reuse_prompts=128)
    add_program(tmp_path, None, trust_code=False)
    keeping, options = runtime.load(tmp_path), {"min_new_tokens": 40, "max_new_tokens": 40}
    longer = [*PROMPT, *keeping.generate(PROMPT, **options), 9]
    with calls_of(TokenSequence, "fork") as fork:
        found = [*keeping.generate(longer, **options)]
    assert fork.call_args.args[1] == len(longer) - 2
    assert found == [*runtime.load(tmp_path).generate(longer, **options)]


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "at least one"),
        ([[1, 2]], {}, "one list of token ids"),
        ("text", {}, "one list of token ids"),
        ([1.5], {}, "one list of token ids"),
        ([258], {}, "0 to 257"),
        ([-1], {}, "0 to 257"),
        ([5] * 512, {}, "512 tokens, which leaves no room .* shorten it$"),
        ([5] * 500, {"max_new_tokens": 13}, "pass the program's context of 512"),
        (PROMPT, {"max_length": 7}, "max_length is 7"),
        (PROMPT, {"max_tokens": 3}, "no option max_tokens"),
        (PROMPT, {"no_repeat_ngram_size": 2}, "does not support no_repeat_ngram_size"),
        (PROMPT, {"do_sample": True, "temperature": 0}, "do_sample=False"),
        (PROMPT, {"do_sample": True, "top_p": float("nan")}, "from 0 to 1"),
        (PROMPT, {"max_new_tokens": -1}, "0 or more"),
    ],
)
def test_a_wrong_request_is_refused_at_the_call(chat, prompt, options, cause):
    with pytest.raises(GraphQuantError, match=cause):
        chat.generate(prompt, **options)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("Hello", "messages must be"),
        ([], "messages must be"),
        ([{"role": "user"}], "messages must be"),
        ([{"role": "wizard", "content": "Hello"}], "no such role"),
        ([{"role": "user", "content": "\ud800"}], "not valid Unicode"),
        ([{"role": "user", "content": "x" * 600}], "tokens, which leaves no room"),
        ([{"role": "user", "content": "x" * 10**6}], "characters, which leaves no room"),
    ],
)
def test_wrong_messages(chat, messages, cause):
    with pytest.raises(GraphQuantError, match=cause):
        chat.chat(messages)


def test_a_template_stays_in_its_sandbox_and_a_message_stays_text():
    from graph_quant_runtime.chat_template import ChatTemplate

    for source in (
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.clear() }}",
        "{% include 'x' %}",
    ):
        with pytest.raises(GraphQuantError, match="refuses"):
            ChatTemplate({"default": source}, {}).render([*MESSAGES], {})
    echo = ChatTemplate({"default": "{{ messages[0] }}"}, {})
    assert echo.render(["<b>{{ 1 + 1 }}"], {}) == "<b>{{ 1 + 1 }}"


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.3, "seed": 2}])
def test_the_tokens_are_the_same_with_drafts_and_without(tmp_path, monkeypatch, options):
    save_chat_model(tmp_path)
    add_program(tmp_path, None, trust_code=False, draft_seconds=30)
    assert drafts_in(tmp_path).numel() > 100
    ours, model = runtime.load(tmp_path), compiled_from(tmp_path)
    options = {"max_new_tokens": 150, **options}
    batch = torch.randint(2, 258, (3, 5))

    def all_tokens():
        torch.manual_seed(0)
        rows = model.generate(batch, **{k: x for k, x in options.items() if k != "seed"})
        return (
            [*ours.generate(PROMPT, **options)],
            tokens_of(model, PROMPT, **options),
            rows.tolist(),
        )

    with calls_of(ops.decode, "default") as decode:
        drafted = all_tokens()
    assert decode.call_args.args[-1].equal(drafts_in(tmp_path))
    monkeypatch.setenv("GRAPH_QUANT_DRAFTS", "0")
    assert all_tokens() == drafted
    assert drafted[0] == drafted[1]
