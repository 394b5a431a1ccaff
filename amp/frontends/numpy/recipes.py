"""Recipes on NumPy's arrays: a linear layer that runs under one, and `quantize`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from amp import kernels
from amp.formats.recipes import Quantiser, Scale
from amp.formats.records import ELEMENT_FORMATS
from amp.frontends import events
from amp.frontends.numpy import random
from amp.frontends.numpy.call import Call
from amp.frontends.numpy.tape import Saving
from amp.frontends.protocol import find_frontend, numpy_frontend
from amp.policy import documents
from amp.policy.recipes import builtin_recipes, get_recipe
from amp.primitives.base import Saved
from amp.primitives.matrix_unit import Kernels
from amp.primitives.quantised import QuantisedLinear, Tally
from amp.support.dtypes import CASTABLE, FLOAT32, NDArray
from amp.support.files import PathLike
from amp.support.messages import unknown


def run_recipe(
    call: Call, x: NDArray, weight: NDArray, bias: NDArray | None = None
) -> tuple[NDArray, Saving | None]:
    """Compute `linear` or `matmul` under the recipe of the call, and return the result and its backward."""
    assert call.decision.recipe is not None
    tally = Tally() if call.reporter is None else call.reporter.tally
    unit = Kernels(call.dtype, random.next_key, counting=bool(events.observers.get()))
    layer = QuantisedLinear(call.decision.recipe, unit, tally, call.history)
    shape = x.shape
    needs = call.needs
    is_matmul = call.op == "matmul"  # its weight is the transpose of a linear layer's
    rows = kernels.reshape(x, (-1, shape[-1]))
    out, saved = layer.forward(needs, rows, weight.T if is_matmul else weight, bias)

    def backward(saved: Saved, gradient: NDArray) -> Sequence[NDArray | None]:
        found = layer.backward(needs, saved, kernels.reshape(gradient, (-1, gradient.shape[-1])))
        if needs[0]:
            found[0] = found[0].reshape(shape)
        if needs[1] and is_matmul:
            found[1] = found[1].T
        return found

    return out.reshape(*shape[:-1], -1), Saving(backward, saved) if True in needs else None


def _quantiser_of(format: PathLike) -> Quantiser:
    """Return the quantiser of an element format, or the one that a recipe applies to a layer's input."""
    if isinstance(format, str) and not documents.is_path(format):
        name = format.strip().lower().replace("_", "-")
        if name not in builtin_recipes():
            if name not in ELEMENT_FORMATS:
                known = {**builtin_recipes(), **ELEMENT_FORMATS}
                raise unknown("format", format, known, "The path of a .toml recipe works too.")
            return Quantiser(ELEMENT_FORMATS[name], scale=Scale.NONE)
    recipe = get_recipe(format)
    if recipe.forward.left is None:
        raise ValueError(f"{recipe.name} leaves a layer's input in 16 bits, so it has no format to give")
    return recipe.forward.left._replace(rotates=False)


def quantize(array: Any, format: PathLike, *, axis: int = -1) -> Any:
    """Return the values, in fp32, that an array or a tensor has after one format's scaling and rounding.

    `format` is a recipe, which treats the array as a layer's input, or an element format such as `"e4m3"`,
    which is not scaled. Groups run along `axis`. One that holds inf or NaN becomes NaN.
    """
    quantiser = _quantiser_of(format)
    frontend = find_frontend(array)
    x = np.asarray(array if frontend is None else frontend.to_numpy(array))
    if x.dtype not in CASTABLE and x.dtype.kind not in "biuf":
        raise TypeError(f"quantize takes real numbers, not {type(array).__name__} of dtype {x.dtype}")
    x = np.require(x, x.dtype if x.dtype in CASTABLE else FLOAT32, "A")
    moved = np.moveaxis(np.atleast_1d(x), normalize_axis_index(axis, max(1, x.ndim)), -1)
    result = np.empty(x.shape, FLOAT32)
    if x.size:
        values = _quantised_rows(moved.reshape(math.prod(moved.shape[:-1]), -1), quantiser)
        np.moveaxis(np.atleast_1d(result), axis, -1)[...] = values.reshape(moved.shape)
    return result if frontend is None or frontend is numpy_frontend() else frontend.from_numpy(result, array)


def _quantised_rows(rows: NDArray, quantiser: Quantiser) -> NDArray:
    """Return the rows quantised and then converted back to fp32."""
    unit = Kernels(FLOAT32, random.next_key)
    is_scaled = quantiser.scale is not Scale.NONE
    amax = unit.amax(rows) if is_scaled and quantiser.reads_tensor_amax else None
    factor = unit.quantise(rows, quantiser, amax, to_keep=False)
    with np.errstate(all="ignore"):
        values: NDArray = factor.values.astype(FLOAT32) / np.float32(factor.tensor_scale)
        if not is_scaled and quantiser.saturates:  # each value is then a group of its own
            values[~np.isfinite(rows)] = np.nan
    return values
