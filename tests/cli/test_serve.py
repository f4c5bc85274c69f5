"""`graph-quant serve`, through the real client."""

import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import torch
import transformers
from tiny_models import tiny, tokenizer

import graph_quant as gq
from graph_quant._support.version import transformers_release
from graph_quant.cli.serve import OLDEST_SERVER
from graph_quant.engine.compiled import is_compiled

pytestmark = pytest.mark.skipif(transformers_release() < OLDEST_SERVER, reason="an older server")

PROMPTS = ["the film was good", "a bad film", "good .", "was the café bad"]
TOKENS = 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer().backend_tokenizer)
    config = tiny("llama")[0].config
    config.vocab_size, config.initializer_range, config.eos_token_id = len(words), 0.3, None
    config.max_position_embeddings = 4096
    gq.quantize_dynamic(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(
        folder
    )
    words.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    words.save_pretrained(folder)
    return str(folder)


def chat_of(prompt):
    return [{"role": "user", "content": prompt}]


@pytest.fixture(scope="module")
def answers(folder):
    model = gq.compile(transformers.AutoModelForCausalLM.from_pretrained(folder))
    words, answers = transformers.AutoTokenizer.from_pretrained(folder), {}
    for prompt in PROMPTS:
        inputs = words.apply_chat_template(chat_of(prompt), return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=TOKENS)[0, -TOKENS:]
        answers[prompt] = words.decode(tokens, skip_special_tokens=True)
    assert len(set(answers.values())) > 1
    return answers


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def client(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "graph_quant", "serve", folder, "--port", str(port)]
    with subprocess.Popen(command) as server:
        try:
            deadline = time.monotonic() + 180
            while not is_listening(port):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            address = f"http://127.0.0.1:{port}/v1"
            with openai.OpenAI(base_url=address, api_key="none", max_retries=0) as client:
                yield client
        finally:
            server.terminate()


@pytest.mark.slow
def test_the_openai_client(client, folder, answers):
    """One test, since each worker of a parallel run would start a server of its own."""

    def ask(prompt, **changes):
        request = {"model": folder, "max_tokens": TOKENS, "temperature": 0} | changes
        return client.chat.completions.create(messages=chat_of(prompt), **request)

    def answer(prompt):
        return ask(prompt).choices[0].message.content

    first = PROMPTS[0]
    assert [model.id for model in client.models.list()] == [folder]
    assert answer(first) == answers[first]

    pieces = [chunk.choices[0].delta.content for chunk in ask(first, stream=True) if chunk.choices]
    assert "".join(filter(None, pieces)).strip() == answers[first]

    with ask(first, stream=True, max_tokens=4000) as hung_up:
        next(hung_up)
    bad_requests = {"pinned": {"model": "another"}, "colour": {"extra_body": {"colour": "red"}}}
    for cause, changes in bad_requests.items():
        with pytest.raises(openai.APIStatusError) as refusal:
            ask(first, **changes)
        assert cause in refusal.value.response.text

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert [*pool.map(answer, PROMPTS)] == [*answers.values()]

    def sample(seed):
        settings = {"generation_config": '{"do_sample": true}'}
        reply = ask(first, temperature=1, max_tokens=40, seed=seed, extra_body=settings)
        return reply.choices[0].message.content

    with ThreadPoolExecutor(6) as pool:
        samples = [*pool.map(sample, [1, None, 2] * 6)]
    assert ({*samples[::3]}, {*samples[2::3]}) == ({sample(1)}, {sample(2)})
    assert samples[0] != samples[2]


def test_the_server_gets_a_compiled_model_and_listens_on_loopback(folder, command, monkeypatch):
    from transformers.cli.serve import Serve
    from transformers.cli.serving import model_manager

    servers = []
    monkeypatch.setattr(model_manager, "GenerateRunner", None)
    monkeypatch.setattr(Serve, "run", lambda server: servers.append(server))
    assert command(f"serve {folder}")[0] == 0
    (server,) = servers
    assert (server.host, server.loader.trust_remote_code) == ("127.0.0.1", False)
    assert is_compiled(server.loader.load_model_and_processor(folder)[0])
    assert model_manager.GenerateRunner.__name__ == "SharingRunner"


@pytest.mark.parametrize("cause", ["dynamic RoPE", "the library's loop"])
def test_a_model_that_requests_may_change_is_not_shared(cause):
    from graph_quant.hf.serving import can_be_shared

    config = tiny("llama")[0].config
    if cause == "dynamic RoPE":
        config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    model = gq.quantize_dynamic(transformers.AutoModelForCausalLM.from_config(config))
    if cause == "the library's loop":
        model.model.norm.register_forward_hook(lambda *_: None)
    assert not can_be_shared(gq.compile(model))


def test_requests_run_together_unless_one_has_a_seed():
    from graph_quant.hf.serving import SharingRunner

    both_inside, running, company, finished = threading.Barrier(3), [], {}, queue.Queue()

    def generate(input_ids, name, **_):
        running.append(name)
        if name.startswith("pair"):
            both_inside.wait(30)
        time.sleep(0.05)
        company[name] = len(running)
        running.remove(name)
        return input_ids

    model = SimpleNamespace(device="cpu", generate=generate)
    runner = SharingRunner(model, None, lambda _, __, ended: finished.put(ended))
    requests = {"pair 1": None, "pair 2": None, "seeded": 0, "later": None}
    for number, (name, seed) in enumerate(requests.items()):
        inputs = {"input_ids": torch.ones(1, 1)}
        runner.generate(number, inputs, {"name": name, "seed": seed}, False)
        if name == "pair 2":
            both_inside.wait(30)
    assert sorted(finished.get(timeout=60) for _ in requests) == [[(x, [])] for x in range(4)]
    assert company["seeded"] == 1


@pytest.mark.parametrize(("name", "cause"), [("float", "holds no model"), ("none", "not a folder")])
def test_only_a_quantized_folder_is_served(command, name, cause):
    tiny("llama")[0].save_pretrained("float")
    status, _, error = command(f"serve {name}")
    assert status == 1
    assert cause in error
