"""Loss scaling loses no hand-written gradient in silence."""

import gc

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, randn

import amp

pytestmark = pytest.mark.filterwarnings("error")


def tiny_gradient(scaler, dtype=FP16, shape=(1, 1)):
    with amp.auto_cast(dtype=dtype):
        return amp.matmul(np.ones((shape[0], 1), FP32), scaler.scale(np.full((1, shape[1]), 1e-8, FP32)))


@pytest.mark.parametrize(("dtype", "step"), [(FP16, 2.0**-11), (BF16, 2.0**-8)])
@pytest.mark.parametrize("shape", [(1, 1), (300, 200)])
@pytest.mark.parametrize("nest", [lambda g: g, lambda g: (g,), lambda g: {"w": g, "tied": [g]}])
def test_a_16_bit_gradient_becomes_fp32_under_its_own_name(dtype, step, shape, nest):
    scaler, weight = amp.GradScaler(), amp.asarray(np.zeros(shape))
    gradient = tiny_gradient(scaler, dtype, shape)
    assert scaler.unscale_(nest(gradient))
    weight -= 0.5 * gradient
    assert (gradient.dtype, weight.dtype) == (FP32, FP32)
    np.testing.assert_allclose(weight, -0.5e-8, rtol=step)
    with pytest.raises(RuntimeError, match="already unscaled"):
        scaler.unscale_([gradient])


@pytest.mark.parametrize(
    "view", [lambda g: g.T, lambda g: g[::2, ::-1], lambda g: g.copy(), lambda g: g[[1, 0]]]
)
def test_any_layout_is_widened(view):
    values = np.arange(12, dtype=FP16).reshape(3, 4)
    gradient = view(amp.asarray(values.copy()))
    assert amp.check_finite_and_unscale(gradient, 2.0**30)
    np.testing.assert_array_equal(gradient, view(values).astype(FP32) / 2**30)


def test_a_view_taken_earlier_stays_valid_and_is_not_left_scaled():
    gradient = amp.asarray(np.full((300, 300), 1024, FP16))
    row = gradient[-1]
    assert amp.check_finite_and_unscale([gradient], 512.0)
    del gradient
    gc.collect()
    assert row.tolist() == [2] * 300


@pytest.mark.parametrize("plain", [np.array, lambda g: amp.tensor(g)])
def test_what_must_stay_fp16_is_refused_if_it_would_lose_values(plain):
    scaler, other = amp.GradScaler(), np.ones(1, FP32)
    gradient = plain(tiny_gradient(scaler))
    with pytest.raises(ValueError, match=r"astype\(np.float32\)"):
        scaler.unscale_([other, gradient])
    assert other == 1
    assert scaler.unscale_([wide := np.asarray(gradient).astype(FP32)])
    assert wide.item() == pytest.approx(1e-8, rel=2.0**-11)


def test_clipping_a_scaled_gradient_warns_and_clipping_afterwards_does_not():
    scaler, gradient = amp.GradScaler(), amp.asarray(np.zeros(2))
    for _ in range(2):
        gradient[:] = scaler.scale(1.0)
        assert scaler.unscale_([gradient])
        np.clip(gradient, -5, 5, out=gradient)
        scaler.update()
    gradient[:] = scaler.scale(1.0)
    np.clip(gradient, -5, 5, out=gradient)
    with pytest.warns(RuntimeWarning, match="clipped while it was still scaled"):
        scaler.unscale_([gradient])


@pytest.mark.parametrize("device", ["cpu", "xpu", "npu-910"])
def test_a_two_layer_net_finds_its_scale_and_follows_float64(device):
    data = [randn(32, 16), randn(32, 4), 0.3 * randn(16, 24), 0.3 * randn(24, 4)]

    def train(x, y, w1, w2, scaler, block):
        taken = 0
        while taken < 30:
            with block:
                h = x.dot(w1)
                error = np.maximum(h, 0).dot(w2) - y
                loss = np.square(error).mean()
                dy = scaler.scale(2 * error / error.size)
                dw2, dh = np.maximum(h, 0).T.dot(dy), dy.dot(w2.T)
                dh[h < 0] = 0
                dw1 = x.T.dot(dh)
            if scaler.unscale_([dw1, dw2]):
                w1 -= 0.1 * dw1
                w2, taken = w2 - 0.1 * dw2, taken + 1
            scaler.update()
        return loss

    expected = train(*(each.astype(float) for each in data), amp.GradScaler(False), amp.auto_cast(False))
    scaler = amp.GradScaler(init_scale=2.0**22)
    assert train(*amp.asarray(data), scaler, amp.auto_cast(device=device)) == pytest.approx(
        expected, rel=0.01
    )
    assert 0 < scaler.skipped_steps < 10


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["mlp", "gpt"])
def test_the_benchmarks_steps_train_as_the_plain_ones_do(name, dtype):
    from contenders.with_numpy import prepare

    plain, mixed = ([step() for _ in range(3)] for step in (prepare(name), prepare(name, dtype, cast=True)))
    assert mixed[0] == pytest.approx(plain[0], rel=1e-3)
    assert mixed[0] - mixed[2] == pytest.approx(plain[0] - plain[2], rel=0.05)


@pytest.mark.parametrize("view", [np.ravel, lambda g: g.T, lambda g: g.reshape(-1), lambda g: g[:]])
@pytest.mark.parametrize("given", [0, 1])
def test_no_view_of_a_gradient_is_flushed(view, given):
    scaler = amp.GradScaler()
    both = (gradient := tiny_gradient(scaler, shape=(2, 3))), view(gradient)
    assert scaler.unscale_([both[given]])
    for each in both:
        np.testing.assert_allclose(each, 1e-8, rtol=2.0**-11)


def test_unscaling_a_part_leaves_the_rest_scaled():
    gradient = amp.asarray(np.full(2, 2.0**-10, FP16))
    assert amp.check_finite_and_unscale(gradient[:1], 2.0**20)
    assert gradient.tolist() == [2.0**-30, 2.0**-10]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_check_finite_and_unscale_refuses_to_flush(library):
    gradient = np.array([1e-3], FP16)
    with pytest.raises(ValueError, match="would lose values"):
        amp.check_finite_and_unscale(pytest.importorskip(library).asarray(gradient), 65536)
    assert gradient == FP16.type(1e-3)
