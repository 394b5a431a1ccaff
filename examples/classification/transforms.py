"""PaddleClas's image transforms on Pillow. A step takes an image, a random generator and its settings."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from fields import REQUIRED, Schema, flag, list_of, number, one_of, section, text, within
from PIL import Image, ImageOps
from user_input import choice

Random = np.random.Generator
_BILINEAR = Image.Resampling.BILINEAR
_pixels = within(1, 8192, whole=True)


def _decode(image: Image.Image, _: Random, to_rgb: bool, **__: Any) -> Image.Image:
    return image if to_rgb else Image.merge("RGB", image.split()[::-1])


def _resize(image: Image.Image, _: Random, size: int | None, resize_short: int) -> Image.Image:
    if size is not None:
        return image.resize((size, size), _BILINEAR)
    factor = resize_short / min(image.size)
    return image.resize((round(image.width * factor), round(image.height * factor)), _BILINEAR)


def _crop(image: Image.Image, _: Random, size: int) -> Image.Image:
    if size > min(image.size):
        raise ValueError(f"CropImage cannot cut {size} pixels from {image.size}; put ResizeImage before it")
    left, top = (image.width - size) // 2, (image.height - size) // 2
    return image.crop((left, top, left + size, top + size))


def _random_crop(
    image: Image.Image, random: Random, size: int, scale: list[float], ratio: list[float]
) -> Image.Image:
    """Crop a random share of the area, at a random aspect ratio, and resize it to a square."""
    aspect = math.exp(random.uniform(*sorted(map(math.log, ratio))))
    largest = min(image.width**2 / aspect, image.height**2 * aspect)
    area = random.uniform(*sorted(min(share * image.width * image.height, largest) for share in scale))
    width = min(image.width, math.sqrt(area * aspect))
    height = min(image.height, math.sqrt(area / aspect))
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    box = left, top, min(left + width, image.width), min(top + height, image.height)
    return image.resize((size, size), _BILINEAR, box)


def _random_flip(image: Image.Image, random: Random, flip_code: int) -> Image.Image:
    """Flip by OpenCV's codes: 1 swaps left and right, 0 top and bottom, and -1 both."""
    if random.random() < 0.5:
        image = ImageOps.mirror(image) if flip_code else image
        image = ImageOps.flip(image) if flip_code < 1 else image
    return image


def _normalize(
    image: Image.Image, _: Random, scale: float, mean: list[float], std: list[float], **__: Any
) -> np.ndarray:
    values: np.ndarray = np.asarray(image, np.float32) * scale - np.array(mean, np.float32)
    return values / np.array(std, np.float32)


_STEPS: dict[str, tuple[Callable[..., Any], Schema]] = {
    "DecodeImage": (
        _decode,
        {"to_rgb": (flag, True), "to_np": (flag, False), "channel_first": (flag, False)},
    ),
    "ResizeImage": (_resize, {"size": (_pixels, None), "resize_short": (_pixels, None)}),
    "CropImage": (_crop, {"size": (_pixels, REQUIRED)}),
    "RandCropImage": (
        _random_crop,
        {
            "size": (_pixels, REQUIRED),
            "scale": (list_of(within(1e-3, 1), 2), [0.08, 1.0]),
            "ratio": (list_of(within(1e-2, 100), 2), [3 / 4, 4 / 3]),
        },
    ),
    "RandFlipImage": (_random_flip, {"flip_code": (within(-1, 1, whole=True), 1)}),
    "NormalizeImage": (
        _normalize,
        {
            "scale": (number, 1 / 255),
            "mean": (list_of(number, 3), [0.485, 0.456, 0.406]),
            "std": (list_of(within(1e-6), 3), [0.229, 0.224, 0.225]),
            "order": (one_of("hwc", "chw"), "hwc"),
        },
    ),
    "ToCHWImage": (lambda image, _: image, {}),  # `apply` always ends with channels first
}


class Step(NamedTuple):
    name: str
    settings: dict[str, Any]


def _step(entry: Any) -> Step:
    if isinstance(entry, str):
        entry = {entry: None}
    if not isinstance(entry, dict) or len(entry) != 1:
        raise ValueError("each entry must be one transform, with its settings indented under its name")
    ((given, settings),) = entry.items()
    name = choice("transform", text(given), _STEPS)
    step = Step(name, section(settings, _STEPS[name][1], f"{name}."))
    if name == "ResizeImage" and list(step.settings.values()).count(None) != 1:
        raise ValueError("ResizeImage takes either size or resize_short")
    return step


def pipeline(entries: Any) -> list[Step]:
    steps: list[Step] = list_of(_step)(entries)
    names = [step.name for step in steps if step.name != "ToCHWImage"]
    if "NormalizeImage" in names[:-1]:
        raise ValueError("only ToCHWImage can follow NormalizeImage; move it to the end")
    return steps


def apply(steps: list[Step], image: Image.Image, random: Random) -> np.ndarray:
    """Transform an RGB image, and return it as fp32 of shape (3, height, width)."""
    for name, settings in steps:
        image = _STEPS[name][0](image, random, **settings)
    return np.asarray(image, np.float32).transpose(2, 0, 1)
