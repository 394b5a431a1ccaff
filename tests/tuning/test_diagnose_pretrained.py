"""Unmodified Hugging Face models."""

import importlib
import runpy
import statistics

import pytest
from helpers import ROOT

import amp
from amp.cli import main
from amp.export.shares import read_shares

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.download


@pytest.fixture(scope="module")
def t5():
    return runpy.run_path(str(ROOT / "examples" / "flan_t5.py"))["build"]()


@pytest.mark.parametrize("device", ["gpu", "npu-910"])
def test_t5_overflows_in_one_linear_and_not_in_its_logarithm(t5, device):
    model, loss_fn, batches = t5
    report = amp.diagnose(model.eval(), loss_fn, batches[:1], policy=amp.Policy(device))
    culprit = report.culprit
    assert (culprit.op, culprit.phase) == ("linear", "forward")
    assert culprit.module == "encoder.block.6.layer.1.DenseReluDense.wo"
    assert culprit.magnitude == pytest.approx(70_342, rel=0.01)
    assert all(each.op != "log" for each in report.findings)


@pytest.mark.slow
def test_tuned_t5_holds_on_fresh_dropout_masks(t5):
    model, loss_fn, batches = t5
    torch.manual_seed(0)
    result = amp.tune(model.train(), loss_fn, batches, policy=amp.Policy("gpu"))
    assert result.ok and result.low_precision_share >= 0.85 and result.trials <= 30

    def gradients(seed, policy, scale):
        torch.manual_seed(seed)
        with amp.auto_cast(policy is not None, policy=policy):
            loss = loss_fn(model, batches[seed % len(batches)])
        return torch.autograd.grad(loss * scale, list(model.parameters()))

    def length(tensors):
        return torch.stack([each.norm() for each in tensors]).norm().item()

    errors = []
    for seed in range(100, 140):
        exact, found = gradients(seed, None, 1), gradients(seed, result.policy, result.loss_scale)
        assert amp.check_finite(found), seed
        gaps = (ours.div_(result.loss_scale).sub_(theirs) for ours, theirs in zip(found, exact, strict=True))
        errors.append(length(gaps) / length(exact))
    print(result, f"median error on fresh masks: {statistics.median(errors):.3%}", sep="\n")
    assert statistics.median(errors) < 0.005


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "microsoft/resnet-50"])
def test_a_model_that_trains_well_is_healthy(name, dtype):
    model, loss_fn, batches = importlib.import_module("healthy_models").build(name)
    report = amp.diagnose(model, loss_fn, batches[:1], policy=amp.Policy("gpu", dtype))
    assert report.ok and report.low_precision_share > 0.99, report


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_encoder_that_serves_well_is_healthy(dtype):
    subject = importlib.import_module("healthy_models").build_encoder(
        "sentence-transformers/all-MiniLM-L6-v2"
    )
    report = amp.diagnose(*subject, policy=amp.Policy("gpu", dtype), inference=True)
    assert report.ok and "untrained" not in str(report), report


@pytest.mark.slow
def test_a_dead_layer_in_resnet_is_found_in_spite_of_its_sensitivity():
    model, loss_fn, batches = importlib.import_module("healthy_models").build("microsoft/resnet-50")
    block = model.resnet.encoder.stages[2].layers[3]
    block.gate = torch.nn.Conv2d(1024, 1024, 1)
    torch.nn.init.constant_(block.gate.bias, 12.0)
    torch.nn.init.normal_(block.gate.weight, std=1e-3)
    block.forward = lambda x, forward=block.forward: forward(x) * block.gate(x).sigmoid()
    for dtype, is_dead in ((None, False), ("bfloat16", True)):
        with amp.auto_cast(dtype is not None, dtype=dtype or "float16", device="gpu"):
            loss = loss_fn(model, batches[0])
        assert torch.autograd.grad(loss, block.gate.weight)[0].any() != is_dead
    report = amp.diagnose(model, loss_fn, batches[:1], policy=amp.Policy("gpu", "bfloat16"))
    finding = report.findings[0]
    assert (finding.op, finding.module, finding.harmful) == (
        "sigmoid",
        "resnet.encoder.stages.2.layers.3",
        True,
    )
    assert report.batches[0].sensitivity > 0.5 and finding.cure.entries == (f"sigmoid@{finding.module}",)


def test_the_advice_on_t5_is_true_of_half_and_of_the_loader(t5):
    model, _, batches = t5
    batch, logits = batches[0], lambda model, batch: {"logits": model(**batch).logits}
    report = amp.diagnose(model.eval(), logits, [batch], policy=amp.Policy("gpu"), inference=True)
    assert "After model.half(), with no autocast, the model goes wrong" in report.notes[-1]
    loaded = type(model).from_pretrained(model.name_or_path, dtype=torch.float16)
    assert amp.diagnose(loaded, logits, [batch], inference=True).ok
    with torch.no_grad():
        exact = model(**batch).logits
        with amp.auto_cast(device="gpu", custom_black_list=report.findings[0].cure.entries):
            assert (model(**batch).logits - exact).norm() < 0.005 * exact.norm()


@pytest.mark.slow
def test_t5_tuned_in_one_line_generates_what_fp32_does(t5, tmp_path):
    name, path = "google/flan-t5-small", tmp_path / "policy.toml"
    with pytest.raises(SystemExit, match="0"):
        main(["tune", f"hf:{name}", "--inference", "--device", "gpu", "-o", str(path)])
    assert sum(read_shares(path).values()) >= 0.85
    model, _, batches = t5

    def texts():
        return [model.eval().generate(each["input_ids"], max_new_tokens=12).tolist() for each in batches]

    exact = texts()
    with amp.auto_cast(policy=path):
        assert texts() == exact
    with amp.auto_cast(device="gpu"):
        assert texts() != exact
