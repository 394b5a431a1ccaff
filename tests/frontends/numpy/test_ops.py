"""Walks the op registry: values and gradients against PyTorch, and output dtypes against the policy."""

import inspect
import types

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import BF16, EPS, FP16, FP32, FP64, TARGETS, randn
from op_cases import CASES

import amp
import amp.nn.functional as F
import amp.policy.vocabulary
from amp.frontends.numpy.dispatch import REGISTRY
from amp.frontends.numpy.tape import Saving, collector, saved_arrays

BUILT_IN = frozenset(REGISTRY)
every_case = pytest.mark.parametrize(("op", "call", "inputs"), CASES, ids=[case[0] for case in CASES])
# These round an intermediate value to 16 bits, or build the gradient from the rounded result.
ROUNDS_ON_THE_WAY = {"einsum"}
ROUNDS_FOR_BACKWARD = {"exp", "tanh", "sigmoid", "sqrt", "rsqrt", "reciprocal", "pow", "tan"}
ROUNDS_FOR_BACKWARD |= {"softmax", "log_softmax", "attention", *ROUNDS_ON_THE_WAY}
NUDGE = 2.0**-30


def is_float(x):
    return x.dtype in EPS


def differentiate(library, functional, call, inputs, nudged=lambda x: x):
    tensors = [library.tensor(nudged(x), requires_grad=is_float(x)) for x in inputs]
    out = call(library, functional, *tensors)
    if out.requires_grad:
        seed = np.round(randn(*out.shape, seed=7) * 8) / 8  # exact in every format
        out.backward(library.tensor(nudged(seed), dtype=out.dtype))
    return [out.detach().numpy(), *(None if x.grad is None else x.grad.numpy() for x in tensors)]


def assert_close(actual, expected, tolerance):
    assert [x is None for x in actual] == [x is None for x in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        if ours is not None:
            assert ours.shape == theirs.shape
            theirs = theirs.astype(FP64)
            limit = tolerance * np.abs(theirs).max(initial=0)
            np.testing.assert_allclose(ours.astype(FP64), theirs, rtol=0, atol=limit)


def exact_with_scales(op, call, inputs):
    """PyTorch's float64 results, each with the size that an element's rounding error is relative to: its own
    magnitude, plus how far it moves with its inputs, which is more where terms cancel."""
    rng = np.random.default_rng(0)

    def nudged(x):
        return x * (1 + NUDGE * rng.uniform(-1, 1, x.shape)) if is_float(x) else x

    inputs = [x.astype(FP64) if is_float(x) else x for x in inputs]
    exact = differentiate(torch, torch.nn.functional, call, inputs)
    nearby = [differentiate(torch, torch.nn.functional, call, inputs, nudged) for _ in range(8)]
    for value, *others in zip(exact, *nearby, strict=True):
        if value is None:
            yield None, None
            continue
        value = value.astype(FP64)
        scale = np.abs(value) + np.abs(np.array(others, FP64) - value).max(0) / NUDGE
        # In gelu's tail 1 + erf(x) cancels, in PyTorch too, so the error there is relative to x.
        yield value, scale + (np.abs(inputs[0]) if op == "gelu" else 0)


def assert_each_element_is_close(op, call, inputs, actual, dtype):
    """Noise of the arithmetic, which is at least fp32, and in 16 bits half a step of the element itself."""
    pairs = zip(actual, exact_with_scales(op, call, inputs), strict=True)
    for position, (ours, (exact, scale)) in enumerate(pairs):
        if ours is None:
            continue
        limit = 64 * min(EPS[dtype], EPS[FP32]) * scale
        if dtype in (FP16, BF16):
            step = np.maximum(EPS[dtype] * np.abs(exact), float(ml_dtypes.finfo(dtype).smallest_subnormal))
            rounds_twice = op in (ROUNDS_FOR_BACKWARD if position else ROUNDS_ON_THE_WAY)
            steps = 4 if op == "tanh" else 1  # 1 - y * y magnifies the rounding of a y near 1
            limit = limit + step / 2 + rounds_twice * steps * EPS[dtype] * scale
        wrong = ~(np.abs(ours.astype(FP64) - exact) <= limit)
        assert not wrong.any(), (position, ours[wrong], exact[wrong])


def test_a_small_element_is_checked_beside_a_large_one():
    x = np.array([1000, 0.001], FP16)
    right = differentiate(amp, F, negate := lambda m, F, x: -x, [x])
    assert_each_element_is_close("neg", negate, [x], right, FP16)
    with pytest.raises(AssertionError):
        assert_each_element_is_close("neg", negate, [x], [np.array([-1000, -0.00101], FP16), right[1]], FP16)


def test_every_op_has_a_case():
    assert {op for op, _, _ in CASES} == BUILT_IN & set(amp.policy.vocabulary.OPS)


@every_case
@pytest.mark.parametrize(("dtype", "tolerance"), [(FP32, 1e-5), (FP64, 1e-12)])
def test_values_and_gradients_match_pytorch(op, call, inputs, dtype, tolerance):
    inputs = [x.astype(dtype) if is_float(x) else x for x in inputs]
    actual, expected = (
        differentiate(amp, F, call, inputs),
        differentiate(torch, torch.nn.functional, call, inputs),
    )
    assert [x is None or x.dtype for x in actual] == [x is None or x.dtype for x in expected]
    assert_close(actual, expected, tolerance)
    assert_each_element_is_close(op, call, inputs, actual, dtype)


@every_case
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_16_bit_results_are_the_fp32_ones_rounded(op, call, inputs, dtype):
    inputs = [x.astype(dtype) if is_float(x) else x for x in inputs]
    actual = differentiate(amp, F, call, inputs)
    expected = differentiate(
        torch, torch.nn.functional, call, [x.astype(FP32) if is_float(x) else x for x in inputs]
    )
    assert all(x.dtype == dtype for x in actual[op == "cast" :] if x is not None and is_float(x))
    # Half a step for the value. A gradient may be built from the rounded result, and then rounded itself.
    assert_close(actual, expected, 2 * EPS[dtype])
    assert_each_element_is_close(op, call, inputs, actual, dtype)


@every_case
def test_output_dtype_follows_the_policy_on_every_profile(op, call, inputs):
    for device, low in TARGETS:
        for level, given in (("O1", FP32), ("O1", low), ("O2", low), ("OD", low)):
            policy, events = amp.Policy(device, low, level), []
            tensors = [amp.tensor(x.astype(given), requires_grad=True) if is_float(x) else x for x in inputs]
            with amp.auto_cast(policy=policy), amp.observe(events.append):
                out = call(amp, F, *tensors)
                if out.requires_grad:
                    out.backward(np.ones(out.shape, out.dtype))
            assert op in [event.op for event in events]
            expected = {"cast": FP16, "compare": out.dtype, "index_put": given}.get(
                op, policy.explain(op, given).dtype
            )
            assert out.dtype == expected, (device, low, level, given)
            assert all(x.grad.dtype == given for x in tensors if getattr(x, "grad", None) is not None)


def arrays_held_by(kept):
    if isinstance(kept, np.ndarray):
        return [kept]
    if isinstance(kept, types.FunctionType):
        return arrays_held_by(list(inspect.getclosurevars(kept).nonlocals.values()))
    if isinstance(kept, Saving):
        return arrays_held_by([kept.function, *kept.saved])
    items = kept.values() if isinstance(kept, dict) else kept if isinstance(kept, tuple | list) else ()
    return [array for item in items for array in arrays_held_by(item)]


@every_case
def test_an_op_declares_every_array_that_it_keeps(op, call, inputs):
    nodes = []
    token = collector.set(nodes.append)
    call(amp, F, *(amp.tensor(x, requires_grad=is_float(x)) for x in inputs))
    collector.reset(token)
    for node in nodes:
        assert set(map(id, arrays_held_by(node.backward))) == set(map(id, saved_arrays(node.backward)))


@pytest.mark.parametrize("shape", [(7,), (7, 5), (7, 121), (7, 122), (150, 7)])
@pytest.mark.parametrize("factor", [1.1, 2.1])
@pytest.mark.parametrize("linear", [False, True])
def test_interpolation_to_a_kept_or_doubled_length(shape, factor, linear):
    x, factors = randn(1, 2, *shape), [factor if length == 7 else 1.0 for length in shape]
    mode = ("linear", "bilinear")[len(shape) - 1] if linear else "nearest"
    expected = torch.nn.functional.interpolate(torch.tensor(x), None, factors, mode)
    np.testing.assert_allclose(F.interpolate(x, None, factors, mode), expected, rtol=1e-5, atol=1e-5)
