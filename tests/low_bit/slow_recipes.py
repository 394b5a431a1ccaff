"""The recipes, written from their published rules: one group at a time, on other libraries' casts."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np
import scipy.linalg
from en_dtypes import hifloat8
from helpers import BF16, FP32, FP64

f32 = np.float32
E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
LARGEST = {E4M3: 448, E5M2: 57344, E2M1: 6}
ALL = 1 << 30
SIGNS = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])


def cast(x, element):
    return np.clip(x, -LARGEST[element], LARGEST[element]).astype(element).astype(FP64)


class Rule(NamedTuple):
    element: type
    rows: int
    columns: int
    scale: str

    def __call__(self, x, amax=None):
        """The values in float64. `amax` stands in for the tensor's own."""
        x, out = x.astype(FP32), np.empty(x.shape)
        whole = np.abs(x).max()
        for top in range(0, x.shape[0], self.rows):
            for left in range(0, x.shape[1], self.columns):
                place = slice(top, top + self.rows), slice(left, left + self.columns)
                own = np.abs(x[place]).max()
                is_finite = np.isfinite(whole if self.scale == "two-level" else own)
                out[place] = self.of_group(x[place], amax or own, whole) if is_finite else np.nan
        return out

    def of_group(self, x, amax, whole):
        largest = LARGEST[self.element]
        if not amax:
            return x
        if self.scale == "two-level":
            outer = f32(448 * largest) / whole
            block = float(cast(amax * (outer * f32(1 / largest)), E4M3))
            return cast(x * (outer / f32(block)), self.element) * block / float(outer) if block else 0 * x
        scale = {
            "amax": float(f32(largest / float(amax))),
            "ceil": 2.0 ** -math.ceil(math.log2(float(amax) / largest)),
            "floor": 2.0 ** (math.floor(math.log2(largest)) - math.floor(math.log2(amax))),
        }[self.scale]
        return cast(x * f32(scale), self.element) / scale


def hif8(x):
    return x.astype(FP32).astype(hifloat8).astype(FP64)


def rotated(x):
    runs = x.astype(FP64).reshape(-1, 16) @ (np.diag(SIGNS) @ scipy.linalg.hadamard(16) / 4)
    return runs.reshape(x.shape).astype(BF16 if x.dtype == BF16 else FP32)


def _alike(rule):
    return rule, rule, rule


# For the input, the weight and the gradient.
RULES = {
    "fp8-tensorwise": (*[Rule(E4M3, ALL, ALL, "amax")] * 2, Rule(E5M2, ALL, ALL, "amax")),
    "fp8-rowwise": _alike(Rule(E4M3, 1, ALL, "ceil")),
    "fp8-blockwise": (Rule(E4M3, 1, 128, "ceil"), Rule(E4M3, 128, 128, "ceil"), Rule(E4M3, 1, 128, "ceil")),
    "mxfp8": _alike(Rule(E4M3, 1, 32, "ceil")),
    "nvfp4": (
        Rule(E2M1, 1, 16, "two-level"),
        Rule(E2M1, 16, 16, "two-level"),
        Rule(E2M1, 1, 16, "two-level"),
    ),
    "hif8": _alike(hif8),
}
RULES["fp8-delayed"] = RULES["fp8-tensorwise"]  # in its first step


def products(rules, x, weight, gradient, rotate=lambda x: x):
    """The result and the two gradients, in float64. Every rounding is to nearest."""
    of_input, of_weight, of_gradient = rules
    return (
        of_input(x) @ of_weight(weight).T,
        of_gradient(gradient) @ of_weight(weight.T).T,
        of_gradient(rotate(gradient.T)) @ of_input(rotate(x.T)).T,
    )
