"""Kernels on disk, under a checksum. Numba's own files have none, and it runs whatever code they hold."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import caching, serialize

from amp.support.files import replacing

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _CheckedFiles:
    """One file for each kernel, with no index for processes to race over. A damaged file is a miss."""

    def __init__(self, stem: Path, source_stamp: Any) -> None:
        self._stem = stem
        self._source_stamp = source_stamp

    def _path(self, key: Any) -> Path:
        """Return the file for this key and Numba release. Machines with other CPUs may share the folder."""
        build = hashlib.sha256(repr((key, numba.__version__, llvmlite.__version__)).encode())
        return Path(f"{self._stem}.{build.hexdigest()[:8]}.nbc")

    def _checksum(self, key: Any, payload: bytes) -> bytes:
        return hashlib.sha256(repr((key, self._stem.name, self._source_stamp)).encode() + payload).digest()

    def load(self, key: Any) -> Any:
        try:
            stored = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return pickle.loads(payload) if checksum == self._checksum(key, payload) else None

    def save(self, key: Any, compiled: Any) -> None:
        payload = serialize.dumps(compiled)
        with replacing(self._path(key)) as scratch:
            scratch.write_bytes(self._checksum(key, payload) + payload)


class KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """A kernel's disk cache, in the folder that Numba chooses. Raises RuntimeError if none is writable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stem = Path(self.cache_path, self._impl.filename_base)
        self._cache_file = _CheckedFiles(stem, self._impl.locator.get_source_stamp())

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk only costs the next run some time
            super().save_overload(signature, compiled)
