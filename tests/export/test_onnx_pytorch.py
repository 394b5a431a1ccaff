"""PyTorch models: how their weights are stored, axes that vary, and results that are no tensors."""

import dataclasses
import logging

import numpy as np
import onnx
import pytest
import torch
from helpers import EPS, FP16
from onnx.reference import ReferenceEvaluator
from onnx_runs import run_onnx
from torch import nn
from torch.nn import functional as F

import amp
from amp.support.warnings import InputWarning

HALF, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
GPU = amp.Policy("gpu")
WIDTH = 96  # the exporter folds the cast of a weight with up to 8192 values by itself
BATCH_AND_TOKENS = {0: "batch", 1: "tokens"}


@pytest.fixture
def path(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model.onnx"


def model_of(forward):
    """Return a module with this `forward`, and the one weight `w`."""
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.w = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
    return model.eval()


def rows(count):
    return torch.randn(count, WIDTH)


def stored(path):
    """Return the dtype of each large weight in the file."""
    weights = onnx.load(path).graph.initializer
    return [each.data_type for each in weights if np.prod(each.dims) >= WIDTH**2]


def shapes(values):
    return [[size.dim_param or size.dim_value for size in each.type.tensor_type.shape.dim] for each in values]


def assert_matches_eager(path, model, policy, inputs, **settings):
    """Compare the first result, within two steps of fp16: the runtime skips some roundings."""
    onnx.checker.check_model(path, full_check=True)
    with torch.no_grad(), amp.auto_cast(policy=policy):
        returned = model(**inputs, **settings)
    expected = (returned if isinstance(returned, torch.Tensor) else returned[0]).numpy()
    actual = run_onnx(path, *(each.numpy() for each in inputs.values()))[0]
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    limit = 2 * EPS[FP16] * float(np.abs(expected).max())
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=0, atol=limit)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "dtype"),
    [
        (lambda self, x: F.linear(F.linear(x, self.w), self.w), HALF),
        (lambda self, x: x @ self.w.T, HALF),
        (lambda self, x: sum(x @ part.T for part in self.w.chunk(2)), HALF),
        (lambda self, x: x @ self.w[(x[:, 0] > 0).long()].T, HALF),
        (lambda self, x: x @ torch.cat([self.w, x]).T, HALF),
        (lambda self, x: torch.cond(x.sum() > 0, lambda x: x @ self.w, lambda x: -x @ self.w, (x,)), HALF),
        (lambda self, x: x @ self.w + self.w[0], FLOAT),
        (lambda self, x: x @ (self.w * x[0]), FLOAT),
        (lambda self, x: (x @ self.w, self.w[:2]), FLOAT),
    ],
    ids=["shared", "transposed", "split", "picked", "joined", "branches", "added", "scaled", "returned"],
)
def test_a_weight_is_stored_in_16_bits_only_if_that_changes_no_bit(forward, dtype, path):
    model, x, plain = model_of(forward), rows(3), path.with_name("plain.onnx")
    before = model.w.detach().clone()
    amp.export.to_onnx(model, rows(3), path, GPU)
    assert stored(path) == [dtype] and torch.equal(model.w, before)
    onnx.checker.check_model(path, full_check=True)
    with torch.no_grad(), amp.auto_cast(policy=GPU):
        torch.onnx.export(model, (x,), plain, external_data=False, optimize=False)
    assert stored(plain) == [FLOAT]
    actual, expected = (ReferenceEvaluator(str(each)).run(None, {"x": x.numpy()}) for each in (path, plain))
    np.testing.assert_equal(actual, expected)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner = nn.Embedding(200, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 200, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        x = self.table(tokens)
        return self.head(x + self.inner(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "table", "inner"),
    [
        ({}, FLOAT, HALF),
        ({"custom_white_list": {"embedding"}}, HALF, HALF),
        ({"custom_white_list": {"embedding"}, "custom_black_list": {"linear@head"}}, FLOAT, HALF),
        ({"custom_black_list": {"linear@inner"}}, FLOAT, FLOAT),
        ({"level": "O2"}, HALF, HALF),
    ],
)
def test_a_tied_table_is_stored_once_as_its_widest_reader_needs(settings, table, inner, path):
    policy = amp.Policy("gpu", **settings)
    model = amp.decorate(Tied(), level=policy.level)
    amp.export.to_onnx(model, torch.randint(200, (2, 4)), path, policy, dynamic_axes=BATCH_AND_TOKENS)
    weights = [each for each in onnx.load(path).graph.initializer if len(each.dims) == 2]
    assert sorted((max(each.dims), each.data_type) for each in weights) == [(WIDTH, inner), (200, table)]
    assert_matches_eager(path, model, policy, {"tokens": torch.randint(200, (3, 9))})


@pytest.mark.slow
def test_bf16_weights_are_pytorchs_own_rounding(path):
    model = nn.Linear(WIDTH, WIDTH)
    amp.export.to_onnx(model, rows(2), path, amp.Policy("gpu", dtype="bfloat16"))
    (weight,) = (each for each in onnx.load(path).graph.initializer if each.name == "weight")
    assert weight.data_type == onnx.TensorProto.BFLOAT16
    assert weight.raw_data == model.weight.detach().bfloat16().view(torch.int16).numpy().tobytes()


@pytest.mark.slow
def test_the_limit_of_a_file_counts_the_weights_as_they_are_stored(path, monkeypatch):
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", 3 * WIDTH**2)
    amp.export.to_onnx(nn.Linear(WIDTH, WIDTH), rows(2), path, GPU)
    with pytest.raises(ValueError, match="exceed the 2 GB"):
        amp.export.to_onnx(nn.Linear(WIDTH, WIDTH), rows(2), path, amp.Policy(custom_black_list={"linear"}))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*traced for sizes from 3")  # the filter's own size
def test_a_convolution_before_a_batch_norm_at_any_size(path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    model(3 * torch.randn(4, 3, 8, 8))  # moves the statistics off their initial values
    axes = {0: "batch", -2: "height", -1: "width"}
    amp.export.to_onnx(model.eval(), torch.randn(2, 3, 8, 8), path, GPU, dynamic_axes=axes)
    assert shapes(onnx.load(path).graph.output) == [["batch", 8, "height - 2", "width - 2"]]
    assert_matches_eager(path, model, GPU, {"input": torch.randn(3, 3, 11, 5)})


@pytest.mark.slow
def test_axes_by_input_among_settings_and_undeclared_keywords(path):
    model = model_of(lambda self, a, double, **more: torch.cat([a, more["b"]]) @ self.w * (1 + double))
    axes = {"a": {0: "n"}, "b": {0: "m"}}
    amp.export.to_onnx(
        amp.apply(model, GPU), {"b": rows(5), "double": True, "a": rows(3)}, path, dynamic_axes=axes
    )
    assert shapes(onnx.load(path).graph.input) == [["m", WIDTH], ["n", WIDTH]]
    assert_matches_eager(path, model, GPU, {"b": rows(1), "a": rows(7)}, double=True)
    assert model(rows(1), False, b=rows(1)).dtype == torch.float16  # its policy is still bound


@pytest.mark.slow
def test_one_tensor_given_twice_makes_two_inputs(path):
    model, x = model_of(lambda self, a, b: a @ self.w - b), rows(3)
    amp.export.to_onnx(model, (x, x), path, GPU, dynamic_axes={0: "batch"})
    assert_matches_eager(path, model, GPU, {"a": rows(5), "b": rows(5)})


@pytest.mark.slow
def test_an_axis_that_the_model_fixes_or_branches_on(path):
    model = model_of(lambda self, x: x @ self.w if x.shape[0] > 4 else -x)
    with pytest.raises(ValueError, match=f"'width' of 'x' cannot vary.* at {WIDTH}"):
        amp.export.to_onnx(model, rows(6), path, dynamic_axes={1: "width"})
    assert not path.exists()
    with pytest.warns(InputWarning, match="'batch' of 'x' was traced for sizes from 5 to inf"):
        amp.export.to_onnx(model, rows(6), path, dynamic_axes={0: "batch"})


@pytest.mark.parametrize(
    ("axes", "error", "message"),
    [
        (["batch"], TypeError, 'pass {0: "batch"}'),
        ({"first": [0]}, TypeError, 'pass {0: "batch"}'),
        ({0: ""}, TypeError, 'pass {0: "batch"}'),
        ({"frist": {0: "n"}}, ValueError, "did you mean 'first'"),
        ({"first": {2: "n"}}, ValueError, "axis 2 of 'first', whose shape is"),
        ({2: "n"}, ValueError, "which no input has"),
        ({0: "n"}, ValueError, "size 3 in 'first' and 5 in 'others.0'"),
    ],
)
def test_bad_axes(axes, error, message, path):
    with pytest.raises(error, match=message):
        amp.export.to_onnx(
            model_of(lambda self, first, others: first), (rows(3), [rows(5)]), path, dynamic_axes=axes
        )


@pytest.mark.slow
def test_results_that_are_no_tensors_are_left_out(path):
    result = dataclasses.make_dataclass("Result", ["cache", "negated"])
    model, x = model_of(lambda self, x: {"a": x * 2, "b": (None, 3, "text", result(object(), -x))}), rows(3)
    amp.export.to_onnx(model, rows(3), path)
    np.testing.assert_array_equal(run_onnx(path, x.numpy()), [2 * x.numpy(), -x.numpy()])
    assert list(model(x)) == ["a", "b"]
    with pytest.raises(TypeError, match="returned no tensor"):
        amp.export.to_onnx(model_of(lambda self, x: object()), x, path)


@pytest.mark.parametrize(
    ("black", "offset", "is_rounded"), [((), 0, True), (["embedding"], 0, False), ((), 1000, False)]
)
def test_a_large_table_is_rounded_unless_it_is_black_or_its_digits_count(path, black, offset, is_rounded):
    model = nn.Sequential(nn.Embedding(1 << 14, WIDTH), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)).eval()
    model[0].weight.data += offset
    policy, tokens = amp.Policy("gpu", custom_black_list=black), torch.arange(64)
    amp.export.to_onnx(model, tokens, path, policy)
    assert (path.stat().st_size < 0.55 * model[0].weight.nbytes) == is_rounded
    assert not model[0]._forward_hooks
    assert_matches_eager(path, model, policy, {"input": tokens + 100})


@pytest.mark.download
def test_flan_t5_with_its_cache_under_its_tuned_policy(path, monkeypatch):
    import transformers

    # With pytest's handlers on it, PyTorch would format a record of every step of the trace.
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    # What `amp tune hf:google/flan-t5-small --inference --device gpu` writes.
    policy = amp.Policy("gpu", custom_black_list={"linear@*block.*.layer.1.DenseReluDense.wo"})

    def batch(questions, answers):
        given, answer = (tokenizer(each, padding=True, return_tensors="pt") for each in (questions, answers))
        return {**given, "decoder_input_ids": model.prepare_decoder_input_ids_from_labels(answer.input_ids)}

    axes = dict.fromkeys(("input_ids", "attention_mask"), BATCH_AND_TOKENS)
    axes["decoder_input_ids"] = {0: "batch", 1: "answer"}
    amp.export.to_onnx(model, batch(["Who?", "Say hello."], ["Me", "Hello"]), path, policy, dynamic_axes=axes)

    def is_read_whole(name, weight):
        is_black = name.endswith("layer.1.DenseReluDense.wo.weight")
        return is_black or weight.ndim == 1

    needed = sum(
        each.numel() * (2 + 2 * is_read_whole(name, each)) for name, each in model.named_parameters()
    )
    assert needed < path.stat().st_size < 1.03 * needed < 0.55 * 311e6
    questions = ["Translate to German: The house is wonderful.", "How deep is the sea?", "Is ice cold?"]
    assert_matches_eager(path, model, policy, batch(questions, ["Das Haus ist wunderbar.", "4 km", "yes"]))
