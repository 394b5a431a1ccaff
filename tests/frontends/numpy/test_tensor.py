import copy
import pickle

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, FP64, randn

import amp
import amp.nn.functional as F
from amp.frontends.numpy import functions

X = randn(3, 4)
NUMPY_CALLS = [
    lambda x: np.exp(x) + np.ones(4, FP32),
    lambda x: X * np.tanh(x) - np.abs(x) / 2,
    lambda x: X.T @ x,
    lambda x: np.dot(x, X[0]),
    lambda x: np.sum(x, axis=0, keepdims=True),
    lambda x: np.mean(x) * np.var(x, 1, ddof=1) * np.std(x) + np.prod(x, 1),
    lambda x: np.max(x, 1) - np.amin(x),
    lambda x: np.cumsum(x) + np.ravel(np.copy(x)),
    lambda x: np.linalg.norm(x, axis=1) + np.linalg.norm(x),
    lambda x: np.where(np.greater(x, 0), x, 0.5) + np.clip(x, -1, None) + np.maximum(x, 0),
    lambda x: np.moveaxis(np.expand_dims(np.transpose(x), 0), 0, -1),
    lambda x: np.squeeze(np.swapaxes(np.reshape(x, (1, 2, 6)), 0, 2)),
    lambda x: np.concatenate([x, X], axis=1) + np.stack([x, x], 2).reshape(3, 8),
    lambda x: np.einsum("ij,kj->ik", x, np.broadcast_to(x[0], (2, 4))),
    lambda x: np.take_along_axis(x, np.argsort(X), 1) + np.ones_like(x),
]


@pytest.mark.parametrize("call", NUMPY_CALLS)
def test_numpy_functions_stay_on_the_tape(call):
    x = amp.tensor(X.astype(FP64), requires_grad=True)
    out = call(x)
    np.testing.assert_allclose(out.numpy(), call(x.numpy()), rtol=1e-12)
    out.sum().backward()
    direction = randn(3, 4, seed=1).astype(FP64)
    difference = (call(x.numpy() + 1e-6 * direction) - call(x.numpy() - 1e-6 * direction)).sum() / 2e-6
    assert (x.grad.numpy() * direction).sum() == pytest.approx(difference, rel=1e-6)


ALL_UFUNCS = dict.fromkeys(each for each in vars(np).values() if isinstance(each, np.ufunc))
SUPPORTED_UFUNCS = [each for each in ALL_UFUNCS if functions.ufunc_entry(each, "__call__").on_tensors]


@pytest.mark.parametrize("ufunc", SUPPORTED_UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_every_supported_ufunc_means_what_it_does_in_numpy(ufunc):
    operands = [np.abs(randn(4, 4, seed=seed)) for seed in range(ufunc.nin)]
    if ufunc.__name__.startswith("bitwise"):
        operands = [x > 0.5 for x in operands]
    actual = ufunc(*map(amp.tensor, operands)).numpy()
    np.testing.assert_allclose(actual, ufunc(*operands), rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("name", "slope"),
    [("erf", lambda x: 2 / np.sqrt(np.pi) * np.exp(-x * x)), ("expit", lambda x: 0.25 / np.cosh(x / 2) ** 2)],
)
def test_scipys_ufuncs_that_are_ops_stay_on_the_tape(name, slope):
    x = amp.tensor(X.astype(np.float64), requires_grad=True)
    getattr(pytest.importorskip("scipy.special"), name)(x).sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), slope(x.numpy()), rtol=1e-9)


def test_numpy_functions_go_through_the_policy():
    x = amp.tensor(X.astype(FP16))
    with amp.auto_cast(device="gpu"):
        assert [each.dtype for each in (np.exp(x), np.sum(x), np.tanh(x), X.T @ x, 1.0 / x)] == [
            FP32,
            FP32,
            FP16,
            FP16,
            FP32,
        ]


@pytest.mark.parametrize(
    "call",
    [
        np.fft.fft,
        np.arcsin,
        np.add.reduce,
        np.asarray,
        lambda x: np.exp(x, out=X.copy()),
        lambda x: np.sum(x, where=True),
    ],
)
def test_an_unsupported_numpy_call_raises_and_never_detaches(call):
    with pytest.raises(TypeError, match=r"\.numpy\(\)"):
        call(amp.tensor(X, requires_grad=True))


def test_plain_arrays_give_an_array_in_16_bits_and_a_plain_one_in_fp32():
    with amp.auto_cast(dtype="bfloat16", device="gpu"):
        product, total = amp.matmul(X, X.T), amp.sum(X.astype(BF16))
    assert (type(product), product.dtype, type(total), total.dtype) == (amp.Array, BF16, np.ndarray, FP32)


def test_scalars_neither_promote_nor_get_rounded():
    h = amp.tensor(np.array([0, 2.0**-10], FP16))
    for factor in (65536.0, 65536, np.float64(65536), np.array(65536.0), amp.tensor(65536.0)):
        with amp.auto_cast():
            product = h * factor
        assert (product.dtype, product.tolist()) == (FP16, [0, 64])
    assert (h + np.ones(2, BF16)).dtype == FP32
    assert (h + np.ones(2, np.int64)).dtype == FP16


def test_integers_stay_integers_until_a_float_is_needed():
    n = amp.tensor([2**40 + 1, -3])
    assert (n * 2 + 1).tolist() == [2**41 + 3, -5]
    assert (n.sum().item(), n.clip(0).tolist(), (n > 0).sum().item()) == (2**40 - 2, [2**40 + 1, 0], 1)
    assert [each.dtype for each in (n / 2, n * 0.5, amp.exp(n), (n > 0).mean())] == [FP32] * 4


def test_in_place_ops_keep_their_dtype_and_their_gradient():
    x = amp.tensor(X, requires_grad=True)
    with amp.auto_cast(custom_black_list={"add", "mul"}):
        y = alias = x.half()
        y += x
        y *= x
        y[0] = 7.0
    assert (y is alias, y.dtype) == (True, FP16)
    y.sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), 4 * X * [[0], [1], [1]], rtol=3e-3)


def test_in_place_ops_that_would_falsify_a_gradient_are_refused():
    x = amp.tensor(X, requires_grad=True)
    with pytest.raises(RuntimeError, match="no_grad"):
        x += 1
    y = x * 2
    row = y[0]
    with pytest.raises(RuntimeError, match="shares memory"):
        y += 1
    np.testing.assert_array_equal(row.numpy(), 2 * X[0])
    with amp.no_grad():
        x -= 0.5 * x
    np.testing.assert_array_equal(x.numpy(), X / 2)


def test_gradients_never_share_memory():
    a, b = (amp.tensor(X, requires_grad=True) for _ in range(2))
    seed = np.ones((3, 4), FP32)
    for _ in range(2):
        (a + b).backward(seed)
    a.grad.zero_()
    assert (b.grad.numpy() == 2).all()
    assert (seed == 1).all()


def test_a_deep_graph_needs_no_recursion():
    x = y = amp.tensor(1.0, requires_grad=True)
    for _ in range(5000):
        y = y + 1
    y.backward()
    assert x.grad.item() == 1


def test_retain_grad_copy_and_pickle():
    x = amp.tensor(X, requires_grad=True)
    y = x * 3
    y.retain_grad()
    (y * y).sum().backward()
    np.testing.assert_array_equal(y.grad.numpy(), 2 * y.numpy())
    for clone in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert clone.requires_grad
        np.testing.assert_array_equal(clone.grad.numpy(), x.grad.numpy())


def test_a_registered_op_has_a_gradient_and_a_list_class():
    gated = amp.register_op(
        "gated_square",
        lambda x, gate, bias=0: x * x * gate + bias,
        lambda g, x, gate, bias=0: (2 * g * x * gate, g * x * x),
        list_class="white",
    )
    x, gate = amp.tensor([[1.0, 300.0]], requires_grad=True), amp.tensor([0.5], requires_grad=True)
    with amp.auto_cast():
        low = gated(x, gate)
    with amp.auto_cast(custom_black_list={"gated_square"}):
        full = gated(x, gate, bias=1)
    assert (low.dtype, low.tolist(), full.dtype, full.tolist()) == (
        FP16,
        [[0.5, 44992]],
        FP32,
        [[1.5, 45001]],
    )
    full.sum().backward()
    assert (x.grad.tolist(), gate.grad.tolist()) == ([[1, 300]], [90001])
    with pytest.raises(ValueError, match="taken"):
        amp.register_op("matmul_v2", np.exp)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: amp.matmul(X, X), ValueError, r"\(3, 4\) and \(3, 4\)"),
        (lambda: amp.add(X, X.T), ValueError, r"\(3, 4\) and \(4, 3\)"),
        (lambda: F.linear(X, X.T), ValueError, "last sizes"),
        (lambda: F.linear(X, X, X[0]), ValueError, "bias"),
        (lambda: F.layer_norm(X, 4, X[:, 0]), ValueError, r"shape \(4,\)"),
        (lambda: F.batch_norm(X, X[0, :2], X[0, :2]), ValueError, r"shape \(4,\)"),
        (lambda: F.conv2d(X[None, None], randn(1, 2, 1, 1)), ValueError, "2 input channels"),
        (lambda: F.conv2d(X[None, None], randn(1, 1, 5, 5)), ValueError, "no output"),
        (lambda: F.max_pool2d(X[None], 5), ValueError, "does not fit"),
        (lambda: F.scaled_dot_product_attention(X, X, X.T), ValueError, "attention needs"),
        (lambda: F.scaled_dot_product_attention(X, X, X, X), ValueError, "broadcast"),
        (lambda: F.mse_loss(X, X[0]), ValueError, "make them equal"),
        (lambda: F.cross_entropy(X, [0, 4, 1]), IndexError, "label 4 is out of range"),
        (lambda: F.nll_loss(X, [0, -1, 1]), IndexError, "label -1 is out of range"),
        (lambda: F.cross_entropy(X, [0, 1]), ValueError, "labels of shape"),
        (lambda: F.cross_entropy(X, [0.0, 1.0, 2.0]), TypeError, "integer"),
        (lambda: F.cross_entropy(X, [0, 1, 2], reduction="men"), ValueError, "did you mean 'mean'"),
        (lambda: F.embedding([3], X), IndexError, "index 3 is out of range"),
        (lambda: amp.gather(X, 1, [[4]]), IndexError, "index 4 is out of range"),
        (lambda: amp.einsum("ij,jk", X, X), ValueError, "disagree"),
        (lambda: amp.concat([X, X.T]), ValueError, "only axis 0"),
        (lambda: F.binary_cross_entropy_with_logits(X[0], X[0], X), ValueError, "weight of shape"),
        (lambda: amp.tensor([1.0], np.float16), TypeError, "dtype= by name"),
        (lambda: amp.exp("3"), TypeError, "real numbers"),
        (lambda: amp.exp(None), TypeError, "None"),
        (lambda: amp.tensor([1], requires_grad=True), TypeError, "astype"),
        (lambda: amp.tensor(X, requires_grad=True).backward(), RuntimeError, "scalar"),
        (lambda: amp.tensor(1.0).backward(), RuntimeError, "no gradient"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16])
@pytest.mark.parametrize(
    "key", [range(2), (slice(None), (0, 2)), (range(3), range(3)), np.True_, (1, 2), ([0, 2], 1)], ids=repr
)
def test_every_kind_of_index_passes_its_gradient_on(key, dtype):
    x, expected = amp.tensor(X.astype(dtype), requires_grad=True), np.zeros((3, 4), dtype)
    x[key].sum().backward()
    expected[key] = 1
    assert x.grad.tolist() == expected.tolist()


@pytest.mark.parametrize("indices", [[[3, -1]], [[0], [-4], [2]]])
def test_take_along_axis_broadcasts_and_counts_from_the_end(indices):
    for x in (X, X[:1]):
        actual = np.take_along_axis(amp.tensor(x), np.array(indices), 1).numpy()
        np.testing.assert_array_equal(actual, np.take_along_axis(x, np.array(indices), 1), strict=True)


def test_narrow_integers_neither_wrap_nor_refuse_a_wide_bound():
    pixels = amp.tensor(np.array([200, 100], np.uint8))
    assert (pixels.cumsum(0).tolist(), pixels.prod().item()) == ([200, 300], 20000)
    assert pixels.clip(-1, 1000).tolist() == [200, 100]
    assert amp.tensor(X)[: pixels.gt(150).long().sum()].shape == (1, 4)


def test_a_tensor_can_be_multiplied_by_itself_in_place():
    x = amp.tensor(X, requires_grad=True)
    y = x + 0
    y *= y
    y.sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), 2 * X)


def test_setting_data_leaves_the_old_values_to_whoever_holds_them():
    weight = amp.nn.Parameter(X)
    backup = weight.data
    weight.data = np.zeros((3, 4))
    assert (weight.dtype, weight.numpy().any()) == (FP32, False)
    weight.data = backup
    weight.data -= X / 2
    np.testing.assert_array_equal(weight.numpy(), X / 2)
    with pytest.raises(ValueError, match="keep its shape"):
        weight.data = X[0]


def test_a_broadcast_or_read_only_gradient_is_never_written_to():
    frozen = bytes(48)
    for given in (np.broadcast_to(FP32.type(0), (3, 4)), np.frombuffer(frozen, FP32).reshape(3, 4)):
        x = amp.tensor(X, requires_grad=True)
        x.grad = given
        (x * X).sum().backward()
        np.testing.assert_array_equal(x.grad.numpy(), X)
        assert not given.any()


def test_a_number_goes_with_an_operand_of_any_layout():
    for x in (X.T, X[::-1, ::2], np.broadcast_to(X[0], (3, 4))):
        np.testing.assert_array_equal(amp.mul(x, 2), x * 2)
        np.testing.assert_array_equal(amp.clip(X, X[0], 9.0), np.clip(X, X[0], 9))
