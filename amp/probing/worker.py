"""Measuring in another process, which a kernel may abort, hang or leave with a device that is of no use."""

from __future__ import annotations

import importlib
import multiprocessing
import signal
import sys
import warnings
from contextlib import nullcontext
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, Self

from amp.kernels import settings
from amp.support.messages import first_line

MOST_SECONDS = 180  # for one measurement, which may have to start the device or compile kernels


class Crash(Exception):
    """A measurement raised, ended the process, or never came back."""


def _run(module: str, name: str, location: str, dtype: str, *others: Any) -> Any:
    """Call a function of a module of this package with the device, the dtype and the other arguments."""
    import torch

    device = torch.device(location)
    backend = torch.get_device_module(device)
    with backend.device(device) if device.type != "cpu" and hasattr(backend, "device") else nullcontext():
        function = getattr(importlib.import_module(f"amp.probing.{module}"), name)
        result = function(device, getattr(torch, dtype), *others)
        torch.ones(1, device=device).add(1).cpu()  # after some errors, CUDA refuses all else too
    return result


def _serve(pipe: Connection, backend: str | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    warnings.simplefilter("ignore")
    settings.compile_listeners.append(lambda _: None)
    if backend is not None:
        importlib.import_module(backend)
    from amp.probing.numerics import identify

    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((True, identify(*request) if len(request) == 1 else _run(*request)))
        except Exception as error:
            pipe.send((False, first_line(error, 400)))
            return


def _imported_backend() -> str | None:
    """Return the module of an accelerator that this program has added to PyTorch by importing it."""
    accelerator = getattr(sys.modules.get("torch"), "accelerator", None)
    if accelerator is None or (device := accelerator.current_accelerator()) is None:
        return None
    backend = sys.modules["torch"].get_device_module(device)
    return backend.__name__ if isinstance(backend, ModuleType) else type(backend).__module__


class Worker:
    """A process that runs one measurement at a time, and is replaced after one that crashes."""

    def __init__(self) -> None:
        self._running: tuple[Any, Connection] | None = None

    def ask(self, *request: Any) -> Any:
        """Return `_run(*request)`, or `identify` of a lone location. Raise `Crash` if that fails."""
        if self._running is None:
            context = multiprocessing.get_context("spawn")
            pipe, far_end = context.Pipe()
            process = context.Process(target=_serve, args=(far_end, _imported_backend()), daemon=True)
            process.start()
            far_end.close()  # so that a crash ends the wait
            self._running = process, pipe
        process, pipe = self._running
        try:
            pipe.send(request)
            succeeded, answer = (
                pipe.recv() if pipe.poll(MOST_SECONDS) else (False, f"no end in {MOST_SECONDS} s")
            )
        except (EOFError, OSError):
            process.join(5)
            code = process.exitcode or 0
            succeeded, answer = False, f"the process ended: {signal.strsignal(-code) if code < 0 else code}"
        if not succeeded:
            self.close()
            raise Crash(answer)
        return answer

    def close(self) -> None:
        if self._running is not None:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join()
            pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
