"""The texts, images and recordings that a hub model is tried on."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from amp.cli.hub import file_names, voice
from amp.cli.hub.request import HubOptions
from amp.support.dtypes import NDArray
from amp.support.extras import require
from amp.support.files import MEGABYTE, read_text
from amp.support.warnings import InputWarning, warn

MOST_SAMPLES = 64
_MOST_SECONDS = 30  # Whisper's window
_SOUND_FILES = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf", ".sph")
# Prose, questions, instructions, numbers and code, since each drives other activations to their peaks.
BUILT_IN = (
    "Translate English to German: The library opens at nine and closes before dinner.",
    "Summarize: Heavy rain closed two mountain roads on Friday. Crews worked through the night to clear the "
    "mud, and officials expect both roads to open again on Monday, if the weather holds.",
    "Answer the question: Which planet is closest to the sun?",
    "Is this review positive or negative? The plot was slow, but the acting made up for it.",
    "A shop sells 12 apples for $3.60. How much do 30 apples cost? Explain each step.",
    "def mean(values):\n    return sum(values) / len(values)",
    "She read the letter twice, folded it carefully, and put it back on the table without a word.",
    "Write a short note that thanks a neighbour for watering the plants in July.",
)


class Recording(NamedTuple):
    wave: NDArray  # mono, at the model's rate
    transcript: str  # to train on. Where it is empty, the model's own is taken


def _first(samples: list[Any], kind: str) -> list[Any]:
    """Return at most `MOST_SAMPLES`, with a warning if there were more."""
    if len(samples) > MOST_SAMPLES:
        warn(f"only the first {MOST_SAMPLES} of {len(samples):,} {kind} are used", InputWarning)
    return samples[:MOST_SAMPLES]


def _files(folder: Path, option: str, suffixes: Collection[str], kind: str, usual: str) -> list[Path]:
    """Return the files with these suffixes in the folder and those below it, but for hidden ones."""
    if not (folder := folder.expanduser()).is_dir():
        raise NotADirectoryError(f"{option} {folder} is not a folder; check the path")
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in suffixes
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not paths:
        raise ValueError(f"{folder} holds no {kind}; put some {usual} files there")
    return _first(paths, kind)


def _lines(given: str) -> list[str]:
    """Return the samples that one `--text` stands for."""
    if os.path.isfile(path := os.path.expanduser(given)) or file_names.is_path(given):
        try:
            return read_text(path, "text file", 64 * MEGABYTE).split("\n")
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{error}. If that is the sample itself, put it in a file") from None
    if file_names.ends_like_a_file(given):
        warn(f"--text {given!r} names no file and reads like a sentence, so it is the sample", InputWarning)
    return [given]


def texts(request: HubOptions, _: Any) -> list[str]:
    """Return the samples from `--text`, each a sample or a file of them, or else the built-in ones."""
    if not request.texts:
        return list(BUILT_IN)
    if not (found := [line.strip() for each in request.texts for line in _lines(each) if line.strip()]):
        raise ValueError("--text holds no text; give a sample, or a file with one on each line")
    return _first(found, "texts")


def images(request: HubOptions, _: Any) -> list[Any]:
    """Return the images from `--images`, upright and in RGB."""
    if request.images is None:
        raise ValueError("the model reads images; pass --images FOLDER with a few")
    pillow, operations = (require(f"PIL.{name}", "hf", "--images") for name in ("Image", "ImageOps"))
    readable = {suffix for suffix, kind in pillow.registered_extensions().items() if kind in pillow.OPEN}
    readable -= {".eps", ".ps", ".h5", ".hdf"}
    found = []
    for path in _files(request.images, "--images", readable, "images", "JPEG or PNG"):
        try:
            with pillow.open(path) as image:
                found.append(operations.exif_transpose(image).convert("RGB"))
        except (OSError, SyntaxError, pillow.DecompressionBombError) as error:
            raise ValueError(f"{path} cannot be read as an image ({error}); remove it") from None
    return found


def _recording(path: Path, rate: int) -> Recording:
    """Return the start of a sound file, with the transcript beside it if that is all of the file."""
    soundfile, soxr = (require(name, "hf", "--audio") for name in ("soundfile", "soxr"))
    try:
        with open(path, "rb") as raw, soundfile.SoundFile(raw) as file:
            most = _MOST_SECONDS * file.samplerate
            channels, is_cut = file.read(most, "float32", always_2d=True), file.frames > most
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} cannot be read as sound ({error.error_string}); remove it") from None
    if not channels.size or not np.isfinite(channels).all():
        raise ValueError(f"{path} is empty, or holds samples that are not finite; remove it")
    if is_cut:
        warn(f"only the first {_MOST_SECONDS} seconds of a recording are used", InputWarning)
    wave = soxr.resample(channels.mean(1), file.samplerate, rate)
    wave = np.pad(wave, (0, max(0, rate - len(wave))))  # convolutions and training's masks need some length
    has_transcript = not is_cut and (beside := path.with_suffix(".txt")).is_file()
    return Recording(wave, " ".join(read_text(beside, "transcript").split()) if has_transcript else "")


def recordings(request: HubOptions, processor: Any) -> list[Recording]:
    """Return the recordings from `--audio`, or else synthesised ones, at the rate that the model hears."""
    rate = processor.feature_extractor.sampling_rate
    if request.audio is not None:
        paths = _files(request.audio, "--audio", _SOUND_FILES, "recordings", "WAV, FLAC, MP3 or Ogg")
        return [_recording(path, rate) for path in paths]
    warn(
        f"the model is judged on {len(voice.SENTENCES)} short sentences in a synthesised voice. Real "
        "recordings are a better test: pass --audio FOLDER",
        InputWarning,
    )
    return [Recording(voice.speak(sentence, rate), sentence) for sentence in voice.SENTENCES]
