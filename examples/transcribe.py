"""Prints what is said in each recording. Needs the extra `media`.

python examples/transcribe.py talk.wav
"""

import argparse

import soundfile
import soxr
from transformers import pipeline

import graph_quant as gq


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", nargs="+")
    parser.add_argument("--model", default="openai/whisper-base")
    options = parser.parse_args()

    transcribe = pipeline("automatic-speech-recognition", options.model, device="cpu")
    gq.compile(gq.quantize_dynamic(transcribe.model, gq.Config(), inplace=True))
    for path in options.recordings:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        samples = soxr.resample(samples.mean(1), rate, transcribe.feature_extractor.sampling_rate)
        # Whisper needs its timestamps to go on past 30 s.
        result = transcribe(samples, return_timestamps=True, generate_kwargs={"num_beams": 1})
        print(f"{path}: {result['text'].strip()}")


if __name__ == "__main__":
    main()
