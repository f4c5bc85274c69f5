"""Reads images and recordings, and brings them to the one form that processors take."""

from pathlib import Path
from typing import Any

import numpy as np

from graph_quant._support.errors import required

SUFFIXES = {
    "images": ".avif .bmp .gif .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split(),
    "audio": ".aif .aiff .au .caf .flac .mp3 .oga .ogg .opus .sph .wav .wave".split(),
}
_MOST_SECONDS, _LEAST_SECONDS = 30, 0.1
_LONGEST_SIDE = 2048


def read_image(path: Path) -> Any:
    """Upright and in RGB, with white behind what is transparent."""
    images, operations = (required(f"PIL.{x}", "an image", "media") for x in ("Image", "ImageOps"))
    with images.open(path) as stored:
        image = operations.exif_transpose(stored)
    if image.mode.startswith("I"):
        # Pillow would clip 16 bits, not scale them.
        image = images.fromarray((np.asarray(image).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    image = image.convert("RGBA")
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return images.alpha_composite(images.new("RGBA", image.size, "white"), image).convert("RGB")


def read_audio(path: Path, rate: int) -> Any:
    """The start of it, in one channel."""
    soundfile, soxr = (required(name, "audio", "media") for name in ("soundfile", "soxr"))
    with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
        stored_rate = file.samplerate
        samples = file.read(_MOST_SECONDS * stored_rate, "float32", always_2d=True).mean(1)
    if len(samples) < _LEAST_SECONDS * stored_rate:
        raise ValueError(f"it is shorter than {_LEAST_SECONDS} s")
    if not np.isfinite(samples).all():
        raise ValueError("it holds NaN or an infinity")
    return samples if stored_rate == rate else soxr.resample(samples, stored_rate, rate)
