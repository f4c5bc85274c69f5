"""The jobs of the section `runtime`, as a script for a venv that has no torch.

`python runtime_jobs.py JOB CONTENDER FOLDER` prints a line of JSON as soon as it has its result.
It imports only what that job needs, since the imports are part of the time.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

OURS, PEER = "graph-quant", "ONNX Runtime"
QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
NEW_TOKENS = 64
_THREADS, _PEER_BATCH, _MOST_TOKENS = 2, 32, 256


def peer_session(file: Path) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = _THREADS, 3
    # The file has been optimized already, which is the quickest way for it to start.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def _tokenizer(folder: Path, *, for_batches: bool) -> Any:
    """The peer's tokenizer, from tokenizers 1 or later."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(folder / "tokenizer.json")
    if for_batches:
        tokenizer.padding = tokenizers.Padding()
        tokenizer.truncation = tokenizers.Truncation(_MOST_TOKENS)
    return tokenizer.compile()


def _load(folder: Path) -> Any:
    import graph_quant_runtime

    return graph_quant_runtime.load(folder, _THREADS)


def _embedder(contender: str, folder: Path) -> Callable[[list[str]], Any]:
    if contender == OURS:
        return _load(folder / "embedder").encode
    import numpy as np

    session = peer_session(folder / "embedder.onnx")
    tokenizer = _tokenizer(folder / "embedder", for_batches=True)

    def encode_batch(texts: list[str]) -> Any:
        rows = tokenizer.encode_batch(texts)
        ids, mask = np.array([x.ids for x in rows]), np.array([x.attention_mask for x in rows])
        states = session.run(None, {"input_ids": ids, "attention_mask": mask})[0]
        sums = (mask[:, None].astype(np.float32) @ states)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def encode(texts: list[str]) -> Any:
        ordered = sorted(texts, key=len, reverse=True)
        starts = range(0, len(texts), _PEER_BATCH)
        return np.concatenate([encode_batch(ordered[i : i + _PEER_BATCH]) for i in starts])

    return encode


def _first_piece(contender: str, folder: Path) -> tuple[object, str]:
    """Returns the model, so that it stays loaded, and the first piece of its answer."""
    if contender == OURS:
        model = _load(folder / "chat")
        return model, next(model.chat(QUESTION, do_sample=False))
    import numpy as np
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    session = peer_session(folder / "chat.onnx")
    tokenizer = _tokenizer(folder / "chat", for_batches=False)
    source = (folder / "chat" / "chat_template.jinja").read_text()
    template = ImmutableSandboxedEnvironment().from_string(source)
    ids = tokenizer.encode(template.render(messages=QUESTION, add_generation_prompt=True)).ids
    logits = session.run(None, {"input_ids": np.array([ids])})[0]
    return session, tokenizer.decode([int(logits.argmax())])


def _memory() -> dict[str, float]:
    """Returns the peak of the resident memory, and what no other process shares, in MB."""
    lines = Path("/proc/self/status").read_text() + Path("/proc/self/smaps_rollup").read_text()
    sizes = {x[0]: int(x[1]) for x in map(str.split, lines.splitlines()) if x[-1] == "kB"}
    private = sizes["Private_Clean:"] + sizes["Private_Dirty:"]
    return {"peak": sizes["VmHWM:"] * 1024 / 1e6, "private": private * 1024 / 1e6}


def _seconds(call: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def _report(result: object) -> None:
    print(json.dumps(result), flush=True)


def main(job: str, contender: str, folder: Path) -> None:
    """Does the job. Each line on the standard input then asks for one more measurement."""
    if job == "chat":
        model, piece = _first_piece(contender, folder)
        _report(piece)
    else:
        encode = _embedder(contender, folder)
        _report(encode(["a short query"]).shape)
    for line in sys.stdin:
        request, texts = json.loads(line)
        if request == "memory":
            _report(_memory())
        elif request == "queries":
            _report([_seconds(encode, [text]) for text in texts])
        elif request == "corpus":
            _report(_seconds(encode, texts))
        else:
            options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
            _report(_seconds(lambda options=options: [*model.chat(QUESTION, **options)]))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
