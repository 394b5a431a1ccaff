"""`inference=True`. The oracle is the same function, run by hand."""

import dataclasses
import math

import numpy as np
import numpy_programs
import planted
import pytest
from helpers import randn
from planted import WIDTH, build, kit, linear, module

import amp

pytestmark = pytest.mark.filterwarnings("error")
GPU = amp.Policy("gpu")


def outputs(model, batch):
    return model(batch[0])


def by_hand(model, batch, policy, function=outputs):
    with amp.auto_cast(policy is not None, policy=policy):
        return np.asarray(function(model, batch).detach().float().numpy(), np.float64)


def frozen(frontend, faults):
    model, _, batches = build(frontend, faults)
    for each in model.parameters():
        each.requires_grad = False
    return model, outputs, batches


def halved(frontend, model):
    if frontend == "torch":
        return model.half()
    return amp.decorate(model, level="O2", master_weight=False)


def test_the_error_and_the_agreement_are_those_of_a_run_by_hand(frontend):
    model, _, batches = frozen(frontend, {})
    policy = amp.Policy("gpu", "bfloat16")
    report = amp.diagnose(model, outputs, batches[:1], policy=policy, inference=True)
    low, exact = by_hand(model, batches[0], policy), by_hand(model, batches[0], None)
    assert report.ok and math.isnan(report.gradient_error) and report.low_precision_share == 1
    assert report.output_error == pytest.approx(np.linalg.norm(low - exact) / np.linalg.norm(exact), rel=1e-4)
    assert report.top_token_agreement == np.mean(low.argmax(-1) == exact.argmax(-1))
    assert "output error" in str(report) and "loss" not in str(report)


@pytest.mark.parametrize("device", ["gpu", "npu-910"])
@pytest.mark.parametrize("fault", [planted.forward_overflow, planted.offset])
def test_a_fault_is_named_and_cured(frontend, device, fault):
    model, _, batches = subject = frozen(frontend, {2: fault})
    result = amp.tune(*subject, policy=amp.Policy(device), inference=True)
    assert (result.before.findings[0].module, result.before.ok) == ("blocks.2.fc", False)
    assert result.ok and result.policy.custom_black_list == {"linear@blocks.2.fc"}
    low, exact = by_hand(model, batches[0], result.policy), by_hand(model, batches[0], None)
    assert np.linalg.norm(low - exact) < 0.005 * np.linalg.norm(exact) and result.output_error < 0.005
    assert result.before.keep_in_fp32 == ("blocks.2.fc",) and "To serve it from 16-bit weights" in str(result)


def test_an_absorbed_overflow_does_no_harm(frontend):
    assert amp.diagnose(*frozen(frontend, {1: planted.absorbed}), policy=GPU, inference=True).ok


def test_a_failure_in_fp32_is_not_blamed_on_16_bits(frontend):
    model, _, batches = frozen(frontend, {})
    log = kit(frontend).ops.log
    report = amp.diagnose(model, lambda model, batch: log(model(batch[0])), batches, inference=True)
    assert (report.culprit.kind, report.culprit.op) == ("fp32", "log")


@dataclasses.dataclass
class Answer:
    label: str
    parts: list


def test_every_leaf_of_a_nest_counts(frontend):
    model, _, batches = frozen(frontend, {4: planted.forward_overflow})

    def nested(model, batch):
        early = model.blocks[0](batch[0])
        return {"early": early, "none": None, "deep": (3, Answer("x", [model(batch[0]), object()]))}

    report = amp.diagnose(model, nested, batches, policy=GPU, inference=True)
    assert report.culprit.module == "blocks.4.fc" and report.top_token_agreement is None
    with pytest.raises(TypeError, match="returned NoneType, with nothing to compare"):
        amp.diagnose(model, lambda model, batch: [model(batch[0]), None][1], batches, inference=True)


def test_tokens_that_are_ruled_out_are_no_error(frontend):
    model, _, batches = frozen(frontend, {})
    mask = kit(frontend).tensor(np.where(np.arange(WIDTH) % 2, -np.inf, 0).astype(np.float32))
    report = amp.diagnose(model, lambda m, batch: {"logits": m(batch[0]) + mask}, batches, inference=True)
    assert report.ok and 0 < report.output_error < 0.002


def test_logits_whose_order_is_lost_are_harm_however_close_they_are(frontend):
    model = linear(kit(frontend), 0, bias=2000.0)
    batches = [(kit(frontend).tensor(randn(64, WIDTH)),)]
    report = amp.diagnose(model, outputs, batches, policy=amp.Policy("gpu", "bfloat16"), inference=True)
    assert report.output_error < 0.01 and not report.ok and report.top_token_agreement < 0.5


def hand_written_norm(k, seed):
    """Under autocast its power runs in fp32. With 16-bit weights and no autocast it overflows."""
    norm = module(k, lambda m, x: x * k.ops.rsqrt((x**2).mean(-1, True)))
    return module(k, lambda m, x: m.norm(m.fc(x)), fc=linear(k, seed, 1000.0), norm=norm)


def test_a_model_that_is_loaded_in_fp16_is_judged_as_it_runs(frontend):
    model, _, batches = frozen(frontend, {2: hand_written_norm})
    exact = by_hand(model, batches[0], None)
    assert amp.diagnose(model, outputs, batches, inference=True).keep_in_fp32 == ("blocks.2.norm",)

    model, batches = halved(frontend, model), [(batch[0].half(),) for batch in batches]
    assert np.linalg.norm(by_hand(model, batches[0], None) - exact) > np.linalg.norm(exact) / 2
    report = amp.diagnose(model, outputs, batches, inference=True)
    assert (report.culprit.op, report.culprit.module) == ("pow", "blocks.2.norm")
    assert amp.diagnose(model, outputs, batches, policy=GPU, inference=True).ok
    cured = by_hand(model, batches[0], amp.tune(model, outputs, batches, inference=True).policy)
    assert np.linalg.norm(cured - exact) < 0.005 * np.linalg.norm(exact)
    assert all("16" in str(each.dtype) for each in model.parameters())


def test_a_product_that_the_model_keeps_in_fp32_is_no_fault():
    k = kit("torch")
    model = module(k, lambda m, x: m.b(m.norm(m.wide(m.a(x).float())).half()), a=linear(k, 0).half())
    model.b, model.wide, model.norm = linear(k, 1).half(), linear(k, 2, 1e5), k.nn.LayerNorm(WIDTH)
    report = amp.diagnose(model, outputs, [(k.tensor(randn(8, WIDTH)).half(),)], inference=True)
    assert report.ok and report.low_precision_share == pytest.approx(2 / 3)


def generate(model, batch):
    state, tokens = batch[0], []
    for _ in range(6):
        tokens.append(model(state).argmax(-1))
        state = batch[1][:WIDTH][tokens[-1]]
    return [each.tolist() for each in tokens]


def test_a_generation_is_compared_step_by_step_along_the_fp32_path(frontend):
    model, _, batches = frozen(frontend, {})
    policy = amp.Policy("gpu", "bfloat16")
    states = [batches[0][0], *(batches[0][1][:WIDTH][each] for each in generate(model, batches[0])[:-1])]
    low, exact = (np.stack([by_hand(model, [each], mode) for each in states]) for mode in (policy, None))
    report = amp.diagnose(model, generate, batches[:1], policy=policy, inference=True)
    assert report.ok and "forward" not in vars(model)
    assert report.output_error == pytest.approx(np.linalg.norm(low - exact) / np.linalg.norm(exact), rel=1e-4)
    assert report.top_token_agreement == np.mean(low.argmax(-1) == exact.argmax(-1))


def test_a_numpy_program_is_cured():
    weights, _, batches = numpy_programs.gpt("blocks.1.mlp.c_proj.w")
    result = amp.tune(weights, numpy_programs.gpt_logits, batches, policy=GPU, inference=True)
    assert result.ok and result.before.culprit.module == "blocks.1.mlp.c_proj.w"
    assert result.output_error < 0.01 and result.top_token_agreement > 0.9


def test_what_training_refuses_points_to_inference(frontend):
    for subject in (frozen(frontend, {}), (build(frontend, {})[0], *frozen(frontend, {})[1:])):
        with pytest.raises(ValueError, match="inference=True"):
            amp.diagnose(*subject)
