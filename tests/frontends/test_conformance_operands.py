"""Masks, targets, class weights and 0-d values are rounded with the other operands, on every front end."""

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, assert_same_bits, randn

import amp


def attention_in_float64(q, k, v, bias):
    """Return the result, and the gradient of its sum with respect to the bias."""
    q, k, v, bias = (each.astype(np.float64) for each in (q, k, v, bias))
    scores = q @ k.mT / np.sqrt(q.shape[-1]) + bias
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    result = weights @ v
    slopes = weights * (v.sum(-1)[..., None, :] - result.sum(-1, keepdims=True))
    return result, slopes.reshape(-1, *bias.shape).sum(0)


def distance(found, expected):
    return np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("learns", [False, True])
def test_a_bias_that_grows_with_the_position_loses_its_steps_in_bf16(end, learns):
    q, k, v = (randn(1, 2, rows, 16, seed=seed).astype(BF16) for seed, rows in enumerate((8, 3000, 3000)))
    bias = np.tile(0.7 * np.arange(3000, dtype=FP32), (8, 1))
    given = end.nn.Parameter(end.tensor(bias)) if learns else end.tensor(bias)
    # CUDA's kernel keeps what backward needs only if more than the bias learns, also with no casting.
    query = end.nn.Parameter(end.tensor(q)) if learns and end.location != "cpu" else end.tensor(q)
    with amp.auto_cast(device="gpu", dtype=BF16):
        found = end.functional.scaled_dot_product_attention(query, end.tensor(k), end.tensor(v), given)
    expected, slopes = attention_in_float64(q, k, v, bias.astype(BF16))
    assert distance(end.numpy(found), expected) < 2**-8
    assert distance(end.numpy(found), attention_in_float64(q, k, v, bias)[0]) > 0.5
    if learns:
        found.sum().backward()
        gradient = end.numpy(given.grad)
        assert distance(gradient, slopes) < 2**-7
        assert_same_bits(gradient, gradient.astype(BF16).astype(FP32))


@pytest.mark.parametrize("device", ["gpu", "npu-910"])
def test_a_mask_is_clamped_where_it_is_finite(end, device):
    end.skip_without("clamped fills")
    zeros, v = end.tensor(np.zeros((3, 1), FP32)), end.floats([1], [2], [6])
    mask = end.floats([-1e9, -2e9, -3e9], [-1e9, -np.inf, -np.inf], [0, -1e9, 0])
    with amp.auto_cast(device=device):
        found = end.functional.scaled_dot_product_attention(zeros, zeros, v, mask)
    assert end.numpy(found).ravel().tolist() == [3, 1, 3.5]


LABELS = np.arange(40) % 10
CALLS = {
    "class weights": ("cross_entropy", lambda F, x, y, w: F.cross_entropy(x, y, w[0], reduction="none")),
    "soft targets": ("cross_entropy", lambda F, x, y, w: F.cross_entropy(x, w, reduction="none")),
    "nll weights": ("nll_loss", lambda F, x, y, w: F.nll_loss(x, y, w[0], reduction="none")),
    "targets": ("mse_loss", lambda F, x, y, w: F.mse_loss(x, w, reduction="none")),
    "pos_weight": (
        "bce_with_logits",
        lambda F, x, y, w: F.binary_cross_entropy_with_logits(x, w, w[0], reduction="none", pos_weight=w[1]),
    ),
    "0-d exponent": ("pow", lambda F, x, y, w: (x * x) ** w[0, 0]),
}


def run(end, name, other, **settings):
    x = randn(40, 10).astype(FP16)
    with amp.auto_cast(device="gpu", **settings):
        return end.numpy(CALLS[name][1](end.functional, *map(end.tensor, (x, LABELS, other))))


@pytest.mark.parametrize("name", CALLS)
def test_a_white_op_rounds_what_goes_with_its_input(end, name):
    if name in ("class weights", "targets", "pos_weight"):
        end.skip_without("fused losses")
    other = np.random.default_rng(0).random((40, 10), FP32)
    white = {"custom_white_list": {CALLS[name][0]}}
    assert_same_bits(run(end, name, other, **white), run(end, name, other.astype(FP16), **white))


def test_a_target_counts_where_a_loss_follows_its_inputs(end):
    assert run(end, "targets", randn(40, 10), level="O2").dtype == FP32


def test_outside_a_block_a_mask_is_read_whole_and_inside_float64_does_not_widen_the_op():
    q, v, mask = np.zeros((2, 1), FP16), np.array([[0], [1]], FP16), np.array([[4096, 4097.0]] * 2)
    attend = amp.nn.functional.scaled_dot_product_attention
    assert_same_bits(attend(amp.tensor(q), q, v, mask).numpy(), np.full((2, 1), 1 / (1 + np.exp(-1)), FP16))
    with amp.auto_cast():
        assert_same_bits(attend(amp.tensor(q), q, v, mask).numpy(), np.full((2, 1), 0.5, FP16))
