"""`asarray`, the policy on an `Array`, and what amp says when it cannot help."""

import collections
import copy
import itertools
import pickle
import subprocess
import sys
import types
import warnings

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, FP64, randn

import amp

pytestmark = pytest.mark.filterwarnings("error")
LOW = pytest.mark.parametrize("dtype", [FP16, BF16])


def ones(*shape, dtype=FP32):
    return amp.asarray(np.ones(shape, dtype))


def places(run, **settings):
    """The op and the path of each event."""
    events = []
    with amp.observe(events.append), amp.auto_cast(**settings):
        run()
    return [(event.op, event.module) for event in events]


def test_asarray_keeps_the_nest_and_copies_only_float64():
    single, double, half, tokens = randn(2), np.zeros(2), np.ones(2, FP16), np.arange(2)
    pair = collections.namedtuple("pair", "w b")
    nest = amp.asarray(
        {"a": [pair(single, double), half], "tied": double, "rest": (tokens, 12, "gelu", None)}
    )
    (w, b), low = nest["a"]
    assert [(type(each), each.dtype) for each in (w, b, low)] == [
        (amp.Array, each) for each in (FP32, FP32, FP16)
    ]
    assert np.shares_memory(w, single) and np.shares_memory(low, half)
    assert nest["tied"] is b and nest["rest"][0] is tokens and nest["rest"][1:] == (12, "gelu", None)
    assert places(lambda: -b) == [("neg", "a.0.b")]
    assert (type(made := amp.asarray([[1, 3.0]])), made.dtype, made.shape) == (amp.Array, FP32, (1, 2))


@pytest.mark.parametrize("bad", [lambda: amp.tensor([1.0]), object, lambda: "w.npy", lambda: np.ma.ones(2)])
def test_asarray_refuses_what_it_cannot_wrap(bad):
    with pytest.raises(TypeError, match=r"asarray"):
        amp.asarray(bad())


def test_asarray_says_so_if_it_wrapped_nothing():
    with pytest.warns(UserWarning, match="no float array"):
        amp.asarray(np.arange(3))


PRODUCTS = [
    lambda x, w: x @ w,
    lambda x, w: np.dot(x, w),
    lambda x, w: w.T.dot(x.T).T,
    lambda x, w: np.inner(x, w.T),
    lambda x, w: np.tensordot(x, w, 1),
    lambda x, w: np.einsum("ij,jk->ik", x, w, optimize=True),
    lambda x, w: np.einsum(x, [..., 1], w, [1, 30], [..., 30]),
    lambda x, w: np.linalg.multi_dot([x, w]),
    lambda x, w: np.vecdot(x[:, None], w.T),
    lambda x, w: np.dot(x, w[None])[:, 0],
    lambda x, w: np.dot(x.tolist(), w),
    amp.matmul,
]


@LOW
@pytest.mark.parametrize("given", [FP32, FP64])
@pytest.mark.parametrize("product", PRODUCTS)
def test_every_spelling_of_a_product_rounds_its_operands_and_names_its_weight(product, given, dtype):
    x, w = np.full((2, 8), 1 + 2.0**-12, given), amp.asarray({"w": np.full((8, 3), 3.0)})["w"]
    with amp.auto_cast(dtype=dtype):
        y = product(x, w)
    assert (type(y), y.dtype, y.tolist()) == (amp.Array, dtype, [[24] * 3] * 2)
    assert [path for _, path in places(lambda: product(x, w))] == ["w"]


def test_lists_reach_numpys_functions():
    w = ones(2, 2)
    with amp.auto_cast(custom_black_list={"tensordot"}, custom_white_list={"outer", "asin", "exp"}):
        assert np.tensordot(w, w, 1).dtype == FP32
        assert {each.dtype for each in (np.outer(w, w), np.arcsin(w), np.exp(w), w @ w)} == {FP16}


def test_a_saturating_device_clamps_and_raises_its_flag():
    w = 300 * ones(1, 1)
    with pytest.warns(RuntimeWarning, match="matmul overflowed"), amp.auto_cast(device="npu-910"):
        y = w @ w
    assert y.item() == 65504
    with pytest.warns(RuntimeWarning, match="add overflowed"), amp.auto_cast(device="npu-910"):
        y += y
    assert y.item() == 65504
    assert not amp.check_finite(y, device="npu-910")


@LOW
@pytest.mark.parametrize("inside", [True, False])
def test_16_bit_results_sum_in_fp32(dtype, inside):
    with amp.auto_cast(dtype=dtype):
        h = amp.matmul(np.ones((4096, 1), FP32), np.ones((1, 2), FP32))
    with amp.auto_cast(inside, dtype=dtype):
        sums = [
            *(np.sum(h, axis=0), h.sum(0), np.add.reduce(h), np.nansum(h, 0), np.cumsum(h, 0)[-1]),
            *(h.sum(0, dtype), np.sum(h, 0, out=np.zeros(2, dtype)), np.einsum("ij->j", h)),
            *(np.add.reduceat(h, [0])[0], np.linalg.norm(h, 1, 0), np.sum(amp.neg(-np.asarray(h)), 0)),
        ]
        np.add.at(scattered := np.zeros_like(h[:1]), np.zeros(4096, int), h)
        assert [each.tolist() for each in (*sums, scattered[0])] == [[4096, 4096]] * (len(sums) + 1)
        assert (np.mean(h), h.mean(), np.average(h), np.var(h)) == (1, 1, 1, 0)


def test_float64_from_numpys_defaults_counts_as_fp32_and_float64_that_was_asked_for_stays():
    w, state = ones(2, 2), np.zeros((2, 2))
    drifted = w + state
    assert drifted.dtype == FP64  # NumPy's own rule, outside a block
    with amp.auto_cast():
        others = (w + state, np.hstack([state, w]), np.hypot(w, state), w / np.sqrt(2), w * np.arange(2))
        assert {each.dtype for each in others} == {FP32}
        assert {each.dtype for each in (state @ w, drifted @ w, drifted.T @ drifted)} == {FP16}
        exact = w.astype(FP64)
        assert {each.dtype for each in (exact.T + w, np.hypot(exact, w), w.sum(0, FP64) * 2)} == {FP64}
        state += 1
        state += 2.0**-40 * w
    assert state[0, 0] == 1 + 2.0**-40


@pytest.mark.parametrize("settings", [{"enable": False}, {}, {"level": "O2", "use_promote": False}])
def test_a_weight_stays_fp32_under_an_update_in_place(settings):
    w, gradient = ones(3), ones(3, dtype=FP16)
    with amp.auto_cast(**settings):
        for _ in range(8):
            w -= 2.0**-14 * gradient
    assert (w.dtype, w.tolist()) == (FP32, [1 - 2.0**-11] * 3)


KEEPERS = [
    lambda w: w.T,
    lambda w: w[:, ::-1],
    lambda w: w.T.reshape(2, 2),
    lambda w: np.split(w, 1)[0],
    lambda w: w.astype(BF16),
    lambda w: w.__isub__(0.1 * ones(2, 2)),
    lambda w: w - 0.1 * ones(2, 2),
    lambda w: 0.99 * w + ones(2, 2),
    lambda w: np.clip(w, -1, 1),
    lambda w: pickle.loads(pickle.dumps(w)),
    copy.copy,
    copy.deepcopy,
]


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("keeper", KEEPERS)
def test_views_copies_and_updates_keep_a_weights_path(keeper, inside):
    w = amp.asarray({"blocks": [{"w": randn(2, 2)}]})["blocks"][0]["w"]
    with amp.auto_cast(inside):
        kept = keeper(w)
        np.negative(w)
    assert places(lambda: randn(2, 2) @ kept) == [("matmul", "blocks.0.w")]


def test_activations_have_no_path():
    p = amp.asarray({"table": randn(5, 2), "w": randn(2, 2), "b": randn(2, 2)})
    seen = places(lambda: np.tanh(-p["table"][[0, 1]] @ p["w"] + p["b"]) * np.zeros_like(p["w"]))
    assert seen == [
        ("index", "table"),
        ("neg", None),
        ("matmul", "w"),
        ("add", "b"),
        ("tanh", None),
        ("mul", None),
    ]


def test_wrapping_again_renames_without_copying_and_scoped_entries_match():
    first = amp.asarray([randn(2, 2), randn(2, 2)])
    again = amp.asarray({"blocks": [{"w": each} for each in first]})
    assert again["blocks"][1]["w"] is first[1]
    with amp.auto_cast(custom_black_list={"matmul@blocks.1.w"}):
        assert [(randn(2, 2) @ w.T).dtype for w in first] == [FP16, FP32]


def test_methods_have_numpys_meanings_on_an_array_and_pytorchs_on_a_tensor():
    values = np.array([[1, 3]], FP32)
    array, tensor = amp.asarray(values), amp.tensor(values)
    with amp.auto_cast():
        assert (array.var(), tensor.var().item()) == (1, 2)
        assert (array.transpose(0, 1).shape, tensor.transpose(0, 1).shape) == ((1, 2), (2, 1))
        assert array.sum(0, np.float64).dtype == FP64


def test_probabilities_can_be_sampled_from():
    random, logits = np.random.RandomState(0), amp.asarray(3 * randn(100, 80))
    with amp.auto_cast(device="gpu"):
        for row in np.dot(logits, np.eye(80)):
            for p in (amp.softmax(row), np.exp(row) / np.exp(row).sum()):
                assert 0 <= random.choice(80, p=p) < 80


def test_bfloat16_is_saved_as_numbers_and_cleaned_of_nan(tmp_path):
    array = amp.asarray(np.array([1.5, np.nan, np.inf], BF16))
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), [1.5, np.nan, np.inf])
    assert np.nan_to_num(array).tolist() == [1.5, 0, 2.0**128 - 2.0**120]


def test_scipy_takes_arrays():
    special, linalg, signal = (
        pytest.importorskip(f"scipy.{name}") for name in ("special", "linalg", "signal")
    )
    x = (np.eye(4) * 3 + np.arange(16).reshape(4, 4) / 16).astype(FP32)
    calls = [special.erf, special.expit, special.gammaln, special.softmax, special.logsumexp, linalg.inv]
    for call in (*calls, lambda a: signal.convolve2d(a, a), lambda a: special.huber(a, a)):
        np.testing.assert_array_equal(call(amp.asarray(x)), call(x))
        with amp.auto_cast():
            np.testing.assert_allclose(call(amp.asarray(x) + 0), call(x), rtol=1e-5, atol=1e-6)
    assert places(lambda: special.expit(amp.asarray(x))) == [("sigmoid", None)]


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16])
def test_matplotlib_draws_the_same_picture(dtype):
    figures, agg = (pytest.importorskip(f"matplotlib.{name}") for name in ("figure", "backends.backend_agg"))

    def picture(x):
        canvas = agg.FigureCanvasAgg(figures.Figure((1, 1), 40))
        axes = canvas.figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()
        axes.imshow(x), axes.plot(x[0]), axes.scatter(x[0], x[1]), axes.hist(x.ravel())
        canvas.draw()
        return np.array(canvas.buffer_rgba())

    x = (np.arange(16).reshape(4, 4) / 4).astype(FP32)
    np.testing.assert_array_equal(picture(amp.asarray(x.astype(dtype))), picture(x))


def messages(run):
    with warnings.catch_warnings(record=True, action="always") as caught:
        run()
    return [str(each.message) for each in caught]


def test_a_loop_of_plain_products_warns_once_and_names_the_line_to_add():
    def loop():
        for _ in range(3):
            with amp.auto_cast():
                np.dot(randn(2, 2), randn(2, 2)) @ randn(2, 2)

    (message,) = messages(loop)
    assert "params = amp.asarray(params)" in message


def test_any_op_keeps_a_block_quiet():
    @amp.auto_cast()
    def products():
        yield ones(2) @ ones(2)

    list(products())
    with amp.auto_cast(), amp.auto_cast(dtype="bfloat16"):
        np.sort(ones(2))
    with amp.auto_cast(False), amp.auto_cast(level="O0"):
        pass


def test_an_op_of_pytorch_keeps_a_block_quiet():
    torch = pytest.importorskip("torch")
    x = torch.ones(2, 2)
    for _ in range(2):
        with amp.auto_cast():
            x @ x
    assert len(messages(amp.auto_cast()(lambda: None))) == 1


@pytest.mark.parametrize("shape", [(2, 3), (3, 3)])
@pytest.mark.parametrize("dtype", [FP32, FP64])
def test_the_dot_method_of_a_plain_array_is_noticed(shape, dtype):
    x, w = np.ones(shape, dtype), ones(3, 3)
    (message,) = messages(amp.auto_cast()(lambda: x.dot(w)))
    assert "amp.asarray(x)" in message
    with amp.auto_cast():
        assert amp.asarray(x).dot(w).dtype == FP16


@pytest.mark.parametrize(
    "product",
    [
        lambda w: np.ones(3, FP32).dot(w[0]),
        lambda w: np.ones((4, 2, 3), FP32).dot(w.T),
        lambda w: np.ones((2, 3), FP32).dot(w[:, ::2]),
        lambda w: np.ones((2, 3), FP32).dot(w.astype(FP16)),
        lambda w: np.arange(3).dot(w),
        np.ones((2, 3), FP32).dot,
    ],
)
def test_the_dot_method_is_noticed_in_any_layout_and_under_any_name(product):
    w = ones(3, 3)
    (message,) = messages(amp.auto_cast()(lambda: product(w)))
    assert "amp.asarray(x)" in message


@pytest.mark.parametrize("before", [lambda w: w * 2.0, lambda w: w > 0, lambda w: w.__imul__(1), np.sum])
@pytest.mark.parametrize(
    "copy_of",
    [
        lambda w: np.array(w, subok=True),
        lambda w: np.require(w, requirements="F"),
        lambda w: w.flat[:],
        lambda w: w.byteswap(),
        lambda w: w[[0, 2]],
        lambda w: np.dot(np.array(w, subok=True), w),
    ],
)
def test_a_copy_is_not_taken_for_the_dot_method(before, copy_of):
    w = ones(3, 3)
    np.ones(3, FP32).dot(w)  # outside a block, where it is no fault
    assert messages(amp.auto_cast()(lambda: (before(w), copy_of(w)))) == []


@pytest.mark.parametrize("call", ["amp.reshape(x, 2)", "amp.asarray(x)", "amp.Tensor.reshape(x, 2)"])
def test_an_array_can_be_made_whichever_name_is_used_first(call):
    program = f"import amp, numpy; x = numpy.ones(2, 'e'); print(type({call}).__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "Array"


def test_threads_can_load_the_front_end_at_once():
    program = (
        "import amp, ml_dtypes; from concurrent.futures import ThreadPoolExecutor\n"
        "names = 'exp', 'no_grad', 'Tensor', 'Array', 'manual_seed'\n"
        "print(len(list(ThreadPoolExecutor(5).map(lambda name: getattr(amp, name), names))))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "5"


def test_another_release_of_paddle_is_named_and_disturbs_nothing_else(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", types.SimpleNamespace(__version__="2.6.2"))
    (message,) = messages(amp.auto_cast()(lambda: None))
    assert "only release 3.3.x of paddle" in message
    with pytest.raises(TypeError, match=r"only release 3\.3\.x of paddle"):
        amp.check_finite([type("Tensor", (), {"__module__": "paddle"})()])
    with amp.auto_cast():
        assert amp.matmul(randn(2, 2), randn(2)).dtype == FP16


@pytest.mark.parametrize("size", [5, 70_000])
@pytest.mark.parametrize("level", ["OD", "O1", "O2"])
@pytest.mark.parametrize("ufunc", [np.add, np.subtract, np.multiply, np.divide, np.sqrt])
def test_arithmetic_gives_the_same_bits_whether_or_not_it_is_observed(ufunc, level, size):
    wide = amp.asarray(np.geomspace(1e-9, 1e9, size) * (-1) ** np.arange(size))
    low = amp.asarray(np.linspace(-9, 9, size).astype(np.float16))
    for operands in itertools.product([wide, low, 0.1, 70_000], repeat=ufunc.nin):
        if any(isinstance(each, amp.Array) for each in operands):
            with amp.auto_cast(level=level):
                unobserved = ufunc(*operands)
                with amp.observe(lambda event: None):
                    observed = ufunc(*operands)
            assert type(unobserved) is amp.Array
            np.testing.assert_array_equal(np.asarray(unobserved), np.asarray(observed), strict=True)


def test_float64_views_of_one_memory_stay_tied():
    whole = np.arange(12.0).reshape(3, 4)
    nest = {"embed": whole, "out": whole.T, "rows": whole[::-2, 1:], "other": whole.copy()}
    params = amp.asarray(nest)
    for each in (params["embed"], whole):
        each += 1
    assert all(params[key].dtype == FP32 and params[key].tolist() == nest[key].tolist() for key in nest)


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_lists_of_scalar_results_are_summed_and_saved_as_floats(dtype, tmp_path):
    w = amp.asarray(np.ones(1))
    with amp.auto_cast(dtype=dtype):
        h = w[None] @ w
        for results in ([w @ w] * 3000, [h[0]] * 3000, [h.max()] * 3000):
            assert (np.mean(results), sum(results)) == (1, 3000)
            np.save(tmp_path / "results.npy", results)
            assert np.load(tmp_path / "results.npy").tolist() == [1] * 3000


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
@pytest.mark.parametrize("equation", ["ii->i", "ij->ji", "ji", "...i->i..."])
def test_einsum_gives_a_view_where_numpy_does(dtype, equation):
    h, expected = amp.asarray(np.zeros((2, 2), dtype)), np.zeros((2, 2))
    with amp.auto_cast():
        for each in (h, expected):
            np.einsum(equation, each)[0] = 5
    assert h.tolist() == expected.tolist()
