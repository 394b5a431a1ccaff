"""Each kernel against slow float64 NumPy, on odd, empty and strided shapes."""

import math

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, FP64, assert_rounds_to, randn
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import amp
import amp.nn.functional as F
from amp import kernels

dtypes = st.sampled_from([FP16, BF16, FP32])
small = st.integers(0, 20)
lengths = st.one_of(small, st.sampled_from([31, 33, 47, 49, 97, 257, 401, 601]))


@st.composite
def arrays(draw, shape, dtype):
    """Draw random values in a random layout: any order of axes, with gaps and reversals."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    whole = randn(
        *(shape[axis] * abs(steps[axis]) for axis in order), seed=draw(st.integers(0, 9)), dtype=dtype
    )
    return whole.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]


def exact(x):
    return x.astype(FP64)


def gradients(function, operands, seed):
    tensors = [amp.Tensor(x, requires_grad=True) for x in operands]
    out = function(*tensors)
    out.backward(seed)
    return [out.numpy(), *(x.grad.numpy() for x in tensors)]


def assert_all_round_to(actual, expected, noise=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_rounds_to(ours, theirs, noise)


@given(lengths, lengths, lengths, dtypes, dtypes, dtypes, st.sampled_from([(), (2,), (2, 1, 2)]), st.data())
def test_gemm(m, n, k, left, right, dtype, batch, data):
    assume(m * n * k * math.prod(batch) < 1e8)
    a, b = data.draw(arrays((*batch, m, k), left)), data.draw(arrays((*batch[1:], k, n), right))
    bias = data.draw(st.none() | arrays((n,), FP32))
    expected = exact(a.astype(dtype)) @ exact(b.astype(dtype)) + (
        0 if bias is None else exact(bias.astype(dtype))
    )
    assert_rounds_to(kernels.matmul(a, b, dtype, bias=bias), expected)


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 2041, 515), (12, 1026, 1030), (5, 515, 2055), (7, 515, 2055), (47, 96, 1029)]
)
@pytest.mark.parametrize(("stored", "dtype"), [(FP32, FP16), (FP16, FP16), (FP32, BF16), (BF16, BF16)])
def test_gemm_of_few_rows(m, k, n, stored, dtype):
    a, b, bias = randn(k, m, dtype=dtype).T, randn(k, n + 3, dtype=stored)[:, 3:], randn(n, dtype=dtype)
    for right in (b, np.asfortranarray(b)):
        assert_rounds_to(
            kernels.matmul(a, right, dtype, bias=bias), exact(a) @ exact(b.astype(dtype)) + exact(bias)
        )


@pytest.mark.parametrize(("k", "n"), [(70, 900), (500, 270), (2100, 70)])
@pytest.mark.parametrize("threads", [1, 3])
def test_gemm_whose_tasks_share_a_packed_operand(k, n, threads):
    amp.set_num_threads(threads)
    a, b = randn(3, 205, k, dtype=FP16), randn(3, k, n, seed=1, dtype=FP16)
    for left, right in ((a, b), (a.mT.copy().mT, -b)):  # the second must not find the first one's panels
        assert_rounds_to(kernels.matmul(left, right, FP16), exact(left) @ exact(right))


def test_gemm_sums_in_fp32():
    assert amp.matmul(np.ones((1, 5000), BF16), np.ones((5000, 1), BF16)).item() == BF16.type(5000)


@given(st.lists(small, max_size=4), dtypes, dtypes, dtypes, st.data())
def test_elementwise_broadcasting(shape, left, right, dtype, data):
    a = data.draw(arrays([data.draw(st.sampled_from([n, n, 1])) for n in shape], left))
    b = data.draw(
        arrays([data.draw(st.sampled_from([n, n, 1])) for n in shape[data.draw(st.integers(0, 2)) :]], right)
    )
    assert_rounds_to(kernels.elementwise("mul", dtype, a, b), exact(a) * exact(b), 1e-7)


@given(st.lists(st.one_of(small, st.sampled_from([130, 1030, 4100])), max_size=4), dtypes, st.data())
def test_reductions(shape, dtype, data):
    assume(math.prod(max(n, 1) for n in shape) < 3e5)
    x = data.draw(arrays(shape, dtype))
    axes = tuple(axis for axis in range(len(shape)) if data.draw(st.booleans()))
    reduced = {"axis": axes, "keepdims": True}
    assert_rounds_to(kernels.reduce("sum", x, axes), exact(x).sum(**reduced), 1e-4)
    assert_rounds_to(kernels.reduce("sum_of_squares", x, axes), np.square(exact(x)).sum(**reduced))
    np.testing.assert_array_equal(kernels.reduce("max", x, axes), exact(x).max(**reduced, initial=-np.inf))
    np.testing.assert_array_equal(kernels.reduce("min", x, axes), exact(x).min(**reduced, initial=np.inf))
    np.testing.assert_array_equal(kernels.reduce("peak", x, axes), np.abs(exact(x)).max(**reduced, initial=0))


@pytest.mark.parametrize(
    "function", [amp.max, amp.min, amp.softmax, amp.relu, lambda x: F.max_pool2d(x[None, None], (1, 40))]
)
@pytest.mark.parametrize("position", [0, 17, 39])
def test_a_nan_is_never_dropped(function, position):
    x = randn(40)
    x[position] = np.nan
    assert np.isnan(function(x)).any()


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return powers / powers.sum(-1, keepdims=True)


@given(small, lengths, dtypes, st.data())
def test_softmax(rows, width, dtype, data):
    x, y, g = (data.draw(arrays((rows, width), dtype)) for _ in range(3))
    assert_rounds_to(amp.softmax(x), softmax(exact(x)), 1e-6)
    assert_rounds_to(amp.log_softmax(x), np.log(softmax(exact(x))), 1e-6)
    expected = exact(y) * (exact(g) - (exact(g) * exact(y)).sum(-1, keepdims=True))
    assert_rounds_to(kernels.softmax_backward(y, g, dtype, False), expected)


@given(small, lengths.filter(bool), dtypes, st.data())
def test_cross_entropy(rows, classes, dtype, data):
    x, g = data.draw(arrays((rows, classes), dtype)), data.draw(arrays((rows,), dtype))
    labels = np.random.default_rng(0).integers(classes, size=rows)
    p, hot = softmax(exact(x)), np.eye(classes)[labels]
    actual = gradients(lambda x: F.cross_entropy(x, labels, reduction="none"), [x], g)
    assert_all_round_to(actual, [-(hot * np.log(p)).sum(1), (p - hot) * exact(g)[:, None]])


def normalised(x, weight, bias, g, axes, centre=True):
    """Return the norm over `axes`, the gradient of x, and the unsummed gradients of weight and bias."""
    count = max(1, math.prod(x.shape[axis] for axis in axes))

    def mean(values):
        return values.sum(axes, keepdims=True) / count

    inverse = (mean(np.square(x - centre * mean(x))) + 0.01) ** -0.5
    normal = (x - centre * mean(x)) * inverse
    by_x = (g * weight - centre * mean(g * weight) - normal * mean(g * weight * normal)) * inverse
    return normal * weight + bias, by_x, g * normal, g


@given(lengths, lengths, dtypes, st.data())
def test_layer_and_rms_norm(rows, width, dtype, data):
    x, g = (data.draw(arrays((rows, width), dtype)) for _ in range(2))
    weight, bias = (data.draw(arrays((width,), FP32)) for _ in range(2))
    y, by_x, by_weight, by_bias = normalised(exact(x), weight, bias, exact(g), (1,))
    actual = gradients(lambda *a: F.layer_norm(a[0], width, *a[1:], 0.01), [x, weight, bias], g)
    assert_all_round_to(actual, [y, by_x, by_weight.sum(0), by_bias.sum(0)])
    y, by_x, by_weight, _ = normalised(exact(x), weight, 0, exact(g), (1,), centre=False)
    assert_all_round_to(
        gradients(lambda x, w: F.rms_norm(x, width, w, 0.01), [x, weight], g), [y, by_x, by_weight.sum(0)]
    )


@given(st.sampled_from([0, 2, 3]), st.integers(1, 3), st.integers(1, 19), lengths, dtypes, st.data())
def test_batch_and_group_norm(batch, groups, size, length, dtype, data):
    channels = groups * size
    x, g = (data.draw(arrays((batch, channels, length), dtype)) for _ in range(2))
    weight, bias = (data.draw(arrays((channels,), FP32)) for _ in range(2))
    split = [
        exact(x).reshape(batch, groups, size, length),
        weight.reshape(groups, size, 1),
        bias.reshape(groups, size, 1),
    ]
    for axes, function in [
        ((0, 3), lambda x, w, b: F.batch_norm(x, None, None, w, b, True, eps=0.01)),
        ((2, 3), lambda x, w, b: F.group_norm(x, groups, w, b, 0.01)),
    ]:
        y, by_x, *others = (
            each.reshape(x.shape) for each in normalised(*split, exact(g).reshape(split[0].shape), axes)
        )
        assert_all_round_to(
            gradients(function, [x, weight, bias], g), [y, by_x, *(each.sum((0, 2)) for each in others)]
        )


def test_batch_norm_keeps_its_variance_far_from_zero():
    x = randn(4000, 3) + FP32.type(10_000)
    expected = (exact(x) - exact(x).mean(0)) / exact(x).std(0)
    assert_rounds_to(F.batch_norm(x, None, None, training=True, eps=0), expected)


@given(
    st.sampled_from([0, 1, 5, 47, 49, 100]),
    lengths,
    st.sampled_from([1, 16, 19]),
    st.integers(1, 40),
    dtypes,
    st.booleans(),
    st.data(),
)
def test_attention(queries, keys, features, values, dtype, causal, data):
    shapes = [(queries, features), (keys, features), (keys, values), (queries, values)]
    operands = [data.draw(arrays((1, 2, *shape), dtype)) for shape in shapes]
    q, k, v, g = map(exact, operands)
    p = softmax(np.where(np.tri(queries, keys, dtype=bool) | (not causal), q @ k.mT * 0.3, -np.inf))
    slopes = p * (g @ v.mT - (p * (g @ v.mT)).sum(-1, keepdims=True)) * 0.3
    actual = gradients(
        lambda *a: F.scaled_dot_product_attention(*a, is_causal=causal, scale=0.3), operands[:3], operands[3]
    )
    assert_all_round_to(actual, [p @ v, slopes @ k, slopes.mT @ q, p.mT @ g])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def patches(x, window, stride, padding, dilation, fill):
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=fill)
    reach = [d * (k - 1) + 1 for d, k in zip(dilation, window, strict=True)]
    assume(all(r <= n for r, n in zip(reach, padded.shape[2:], strict=True)))
    return sliding_window_view(padded, reach, (2, 3))[
        :, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]
    ]


def unpatched(values, shape, *geometry):
    """Return the image in which each patch element is added to the pixel that it came from."""
    sources = patches(np.arange(math.prod(shape)).reshape(shape), *geometry, math.prod(shape))
    return np.bincount(sources.ravel(), values.ravel(), math.prod(shape) + 1)[:-1].reshape(shape)


channels = st.sampled_from([1, 1, 3, 16, 32, 35, 130])


@given(
    st.integers(0, 5),
    st.sampled_from([1, 1, 2, 19]),
    channels,
    channels,
    pairs(1, 21),
    pairs(1, 4),
    pairs(1, 3),
    pairs(0, 3),
    pairs(1, 2),
    dtypes,
    st.data(),
)
def test_convolution(batch, groups, inputs, outputs, size, window, stride, padding, dilation, dtype, data):
    if groups > 1 and data.draw(st.booleans()):
        inputs = outputs = 1  # depthwise, which has kernels of its own
    assume(groups * inputs * outputs < 5000)
    x = data.draw(arrays((batch, groups * inputs, *size), dtype))
    weight, bias = (
        data.draw(arrays((groups * outputs, inputs, *window), dtype)),
        randn(groups * outputs, dtype=dtype),
    )
    windows = patches(exact(x), window, stride, padding, dilation, 0)
    windows, filters = (
        windows.reshape(batch, groups, inputs, *windows.shape[2:]),
        exact(weight).reshape(groups, outputs, inputs, *window),
    )
    y = np.einsum("ngihwab,goiab->ngohw", windows, filters, optimize=True)
    g = data.draw(arrays((batch, groups * outputs, *y.shape[3:]), dtype))
    by_patch = np.einsum("ngohw,goiab->ngihwab", exact(g).reshape(y.shape), filters, optimize=True)
    by_weight = np.einsum("ngohw,ngihwab->goiab", exact(g).reshape(y.shape), windows, optimize=True)
    expected = [
        y.reshape(g.shape) + exact(bias)[:, None, None],
        unpatched(by_patch, x.shape, window, stride, padding, dilation),
    ]
    actual = gradients(lambda *a: F.conv2d(*a, stride, padding, dilation, groups), [x, weight, bias], g)
    assert_all_round_to(actual, [*expected, by_weight.reshape(weight.shape), exact(g).sum((0, 2, 3))])


def test_convolution_of_rows_longer_than_a_band():
    x, weight = randn(2, 3, 3, 700), randn(4, 3, 2, 3)
    windows = sliding_window_view(exact(x), (2, 3), (2, 3))
    g = randn(2, 4, 2, 698)
    y, _, by_weight = gradients(F.conv2d, [x, weight], g)
    assert_all_round_to(
        [y, by_weight],
        [np.einsum("nihwab,oiab->nohw", windows, weight), np.einsum("nihwab,nohw->oiab", windows, g)],
    )


@given(st.integers(0, 2), small, pairs(1, 12), pairs(2, 4), pairs(1, 3), pairs(0, 1), dtypes, st.data())
def test_pooling(batch, channels, size, window, stride, padding, dtype, data):
    x, geometry = data.draw(arrays((batch, channels, *size), dtype)), (window, stride, padding, (1, 1))
    windows, area = patches(exact(x), *geometry, -np.inf), math.prod(window)
    flat = windows.reshape(*windows.shape[:4], area)
    g = data.draw(arrays(flat.shape[:4], dtype))
    winners = np.arange(area) == flat.argmax(-1)[..., None]
    actual = gradients(lambda x: F.max_pool2d(x, window, stride, padding), [x], g)
    assert_all_round_to(actual, [flat.max(-1), unpatched(winners * exact(g)[..., None], x.shape, *geometry)])
    actual = gradients(lambda x: F.avg_pool2d(x, window, stride, padding), [x], g)
    shares = np.repeat(exact(g) / area, area)
    assert_all_round_to(
        actual, [np.where(np.isinf(flat), 0, flat).mean(-1), unpatched(shares, x.shape, *geometry)]
    )


@given(lengths, st.integers(1, 9), lengths, dtypes, st.data())
def test_embedding(count, entries, width, dtype, data):
    table, g = data.draw(arrays((entries, width), dtype)), data.draw(arrays((count, width), dtype))
    indices = np.random.default_rng(0).integers(entries, size=count)
    hot = np.eye(entries)[indices]
    assert_all_round_to(
        gradients(lambda t: F.embedding(indices, t), [table], g), [hot @ exact(table), hot.T @ exact(g)]
    )


# The largest relative errors that docs/kernels.md states, in units of 2**-23.
@pytest.mark.parametrize(
    ("name", "oracle", "units"),
    [
        ("exp", np.exp, 1),
        ("expm1", np.expm1, 2),
        ("log", np.log, 2),
        ("log1p", np.log1p, 3),
        ("log2", np.log2, 3),
        ("log10", np.log10, 3),
        ("tanh", np.tanh, 2),
        ("erf", np.vectorize(math.erf), 2),
        ("sinh", np.sinh, 3),
        ("cosh", np.cosh, 3),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x)), 2),
    ],
)
def test_transcendental_functions_over_all_of_fp32(name, oracle, units):
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 88.72, 88.73, 89.4, -103.9, -104.1, -1, 1]
    x = np.concatenate(
        [
            np.arange(0, 2**32, 9973, np.uint32).view(FP32),
            np.linspace(-12, 12, 200_001, dtype=FP32),
            FP32.type(edges),
        ]
    )
    with np.errstate(all="ignore"):
        expected = oracle(exact(x))
        expected = np.where(np.isinf(expected.astype(FP32)), expected.astype(FP32), expected)
    np.testing.assert_allclose(getattr(amp, name)(x), expected, rtol=units * 2.0**-23, atol=2.0**-148)


def test_gelu_keeps_its_relative_accuracy_in_the_tail():
    x = np.linspace(-12, 12, 100_001, dtype=FP32)
    expected = exact(x) * 0.5 * np.vectorize(math.erfc)(-exact(x) / math.sqrt(2))
    np.testing.assert_allclose(amp.gelu(x), expected, rtol=2e-5)


def test_dropout_masks_are_fair_and_independent():
    ones = np.ones((600, 500), FP32)
    first, second = F.dropout(ones, 0.3) != 0, F.dropout(ones, 0.3) != 0
    assert first.mean() == pytest.approx(0.7, abs=0.004)  # five standard deviations
    for other in (second, np.roll(first, 1), np.roll(first, 16), np.roll(first, 1, 0)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01


@pytest.mark.parametrize("other", [3, 3.0, np.array(3.0), np.full(4, 3), np.full((4, 4), 3.0)])
def test_elementwise_converts_every_operand_whatever_the_first_one_is(other):
    for x in (randn(4, 4), randn(4, 4).T):
        assert_rounds_to(kernels.elementwise("clip", FP32, x, randn(4), other), np.clip(x, randn(4), 3))


@pytest.mark.parametrize("size", [1.0, 1e-20, 1e20])
@pytest.mark.parametrize("shape", [(1, 1), (3, 37), (700, 129)])
def test_row_distances_hold_for_any_size_of_value(shape, size):
    exact = randn(*shape) * np.float32(size)
    found = (4 * exact).astype(BF16)
    ours, theirs = found.astype(np.float64) / 4, exact.astype(np.float64)
    expected = [np.square(each).sum(1) for each in (ours - theirs, theirs, ours)]
    np.testing.assert_allclose(kernels.row_distances(found, exact, 0.25), expected, rtol=1e-5)
