"""One linear layer under a recipe, in each of the ways that it can run."""

import os
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from helpers import BF16, FP32, randn

import amp
from amp.frontends.torch.tensors import from_numpy, to_numpy
from amp.policy.recipes import builtin_recipes

RECIPES = list(builtin_recipes())
WAYS = ["numpy", "torch", "torch ops"]


def spread(*shape, seed=0, dtype=FP32):
    """Rows and columns that span several binades, so that a wrong group shows."""
    sizes = 2.0 ** (randn(shape[0], 1, seed=seed + 1) + randn(1, shape[1], seed=seed + 2))
    return (randn(*shape, seed=seed) * sizes).astype(dtype)


def operands(tokens=64, in_features=96, out_features=160, dtype=BF16):
    """The input, the weight and the gradient."""
    x, weight = spread(tokens, in_features, dtype=dtype), spread(out_features, in_features) / 16
    return x, weight, spread(tokens, out_features, dtype=dtype)


@contextmanager
def on(way):
    with mock.patch.dict(os.environ, AMP_TORCH_KERNELS="0" if way == "torch ops" else "1"):
        yield


class Layer:
    def __init__(self, way, weight, bias=None):
        self.way = way
        self.weight, self.bias = self.leaf(weight), None if bias is None else self.leaf(bias)

    def leaf(self, array):
        return amp.tensor(array, True) if self.way == "numpy" else from_numpy(array.copy()).requires_grad_()

    def step(self, recipe, x, gradient, **settings):
        """The result, and the gradients of the input, the weight and any bias."""
        is_numpy, leaves = self.way == "numpy", [self.leaf(x), self.weight, self.bias]
        with on(self.way), amp.auto_cast(dtype=gradient.dtype, recipe=recipe, **settings):
            out = (amp.nn if is_numpy else torch.nn).functional.linear(*leaves)
            out.backward(gradient if is_numpy else from_numpy(gradient))
        found = [out.detach(), *(leaf.grad for leaf in leaves if leaf is not None)]
        for leaf in filter(lambda leaf: leaf is not None, leaves):
            leaf.grad = None
        return [np.asarray(each) if is_numpy else to_numpy(each) for each in found]


def run(way, recipe, x, weight, gradient, bias=None):
    return Layer(way, weight, bias).step(recipe, x, gradient)


def relative_error(actual, exact):
    return np.linalg.norm(actual.astype(np.float64) - exact) / np.linalg.norm(exact)


def assert_same_sums(actual, exact, dtype=BF16):
    """Each is `exact` rounded once, but for the few sums that fp32's noise moves across a tie."""
    for ours, theirs in zip(actual, exact, strict=True):
        ours, theirs = ours.astype(np.float64), np.asarray(theirs, np.float64)
        nearest = theirs.astype(dtype).astype(np.float64)
        assert np.mean(ours != nearest) < 0.01
        np.testing.assert_allclose(ours, nearest, rtol=2.0**-7, atol=2e-6 * np.abs(theirs).max())
