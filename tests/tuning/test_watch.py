import copy
import math
import subprocess
import sys
import warnings
from pathlib import Path

import growing
import numpy as np
import numpy_programs
import planted
import pytest
from growing import seed, train

import amp
from amp.tuning.watcher import watch

GPU = amp.Policy("gpu")
pytestmark = pytest.mark.filterwarnings("error")


def plain(model, loss_fn, policy):
    def forward(batch):
        with amp.auto_cast(policy is not None, policy=policy):
            return loss_fn(model, batch)

    return forward


def state(model):
    return {name: np.asarray(each).copy() for name, each in model.state_dict().items()}


def assert_same_state(found, expected):
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, name)


def run(frontend, make_forward, steps):
    model, loss_fn, batch_at = growing.build(frontend)
    forward = make_forward(model, loss_fn)
    seed(frontend, 0)
    return model, forward, *train(frontend, model, forward, map(batch_at, steps))


@pytest.mark.parametrize("device", ["gpu", "npu-910"])
def test_training_heals_itself_and_loses_no_batch(frontend, device):
    exact = run(frontend, lambda *subject: plain(*subject, None), range(300))[2]
    with pytest.warns(
        RuntimeWarning, match="overflow.*linear in the module wide.*Added 'linear@wide'"
    ) as caught:
        _, watcher, losses, skipped = run(
            frontend, lambda *subject: watch(*subject, policy=amp.Policy(device), cure=True), range(300)
        )
    assert len(caught) == len(watcher.reports) == 1 and 80 < watcher.reports[0].step < 120
    assert watcher.policy.custom_black_list == {"linear@wide"} and not skipped
    assert losses[-1] == pytest.approx(exact[-1], rel=0.02) and np.mean(losses[-20:]) < losses[0] / 2


def test_the_op_is_named_at_the_first_bad_step_and_the_run_is_not_disturbed(frontend):
    steps = range(85, 115)
    alone, _, expected, _ = run(frontend, lambda *subject: plain(*subject, GPU), steps)
    with pytest.warns(RuntimeWarning, match="linear in the module wide.*growing.py.*Cure: add 'linear@wide'"):
        model, watcher, losses, _ = run(frontend, lambda *subject: watch(*subject, policy=GPU), steps)
    report = watcher.reports[0]
    assert report.step == report.culprit.batch == [math.isfinite(each) for each in expected].index(False)
    assert (report.culprit.op, report.culprit.module) == ("linear", "wide") and watcher.policy == GPU
    np.testing.assert_array_equal(losses, expected)
    assert_same_state(state(model), state(alone))


def test_a_repeated_pass_has_the_same_mask_and_counts_once_in_the_buffers(frontend):
    cured = amp.Policy("gpu", custom_black_list={"linear@wide"})
    alone, _, expected, _ = run(frontend, lambda *subject: plain(*subject, cured), [200, 201])
    with pytest.warns(RuntimeWarning, match="step 0"):
        model, _, losses, _ = run(frontend, lambda *each: watch(*each, policy=GPU, cure=True), [200, 201])
    assert losses == expected
    assert_same_state(state(model), state(alone))


@pytest.mark.parametrize("kept", [None, {"linear@wide"}])
def test_a_cure_under_a_recipe_moves_the_layer_to_fp32(frontend, kept):
    model, loss_fn, batch_at = growing.build(frontend)
    policy = amp.Policy("gpu-hopper", recipe="fp8-tensorwise", keep_16bit=kept)
    watcher = watch(model, loss_fn, policy=policy, cure=True)
    with pytest.warns(RuntimeWarning, match="Added 'linear@wide'"):
        assert math.isfinite(watcher(batch_at(200)).item())
    assert watcher.policy.recipe == "fp8-tensorwise" and not watcher.policy.keep_16bit


def test_a_healthy_step_runs_once(frontend):
    model, loss_fn, batch_at = growing.build(frontend)
    calls = []
    watcher = watch(model, lambda *each: calls.append(0) or loss_fn(*each), policy=GPU, cure=True)
    train(frontend, model, watcher, map(batch_at, range(5)))
    assert len(calls) == watcher.step == 5 and watcher.reports == []


@pytest.mark.parametrize("device", ["gpu", "npu-910"])
def test_bad_data_is_blamed_and_nothing_changes(frontend, device):
    model, loss_fn, batch_at = growing.build(frontend)
    watcher, before = watch(model, loss_fn, policy=amp.Policy(device), cure=True), state(model)
    x, *rest = batch_at(0)
    with pytest.warns(RuntimeWarning, match="in fp32 as well.*this batch's data"):
        loss = watcher((x * math.nan, *rest))
    loss.backward()
    assert watcher.reports[0].culprit.kind == "fp32"
    assert watcher.policy == amp.Policy(device)
    assert_same_state(state(model), before)


def test_an_overflow_that_no_entry_cures_is_said_to_be_one(frontend):
    model, loss_fn, batch_at = growing.build(frontend)
    watcher = watch(model, loss_fn, policy=amp.Policy("npu-910"), cure=True)
    x, _, y = batch_at(0)
    with pytest.warns(RuntimeWarning, match="No list entry was found") as caught:
        for _ in range(3):
            watcher((x, 1e6, y))
    assert len(caught) == len(watcher.reports) == 1 and not watcher.policy.custom_black_list


def test_harmless_saturation_is_looked_into_once(frontend):
    model, loss_fn, batches = planted.build(frontend, {1: planted.absorbed})
    calls = []
    watcher = watch(model, lambda *each: calls.append(0) or loss_fn(*each), policy=amp.Policy("npu-910"))
    watcher(batches[0])
    calls.clear()
    watcher(batches[1])
    assert len(calls) == 1 and watcher.reports == []


def test_a_fault_that_lasts_is_one_report_and_few_replays(frontend):
    model, loss_fn, batch_at = growing.build(frontend)
    calls = []
    watcher = watch(model, lambda *each: calls.append(0) or loss_fn(*each), policy=GPU)
    with pytest.warns(RuntimeWarning):
        for step in range(200, 240):
            watcher(batch_at(step))
    assert (
        len(watcher.reports) == 1 and len(calls) == 40 + 7 * 3 + 1
    )  # after 0, 1, 2, 4... steps, and the cure


def test_what_loss_fn_returns_and_does_to_its_batch_is_kept(frontend):
    model, loss_fn, batch_at = growing.build(frontend)
    batch = {"all": batch_at(200)}
    watcher = watch(model, lambda m, b: (loss_fn(m, b.pop("all")), "extra"), policy=GPU, cure=True)
    with pytest.warns(RuntimeWarning, match="Added"):
        loss, extra = watcher(batch)
    assert math.isfinite(loss.item()) and extra == "extra"


def test_the_policy_is_saved_with_a_checkpoint(frontend, tmp_path):
    model, loss_fn, batch_at = growing.build(frontend)
    watcher, fresh = (watch(model, loss_fn, policy=GPU, cure=True) for _ in range(2))
    with pytest.warns(RuntimeWarning):
        watcher(batch_at(200))
    amp.save({"model": model, "watcher": watcher}, tmp_path / "run.safetensors")
    amp.load(tmp_path / "run.safetensors", into={"model": model, "watcher": fresh})
    assert (fresh.policy, fresh.reasons, fresh.step) == (watcher.policy, watcher.reasons, 1)
    assert math.isfinite(fresh(batch_at(201)).item()) and not fresh.reports

    broken = copy.deepcopy(watcher.state_dict())
    broken["policy"]["custom_black_list"] = ["linaer"]
    with pytest.raises(ValueError, match="did you mean 'linear'"):
        fresh.load_state_dict(broken)
    with pytest.raises(ValueError, match="not a watcher's state"):
        fresh.load_state_dict({})
    assert fresh.policy == watcher.policy


def test_a_numpy_program_is_cured():
    weights, loss_fn, batches = numpy_programs.rnn("Whh")
    watcher = watch(amp.asarray(weights), loss_fn, policy=GPU, cure=True)
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        loss, _ = watcher(batches[0])
    assert float(loss) == pytest.approx(loss_fn(weights, batches[0])[0], rel=0.01)
    assert "matmul@Whh" in watcher.policy.custom_black_list


def test_bad_input_is_named(frontend):
    model, loss_fn, batch_at = growing.build(frontend)
    with pytest.raises(TypeError, match="model must be a module"):
        watch(loss_fn, model)
    with pytest.raises(TypeError, match="cure must be True or False"):
        watch(model, loss_fn, cure="yes")
    with pytest.raises(TypeError, match="must return the loss"):
        watch(model, lambda model, batch: None)(batch_at(0))


@pytest.mark.slow
def test_two_ranks_take_the_cure_that_one_of_them_found(frontend, tmp_path):
    pytest.importorskip("torch")
    here = Path(__file__).parent
    launch = [sys.executable, "-m", "amp.distributed.launch", "--nproc_per_node=2", "--backend=gloo"]
    job = subprocess.run(
        [*launch, here / "ranks_watch.py", frontend],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    assert (tmp_path / "weights.0").read_bytes() == (tmp_path / "weights.1").read_bytes()
