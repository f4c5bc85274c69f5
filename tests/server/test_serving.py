"""The server as a whole: its command, its key, its limits and its clients' comings and goings."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import openai
import pytest
import transformers
from saved_programs import STORED
from tiny_models import tiny

import graph_quant as gq
from graph_quant.cli.export import add_program
from graph_quant.hf.serving import can_be_shared
from graph_quant_runtime.command import main
from graph_quant_runtime.language_model import LanguageModel
from graph_quant_runtime.sequence import TokenSequence
from graph_quant_runtime.server.choice import Piece
from graph_quant_runtime.server.forms import ChatForm
from graph_quant_runtime.server.requests import ChatRequest
from graph_quant_runtime.server.tools import Tools
from helpers import calls_of
from tools.make_program_fixtures import MESSAGES, save_chat_model

CHAT = {"model": "chat", "messages": MESSAGES}


def raw(client, method, path, body=None, **headers):
    link = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=30)
    with contextlib.closing(link):
        link.request(method, path, body, headers)
        response = link.getresponse()
        return response.status, response.read().decode()


def test_the_key_guards_every_route_but_health(serve):
    client = serve({"chat": STORED / "chat"}, key="secret")
    assert [model.id for model in client.models.list()] == [client.models.retrieve("chat/").id]
    assert raw(client, "GET", "/health")[0] == 200
    for method, path in [
        ("GET", "/v1/models"),
        ("GET", "/metrics"),
        ("POST", "/v1/completions"),
        ("GET", "/x"),
    ]:
        for given in ("", "Bearer", "Bearer secre", "Basic secret", "Bearer s\u00e9cret"):
            assert raw(client, method, path, Authorization=given)[0] == 401
    client.chat.completions.create(max_tokens=3, **CHAT)
    _, text = raw(client, "GET", "/metrics", Authorization="Bearer secret")
    assert 'graph_quant_tokens_total{kind="completion",model="chat"} 3.0' in text
    assert 'graph_quant_requests_total{route="none",status="401"} 20.0' in text
    with pytest.raises(openai.NotFoundError, match="another") as refusal:
        client.chat.completions.create(messages=MESSAGES, model="another")
    assert refusal.value.code == "model_not_found"


def test_bad_bodies(serve):
    client, path = serve({"chat": STORED / "chat"}), "/v1/chat/completions"
    good = json.dumps(CHAT).encode()
    surrogate, not_a_number = good.replace(b"Is", rb"\ud800"), good[:-1] + b', "top_p": NaN}'
    for body in (b"", b"[]", b"{", b"\xff", b"[" * 10**5, surrogate, not_a_number, b"{}"):
        status, text = raw(client, "POST", path, body)
        assert (status, [*json.loads(text)]) == (400, ["error"])
    # No byte of it is sent, so the answer cannot have waited for them.
    assert raw(client, "POST", path, **{"Content-Length": str(8 * 10**6)})[0] == 413
    assert raw(client, "POST", path, iter([b" " * 10**5] * 10 + [good]))[0] == 413
    assert [raw(client, *x)[0] for x in (("GET", path), ("POST", "/v1/responses"))] == [405, 404]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_work(serve, monkeypatch, stream):
    client, has_ended = serve({"chat": STORED / "chat"}), threading.Event()

    def endless_prompt(*_):
        deadline = time.monotonic() + 30
        try:
            while time.monotonic() < deadline:
                time.sleep(0.01)
                yield []
        except GeneratorExit:
            has_ended.set()

    monkeypatch.setattr(LanguageModel, "steps", endless_prompt)
    with pytest.raises(Exception, match=r"[Tt]imed out"):
        [*client.chat.completions.create(stream=stream, timeout=0.3, **CHAT)]
    assert has_ended.wait(20)


@pytest.mark.parametrize("opts_in", [False, True])
def test_a_chats_next_turn_reuses_it_and_a_guess_at_its_beginning_does_not(
    serve, tmp_path, opts_in
):
    save_chat_model(tmp_path, reuse_prompts=64 * opts_in)
    add_program(tmp_path, None, trust_code=False)
    client, fresh = (serve({"chat": tmp_path}) for _ in range(2))
    letters = {"logit_bias": {"70": 100, "71": 100}, "max_tokens": 9, "model": "chat"}

    def answer(client, messages):
        return client.chat.completions.create(messages=messages, logprobs=True, **letters)

    first = answer(client, MESSAGES)
    guess = [{"role": "user", "content": MESSAGES[0]["content"][:-3]}]
    later = [*MESSAGES, first.choices[0].message.to_dict(), {"role": "user", "content": "So?"}]
    with calls_of(TokenSequence, "fork") as fork:
        answer(client, guess)
        assert fork.called == opts_in
        found = answer(client, later)
    assert fork.call_args.args[1] >= first.usage.prompt_tokens
    assert found.choices == answer(fresh, later).choices


@pytest.mark.parametrize("has_program", [False, True])
def test_the_folders_own_settings_apply(serve, tmp_path, has_program):
    folder = shutil.copytree(STORED / "chat", tmp_path / "chat")
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode("ab")
    settings = {"stop_strings": ["ab"], "do_sample": True, "num_beams": 2, "max_new_tokens": 200}
    settings["suppress_tokens"] = sorted({*range(258)} - {*tokens})
    (folder / "generation_config.json").write_text(json.dumps(settings))
    if not has_program:
        (folder / "graph_quant_program.gq").unlink()
    choices = serve({"chat": folder}).chat.completions.create(n=6, seed=0, **CHAT).choices
    assert {x.finish_reason for x in choices} == {"stop"}
    assert len({x.message.content for x in choices}) > 1
    assert all(not x.message.content.lstrip("b").lstrip("a") for x in choices)


def test_a_model_may_choose_to_call_a_tool_in_its_templates_own_form():
    tools = [{"type": "function", "function": {"name": "f"}}]
    body = ChatRequest.model_validate(CHAT | {"tools": tools})
    call = '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'

    def chunks(text):
        form = ChatForm(0, None, Tools(body, "tools <tool_call>"))
        return [form.chunk(x) for x in (*map(Piece, text), Piece(finish_reason="stop"))]

    *earlier, last = chunks(f"So <to {call}{call}")
    assert "".join(x["delta"]["content"] for x in earlier) == "So <to "
    assert [x["function"]["arguments"] for x in last["delta"]["tool_calls"]] == ['{"x": "é"}'] * 2
    assert last["finish_reason"] == "tool_calls"
    for text in (call.replace('"f"', '"g"'), call[:-20], "a <tool"):
        assert "".join(x["delta"]["content"] for x in chunks(text)) == text


@pytest.mark.parametrize("cause", ["dynamic RoPE", "the library's loop"])
def test_a_model_that_requests_may_change_is_not_shared(cause):
    config = tiny("llama")[0].config
    if cause == "dynamic RoPE":
        config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    model = gq.quantize_dynamic(transformers.AutoModelForCausalLM.from_config(config))
    if cause == "the library's loop":
        model.model.norm.register_forward_hook(lambda *_: None)
    assert not can_be_shared(gq.compile(model))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["float"], "holds no model"),
        (["none"], "not a folder"),
        ([STORED / "classifier"], "is a classifier"),
        (["none", "--host", "0.0.0.0"], "pass --api-key"),
        (["none", "--host", "0.0.0.0", "--no-auth"], "not a folder"),
        (["none", "--api-key", ""], "key is empty"),
    ],
)
def test_what_the_command_refuses(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    tiny("llama")[0].save_pretrained("float")
    assert main(["serve", *map(str, arguments)]) == 1
    assert cause in capsys.readouterr().err


SLOWED = """if True:
    import sys, time
    from graph_quant_runtime.command import main
    from graph_quant_runtime.program import SavedProgram
    decode = SavedProgram.decode
    SavedProgram.decode = lambda *given: (time.sleep(0.1), decode(*given))
    try:
        main(sys.argv[1:])
    finally:
        print("torch" in sys.modules)"""


def test_the_command_needs_no_torch_logs_no_prompt_and_drains():
    command = [sys.executable, "-c", SLOWED, "serve", "chat", "embedder", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"GRAPH_QUANT_API_KEY": "secret", "PYTHONPATH": os.getcwd()}
    with subprocess.Popen(command, cwd=STORED, env=environment, **pipes) as server:
        try:
            address = server.stderr.readline().split()[-1]
            assert address.startswith("127.0.0.1:")
            client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="secret", max_retries=0)
            assert raw(client, "GET", "/v1/models")[0] == 401
            request = {"extra_body": {"min_tokens": 200}, "max_tokens": 200, "stream": True}
            chunks = client.chat.completions.create(**request, **CHAT)
            next(chunks)
            server.send_signal(signal.SIGTERM)
            assert [*chunks][-1].choices[0].finish_reason == "length"
            assert (server.communicate(timeout=60), server.returncode) == (("False\n", ""), 0)
        finally:
            server.kill()
