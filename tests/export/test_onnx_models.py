"""Whole models: the casts in the graph, and what must never be frozen into it."""

import collections
import copy
import pickle
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import workloads
from amp_models import MODELS
from helpers import BF16, EPS, FP16, FP32, FP64, randn, small_model
from onnx.reference import ReferenceEvaluator
from onnx_runs import check_export, run_onnx

import amp
import amp.nn.functional as F
from amp.export.onnx.lowerings import TABLE

HALF, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
X = randn(6, 8)
# The runtime skips some roundings between nodes, and each of ours can move a result by half a step.
TWO_STEPS = 2 * EPS[FP16]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def dtypes_of(model, *op_types):
    """By node name, the dtype that ONNX's own inference gives its result."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    types = {each.name: each.type.tensor_type.elem_type for each in graph.value_info}
    return {node.name: types[node.output[0]] for node in graph.node if node.op_type in op_types}


@pytest.mark.parametrize("name", workloads.NAMES)
def test_workloads_match_under_onnxruntime_in_fp16(name, tmp_path):
    model, (x, _) = MODELS[name](), workloads.batch(name, 1 / 8)
    with amp.no_grad():
        model(x)  # moves BatchNorm's statistics off their initial values
    policy = amp.Policy("npu", custom_black_list={"relu", "gelu"})
    exported = check_export(model.eval(), np.zeros_like(x), tmp_path, policy, [x], TWO_STEPS)
    assert set(dtypes_of(exported, "Gemm", "Conv").values()) == {HALF}
    assert set(dtypes_of(exported, "Relu", "Erf", "LayerNormalization").values()) == {FLOAT}


def test_a_scoped_entry_reaches_its_module_alone(tmp_path):
    policy = amp.Policy(custom_black_list={"linear@4"})
    exported = check_export(small_model(), X, tmp_path, policy, [X[::-1].copy()], EPS[FP16])
    assert dtypes_of(exported, "Gemm") == {"0/linear/Gemm": HALF, "4/linear/Gemm": FLOAT}
    stored = {each.name: each.data_type for each in exported.graph.initializer}
    assert (stored["0.weight"], stored["1.weight"], stored["4.weight"]) == (HALF, FLOAT, FLOAT)


def test_a_black_entry_cures_an_overflow_in_the_graph(path):
    model, x = amp.nn.Sequential(amp.nn.Linear(8, 8)), np.full((1, 8), 3e4, FP32)
    model.load_state_dict({"0.weight": np.ones((8, 8), FP32), "0.bias": np.zeros(8, FP32)})
    amp.export.to_onnx(model, x, path)
    assert np.isinf(run_onnx(path, x)[0]).all()
    amp.Policy(custom_black_list={"linear"}).save(path.with_suffix(".toml"))
    amp.export.to_onnx(model, x, path, path.with_suffix(".toml"))
    assert (run_onnx(path, x)[0] == 24e4).all()


def test_a_decorated_model_at_o2(tmp_path):
    check_export(
        amp.decorate(small_model(), level="O2"), X, tmp_path, amp.Policy(level="O2"), [-X], TWO_STEPS
    )


def test_bf16_under_the_reference_evaluator(path):
    model, policy = small_model(), amp.Policy(dtype=BF16)
    amp.export.to_onnx(model, -X, path, policy)
    with amp.auto_cast(policy=policy):
        expected = model(X).numpy()
    (actual,) = ReferenceEvaluator(str(path)).run(None, {"input": X})
    assert actual.dtype == BF16
    limit = 2 * EPS[BF16] * np.abs(expected.astype(FP64)).max()
    np.testing.assert_allclose(actual.astype(FP64), expected.astype(FP64), rtol=0, atol=limit)


def test_the_model_and_the_example_are_left_as_they_were(path):
    class Model(amp.nn.Sequential):
        def forward(self, x):
            x *= 2
            self.last = super().forward(x)
            return self.last

    model, x = Model(amp.nn.BatchNorm1d(8), amp.nn.Dropout(0.5), amp.nn.ReLU().eval()), X.copy()
    before = model.state_dict()
    amp.export.to_onnx(model, x, path)
    assert [module.training for module in model.modules()] == [True, True, True, False]
    np.testing.assert_equal((model.state_dict(), x), (before, X))
    np.testing.assert_allclose(run_onnx(path, X)[0], model.last.numpy(), rtol=1e-6)
    assert "Dropout" not in [node.op_type for node in onnx.load(path).graph.node]


def test_keyword_inputs_and_named_outputs(path):
    def model(a, b, double):
        return {"sum": (a + b) * (2 if double else 1), "a": a}

    amp.export.to_onnx(model, {"a": X, "b": X, "double": True}, path)
    graph = onnx.load(path).graph
    assert [each.name for each in (*graph.input, *graph.output)] == ["a", "b", "sum", "a_1"]
    np.testing.assert_array_equal(run_onnx(path, X, 3 * X), [2 * (X + 3 * X), X])


def test_the_items_of_a_named_tuple_are_numbered(path):
    pair = collections.namedtuple("Pair", "low high")
    amp.export.to_onnx(lambda x: pair(x.low + x.high, x.low * x.high), (pair(X, X),), path)
    graph = onnx.load(path).graph
    assert [each.name for each in (*graph.input, *graph.output)] == [
        "input.0",
        "input.1",
        "output.0",
        "output.1",
    ]


def test_an_op_with_no_lowering_raises_with_its_name_and_keeps_the_old_file(path, monkeypatch):
    monkeypatch.delitem(TABLE, "gelu")
    path.write_bytes(b"old")
    with pytest.raises(ValueError, match=r"'gelu' has no lowering.*module '2'"):
        amp.export.to_onnx(small_model(), X, path)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"old"]


def written_into_a_constant(x):
    out = np.zeros_like(x)
    out[0] = x[0]
    return out


def accumulated_into_a_constant(x):
    total = amp.tensor(np.zeros(8, FP32))
    total += x[0]
    return total


def marked_in_a_constant(x):
    out = amp.tensor(np.zeros(8, FP32))
    out[x.argmax(1)] = 1.0
    return out


def swallowed(x):
    try:
        return x * x.max().item()
    except ValueError:
        return x


def written_through_a_view(x):
    row = x[0]
    row += 1
    return x


def in_another_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(amp.exp, x).result()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x * np.sort(x.numpy()), "frozen"),
        (lambda x: x / x.max().item(), "frozen"),
        (lambda x: x / float(x.max()), "frozen"),
        (lambda x: x if x.sum() > 1e9 else -x, "frozen"),
        (lambda x: x + np.asarray(x), "frozen"),
        (lambda x: x + x.tolist(), "frozen"),
        (lambda x: x * amp.tensor(x), "frozen"),
        (lambda x: x * x.detach().numpy(), "frozen"),
        (lambda x: X[x.argmin(0)], "frozen"),
        (lambda x: x[[x[0].argmax() * 0]], "frozen"),
        (lambda x: F.pad(x, (1, 1), value=x.min()), "frozen"),
        (lambda x: F.gelu(x).var(correction=x.min()), "frozen"),
        (written_into_a_constant, "frozen"),
        (accumulated_into_a_constant, "frozen"),
        (marked_in_a_constant, "frozen"),
        (swallowed, "frozen"),
        (lambda x: x * copy.deepcopy(x), "frozen"),
        (lambda x: x * len(f"{x.max():.1f}"), "frozen"),
        (lambda x: x * np.floor(x), "frozen"),
        (lambda x: x * np.argsort(x), "frozen"),
        (lambda x: x * amp.nn.Parameter(x), "frozen"),
        (lambda x: x[: x[0].argmax()], "frozen"),
        (lambda x: x.clone().fill_(1.0), "frozen"),
        (lambda x: setattr(x, "data", X) or x, "frozen"),
        (lambda x: amp.tensor(X).copy_(x), "frozen"),
        (lambda x: F.dropout(X) * x, "frozen"),
        (lambda x: x[x > 0].mean(), "shape depends on the input"),
        (lambda x: x / len(x[x > 0]), "shape depends on the input"),
        (written_through_a_view, "changed in place"),
        (in_another_thread, "another thread"),
    ],
)
def test_what_depends_on_the_input_is_never_frozen(model, message, path):
    with pytest.raises(ValueError, match=message):
        amp.export.to_onnx(model, X, path)
    assert not path.exists()


@pytest.mark.parametrize(
    ("model", "line"),
    [
        (swallowed, 2),
        (written_into_a_constant, 2),
        (accumulated_into_a_constant, 2),
        (marked_in_a_constant, 2),
    ],
)
def test_a_refusal_names_the_line_of_the_model(model, line, path):
    place = f"{__file__}:{model.__code__.co_firstlineno + line},"
    with pytest.raises(ValueError, match=re.escape(place)):
        amp.export.to_onnx(model, X, path)


def test_a_tensor_that_the_model_kept_is_an_ordinary_one_afterwards(path):
    kept = []
    amp.export.to_onnx(lambda x: kept.append(x * 2) or x, X, path)
    (doubled,) = kept
    doubled += 1
    doubled[0] = 0.0
    expected = np.concatenate([X[:1] * 0, X[1:] * 2 + 1])
    restored = pickle.loads(pickle.dumps(doubled))
    assert type(restored) is amp.Tensor
    np.testing.assert_array_equal(restored.numpy(), expected)
    amp.export.to_onnx(lambda x: x + doubled, X, path)
    np.testing.assert_array_equal(run_onnx(path, -X)[0], expected - X)


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        ("model.py", X, "takes a module of amp.nn or PyTorch"),
        (amp.exp, 3.0, "no array"),
        (lambda x: 3, X, "must be a tensor"),
    ],
)
def test_bad_arguments(model, inputs, message, path):
    with pytest.raises(TypeError, match=message):
        amp.export.to_onnx(model, inputs, path)


def test_a_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModuleNotFoundError, match="'onnx' extra"):
        amp.export.to_onnx(amp.exp, X.astype(FP16), path)


@pytest.mark.parametrize("frontend", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_weights_that_one_file_cannot_hold_are_refused(path, frontend, monkeypatch):
    layers = pytest.importorskip("torch").nn if frontend == "torch" else amp.nn
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", 10_000)
    with pytest.raises(ValueError, match="exceed the 2 GB"):
        amp.export.to_onnx(layers.Linear(8, 2048), X, path)
    assert not path.exists()


@pytest.mark.parametrize("frontend", ["numpy", pytest.param("torch", marks=pytest.mark.slow)])
def test_biases_tied_weights_awkward_widths_and_any_text_in_a_path(path, frontend):
    layers = pytest.importorskip("torch").nn if frontend == "torch" else amp.nn

    class Model(layers.Module):
        def __init__(self):
            super().__init__()
            self.first, self.tied = layers.Linear(100, 577), layers.Linear(100, 577)
            self.tied.weight = self.first.weight
            setattr(self, "头🙂", layers.Linear(577, 3))

        def forward(self, x):
            return getattr(self, "头🙂")(self.first(x) - self.tied(-x))

    model, x = Model(), randn(3, 7, 100)
    weights = {name: np.asarray(each, FP64) for name, each in model.state_dict().items()}
    hidden = 2 * x @ weights["first.weight"].T + weights["first.bias"] - weights["tied.bias"]
    expected = hidden @ weights["头🙂.weight"].T + weights["头🙂.bias"]
    amp.export.to_onnx(model, np.zeros_like(x), path, amp.Policy("gpu", custom_black_list={"linear@头🙂"}))
    (actual,) = run_onnx(path, x)
    assert actual.dtype == FP32
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TWO_STEPS * np.abs(expected).max())


@pytest.mark.parametrize(("level", "stored"), [("O1", FLOAT), ("O2", HALF)])
def test_a_table_is_stored_as_it_is_read_also_by_an_op_in_fp32(level, stored, tmp_path):
    model = amp.decorate(amp.nn.Embedding(50, 8), level=level)
    policy, tokens = amp.Policy("gpu", level=level), np.arange(6)
    exported = check_export(model, tokens, tmp_path, policy, [tokens * 7])
    assert [(each.name, each.data_type) for each in exported.graph.initializer] == [("weight", stored)]
    assert exported.graph.output[0].type.tensor_type.elem_type == FLOAT


def test_a_bf16_filter_is_stored_so_though_its_node_runs_in_fp32(tmp_path):
    x = randn(2, 3, 6, 6)
    amp.export.to_onnx(amp.nn.Conv2d(3, 4, 3), x, tmp_path / "model.onnx", amp.Policy(dtype=BF16))
    stored = {each.name: each.data_type for each in onnx.load(tmp_path / "model.onnx").graph.initializer}
    assert stored["weight"] == onnx.TensorProto.BFLOAT16


@pytest.mark.parametrize("model", [amp.exp, amp.nn.ReLU()])
def test_dynamic_axes_are_refused(model, path):
    with pytest.raises(ValueError, match="dynamic_axes is for PyTorch models"):
        amp.export.to_onnx(model, X, path, dynamic_axes={0: "batch"})
