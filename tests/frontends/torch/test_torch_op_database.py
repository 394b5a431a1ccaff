"""PyTorch's own op and module databases: no case fails that `torch.autocast` passes."""

import pytest
import torch

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def database():
    """Importing it takes seconds, and freezes PyTorch's backend flags."""
    with torch.backends.__allow_nonbracketed_mutation():
        import op_database
    return op_database


@pytest.mark.parametrize("kind", ["op_cases", "module_cases"])
@pytest.mark.parametrize(("place", "samples"), [("on_the_cpu", 2), ("on_fake_cuda", 1)])
def test_no_case_fails_that_autocast_passes(database, kind, place, samples):
    count, faults = database.sweep(getattr(database, kind)(samples), [getattr(database, place)])
    assert not faults and count > 500


def test_the_sweep_sees_a_wrong_kernel(database, monkeypatch):
    from amp.frontends.torch.run import executor

    monkeypatch.setattr(executor, "rounded", lambda result, dtype: result * 1.5)
    cases = database.op_cases(2, [op for op in database.op_db if op.name == "lerp"])
    assert database.sweep(cases, [database.on_the_cpu])[1]


def test_the_kernels_that_are_called_sound_are_so(database):
    """Against fp32 on the same 16-bit values, rounded once. Backward may read a result that was rounded."""
    from amp.frontends.torch.plan.catalog import describe

    nothing, checked = torch.enable_grad(), set()
    ops = [op for op in database.op_db if (known := describe(op.op)) and "sound_in_16_bits" in known.facts]
    for case in database.op_cases(6, [op for op in ops if "rounding" not in op.full_name]):
        for low in database.LOWS:
            exact = database.run(case, database.prepared(case.arguments, "16-bit", low, False), nothing)
            found = database.run(case, database.prepared(case.arguments, "16-bit", low, True), nothing)
            assert database.distance(found, [each if each is None else each.to(low) for each in exact]) <= (
                4 * torch.finfo(low).eps
            ), (case.name, low)
            checked.add(case.name.partition("[")[0])
    assert len(checked) > 50
