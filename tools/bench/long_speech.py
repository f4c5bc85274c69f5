"""Whisper-base on a minute of speech: transformers' `pipeline` against faster-whisper."""

import functools
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tools.bench.jobs import COMPILED, CT2, FLOAT, WHISPER, converted
from tools.bench.turns import in_turns, median_ms
from tools.bench.worker import Worker
from tools.common import markdown_table, speech

_RATE, _SECONDS, _THREADS = 16000, 60, 2
_BEAMS = {"greedy": 1, "5 beams": 5}
# Takes the number of beams.
Transcribe = Callable[[int], str]


def _with_pipeline(contender: str, audio: np.ndarray) -> Transcribe:
    import transformers

    transformers.logging.set_verbosity_error()
    pipeline = transformers.pipeline("automatic-speech-recognition", WHISPER, dtype="float32")
    pipeline.model = converted(pipeline.model, contender)

    def transcribe(beams: int) -> str:
        settings = {"language": "en", "task": "transcribe", "num_beams": beams}
        return str(pipeline(audio, return_timestamps=True, generate_kwargs=settings)["text"])

    return transcribe


def _with_faster_whisper(audio: np.ndarray, folder: Path) -> Transcribe:
    import ctranslate2
    from faster_whisper import WhisperModel

    converter = ctranslate2.converters.TransformersConverter(WHISPER, copy_files=["tokenizer.json"])
    converter.convert(str(folder), quantization="int8", force=True)
    model = WhisperModel(str(folder), compute_type="int8", cpu_threads=_THREADS)

    def transcribe(beams: int) -> str:
        # As the pipeline does, it never tries again and gives no window the text of the last.
        segments, _ = model.transcribe(
            audio, "en", beam_size=beams, temperature=0, condition_on_previous_text=False
        )
        return "".join(segment.text for segment in segments)

    return transcribe


class _Served:
    def __init__(self, contender: str, folder: Path) -> None:
        audio = np.resize(speech(), _RATE * _SECONDS)
        is_peer = contender == CT2
        self._transcribe = (
            _with_faster_whisper(audio, folder) if is_peer else _with_pipeline(contender, audio)
        )

    def run(self, beams: int) -> tuple[float, str]:
        start = time.perf_counter()
        text = self._transcribe(beams)
        return time.perf_counter() - start, text


def _measure(workers: dict[str, Worker], beams: int, rounds: int) -> dict[str, dict[str, float]]:
    # As bags, since an alignment may pair one repetition of the speech with another.
    words = {name: Counter(worker.ask("run", beams)[1].split()) for name, worker in workers.items()}

    def seconds(name: str) -> float:
        return workers[name].ask("run", beams)[0]

    turns = in_turns({name: functools.partial(seconds, name) for name in (COMPILED, CT2)}, rounds)
    return {
        name: {
            "ms": ms,
            "agreement": (words[FLOAT] & words[name]).total() / words[FLOAT].total(),
        }
        for name, ms in median_ms(turns).items()
    }


def run(rounds: int) -> dict[str, dict[str, dict[str, float]]]:
    with tempfile.TemporaryDirectory() as folder:
        workers = {name: Worker(_Served, name, Path(folder)) for name in (FLOAT, COMPILED, CT2)}
        results = {label: _measure(workers, beams, rounds) for label, beams in _BEAMS.items()}
        for worker in workers.values():
            worker.close()
    return results


def table(results: dict[str, dict[str, dict[str, float]]]) -> str:
    rows = [
        [
            label,
            *(f"{x['ms']:.0f} ({x['agreement']:.0%})" for x in job.values()),
            f"{job[CT2]['ms'] / job[COMPILED]['ms']:.2f}x",
        ]
        for label, job in results.items()
    ]
    return markdown_table(["ms (words shared with float)", COMPILED, CT2, "speed-up"], rows)
