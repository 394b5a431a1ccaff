"""Matrix products: matmul, linear and einsum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from amp import kernels
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.dispatch import op
from amp.frontends.numpy.ops.common import Result, array_like, run_primitive
from amp.frontends.numpy.recipes import run_recipe
from amp.frontends.numpy.tape import Saving
from amp.primitives.products import LinearPrimitive, MatMul
from amp.support.dtypes import NDArray


@op("matmul", "m")
def _matmul(call: Call, a: NDArray, b: NDArray) -> Result:
    return run_recipe(call, a, b) if call.decision.recipe else run_primitive(MatMul(), call, a, b)


def matmul(a: Any, b: Any) -> Any:
    """Return `a @ b` with NumPy's broadcasting, summed in fp32."""
    return _matmul(array_like(a), array_like(b))


@op("linear", "m")
def _linear(call: Call, x: NDArray, weight: NDArray, bias: NDArray | None) -> Result:
    operands = call, x, weight, bias
    return run_recipe(*operands) if call.decision.recipe else run_primitive(LinearPrimitive(), *operands)


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """Return `input @ weight.T + bias`, for a weight of shape (out_features, in_features)."""
    return _linear(array_like(input), weight, bias)


Term = tuple[str, NDArray]


def _parse_equation(equation: str, shapes: list[tuple[int, ...]]) -> tuple[list[str], str]:
    """Return the labels of each operand's axes, and of the result's.

    Characters outside ASCII stand for the axes of an ellipsis."""
    given, arrow, output = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(shapes):
        raise ValueError(f"einsum {equation!r} names {len(terms)} operands, but got {len(shapes)}")
    batch = "".join(map(chr, range(0x100, 0x100 + max(map(len, shapes)))))
    labels = []
    for term, shape in zip(terms, shapes, strict=True):
        named = term.replace("...", "", 1)
        labels.append(term.replace("...", batch[len(batch) - len(shape) + len(named) :], 1))
        if len(labels[-1]) != len(shape) or not (named.isascii() and (named.isalpha() or not named)):
            raise ValueError(
                f"einsum term {term!r} does not fit an operand of shape {shape}; use a letter per axis"
            )
    joined = "".join(labels)
    if not arrow:
        output = "..." + "".join(
            sorted(label for label in joined if label.isascii() and joined.count(label) == 1)
        )
    output = output.replace("...", "".join(label for label in batch if label in joined))
    if len(set(output)) != len(output) or not set(output) <= set(joined):
        raise ValueError(
            f"the output of einsum {equation!r} repeats a label, or has one that no operand does"
        )
    return labels, output


def _distinct_axes(labels: str, x: NDArray, lengths: dict[str, int]) -> Term:
    """Return a view with each label once: repeated ones become a diagonal, and broadcast ones are dropped."""
    steps: dict[str, int] = {}
    for label, length, step in zip(labels, x.shape, x.strides, strict=True):
        if length == lengths[label]:
            steps[label] = steps.get(label, 0) + step
    raw = x.view(f"u{x.itemsize}")  # as_strided does not know bfloat16
    view = np.lib.stride_tricks.as_strided(raw, [lengths[label] for label in steps], list(steps.values()))
    return "".join(steps), view.view(x.dtype)


def _grouped(term: Term, *groups: str) -> NDArray:
    """Return the term's array with one axis for each group of labels, summed over the other labels."""
    labels, x = term
    wanted = "".join(groups)
    if summed := tuple(axis for axis, label in enumerate(labels) if label not in wanted):
        x = kernels.reduce("sum", x, summed)
    shape = tuple(math.prod(x.shape[labels.index(label)] for label in group) for group in groups)
    return kernels.reshape(x.transpose([*map(labels.index, wanted), *summed]), shape)


def _contract(call: Call, terms: list[Term], output: str, lengths: dict[str, int]) -> Term:
    """Multiply the terms pairwise from the left. The result has those labels of `output` that a term has."""
    current, rest = terms[0], terms[1:]
    while rest:
        other, *rest = rest
        needed = output + "".join(labels for labels, _ in rest)
        shared = [label for label in current[0] if label in other[0]]
        batch, inner = (
            "".join(label for label in shared if (label in needed) == kept) for kept in (True, False)
        )
        rows, columns = (
            "".join(c for c in term[0] if c not in shared and c in needed) for term in (current, other)
        )
        left = _grouped(current, batch, rows, inner)
        right = _grouped(other, batch, inner, columns)
        product = kernels.matmul(left, right, call.dtype, arithmetic=call.arithmetic)
        current = (
            batch + rows + columns,
            product.reshape([lengths[label] for label in batch + rows + columns]),
        )
    present = "".join(label for label in output if label in current[0])
    result = _grouped(current, *present)
    return present, result if len(terms) > 1 else kernels.elementwise("round", call.dtype, result)


@op("einsum")
def _einsum(call: Call, *operands: NDArray, equation: str) -> Result:
    labels, output = _parse_equation(equation, [x.shape for x in operands])
    lengths: dict[str, int] = {}
    for term, x in zip(labels, operands, strict=True):
        for label, length in zip(term, x.shape, strict=True):
            if lengths.get(label, 1) not in (1, length) and length != 1:
                raise ValueError(
                    f"einsum {equation!r} got shapes {[x.shape for x in operands]}, whose sizes disagree"
                )
            lengths[label] = length if lengths.get(label, 1) == 1 else lengths[label]

    def terms_of(arrays: Sequence[NDArray]) -> list[Term]:
        return [_distinct_axes(term, x, lengths) for term, x in zip(labels, arrays, strict=True)]

    def gradient_of(position: int, saved: Sequence[NDArray], gradient: NDArray) -> NDArray:
        """Return one operand's gradient: the contraction of the result's gradient with the others."""
        out = np.zeros(saved[position].shape, call.dtype)
        terms = terms_of(saved)
        own, target = _distinct_axes(labels[position], out, lengths)
        others = [(output, gradient), *terms[:position], *terms[position + 1 :]]
        present, values = _contract(call, others, own, lengths)
        kernels.copy_into(
            target, values.reshape([lengths[label] if label in present else 1 for label in own])
        )
        return out

    def backward(saved: Sequence[NDArray], gradient: NDArray) -> list[NDArray | None]:
        return [gradient_of(i, saved, gradient) if needed else None for i, needed in enumerate(call.needs)]

    return _contract(call, terms_of(operands), output, lengths)[1], Saving(backward, operands)


def einsum(equation: str, *operands: Any) -> Any:
    """Return an Einstein summation, computed as matrix products from the left."""
    return _einsum(*map(array_like, operands), equation=equation)
