import numpy as np
import pytest
import torch
from helpers import BF16, FP16, FP32, FP64, assert_same_bits, randn
from hypothesis import given
from hypothesis import strategies as st

import amp

dtypes = st.sampled_from([FP16, BF16, FP32, FP64])
sizes = st.one_of(st.integers(1, 70), st.integers(32_700, 70_000))


@given(
    dtypes, sizes, st.sampled_from([1, 2, 3, -1, -2]), st.sampled_from([np.inf, -np.inf, np.nan]), st.data()
)
def test_one_bad_value_is_found_anywhere(dtype, size, step, bad, data):
    whole = np.full(size * abs(step), bad, dtype)  # the gaps of a strided view must not be read
    view = whole[::step]
    view[:] = 3
    nest = {"before": [np.ones(5, FP16), np.zeros((0, 3), FP32)], "view": view, "after": (np.arange(3),)}
    assert amp.check_finite(nest)
    view[data.draw(st.one_of(st.sampled_from([0, size - 1]), st.integers(0, size - 1)))] = bad
    assert not amp.check_finite(nest)
    assert not amp.check_finite_and_unscale([view], 2.0)


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_every_16_bit_value_is_classed_as_numpy_does(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(values)
    assert amp.check_finite(values[finite])
    assert not any(amp.check_finite(values[i : i + 1]) for i in np.flatnonzero(~finite))


@given(
    st.lists(st.tuples(dtypes, sizes, st.sampled_from([1, 2, -1])), max_size=4),
    st.sampled_from([1024.0, 3.0, 0.5]),
)
def test_unscale_matches_numpy_and_leaves_gaps_alone(specs, scale):
    wholes = [randn(size * abs(step), dtype=dtype) for dtype, size, step in specs]
    for whole in wholes:
        whole[np.abs(whole) < 0.125] = 1  # an fp16 value that would underflow is refused
    expected = [whole.copy() for whole in wholes]
    for whole, (dtype, _, step) in zip(expected, specs, strict=True):
        wide = FP64 if dtype == FP64 else FP32
        whole[::step] = (whole[::step].astype(wide) * wide.type(1 / scale)).astype(dtype)
    assert amp.check_finite_and_unscale(
        [w[::step] for w, (_, _, step) in zip(wholes, specs, strict=True)], scale
    )
    for actual, wanted in zip(wholes, expected, strict=True):
        assert_same_bits(actual, wanted)


def test_unscale_tests_the_stored_result():
    assert not amp.check_finite_and_unscale(np.array([1, 40000], FP16), 0.5)


@pytest.mark.parametrize("dtype", [FP32, FP64])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"lr": 0.1, "weight_decay": 0.01}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.2}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"lr": 0.01, "weight_decay": 0.1}),
        ("AdamW", {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6}),
    ],
)
def test_optimizers_follow_pytorch_and_exchange_state_with_it(name, settings, dtype):
    shapes = [(70_001,), (3, 5), (), (0, 2)]
    ours = [amp.tensor(randn(*shape, dtype=dtype), requires_grad=True) for shape in shapes]
    ours[1] = amp.Tensor(np.asfortranarray(ours[1].numpy()), requires_grad=True)
    theirs = [torch.tensor(randn(*shape, dtype=dtype), requires_grad=True) for shape in shapes]
    optimizers = [getattr(amp.optim, name)(ours, **settings), getattr(torch.optim, name)(theirs, **settings)]
    for step in range(6):
        if step == 3:
            optimizers[0] = getattr(amp.optim, name)(ours)
            optimizers[0].load_state_dict(optimizers[1].state_dict())
        for a, b in zip(ours, theirs, strict=True):
            a.grad = randn(*a.shape, seed=step + 1, dtype=dtype)
            b.grad = torch.tensor(a.grad.numpy())
        for optimizer in optimizers:
            optimizer.step()
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(
            a.numpy(), b.detach().numpy(), rtol=0, atol=3e-6 if dtype == FP32 else 1e-13
        )


@pytest.mark.parametrize("low", [FP16, BF16])
def test_the_update_writes_the_master_and_honours_a_weight_that_was_set(low):
    layer = amp.nn.Linear(19, 3, bias=False)
    master = layer.weight.numpy().copy()
    optimizer = amp.optim.SGD(layer.parameters(), lr=2.0**-14)
    amp.decorate(layer, optimizer, "O2", low)
    layer.weight.numpy()[0, 0] = master[0, 0] = 0.5
    for _ in range(3):
        layer.weight.grad = np.ones((3, 19), low)
        optimizer.step()
        master -= FP32.type(2.0**-14)
    assert_same_bits(layer.weight.numpy(), master)
