"""How many floating-point operations a matrix product takes, from the shapes of its factors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from amp.policy.vocabulary import OPS

Shape = Sequence[int]


def count_flops(op: str, factors: Sequence[Shape], result: Shape, equation: str | None = None) -> int:
    """Return the FLOPs of the forward pass. `factors` leaves out biases and masks."""
    if len(factors) < 2 or not all(map(math.prod, factors)):
        return 0
    first, second = factors[:2]
    size = math.prod(result)
    if op == "attention":
        return 2 * math.prod(result[:-1]) * second[-2] * (first[-1] + result[-1])
    if OPS[op].kind == "conv":
        return 2 * (math.prod(first) if op == "conv_transpose" else size) * math.prod(second[1:])
    if op == "bilinear":
        return 2 * size * math.prod(factors[2][1:])
    if equation is not None:
        return 2 * _einsum_multiplications(equation, factors)
    if op in ("einsum", "tensordot"):  # the contracted size is in both factors and not in the result
        return 2 * math.isqrt(math.prod(first) * math.prod(second) * size)
    if len(factors) > 2 or op == "rnn":  # each later matrix meets every row of the first
        return 2 * math.prod(first[:-1]) * sum(map(math.prod, factors[1:]))
    return 2 * size * (first[-1] if first else 1)


def backward_flops(forward: int, needs_gradient: Sequence[bool]) -> int:
    """Return the FLOPs of the backward pass: twice the forward's if every factor needs a gradient."""
    return 2 * forward * sum(needs_gradient) // (len(needs_gradient) or 1)


def _einsum_multiplications(equation: str, factors: Sequence[Shape]) -> int:
    """Count the multiplications of contracting the factors pairwise from the left."""
    given, arrow, output = equation.replace(" ", "").partition("->")
    sizes: dict[Any, int] = {}
    terms = []
    for term, shape in zip(given.split(","), factors, strict=False):
        before, _, after = term.partition("...")
        labels = [*before, *range(len(before) + len(after) - len(shape), 0), *after]
        sizes |= {label: max(size, sizes.get(label, 1)) for label, size in zip(labels, shape, strict=False)}
        terms.append(set(labels))
    kept = {
        each for each in sizes if type(each) is int or (each in output if arrow else given.count(each) == 1)
    }
    total, current = 0, terms[0]
    for position, other in enumerate(terms[1:], 2):
        total += math.prod(sizes[label] for label in current | other)
        current = (current | other) & kept.union(*terms[position:])
    return total
