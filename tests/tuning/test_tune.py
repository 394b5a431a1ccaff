import numpy as np
import planted
import pytest
from planted import build, linear, module, replayed_error

import amp
from amp.policy import entries
from amp.tuning.analysis.globs import merged, with_black
from amp.tuning.replay.comparison import Site
from amp.tuning.search import trials

GPU = amp.Policy("gpu")


def verified(subject, result, tolerance=0.01):
    model, loss_fn, batches = subject
    errors = [replayed_error(model, loss_fn, batch, result.policy, result.loss_scale) for batch in batches]
    assert result.ok and np.median(errors) <= tolerance
    assert result.gradient_error == pytest.approx(np.median(errors), rel=1e-3, abs=1e-9)
    return result


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        ({}, set()),
        ({2: planted.absorbed}, set()),
        ({2: planted.steep}, set()),
        ({2: planted.forward_overflow}, {"linear@blocks.2.fc"}),
        ({2: planted.backward_overflow}, {"mul@blocks.2"}),
        ({2: planted.cancellation}, {"add@blocks.2"}),
        ({2: planted.offset}, {"linear@blocks.2.fc"}),
        ({1: planted.forward_overflow, 4: planted.cancellation}, {"linear@blocks.1.fc", "add@blocks.4"}),
        ({1: planted.forward_overflow, 4: planted.forward_overflow}, {"linear@blocks.[14].fc"}),
        (dict.fromkeys(range(6), planted.forward_overflow), {"linear@blocks.*.fc"}),
    ],
)
def test_planted_faults_are_cured_by_their_own_entries(frontend, faults, expected):
    subject = build(frontend, faults)
    result = verified(subject, amp.tune(*subject, policy=GPU))
    assert result.policy.custom_black_list == expected == set(result.reasons)


def test_underflow_is_cured_by_the_scale_where_one_will_do(frontend):
    subject = build(frontend, {}, loss_factor=1e-9)
    result = verified(subject, amp.tune(*subject, policy=GPU))
    assert result.loss_scale > 65536 and result.low_precision_share == 1


def test_underflow_that_takes_every_op_to_fp32_is_no_success(frontend):
    with pytest.warns(UserWarning, match="with 10% or more of matrix FLOPs.*Most of the work needs fp32"):
        result = amp.tune(*build(frontend, {}, loss_factor=1e-14), policy=GPU)
    assert not result.ok and result.low_precision_share == 0 and result.gradient_error < 0.01


def test_saturation_is_cured_too(frontend):
    subject = build(frontend, {2: planted.forward_overflow})
    result = verified(subject, amp.tune(*subject, policy=amp.Policy("npu-910")))
    assert result.policy.custom_black_list == {"linear@blocks.2.fc"}


def test_trials_do_not_grow_with_depth(frontend):
    def count(depth):
        subject = build(frontend, {1: planted.forward_overflow, depth - 2: planted.cancellation}, depth)
        return verified(subject, amp.tune(*subject, policy=GPU)).trials

    assert count(6) == count(104) <= 8


def test_diffuse_error_is_searched_within_the_budget(frontend):
    subject = build(frontend, {})
    policy = amp.Policy("gpu", "bfloat16")
    tolerance = 0.6 * amp.diagnose(*subject, policy=policy).gradient_error
    result = verified(
        subject, amp.tune(*subject, policy=policy, tolerance=tolerance, max_trials=12), tolerance
    )
    assert 0 < result.low_precision_share < 1 and result.trials <= 12 and result.loss_scale == 1


def test_it_says_when_nothing_meets_the_tolerance(frontend):
    with pytest.warns(UserWarning, match="No policy meets the tolerance of 1e-06. With every op in fp32"):
        result = amp.tune(*build(frontend, {}), policy=amp.Policy("npu-910"), tolerance=1e-6)
    assert not result.ok and result.gradient_error > 1e-6


def test_it_says_when_fp32_fails(frontend):
    with pytest.warns(UserWarning, match="fp32 fails too"):
        assert not amp.tune(*build(frontend, {}, loss_factor=float("nan"))).ok


def test_safe_ops_are_lowered_on_request(frontend):
    def block(k, seed):
        return module(k, lambda m, x: x + k.F.softmax(m.fc(x), -1), fc=linear(k, seed))

    subject = build(frontend, {2: block})
    assert verified(subject, amp.tune(*subject, policy=GPU, lower=True)).policy.custom_white_list == {
        "softmax"
    }


def test_a_white_entry_that_overflows_is_overruled(frontend):
    subject = build(frontend, {2: planted.forward_overflow})
    result = amp.tune(*subject, policy=amp.Policy("gpu", custom_white_list={"linear@blocks.2.fc", "tanh"}))
    assert verified(subject, result).policy.custom_white_list == {"tanh"}


def test_references_that_do_not_fit_in_memory_are_computed_again(frontend, monkeypatch):
    def block(k, seed):
        return module(k, lambda m, x: m.drop(m.fc(x)), fc=linear(k, seed), drop=k.nn.Dropout(0.5))

    subject = build(frontend, {2: block})
    kept = amp.tune(*subject, policy=GPU)
    monkeypatch.setattr(trials, "_KEPT_BYTES", 0)
    assert amp.tune(*subject, policy=GPU).gradient_error == kept.gradient_error < 0.01


def test_entries_reach_exactly_the_chosen_sites():
    sites = [
        Site("linear", path) for path in ("a[0]", "a0", "b*", "bc", "l.1.x", "l.2.x", "l.12.x", "l.1.y.x")
    ]
    for mask in range(1, 1 << len(sites)):
        chosen = [site for index, site in enumerate(sites) if mask >> index & 1]
        listed = merged(chosen, sites)
        assert [site for site in sites if any(entries.matches(each, *site) for each in listed)] == chosen


def test_a_fault_in_the_outermost_module_leaves_its_children_in_16_bits():
    top, child = Site("linear", ""), Site("linear", "head")
    policy, _ = with_black(GPU, {top: "overflows"}, {top: True, child: True})
    assert [policy.explain("linear", module=path).dtype.name for path in ("", "head")] == [
        "float32",
        "float16",
    ]
