"""Chat and text completions through the real client, against the runtime and transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
import torch
import transformers
from saved_programs import STORED

import graph_quant as gq
import graph_quant.hf
import graph_quant_runtime as runtime
from tools.make_program_fixtures import MESSAGES

TOKENIZER = transformers.AutoTokenizer.from_pretrained(STORED / "chat")
LETTERS = TOKENIZER.encode("abcdefghijklmnopqrstuvwxyz")
# The tiny model then writes only small letters, one to a token.
IN_LETTERS = {"logit_bias": dict.fromkeys(map(str, LETTERS), 100)}
ANSWER = {
    "type": "object",
    "properties": {"good": {"type": "boolean"}, "stars": {"$ref": "#/$defs/stars"}},
    "$defs": {"stars": {"type": "integer", "minimum": 1, "maximum": 5}},
    "required": ["good", "stars"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "rate", "parameters": ANSWER}},
    {"type": "function", "function": {"name": "leave"}},
]


def ask(client, **fields):
    request = {"model": "chat", "messages": MESSAGES, "max_tokens": 24} | fields
    reply = client.chat.completions.with_raw_response.create(**request)
    # The client itself does not check a reply against OpenAI's specification.
    return openai.types.chat.ChatCompletion.model_validate_json(reply.text, strict=True)


def text_of(client, **fields):
    return ask(client, **fields).choices[0].message.content


def streamed(client, **fields):
    request = {"model": "chat", "messages": MESSAGES, "max_tokens": 24} | fields
    chunks = [*client.chat.completions.create(stream=True, **request)]
    return [type(x).model_validate(x.to_dict(), strict=True) for x in chunks]


def streamed_text(client, **fields):
    return "".join(x.choices[0].delta.content or "" for x in streamed(client, **fields))


@pytest.fixture(scope="module")
def logits_after():
    model = gq.compile(transformers.AutoModelForCausalLM.from_pretrained(STORED / "chat"))
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    return lambda ids: model.generate(torch.tensor([ids]), **options).logits[0][0]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"temperature": 0, "top_p": 0.5}, {}),
        ({"temperature": 1.5, "seed": 3}, {"do_sample": True, "temperature": 1.5, "top_k": 0}),
        ({"top_p": 0.6, "seed": 3}, {"do_sample": True, "top_p": 0.6, "top_k": 0}),
        (
            {"seed": 3, "extra_body": {"top_k": 9, "min_p": 0.2, "repetition_penalty": 1.4}},
            {"do_sample": True, "top_k": 9, "min_p": 0.2, "repetition_penalty": 1.4},
        ),
    ],
)
def test_an_answer_is_the_runtimes_whole_streamed_or_with_logprobs(client, fields, options):
    expected = "".join(
        runtime.load(STORED / "chat").chat(MESSAGES, max_new_tokens=24, seed=3, **options)
    )
    assert text_of(client, **fields) == streamed_text(client, **fields) == expected
    assert text_of(client, logprobs=True, **fields) == expected


def test_usage_finish_reasons_and_the_end_of_the_context(client):
    prompt = TOKENIZER.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    reply = ask(client, n=2, max_completion_tokens=5, **IN_LETTERS)
    assert reply.usage.to_dict() == {
        "prompt_tokens": len(prompt),
        "completion_tokens": 10,
        "total_tokens": len(prompt) + 10,
    }
    *chunks, last = streamed(client, stream_options={"include_usage": True}, **IN_LETTERS)
    assert (last.choices, last.usage.completion_tokens) == ([], 24)
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    ending = {"logit_bias": {str(TOKENIZER.eos_token_id): 100}}
    (choice,) = ask(client, **ending).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")
    assert ask(client, extra_body={"min_tokens": 4}, **ending).usage.completion_tokens == 5
    for most in (None, 10**6):
        reply = client.completions.create(
            model="chat", prompt="x" * 500, max_tokens=most, **IN_LETTERS
        )
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


@pytest.mark.parametrize("length", [1, 4])
def test_an_answer_ends_before_its_stop(client, length):
    fields = {"temperature": 1, "seed": 0, **IN_LETTERS}
    whole = text_of(client, stop=[], **fields)
    stop = whole[9 : 9 + length]
    expected, stops = whole[: whole.index(stop)], [whole[3:6] + "!", stop]
    (choice,) = ask(client, stop=stops, logprobs=True, **fields).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    assert "".join(x.token for x in choice.logprobs.content) == expected
    assert streamed_text(client, stop=stops, **fields) == expected
    assert streamed_text(client, stop=whole[-2:] + "!", **fields) == whole


@pytest.mark.parametrize(("frequency", "presence"), [(1.5, 0), (0, 2), (-0.5, 1)])
def test_the_penalties_count_only_written_tokens(client, logits_after, frequency, presence):
    ids = TOKENIZER.encode("abcdefghijklmnop")
    counts = torch.zeros(258)
    for _ in range(20):
        scores = logits_after(ids) - frequency * counts - presence * (counts > 0)
        ids.append(LETTERS[scores[LETTERS].argmax()])
        counts[ids[-1]] += 1
    fields = {"frequency_penalty": frequency, "presence_penalty": presence, **IN_LETTERS}
    reply = client.completions.create(
        model="chat", prompt="abcdefghijklmnop", max_tokens=20, echo=True, **fields
    )
    assert reply.choices[0].text == TOKENIZER.decode(ids)


def test_logprobs_are_the_models_and_their_bytes_make_the_text(client, logits_after):
    prompt = TOKENIZER.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    expected = logits_after(prompt).log_softmax(0).topk(3).values.tolist()
    fields = {"logprobs": True, "top_logprobs": 3, "temperature": 2, "seed": 1}
    (choice,) = ask(client, **fields).choices
    entries = choice.logprobs.content
    assert [x.logprob for x in entries[0].top_logprobs] == pytest.approx(expected, abs=1e-4)
    assert (
        bytes(x for one in entries for x in one.bytes).decode(errors="replace")
        == choice.message.content
    )
    assert [
        x for one in streamed(client, **fields) for x in one.choices[0].logprobs.content
    ] == entries
    old = client.completions.create(model="chat", prompt=prompt, logprobs=3, **IN_LETTERS).choices[
        0
    ]
    assert ([*old.text], old.logprobs.text_offset) == (old.logprobs.tokens, [*range(16)])
    assert [*old.logprobs.top_logprobs[0].values()][:3] == pytest.approx(expected, abs=1e-4)


def test_choices_and_prompts_are_in_order(client):
    fields = {"model": "chat", "temperature": 1, **IN_LETTERS}
    reply = client.completions.create(prompt=["one", "other"], n=2, seed=5, **fields)
    alone = [
        client.completions.create(prompt=prompt, seed=seed, **fields).choices[0].text
        for prompt in ("one", "other")
        for seed in (5, 6)
    ]
    assert [(x.index, x.text) for x in reply.choices] == [*enumerate(alone)]
    assert len({*alone}) == 4


def test_a_seed_gives_the_same_answer_under_load(client):
    def sample(seed):
        return text_of(client, temperature=1, seed=seed, max_tokens=60, logprobs=seed == 2)

    with ThreadPoolExecutor(9) as pool:
        samples = [*pool.map(sample, [1, None, 2] * 6)]
    assert ({*samples[::3]}, {*samples[2::3]}) == ({sample(1)}, {sample(2)})
    assert len({*samples}) == 8


def test_json_follows_its_schema(client):
    class Review(pydantic.BaseModel):
        good: bool
        tags: list[bool] = pydantic.Field(max_length=2)

    for seed in range(4):
        fields = {"temperature": 1, "seed": seed, "max_tokens": 99}
        reply = client.chat.completions.parse(
            model="chat", messages=MESSAGES, response_format=Review, **fields
        )
        assert isinstance(reply.choices[0].message.parsed, Review)
    closing = {"logit_bias": {str(TOKENIZER.encode("}")[0]): 100}}
    assert text_of(client, response_format={"type": "json_object"}, **closing) == "{}"


def test_a_forced_tool_call_and_the_turn_after_it(client):
    def call_of(**fields):
        (choice,) = ask(client, tools=TOOLS[:1], max_tokens=99, **fields).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        return choice.message, call

    message, call = call_of(tool_choice={"type": "function", "function": {"name": "rate"}})
    arguments = json.loads(call.function.arguments)
    assert ([*arguments], 1 <= arguments["stars"] <= 5) == (["good", "stars"], True)
    chunks = streamed(client, tools=TOOLS[:1], tool_choice="required", max_tokens=99)
    assert chunks[-1].choices[0].delta.tool_calls[0].function.arguments == call.function.arguments
    assert not any(x.choices[0].delta.content for x in chunks)
    fields = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 70, "temperature": 2}
    choices = ask(client, n=12, seed=0, **fields).choices
    assert {x.message.tool_calls[0].function.name for x in choices} == {"rate", "leave"}
    later = [
        *MESSAGES,
        message.to_dict(),
        {"role": "user", "content": [{"type": "text", "text": "So?"}]},
    ]
    assert ask(client, messages=later, tools=TOOLS, tool_choice="none").usage.prompt_tokens > 70


PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
ON_THE_WEB = {"type": "image_url", "image_url": {"url": "http://example.invalid/a.png"}}


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"colour": "red"}, "colour"),
        ({"reasoning_effort": "low"}, "reasoning_effort"),
        ({"store": True}, "store"),
        ({"temperature": 2.5}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"n": 17}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {"258": 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"model": "embedder"}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages"),
        ({"messages": [{"role": "user", "content": "a", "audio": {}}]}, "messages.0.audio"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 600}]}, "messages"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "messages"),
        ({"messages": [{"role": "user", "content": [ON_THE_WEB]}]}, "messages.0.content"),
        ({"tools": TOOLS}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
            "response_format",
        ),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(client, fields, name):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, extra_body=fields)
    assert refusal.value.param.startswith(name)
    assert refusal.value.body["message"].startswith(name)


@pytest.mark.parametrize("prompt", ["", [], [[]], [258], [2**70], "x" * 512, 5, ["a", 1]])
def test_a_wrong_prompt(client, prompt):
    with pytest.raises(openai.BadRequestError, match="prompt"):
        client.completions.create(model="chat", prompt=prompt)
