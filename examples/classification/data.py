"""Images named by a file list, in batches that are split over the ranks."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import transforms
from PIL import Image, ImageOps
from user_input import read_text

Batch = tuple[np.ndarray, np.ndarray]
_LINE = re.compile(r"(.*[^\s,;])[\s,;]+[\"']?(-?\d{1,9})(?:\.0+)?[\"']?[\s,;]*")
_LONGEST_LINE = 4200


def read_file_list(path: str, folder: Path, classes: int, limit: int | None = None) -> list[tuple[Path, int]]:
    """Read lines of an image's path and its class, separated by spaces, a tab, a comma or a semicolon."""
    samples: list[tuple[Path, int]] = []
    for number, raw in enumerate(read_text(path, "file list", 512).split("\n"), 1):
        line = raw.strip()
        where = f"file list {path}, line {number}"
        if len(samples) == limit:
            break
        if not line.strip(",; \t\x1a") or line.startswith("#"):
            continue
        if len(line) > _LONGEST_LINE or not (match := _LINE.fullmatch(line)):
            raise ValueError(
                f"{where}: expected an image and a class number, as in 'a.jpg 3', not {line[:80]!r}"
            )
        name = match[1].strip("\"'")
        label = int(match[2])
        if not 0 <= label < classes:
            raise ValueError(f"{where}: class {label} is not from 0 to {classes - 1}; check classes_num")
        if (
            not (image := folder / name).is_file()
            and not (image := folder / name.replace("\\", "/")).is_file()
        ):
            raise FileNotFoundError(f"{where}: the image {image} does not exist; check the line and data_dir")
        samples.append((image, label))
    if not samples:
        raise ValueError(f"file list {path} names no image")
    return samples


def open_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # `convert` would clip at 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}. Replace it, or remove its line") from None


class Images:
    """The TRAIN or VALID section's data. Order and augmentation depend on neither ranks nor threads."""

    def __init__(self, settings: dict[str, Any], classes: int, shape: list[int] | None) -> None:
        if not Path(listed := settings["file_list"]).exists():
            raise FileNotFoundError(
                f"file list {listed} does not exist; check the path, or make Fashion-MNIST's with "
                f"python {Path(__file__).with_name('prepare_fashion_mnist.py')}"
            )
        self.samples = read_file_list(listed, Path(settings["data_dir"]), classes, settings["max_images"])
        self.batch_size: int = settings["batch_size"]
        self._settings = settings
        self._shape = None if shape is None else tuple(shape)

    def __len__(self) -> int:
        return len(self.samples)

    def _load(self, indices: np.ndarray, epoch: int) -> Batch:
        images = []
        for index in indices:
            path = self.samples[index][0]
            random = np.random.default_rng([self._settings["shuffle_seed"], epoch, 1, index])
            images.append(transforms.apply(self._settings["transforms"], open_image(path), random))
            if images[-1].shape != (expected := self._shape or images[0].shape):
                raise ValueError(
                    f"{path} has shape {images[-1].shape} after the transforms, not {expected}; "
                    "crop or resize every image to image_shape"
                )
        return np.ascontiguousarray(images), np.array([self.samples[index][1] for index in indices])

    def _batches(self, parts: Iterable[np.ndarray], epoch: int) -> Iterator[Batch]:
        if not (workers := self._settings["num_workers"]):
            yield from (self._load(part, epoch) for part in parts)
            return
        with ThreadPoolExecutor(workers) as pool:
            ahead: deque[Future[Batch]] = deque()
            for part in parts:
                ahead.append(pool.submit(self._load, part, epoch))
                if len(ahead) > workers:
                    yield ahead.popleft().result()
            yield from (each.result() for each in ahead)

    def shuffled(self, epoch: int, rank: int, ranks: int) -> Iterator[Batch]:
        """Return this rank's share of each full batch."""
        order = np.random.default_rng([self._settings["shuffle_seed"], epoch]).permutation(len(self))
        full = order[: len(self) - len(self) % self.batch_size].reshape(-1, ranks, self.batch_size // ranks)
        return self._batches(full[:, rank], epoch)

    def in_order(self, rank: int, ranks: int) -> Iterator[Batch]:
        """Return this rank's share of the images, so that each counts exactly once."""
        own = np.arange(rank, len(self), ranks)
        size = max(1, self.batch_size // ranks)
        return self._batches((own[start : start + size] for start in range(0, len(own), size)), 0)
