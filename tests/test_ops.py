"""Walks the op registry: values and gradients against PyTorch, and output dtypes against the policy."""

import numpy as np
import pytest
import torch
from helpers import BF16, EPS, FP16, FP32, FP64, TARGETS, randn
from op_cases import CASES

import amp
import amp.nn.functional as F
import amp.policy.vocabulary
from amp.frontends.numpy.dispatch import REGISTRY

BUILT_IN = frozenset(REGISTRY)
every_case = pytest.mark.parametrize(("op", "call", "inputs"), CASES, ids=[case[0] for case in CASES])


def is_float(x):
    return x.dtype in EPS


def differentiate(library, functional, call, inputs):
    tensors = [library.tensor(x, requires_grad=is_float(x)) for x in inputs]
    out = call(library, functional, *tensors)
    if out.requires_grad:
        seed = np.round(randn(*out.shape, seed=7) * 8) / 8  # exact in every format
        out.backward(library.tensor(seed, dtype=out.dtype))
    return [out.detach().numpy(), *(None if x.grad is None else x.grad.numpy() for x in tensors)]


def assert_close(actual, expected, tolerance):
    assert [x is None for x in actual] == [x is None for x in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        if ours is not None:
            assert ours.shape == theirs.shape
            theirs = theirs.astype(FP64)
            limit = tolerance * np.abs(theirs).max(initial=0)
            np.testing.assert_allclose(ours.astype(FP64), theirs, rtol=0, atol=limit)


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
