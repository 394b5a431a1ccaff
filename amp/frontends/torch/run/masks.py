"""Dropout masks from PyTorch's own generator: the very ones that an fp32 run draws from the same seed."""

from __future__ import annotations

import functools
import os
import threading

import numpy as np
import torch
from torch import Tensor

from amp import kernels
from amp.frontends.torch.run.zero_copy import array_of
from amp.kernels.pointwise.twister import WORDS

# How the state of PyTorch's CPU generator begins. `left` is one more than the words that are not yet spent.
_STATE = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", WORDS)])
# Fewer draws than this do not repay reading and writing the state.
_LEAST_VECTORISED = 1 << 12
_DRAWS_AT_ONCE = 1 << 20
_locks = {os.getpid(): threading.RLock()}  # by process: a child must not inherit one that is held


def _draw_in_vectors(mask: Tensor, probability: float, generator: torch.Generator) -> None:
    """Fill the mask with amp's vectorised copy of PyTorch's generator, and advance the generator to match."""
    with _locks.setdefault(os.getpid(), threading.RLock()):
        saved = generator.get_state()
        state = array_of(saved)[: _STATE.itemsize].view(_STATE)
        spent = WORDS + 1 - int(state["left"][0])
        state["words"], spent = kernels.draw_bernoulli(array_of(mask), probability, state["words"][0], spent)
        state["left"], state["next"] = WORDS + 1 - spent, spent
        generator.set_state(saved)


@functools.cache
def _vectors_agree() -> bool:
    """Return True if amp's draws equal PyTorch's in a trial. PyTorch promises none, and builds differ."""
    masks = torch.empty((2, 2, 1001), dtype=torch.bool, device="cpu")
    generators = [torch.Generator() for _ in range(2)]
    if len(generators[0].get_state()) < _STATE.itemsize:
        return False
    for ours, theirs in masks:
        _draw_in_vectors(ours, 0.7, generators[0])
        theirs.bernoulli_(0.7, generator=generators[1])
    states = [generator.get_state() for generator in generators]
    return torch.equal(masks[:, 0], masks[:, 1]) and torch.equal(*states)


def _fill(mask: Tensor, probability: float) -> Tensor:
    """Set each element of the mask with this probability, and return the mask."""
    if mask.numel() >= _LEAST_VECTORISED and _vectors_agree():
        _draw_in_vectors(mask, probability, torch.default_generator)
    else:
        mask.bernoulli_(probability)
    return mask


def kept_like(x: Tensor, p: float) -> Tensor:
    """Return which elements of `x` dropout keeps. PyTorch draws them in the order of memory."""
    return _fill(torch.empty_like(x, dtype=torch.bool), 1 - p)


def packed_mask_bytes(count: int) -> int:
    """Return the size of a packed mask: a bit for each score, and four bytes for the kernel's last load."""
    return count // 8 + 5


def kept_bits(count: int, p: float) -> Tensor:
    """Return which of so many attention scores dropout keeps, packed into bits as `Attention` takes them."""
    bits = torch.zeros(packed_mask_bytes(count), dtype=torch.uint8, device="cpu")
    # PyTorch's other ways to draw cannot be split.
    piece = _DRAWS_AT_ONCE if count > _DRAWS_AT_ONCE and _vectors_agree() else count
    for start in range(0, count, piece):
        kept = _fill(torch.empty(min(piece, count - start), dtype=torch.bool, device="cpu"), 1 - p)
        packed = np.packbits(array_of(kept), bitorder="little")
        array_of(bits)[start // 8 : start // 8 + len(packed)] = packed
    return bits
