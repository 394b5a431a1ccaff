"""Leaving a model, and the random generators, as they were found."""

from __future__ import annotations

import functools
import gc
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from amp.frontends.protocol import Undo, available, frontend_of
from amp.frontends.weights import masters_override
from amp.support.blocks import assigned
from amp.support.dtypes import FLOAT32, LOW, DType, NDArray

_PATTERN = 65_521  # a prime, so that the noise falls in line with no axis


def own_generators() -> list[Any]:
    """The generators that the program has made, as with `np.random.default_rng()`. Nothing lists them, and
    a NumPy program draws its dropout masks from one."""
    kinds = (np.random.BitGenerator, np.random.RandomState)
    return [each for each in gc.get_objects() if issubclass(type(each), kinds) or type(each) is random.Random]


def _state_of(generator: Any) -> Undo:
    if isinstance(generator, np.random.BitGenerator):
        return functools.partial(setattr, generator, "state", generator.state)
    if isinstance(generator, np.random.RandomState):
        return functools.partial(generator.set_state, generator.get_state(legacy=False))
    return functools.partial(generator.setstate, generator.getstate())


def random_state(generators: Sequence[Any] = ()) -> Undo:
    """A function that rewinds the global generators, and these, to where they are now."""
    states = [(frontend, frontend.random_state()) for frontend in available()]
    python = random.getstate()
    numpy = np.random.get_state()
    others = list(map(_state_of, generators))

    def rewind() -> None:
        for frontend, state in states:
            frontend.set_random_state(state)
        random.setstate(python)
        np.random.set_state(numpy)
        for restore in others:
            restore()

    return rewind


def _buffers_of(model: Any) -> list[tuple[Any, str, Any]]:
    """Each buffer, after its module and its name there."""
    return [
        (module, name, buffer)
        for module in model.modules()
        for name in module._buffers
        if (buffer := getattr(module, name, None)) is not None
    ]


@contextmanager
def untouched(model: Any) -> Iterator[None]:
    """The block starts with no gradients, and works on copies of the buffers, which a tape may still need."""
    frontend = frontend_of(model)
    buffers = _buffers_of(model)
    with frontend.grad_mode(False):
        copies = {id(buffer): buffer.clone() for _, _, buffer in buffers}
    try:
        for module, name, buffer in buffers:
            setattr(module, name, copies[id(buffer)])
        with substituted(list(model.parameters()), lambda values: values):
            yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)


@contextmanager
def substituted(tensors: Sequence[Any], change: Callable[[Any], Any]) -> Iterator[None]:
    """Within the block each tensor holds what `change` makes of its values, with no gradient."""
    with ExitStack() as undos:
        for each in tensors:
            undos.callback(frontend_of(each).substitute(each, change(each.detach())))
        yield


@contextmanager
def in_float32(model: Any) -> Iterator[None]:
    """Within the block all weights are fp32, and ops read them so."""
    frontend = frontend_of(model)
    # PyTorch's ops want buffers of their weights' dtype. Ours widen whatever they load.
    tensors = [*model.parameters(), *(model.buffers() if frontend.name == "torch" else ())]
    narrow = [each for each in tensors if frontend.dtype(each) in LOW]
    with assigned(masters_override, frozenset()), substituted(narrow, lambda values: values.float()):
        yield


class Jitter(NamedTuple):
    """Noise of the size of one rounding to `dtype`."""

    dtype: DType
    seed: int


@functools.cache
def _rounding_noise(jitter: Jitter) -> NDArray:
    # Over a binade, rounding to nearest has the spread of a uniform relative error of up to 3/8 of eps.
    bound = 0.375 * float(ml_dtypes.finfo(jitter.dtype).eps)
    return np.random.default_rng(jitter.seed).uniform(1 - bound, 1 + bound, _PATTERN).astype(FLOAT32)


def jittered(weight: NDArray, jitter: Jitter) -> NDArray:
    """The values, each moved as a rounding would move it. Many weights are exact in 16 bits already."""
    moved: NDArray = np.resize(_rounding_noise(jitter), weight.shape).astype(weight.dtype, copy=False)
    moved *= weight
    return moved


def with_jitter(model: Any, jitter: Jitter) -> AbstractContextManager[None]:
    """Within the block the fp32 matrices and filters are `jittered` copies."""
    frontend = frontend_of(model)
    matrices = [each for each in model.parameters() if each.ndim > 1 and frontend.dtype(each) == FLOAT32]
    return substituted(
        matrices,
        lambda each: each.clone().copy_(frontend.from_numpy(jittered(frontend.to_numpy(each), jitter))),
    )
