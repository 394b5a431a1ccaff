"""Turn Fashion-MNIST's IDX files into PNG images and two file lists."""

from __future__ import annotations

import argparse
import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from PIL import Image


def read_idx(folder: Path, name: str, axes: int) -> np.ndarray:
    path = next((each for each in (folder / f"{name}.gz", folder / name) if each.is_file()), None)
    if path is None:
        raise FileNotFoundError(
            f"{folder} has no {name}.gz; run apt-get install dataset-fashion-mnist, or download the four "
            "files from github.com/zalandoresearch/fashion-mnist and name their folder with --source"
        )
    try:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raw = b""
    header = 4 + 4 * axes
    shape = [int.from_bytes(raw[start : start + 4]) for start in range(4, header, 4)]
    if raw[:4] != bytes([0, 0, 8, axes]) or len(raw) != header + math.prod(shape):
        raise ValueError(f"{path} is damaged, or is no IDX file; download it again")
    return np.frombuffer(raw, np.uint8, offset=header).reshape(shape)


def write_split(out: Path, split: str, images: np.ndarray, labels: np.ndarray) -> None:
    (out / split).mkdir(parents=True, exist_ok=True)
    lines = []
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        name = f"{split}/{index:05}.png"
        Image.fromarray(image).save(out / name)
        lines.append(f"{name} {label}\n")
    partial = out / f"{split}_list.partial"  # so that an interrupted run leaves no short list
    partial.write_text("".join(lines), encoding="utf-8")
    partial.replace(out / f"{split}_list.txt")
    print(f"{out / f'{split}_list.txt'}: {len(lines)} images")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist", help="IDX files")
    parser.add_argument("--out", type=Path, default="dataset/fashion_mnist", help="where to write")
    parser.add_argument("--train", type=int, default=10_000, help="training images, of 60,000")
    parser.add_argument("--val", type=int, default=10_000, help="test images, of 10,000")
    options = parser.parse_args()
    if min(options.train, options.val) < 1:
        parser.error("--train and --val must be at least 1")
    try:
        for split, prefix, count in (("train", "train", options.train), ("val", "t10k", options.val)):
            images = read_idx(options.source, f"{prefix}-images-idx3-ubyte", 3)
            labels = read_idx(options.source, f"{prefix}-labels-idx1-ubyte", 1)
            write_split(options.out, split, images[:count], labels[:count])
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
