"""What `diagnose` computes on an accelerator's values is what NumPy computes on the host's."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from amp.debugging.summary import summarise_all
from amp.debugging.values import checksum
from amp.frontends.protocol import pytorch
from amp.steps import outputs
from amp.steps.jitter import Jitter, jittered
from amp.steps.protocol import Backward, Outcome
from amp.tuning.replay.distance import of_gradients
from amp.tuning.replay.output_distance import of_outputs

SHAPES = st.sampled_from([(), (5,), (40,), (700,), (3, 50), (64, 4), (16, 33), (2, 9, 40), (2, 3, 8, 8)])
ODD = st.sampled_from([None, None, np.inf, -np.inf, np.nan, -3e38, 0.0, 7e4])


def tensor_of(shape, seed, odd=None):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) + seed % 3
    if odd is not None:
        values.view(-1)[::7] = odd
    return values.mT if values.ndim > 1 and seed % 2 else values


def assert_same_distance(ours, theirs):
    assert ours.error == pytest.approx(theirs.error, rel=1e-3) and ours.agreement == theirs.agreement
    assert ours.parts.keys() == theirs.parts.keys()
    for part, gap in theirs.parts.items():
        found, expected = ([each or 0 for each in fields] for fields in (ours.parts[part], gap))
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-7), part


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float], ids=str)
@given(shape=SHAPES, seed=st.integers(0, 5), odd=ODD, finite_part=st.booleans())
def test_summaries(accelerator, dtype, shape, seed, odd, finite_part):
    values = tensor_of(shape, seed, odd).to(dtype)
    ours, theirs = summarise_all([values.to(accelerator), values], finite_part=finite_part)
    assert ours[:3] == theirs[:3]
    np.testing.assert_array_equal(ours.sample.astype(float), theirs.sample.astype(float))
    np.testing.assert_array_equal(
        [ours.peak, ours.highest][: 1 + theirs.finite], theirs[3 : 4 + theirs.finite]
    )


@settings(max_examples=150)
@given(
    shape=SHAPES,
    seed=st.integers(0, 5),
    odd=st.sampled_from([None, None, -np.inf, -3e38, 0.0]),
    name=st.sampled_from(["logits", "features"]),
    harm=st.sampled_from(
        [lambda x: x.bfloat16(), lambda x: x * 0, lambda x: x.roll(1, 0) if x.ndim else x / 0]
    ),
)
def test_distances_of_outputs(accelerator, shape, seed, odd, name, harm):
    exact = tensor_of(shape, seed, odd)

    def distance(device):
        return of_outputs(
            *(outputs.as_outcome(outputs.collect({name: x.to(device)})) for x in (harm(exact), exact))
        )

    assert_same_distance(distance(accelerator), distance("cpu"))


@given(
    shape=SHAPES,
    seed=st.integers(0, 5),
    odd=st.sampled_from([None, 0.0, np.inf]),
    size=st.sampled_from([1, 1e-9]),
)
def test_distances_of_gradients(accelerator, monkeypatch, shape, seed, odd, size):
    monkeypatch.setattr("amp.debugging.values._CHUNK", 150 if seed < 3 else 1 << 24)
    exact, found = tensor_of(shape, seed) * size, (tensor_of(shape, seed, odd) * size * 2**20).half()

    def distance(device):
        results = [[pytorch().values(x.to(device)), other] for x, other in ((found, None), (exact, None))]
        results[1][1] = results[1][0]  # a gradient that only fp32 has
        runs = (Outcome(0.0, each, Backward.TAPE, True, names=["a", "b"]) for each in results)
        with np.errstate(all="ignore"):
            return of_gradients(*runs, 2.0**20)

    assert_same_distance(distance(accelerator), distance("cpu"))


@given(shape=SHAPES, seed=st.integers(0, 5))
def test_jitter_leaves_the_weight_and_gives_the_hosts_values(accelerator, shape, seed):
    weight, jitter = tensor_of(shape, seed), Jitter(np.dtype(np.float16), seed)
    moved = weight.to(accelerator)
    np.testing.assert_array_equal(
        np.asarray(jittered(pytorch().values(moved), jitter)), jittered(weight.numpy(), jitter)
    )
    assert torch.equal(moved.cpu(), weight)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.long, torch.float], ids=str)
def test_a_checksum_tells_one_changed_value_and_two_swapped_ones(accelerator, dtype):
    values = (torch.arange(10_000) % 2).to(dtype)
    changed, swapped = values.clone(), values.clone()
    changed[9000], swapped[10], swapped[11] = 1, 1, 0
    sums = [checksum(pytorch().values(each.to(accelerator))) for each in (values, values, changed, swapped)]
    assert sums[0] == sums[1] and len(set(sums)) == 3
