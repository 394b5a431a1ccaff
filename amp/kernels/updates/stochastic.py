"""The optimizers' updates for bf16 weights that have no master copy.

The whole step, decay included, runs in fp32. Weight and moments then round up or down at random, by
where they lie between two bf16 values, so that an update below half of their spacing counts on average.
"""

from __future__ import annotations

import functools
from typing import Any

from amp.kernels.native.functions import inline
from amp.kernels.native.host import LANES
from amp.kernels.native.kernel import Launch, kernel
from amp.kernels.native.language import (
    Floats,
    Ints,
    at,
    buffer_at,
    full,
    get,
    lanewise,
    load,
    present,
    put,
    uniform,
)
from amp.kernels.pointwise.formulas import Formula
from amp.kernels.updates.formulas import ARRAYS, SETTINGS
from amp.support.dtypes import BFLOAT16, LARGEST

_KEYS = 3


def _round(x: Any, chance: Any) -> Any:
    """Round to bf16, the upper half of fp32, by `chance`. Inf and NaN stay, and nothing becomes inf."""
    bits = x.bits()
    away = ((bits & 0xFFFF).to_floats() * 2.0**-16 > chance).select(bits + 0x10000, bits)
    return (abs(x) < LARGEST[BFLOAT16]).select((away & -0x10000).as_floats(), x)


_rounded = lanewise(_round)


@functools.partial(inline, always=True)
def settings_of(settings: Floats, index: int) -> tuple[float, float, float, float, float, float, float]:
    """Return one parameter's last arguments for its step function."""
    own = at(settings, SETTINGS * index)
    return get(own, 0), get(own, 1), get(own, 2), get(own, 3), get(own, 4), get(own, 5), get(own, 6)


def build(step: Formula, name: str) -> Launch:
    """Create the kernel that applies an optimizer's step and rounds at random."""
    new_weight, new_first, new_second = (lanewise(lambda *x, i=i: step(*x)[i]) for i in range(3))

    def body(task: int, scratch: Floats, chunks: Ints, arrays: Ints, settings: Floats, keys: Ints) -> None:
        index, stop = get(chunks, 3 * task), get(chunks, 3 * task + 2)
        own = at(arrays, ARRAYS * index)
        key = at(keys, _KEYS * index)
        weight, gradient = buffer_at(own, 0), buffer_at(own, 1)
        first, second = buffer_at(own, 2), buffer_at(own, 3)
        given = settings_of(settings, index)
        for i in range(get(chunks, 3 * task + 1), stop, LANES):
            n = stop - i
            w, g = load(weight, i, n), load(gradient, i, n)
            m = load(first, i, n) if present(first) else full(0.0)
            v = load(second, i, n) if present(second) else full(0.0)
            exact = new_weight(w, g, m, v, *given)
            put(weight, i, _rounded(exact, uniform(w, i, get(key, 0))), n)
            if present(first):
                exact = new_first(w, g, m, v, *given)
                put(first, i, _rounded(exact, uniform(w, i, get(key, 1))), n)
            if present(second):
                exact = new_second(w, g, m, v, *given)
                put(second, i, _rounded(exact, uniform(w, i, get(key, 2))), n)

    return kernel(body, f"stochastic_{name}")
