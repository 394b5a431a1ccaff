"""Bernoulli draws from a Mersenne Twister's state, as PyTorch's CPU generator makes them, but in vectors.

Its words follow `x[i + 624] = x[i + 397] ^ twist(x[i], x[i + 1])`, so 16 at a time are independent. A draw
takes two tempered words, and compares their low 53 bits with the probability.
Words travel as fp32 bit patterns.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from amp.kernels.native.buffers import VECTOR
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import kernel
from amp.kernels.native.lanes import INT32, Lanes, shuffle, splat
from amp.kernels.native.language import Buffer, Floats, ir_function, lanewise, load, put
from amp.support.dtypes import FLOAT32, NDArray

WORDS = 624
_MIDDLE = 397
_ROUND = 4 * WORDS  # words made at a time, which stay in the first-level cache
_SIGN = -(1 << 31)


def _signed(word: int) -> int:
    return word + 2 * _SIGN * (word >> 31)


@lanewise
def _next_word(oldest: Lanes, following: Lanes, middle: Lanes) -> Lanes:
    joined = (oldest.bits() & _SIGN) | (following.bits() & ~_SIGN)
    return (middle.bits() ^ (joined >> 1) ^ ((0 - (joined & 1)) & _signed(0x9908B0DF))).as_floats()


def _tempered(word: Lanes) -> Lanes:
    word = word ^ (word >> 11)
    word = word ^ ((word << 7) & _signed(0x9D2C5680))
    word = word ^ ((word << 15) & _signed(0xEFC60000))
    return word ^ (word >> 18)


@ir_function(VECTOR)
def _below(first: Lanes, second: Lanes, limit: Any) -> Lanes:
    """Return 1 for each pair of words in the two vectors whose 53 bits are less than `limit`."""
    builder = first.builder
    high, low = (
        _tempered(first.wrap(shuffle(builder, first.value, second.value, range(start, 2 * LANES, 2))).bits())
        for start in (0, 1)
    )
    high_limit, low_limit = (
        first.wrap(splat(builder, builder.trunc(builder.lshr(limit, limit.type(shift)), INT32)))
        for shift in (32, 0)
    )
    high = high & ((1 << 21) - 1)
    return ((high < high_limit) | ((high == high_limit) & ((low ^ _SIGN) < (low_limit ^ _SIGN)))).select(
        1.0, 0.0
    )


@kernel
def _draw_bernoulli(
    task: int, scratch: Floats, words: Floats, out: Buffer, size: int, used: int, limit: int
) -> None:
    """Draw `size` values.

    `words` starts with the state, of which `used` are spent, and ends as the last round left it."""
    for start in range(0, size, _ROUND // 2):
        for i in range(0, WORDS if start else 0, LANES):
            put(words, i, load(words, _ROUND + i))
        for i in range(0, _ROUND, LANES):
            put(words, WORDS + i, _next_word(load(words, i), load(words, i + 1), load(words, i + _MIDDLE)))
        for i in range(0, min(_ROUND // 2, size - start), LANES):
            drawn = _below(load(words, used + 2 * i), load(words, used + 2 * i + LANES), limit)
            put(out, start + i, drawn, size - start - i)


def draw_bernoulli(out: NDArray, probability: float, state: NDArray, used: int) -> tuple[NDArray, int]:
    """Fill the dense, non-empty `out` in the order of its memory. Returns the new `state` and `used`."""
    words = np.empty(WORDS + _ROUND, np.uint32)
    words[:WORDS] = state
    _draw_bernoulli(1, 0, words.view(FLOAT32), out, out.size, used, math.ceil(probability * 2**53))
    generation, last = divmod(used + (2 * out.size - 1) % _ROUND, WORDS)
    return words[generation * WORDS : (generation + 1) * WORDS], last + 1
