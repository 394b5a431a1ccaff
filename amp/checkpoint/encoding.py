"""A nest of state as safetensors: its arrays under dotted names, and the rest as JSON in the metadata."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from amp.frontends.protocol import available, find_frontend, numpy_frontend
from amp.support.dtypes import NDArray
from amp.support.files import PathLike, replacing

FORMAT_VERSION = 2  # which added the histories of delayed scaling
_VERSION = "amp.format_version"
_TREE = "amp.tree"
_CHECKSUM = "amp.sha256"
_FP8 = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}


def _encode(value: Any, path: str, arrays: dict[str, NDArray]) -> Any:
    """Return the value as JSON data, and move its arrays to `arrays`.

    Every container is tagged, so that tuples and integer keys come back as they were."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": repr(value)}
    prefix = f"{path}." if path else ""
    if isinstance(value, Mapping):
        return {
            "dict": [
                [_encode(key, path, arrays), _encode(item, f"{prefix}{key}", arrays)]
                for key, item in value.items()
            ]
        }
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{prefix}{index}", arrays) for index, item in enumerate(value)]
        return {"tuple" if isinstance(value, tuple) else "list": items}
    if (frontend := find_frontend(value)) is None or not hasattr(value, "shape"):
        raise TypeError(
            f"cannot save {path or 'the state'}, a {type(value).__name__}: a checkpoint holds arrays, "
            "tensors, numbers, strings, lists and dicts, and objects with a state_dict() of those"
        )
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"cannot save the mask of {path or 'the state'}; save its .data and its .mask apart")
    while not path or path in arrays or path == "__metadata__":
        path += "_"
    arrays[path] = np.asarray(frontend.to_numpy(value), order="C")
    # The tensors of `amp.nn` come back as plain arrays, and those of a framework as its own.
    return {"array": path} if frontend is numpy_frontend() else {"array": path, "frontend": frontend.name}


def _decode(node: Any, arrays: Mapping[str, NDArray]) -> Any:
    if not isinstance(node, dict):
        return node
    if "array" in node:
        owners = [frontend for frontend in available() if frontend.name == node.get("frontend")]
        return owners[0].from_numpy(arrays[node["array"]]) if owners else arrays[node["array"]]
    if "dict" in node:
        return {_decode(key, arrays): _decode(item, arrays) for key, item in node["dict"]}
    if "float" in node:
        return float(node["float"])
    if "tuple" in node:
        return tuple(_decode(item, arrays) for item in node["tuple"])
    return [_decode(item, arrays) for item in node["list"]]


def _checksum(tree: str, arrays: Mapping[str, NDArray]) -> str:
    digest = hashlib.sha256(tree.encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write(state: Any, path: PathLike, version: int = 1) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    arrays: dict[str, NDArray] = {}
    tree = json.dumps(_encode(state, "", arrays))
    metadata = {_VERSION: str(version), _TREE: tree, _CHECKSUM: _checksum(tree, arrays)}
    with replacing(path) as scratch:
        try:
            save_file(arrays, scratch, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {os.fspath(path)}: {error}") from None


def _arrays(file: Any, name: str) -> dict[str, NDArray]:
    """Return a file's arrays by name.

    safetensors' NumPy reader lacks fp8, so those are read as plain bytes."""
    from safetensors import deserialize

    stored = {key: file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    for key, dtype in stored.items():
        if dtype.partition("_")[0] in ("F4", "F6"):
            raise ValueError(f"checkpoint {name} packs {key!r} as {dtype}, which NumPy lacks; save it wider")
    raw = {}
    if not _FP8.keys().isdisjoint(stored.values()):
        raw = dict(deserialize(Path(name).read_bytes()))  # type: ignore[no-untyped-call]
    arrays = {}
    for key, dtype in stored.items():
        entry = raw.pop(key, {})
        if dtype in _FP8:
            arrays[key] = np.frombuffer(entry["data"], _FP8[dtype]).reshape(entry["shape"])
        else:
            arrays[key] = file.get_tensor(key)
    return arrays


def read(path: PathLike) -> Any:
    """Return the saved nest, or for a safetensors file from elsewhere its arrays by name."""
    from safetensors import SafetensorError, safe_open

    name = os.fspath(path)
    if not os.path.isfile(name):
        raise FileNotFoundError(f"checkpoint {name} does not exist, or is a folder; check the path")
    try:
        with safe_open(name, "numpy") as file:
            metadata = file.metadata() or {}
            arrays = _arrays(file, name)
    except (SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(
            f"checkpoint {name} is truncated, damaged or not a safetensors file ({error}); "
            "copy it again or use an earlier one. Pickled files are never read"
        ) from None
    if metadata.keys().isdisjoint((_VERSION, _TREE, _CHECKSUM)):
        return arrays
    version = metadata.get(_VERSION, "")[:20]
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise ValueError(
            f"checkpoint {name} has format version {version}, newer than this release reads "
            f"({FORMAT_VERSION}); upgrade amp"
        )
    try:
        is_known = version in map(str, range(1, FORMAT_VERSION + 1))
        if is_known and metadata[_CHECKSUM] == _checksum(metadata[_TREE], arrays):
            return _decode(json.loads(metadata[_TREE]), arrays)
    except (KeyError, TypeError, ValueError, RecursionError):
        pass
    raise ValueError(
        f"checkpoint {name} is damaged: its contents do not match their checksum; use an earlier one"
    )
