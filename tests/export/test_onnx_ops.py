"""Walks the op cases: each exported graph, run by another implementation, against our own forward pass."""

import numpy as np
import onnx
import pytest
from helpers import BF16, EPS, FP16, FP32, FP64, randn
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx.reference import ReferenceEvaluator
from onnx_runs import check_export, run_onnx
from op_cases import CASES, IMAGE, X, Y, labels

import amp
import amp.nn.functional as F
from amp.export.onnx.lowerings import TABLE
from amp.policy.vocabulary import OPS

every_case = pytest.mark.parametrize(("op", "call", "inputs"), CASES, ids=[case[0] for case in CASES])
O0 = amp.Policy(level="O0")


def shuffled(x):
    """Other values of the same range, which a graph that froze the example would get wrong."""
    return np.asarray(np.roll(x, 1, tuple(range(x.ndim)))) if x.ndim else x


def test_the_table_has_every_op():
    assert TABLE.keys() == {op for op, _, _ in CASES}


@every_case
@pytest.mark.parametrize("precision", ["white", "black"])
def test_each_op_matches_on_other_inputs(op, call, inputs, precision, tmp_path):
    policy = amp.Policy(**{f"custom_{precision}_list": {op}})
    # Values that fp16 holds: where onnxruntime has no fp16 kernel, it skips the cast down before the node.
    given = FP32 if precision == "white" else FP16
    inputs = [x.astype(FP16).astype(given) if x.dtype == FP32 else x for x in inputs]
    check_export(lambda *a: call(amp, F, *a), inputs, tmp_path, policy, list(map(shuffled, inputs)))


@every_case
def test_each_op_passes_the_checker_in_bf16(op, call, inputs, tmp_path):
    inputs = [x.astype(BF16) if x.dtype == FP32 else x for x in inputs]
    policy = amp.Policy(dtype=BF16, custom_white_list={op})
    amp.export.to_onnx(lambda *a: call(amp, F, *a), inputs, tmp_path / "m.onnx", policy)
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    if OPS[op].kind != "view":
        assert (
            onnx.load(tmp_path / "m.onnx").graph.output[0].type.tensor_type.elem_type
            == onnx.TensorProto.BFLOAT16
        )


@pytest.mark.parametrize("function", [lambda x: x[:1] - x[1:], lambda x: x.var()], ids=["sub", "var"])
def test_a_white_op_rounds_its_operands_first(function, tmp_path):
    x = np.array([1024.25, 1024], FP32)  # the same number in fp16
    for policy, cancels in ((amp.Policy(custom_white_list={"sub", "var"}), True), (O0, False)):
        amp.export.to_onnx(function, x, tmp_path / "m.onnx", policy)
        (out,) = ReferenceEvaluator(str(tmp_path / "m.onnx")).run(None, {"input": x})
        assert (out.item() == 0) == cancels


def test_attention_clamps_and_rounds_its_mask(tmp_path):
    zeros, v = np.zeros((3, 1), FP32), np.array([[0], [1]], FP32)
    mask = np.array([[4096, 4097], [-1e9, -2e9], [-np.inf, -1e9]], FP32)
    amp.export.to_onnx(
        lambda m: F.scaled_dot_product_attention(zeros, zeros[:2], v, m), mask, tmp_path / "m.onnx"
    )
    (out,) = ReferenceEvaluator(str(tmp_path / "m.onnx")).run(None, {"input": mask})
    assert out.ravel().tolist() == [0.5, 0.5, 1]


def scale_one_half(x):
    left, right = (x[:, :18] * 1).chunk(2, 1)
    left *= 3
    return left + right


def masked_write(x, y):
    x = x * 1
    x[y > 0] = 7.0
    x += y
    return x


HALF, TINY = X.astype(FP16), X * 1e-9
EDGES = {
    "a factor that fp16 cannot hold": (lambda x: x * 65536.0, HALF / 16),
    "a fill that fp16 cannot hold": (lambda x: x.masked_fill(x > 0, -1e9) / 65504, HALF),
    "an infinite fill": (lambda x: x.masked_fill(x > 1, -np.inf).softmax(-1), HALF),
    "a 0-d fp32 value": (lambda x, s: x * s.sum(), HALF / 1024, np.full(4, 1e5, FP32)),
    "log1p near 0": (amp.log1p, TINY),
    "expm1 near 0": (amp.expm1, TINY),
    "logsumexp of large values": (lambda x: amp.logsumexp(x * 1000, 1), X),
    "equality in fp16": (lambda x: x == 0.1, np.array([0.1, 0.2], FP16)),
    "narrow integers": (lambda i: (i < 300) & (i != 2), labels(5, 9).astype(np.uint8)),
    "integer arithmetic": (lambda i: (i * 3 - 1).clip(0).sum(0) / 2, labels(5, 4, 3).astype(np.int32)),
    "a mask as a factor": (lambda x: x * (x > 0), HALF),
    "counting": (lambda x: (x > 0).sum(1), X),
    "all and any": (lambda x: (x > -2).all(1) | (x > 2).any(), X),
    "flat argmin": (lambda x: x.argmin(), HALF),
    "finite": (np.isfinite, np.array([1, np.inf, np.nan], FP16)),
    "numpy functions": (lambda x: np.squeeze(np.expand_dims(np.exp(x), 0)).T.contiguous(), X),
    "labels pick columns": (lambda x, i: x[np.arange(5), i], X, np.arange(5)),
    "a constant indexed by the input": (lambda i: amp.tensor(Y)[i - 2], labels(5, 7)),
    "separated index arrays": (lambda x, i: x[1, :, i, None], IMAGE, labels(9, 4)),
    "a constant mask": (lambda x: x[:, IMAGE[0, :, :, 0] > 0] * 2, IMAGE),
    "writes in place": (masked_write, X, Y),
    "a write beside a view": (scale_one_half, X),
    "scalar scatter": (lambda x, i: x.scatter(1, i, 2.0), X, labels(19, 5, 1)),
    "even adaptive pooling": (lambda x: F.adaptive_avg_pool2d(x, (3, 1)), IMAGE),
    "padded average": (lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), IMAGE),
    "output padding": (lambda x: F.conv_transpose2d(x, randn(6, 2, 3, 3), None, 2, 0, 1), IMAGE),
    "float64": (lambda x: (x @ x.T).sum(0), X.astype(FP64)),
}


@pytest.mark.parametrize("name", EDGES)
def test_edges(name, tmp_path):
    function, *inputs = EDGES[name]
    check_export(function, inputs, tmp_path, O0, list(map(shuffled, inputs)))


@given(
    st.one_of(arrays.basic_indices((3, 4, 5), allow_newaxis=True), arrays.integer_array_indices((3, 4, 5)))
)
def test_indexing_is_numpys(tmp_path_factory, key):
    path, x = tmp_path_factory.getbasetemp() / "index.onnx", randn(3, 4, 5)
    amp.export.to_onnx(lambda t: t[key], x * 0, path)
    np.testing.assert_array_equal(run_onnx(path, x)[0], x[key], strict=True)


def test_dropout_stays_random(tmp_path):
    ones = np.ones(4000, FP32)
    amp.export.to_onnx(lambda x: x * F.dropout(amp.tensor(ones), 0.25), ones, tmp_path / "m.onnx")
    assert "Dropout" in [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node]
    (out,) = run_onnx(tmp_path / "m.onnx", ones)
    assert (out == 0).mean() == pytest.approx(0.25, abs=0.05)
    assert out.max() == pytest.approx(4 / 3, rel=EPS[FP32])
