"""`amp.apply`, and the graphs that PyTorch's exporters then give."""

import copy
import functools
import inspect
import io
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from architectures import build
from torch import nn
from torch._dynamo.testing import CompileCounter

import amp

HALF, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
SCOPED = amp.Policy(custom_black_list={"linear@head"})


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 16))
        self.head = nn.Linear(16, 4)

    def forward(self, x, gain=1.0):
        return self.head(self.body(x)) * gain

    def encode(self, x):
        return self.body(x)

    def classify(self, features):
        return self.head(features)

    def stream(self, x):
        yield self.body(x)
        yield self.body(x)

    def merge_layers(self):
        return self.head.weight @ self.body[3].weight

    def rotate(self, rotation):
        self.head.weight.data = self.head.weight @ rotation

    def add_noise_and_predict(self, x):
        return self.body(x + 1) @ self.head.weight.T

    def project(self, features):
        return features @ self.head.weight.T


@pytest.fixture
def x():
    return torch.randn(3, 8)


def test_methods_run_under_the_policy_until_it_is_taken_off(x, tmp_path):
    model = Model()
    keys, signature = list(model.state_dict()), inspect.signature(model.forward)
    with amp.auto_cast(policy=SCOPED):
        expected = model(x)
    SCOPED.save(tmp_path / "policy.toml")
    with warnings.catch_warnings(action="error"):
        assert amp.apply(model, tmp_path / "policy.toml") is model
        assert torch.equal(model(x), expected)
        features = model.encode(x)
        assert (features.dtype, model.classify(features).dtype) == (HALF, FP32)
        assert [(each.dtype, (x @ x.T).dtype) for each in model.stream(x)] == [(HALF, FP32)] * 2
        with amp.auto_cast(policy=SCOPED):
            model.encode(x)
    assert model.merge_layers().dtype == FP32
    assert (list(model.state_dict()), inspect.signature(model.forward)) == (keys, signature)
    assert amp.apply(model, amp.Policy(dtype="bfloat16"))(x).dtype == BF16
    assert amp.apply(model, None).encode(x).dtype == FP32 and vars(model).keys() == vars(Model()).keys()


def test_what_a_method_does_decides(x):
    model, rotation = amp.decorate(Model(), level="O2"), torch.randn(16, 16)
    expected = model.head.weight @ rotation
    amp.apply(model, amp.Policy(level="O2")).rotate(rotation)
    assert torch.equal(model.head.weight, expected)
    assert model.add_noise_and_predict(x).dtype == model.project(model.encode(x)).dtype == HALF


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", [lambda part: part, copy.deepcopy, lambda part: part.forward, "compiled"])
def test_a_part_that_is_called_directly_runs_under_its_own_path(way, x):
    parts = amp.apply(nn.ModuleDict({"a": Model(), "b": Model()}), amp.Policy(custom_black_list={"*@b.head"}))
    if way == "compiled":
        torch.compiler.reset()
        way = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    features = way(parts["a"].body)(x).detach()
    assert [way(parts[key].head)(features).dtype for key in "ab"] == [HALF, FP32]
    assert [way(parts[key])(x).dtype for key in "ab"] == [HALF, FP32]


@pytest.mark.parametrize("compiled", [False, True])
def test_casting_that_is_switched_off_stays_off(compiled, x):
    torch.compiler.reset()
    model = Model()
    expected, model = model(x), amp.apply(model, amp.Policy())
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    assert run(x).dtype == HALF
    with amp.auto_cast(False):
        assert torch.equal(run(x), expected) and model.encode(x).dtype == model.body(x).dtype == FP32


def test_a_models_own_regions_hold_for_its_parts(x):
    class Guarded(Model):
        def both(self, x):
            with torch.autocast("cpu", enabled=False):
                exact = self.body(x)
            with amp.auto_cast(dtype="bfloat16"):
                other = self.body(x)
            return exact.dtype, other.dtype, self.body(x).dtype

    assert amp.apply(Guarded(), amp.Policy()).both(x) == (FP32, BF16, HALF)


def test_layers_that_are_compiled_one_by_one_share_a_graph(x):
    torch.compiler.reset()
    counter = CompileCounter()
    model = amp.apply(nn.Sequential(*(nn.Sequential(nn.Linear(8, 8)) for _ in range(12))), amp.Policy())
    for index, layer in enumerate(model):
        model[index] = torch.compile(layer, backend=counter, fullgraph=True)
    assert model(x.half().requires_grad_()).dtype == HALF and counter.frame_count == 1


class Tied(nn.Module):
    def __init__(self, casts_itself=False):
        super().__init__()
        self.embed, self.lm_head = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.lm_head.weight, self.casts_itself = self.embed.weight, casts_itself

    def forward(self, x):
        h = self.embed(x)
        if not self.casts_itself:
            return h, h @ self.lm_head.weight.T
        with torch.no_grad():
            return torch.mm(h, self.lm_head.weight.to(h.dtype).T, out=torch.empty_like(h))


HEAD = amp.Policy(custom_black_list={"*@lm_head"})
WAYS = {
    "block": lambda model: amp.auto_cast(policy=HEAD)(lambda x: model(x)),
    "applied": lambda model: amp.apply(model, HEAD),
    "compiled": lambda model: torch.compile(amp.apply(model, HEAD), backend="aot_eager", fullgraph=True),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", [*WAYS, "exported"])
def test_an_entry_covers_an_op_that_reads_the_modules_weight_from_outside(way, x):
    torch.compiler.reset()
    run = WAYS[way](Tied()) if way in WAYS else exported(Tied(), HEAD, "applied", x).module()
    assert [each.dtype for each in run(x)] == [HALF, FP32]


@pytest.mark.parametrize("way", WAYS)
def test_an_entry_that_took_no_effect_is_named_once_in_the_first_call(way, x):
    torch.compiler.reset()
    run = WAYS[way](Tied(casts_itself=True))
    for count in (1, 0):
        with warnings.catch_warnings(record=True, action="always") as caught:
            run(x)
        assert (
            sum("'*@lm_head'" in str(each.message) and "no effect" in str(each.message) for each in caught)
            == count
        )


def saved_whole(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_whole]
)
def test_a_copy_has_the_policy_and_its_own_weights(duplicate, x):
    model = amp.apply(Model(), SCOPED)
    expected, twin = model(x), duplicate(model)
    nn.init.zeros_(model.head.weight)
    amp.apply(model, None)
    assert torch.equal(twin(x), expected) and twin.encode(x).dtype == HALF


@pytest.mark.slow
def test_generate_runs_under_the_policy():
    model, batch = build("T5ForConditionalGeneration")
    events = []
    amp.apply(model.eval(), amp.Policy(custom_black_list={"linear@encoder.block.*.wo"}))
    with amp.observe(events.append):
        model.generate(batch["input_ids"], max_new_tokens=2)
    wide = {event.module for event in events if event.op == "linear" and event.outputs[0].dtype == FP32}
    assert wide == {f"encoder.block.{index}.layer.1.DenseReluDense.wo" for index in range(2)}


def exported(model, policy, way, *args, **options):
    if way == "applied":
        return torch.export.export(amp.apply(model, policy), args, **options)
    with amp.auto_cast(policy=policy):
        return torch.export.export(model, args, **options)


@pytest.mark.parametrize("device", ["cpu", "xpu2", "npu-910"])
@pytest.mark.parametrize("way", ["applied", "inside"])
def test_an_exported_graph_has_the_casts_and_no_emulation(way, device, x):
    model, policy = Model(), amp.Policy(device, custom_black_list={"linear@head"})
    program = exported(model, policy, way, x, dynamic_shapes=[{0: torch.export.Dim("rows")}])
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    names = {node.target.name().partition(".")[0] for node in nodes} - {"aten::_assert_tensor_metadata"}
    assert names == {f"aten::{name}" for name in ("to", "linear", "gelu", "layer_norm", "mul")}
    linears = [node for node in nodes if node.target is torch.ops.aten.linear.default]
    assert [node.meta["val"].dtype for node in linears] == [HALF, HALF, FP32]
    more = torch.randn(5, 8)
    torch.testing.assert_close(program.module()(more), amp.apply(model, None)(more), atol=3e-3, rtol=3e-3)


def test_strict_export(x):
    model = Model()
    with amp.auto_cast(policy=SCOPED):
        expected = model(x)
    program = exported(model, SCOPED, "applied", x, strict=True)
    assert not torch.is_autocast_enabled("cpu") and "amp.product" not in str(program)
    torch.testing.assert_close(program.module()(x), expected, atol=1e-3, rtol=1e-3)


def written_by_amp(model, x, path):
    amp.export.to_onnx(amp.apply(model, amp.Policy(dtype="bfloat16")), x.numpy(), path, policy=SCOPED)


def written_with_its_own_policy(model, x, path):
    amp.export.to_onnx(amp.apply(model, SCOPED), {"x": x}, path)


def written_by_pytorch(model, x, path):
    torch.onnx.export(amp.apply(model.eval(), SCOPED), (x,), path)


def written_inside_a_block(model, x, path):
    with amp.auto_cast(policy=SCOPED):
        torch.onnx.export(model.eval(), (x,), path)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:the list entry")
@pytest.mark.parametrize(
    "write", [written_by_amp, written_with_its_own_policy, written_by_pytorch, written_inside_a_block]
)
def test_onnx(write, x, tmp_path):
    import onnx
    import onnxruntime

    model, path = Model(), tmp_path / "model.onnx"
    expected = model(x).detach().numpy()
    write(model, x, path)
    graph = onnx.load(path).graph
    types = {each.name: each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.output)}
    products = [types[node.output[0]] for node in graph.node if node.op_type == "Gemm"]
    assert products == [onnx.TensorProto.FLOAT16] * 2 + [onnx.TensorProto.FLOAT]
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(found, expected, atol=3e-3)
    assert model.training == (write in (written_by_amp, written_with_its_own_policy))


WITHOUT_AMP = """
import sys
sys.modules["amp"] = None
import numpy as np, onnxruntime, torch
tokens = np.load("tokens.npy")
encoder = torch.export.load("encoder.pt2").module()
np.save("export.npy", encoder(torch.from_numpy(tokens)).detach().float().numpy())
np.save("onnx.npy", onnxruntime.InferenceSession("encoder.onnx").run(None, {"tokens": tokens})[0])
"""


@pytest.mark.download
def test_flan_t5s_encoder_runs_in_fp16_where_amp_is_not_installed(tmp_path):
    import transformers

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.t5 = transformers.T5EncoderModel.from_pretrained("google/flan-t5-small")

        def forward(self, tokens):
            return self.t5(tokens).last_hidden_state

    model, tokenizer = Encoder().eval(), transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    sample, tokens = (
        tokenizer(text, return_tensors="pt").input_ids
        for text in (
            "Translate to German: The house is wonderful.",
            "Answer the question: how deep is the sea?",
        )
    )
    with torch.no_grad():
        expected = model(tokens).numpy()
        with amp.auto_cast(device="gpu"):
            assert not model(tokens).isfinite().all()
    policy = amp.tune(
        model, lambda model, batch: model(batch), [sample], policy=amp.Policy("gpu"), inference=True
    ).policy
    program = torch.export.export(amp.apply(model, policy), (tokens,))
    linears = [
        node.meta["val"].dtype for node in program.graph.nodes if node.target is torch.ops.aten.linear.default
    ]
    assert linears.count(HALF) > 0.8 * len(linears)
    torch.export.save(program, tmp_path / "encoder.pt2")
    amp.export.to_onnx(model, tokens, tmp_path / "encoder.onnx")
    np.save(tmp_path / "tokens.npy", tokens.numpy())
    subprocess.run([sys.executable, "-c", WITHOUT_AMP], cwd=tmp_path, check=True)
    for name in ("export.npy", "onnx.npy"):
        error = np.linalg.norm(np.load(tmp_path / name) - expected) / np.linalg.norm(expected)
        print(name, error)
        assert error < 0.01


def test_a_parametrized_weight_is_exact_outside_a_forward_pass(x):
    layer = nn.utils.parametrizations.orthogonal(nn.Linear(8, 8))
    expected = layer.weight
    assert amp.apply(layer, amp.Policy())(x).dtype == HALF
    assert torch.equal(nn.utils.parametrize.remove_parametrizations(layer, "weight").weight, expected)


def test_a_model_that_an_earlier_release_applied_and_pickled_keeps_its_policy():
    stored = Path(__file__).parents[1] / "data" / "format-2" / "applied-model.pickle"
    model = pickle.loads(stored.read_bytes())
    plain = nn.Sequential(nn.Linear(32, 32))
    plain.load_state_dict(model.state_dict())
    x = torch.randn(32, 32)
    with amp.auto_cast(policy=amp.Policy("cpu", "bfloat16", recipe="mxfp8")):
        expected = plain(x)
    assert expected.dtype == BF16 and torch.equal(model(x), expected)
