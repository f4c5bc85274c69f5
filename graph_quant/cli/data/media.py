"""Reads images and recordings, and brings them to the one form that processors take."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from graph_quant._support.errors import required

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = {
    "images": ".avif .bmp .gif .jfif .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split(),
    "audio": ".aif .aiff .au .caf .flac .mp3 .oga .ogg .opus .sph .wav .wave".split(),
}
_MOST_SECONDS, _LEAST_SECONDS = 30, 0.1
_LONGEST_SIDE = 2048
_SAMPLE_FORMAT_TAG = 339
_OVERSHOOT = 1.25
# A 32-bit picture that would be darker than one part in so many is scaled to its own range.
_DARKEST = 8


def _as_bytes(values: np.ndarray) -> np.ndarray:
    """Scales pixels to 8 bits. White is the least usual value that fits, as files do not say."""
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or an infinity")
    brightest = float(values.max())
    if float(values.min()) < -brightest * (_OVERSHOOT - 1):
        raise ValueError("it holds negative values, so its range is unclear; save it in 8 bits")
    whites = [2**16 - 1] if values.itemsize == 2 else [2**8 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1]
    if values.dtype.kind == "f":
        whites.insert(0, 1)
    # Resampling overshoots white a little.
    white = next((x for x in whites if brightest <= x * _OVERSHOOT), brightest)
    if values.itemsize == 4 and brightest < white / _DARKEST:
        white = brightest or white
    return (values / white * 255).round().clip(0, 255).astype(np.uint8)


def read_image(path: Path) -> "Image":
    """Reads an image upright and in RGB, with white behind what is transparent."""
    images, operations = (required(f"PIL.{x}", "an image", "media") for x in ("Image", "ImageOps"))
    with images.open(path) as stored:
        image = operations.exif_transpose(stored)
        # Pillow takes unsigned 32-bit samples for signed ones.
        is_unsigned = getattr(stored, "tag_v2", {}).get(_SAMPLE_FORMAT_TAG, (1,)) == (1,)
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "I" and is_unsigned:
            values = values.view(np.uint32)
        # Pillow would clip them, not scale them.
        image = images.fromarray(_as_bytes(values))
    image = image.convert("RGBA")
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return images.alpha_composite(images.new("RGBA", image.size, "white"), image).convert("RGB")


def read_audio(path: Path, rate: int) -> np.ndarray:
    """Reads the start of a recording, in one channel."""
    soundfile, soxr = (required(name, "audio", "media") for name in ("soundfile", "soxr"))
    with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
        stored_rate = file.samplerate
        samples = file.read(_MOST_SECONDS * stored_rate, "float32", always_2d=True).mean(1)
    if len(samples) < _LEAST_SECONDS * stored_rate:
        raise ValueError(f"it is shorter than {_LEAST_SECONDS} s")
    if not np.isfinite(samples).all():
        raise ValueError("it holds NaN or an infinity")
    return samples if stored_rate == rate else soxr.resample(samples, stored_rate, rate)
