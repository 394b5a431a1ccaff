"""PyTorch's own op and module databases: each result is right to rounding, or as right as autocast's."""

import pytest
import torch

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def database():
    """Import the sweep, which takes seconds and freezes PyTorch's backend flags."""
    with torch.backends.__allow_nonbracketed_mutation():
        import op_database
    return op_database


@pytest.mark.parametrize("kind", ["op_cases", "module_cases"])
@pytest.mark.parametrize(("place", "samples"), [("on_the_cpu", 2), ("on_fake_cuda", 1)])
def test_no_case_fails(database, kind, place, samples):
    count, faults = database.sweep(getattr(database, kind)(samples), [getattr(database, place)])
    assert not faults and count > 500


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-4, 0.05, 1.0, 1e4])
@pytest.mark.parametrize("autocast_raises", [False, True])
def test_the_comparison_rejects_wrong_values_of_any_size(database, low, size, autocast_raises):
    exact = [torch.full((3,), 100.0), torch.linspace(-1, 1, 7) * size]
    large, right = (each.to(low) for each in exact)

    def fault(value):
        native = RuntimeError() if autocast_raises else [large, right]
        return database.fault_in([large, value], exact, low, lambda: native)

    assert fault(right) is None
    for wrong in (right * 0, None, -right, right * 1.1, right.flip(0), right[:1], right * torch.nan):
        assert "tensor 1" in fault(wrong)


def test_autocasts_error_excuses_only_as_much_and_only_in_the_same_tensor(database):
    one = torch.ones(2)

    def fault(found, native):
        return database.fault_in(found, [one, one], torch.bfloat16, lambda: native)

    assert fault([one * 1.3, one], [one * 0.8, one]) is None
    assert fault([one * 1.5, one], [one * 0.8, one]) and fault([one, one * 1.3], [one * 0.8, one])
    assert fault(RuntimeError(), [one, one]) and fault(RuntimeError(), RuntimeError()) is None


def test_overflow_is_right_only_where_fp16_cannot_hold_the_answer(database):
    def is_wrong(value, truth):
        found, exact = [torch.tensor([value]).half()], [torch.tensor([truth])]
        return bool(database.beyond_rounding(found, exact, torch.float16))

    assert not is_wrong(torch.inf, 1e6) and not is_wrong(-65504, -1e6)
    assert all(is_wrong(*pair) for pair in [(-torch.inf, 1e6), (0, 1e6), (torch.nan, 1e6), (torch.inf, 6e4)])


def test_the_sweep_sees_a_wrong_kernel(database, monkeypatch):
    from amp.frontends.torch.run import fallback

    monkeypatch.setattr(fallback, "rounded", lambda result, dtype: result * 1.5)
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
            rounded = [each if each is None else each.to(low) for each in exact]
            assert not database.beyond_rounding(found, rounded, low, roundings=8), (case.name, low)
            checked.add(case.name.partition("[")[0])
    assert len(checked) > 50
