"""The texts and images that a hub model is tried on."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from amp.support.extras import require
from amp.support.files import MEGABYTE, read_text
from amp.support.warnings import InputWarning, warn

MOST_SAMPLES = 64
_TEXT_FILES = (".txt", ".tsv", ".csv", ".md", ".json", ".jsonl")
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


def texts(given: Sequence[str]) -> list[str]:
    """Return the samples from `--text`, each a sample or a file of them, or else the built-in ones."""
    found: list[str] = []
    for each in given:
        if os.path.isfile(path := os.path.expanduser(each)) or _looks_like_a_file(each):
            found += read_text(path, "text file", 64 * MEGABYTE).split("\n")
        else:
            found.append(each)
    found = [line.strip() for line in found if line.strip()]
    if given and not found:
        raise ValueError("--text holds no text; give a sample, or a file with one on each line")
    return _first(found, "texts") if given else list(BUILT_IN)


def _looks_like_a_file(text: str) -> bool:
    """Return whether the text reads like a path, so that a misspelt one does not become the sample."""
    return len(text.split()) == 1 and (
        text.lower().endswith(_TEXT_FILES) or (os.path.isdir(text) and "/" in text)
    )


def _first(samples: list[Any], kind: str) -> list[Any]:
    """Return at most `MOST_SAMPLES`, with a warning if there were more."""
    if len(samples) > MOST_SAMPLES:
        warn(f"only the first {MOST_SAMPLES} of {len(samples):,} {kind} are used", InputWarning)
    return samples[:MOST_SAMPLES]


def images(folder: Path) -> list[Any]:
    """Return the images in the folder and those below it, upright and in RGB."""
    pillow, operations = (require(f"PIL.{name}", "hf", "--images") for name in ("Image", "ImageOps"))
    if not (folder := folder.expanduser()).is_dir():
        raise NotADirectoryError(f"--images {folder} is not a folder; check the path")
    readable = {suffix for suffix, kind in pillow.registered_extensions().items() if kind in pillow.OPEN}
    paths = [
        path
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in readable - {".eps", ".ps", ".h5", ".hdf"}
        and path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    if not paths:
        raise ValueError(f"{folder} holds no images; put some JPEG or PNG files there")
    found = []
    for path in _first(paths, "images"):
        try:
            with pillow.open(path) as image:
                found.append(operations.exif_transpose(image).convert("RGB"))
        except (OSError, SyntaxError, pillow.DecompressionBombError) as error:
            raise ValueError(f"{path} cannot be read as an image ({error}); remove it") from None
    return found
