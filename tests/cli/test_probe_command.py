"""`amp probe` on this CPU, its refusals, and how it reads measurements. Other chips are the mock's."""

import json

import pytest
from helpers import DATA, ROOT

from amp.cli import main
from amp.policy.devices import get_profile
from amp.policy.vocabulary import OPS
from amp.probing import probe
from amp.probing.differences import differences
from amp.probing.profile_writer import write_profile
from amp.probing.results import Identity, Measurements, OpResult, Rounding

torch = pytest.importorskip("torch")
VOCABULARY = (ROOT / "amp" / "policy" / "ops.toml").read_text("utf-8")  # without the ops that tests register


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code or 0, *capsys.readouterr()

    return run


def test_every_op_that_a_list_can_name_has_a_call_of_that_op():
    from amp.frontends.events import observe
    from amp.probing.cases import CASES, FEWEST_ROWS, Operands

    built_in = {op for op, info in OPS.items() if info.kind != "view" and "quantised" not in info.traits}
    assert {op for op in built_in - set(CASES) if f"\n{op} = " in VOCABULARY} == set()
    for op, case in CASES.items():
        events = []
        for rows in (FEWEST_ROWS, 4 * FEWEST_ROWS):
            operands = Operands(torch.device("cpu"), rows).of(case)
            with observe(events.append):
                case.function(*operands)
        assert [each.op for each in events] == [op, op]


@pytest.mark.slow
def test_the_profile_of_this_cpu_loads_and_trains_the_demo(run, tmp_path):
    code, out, err = run("probe", "cpu", "--json", "-o", path := tmp_path / "this cpu.toml")
    assert code == 0, err
    found = json.loads(out)
    assert (found["overflow"], found["dtypes"]) == ("inf_nan", {"float16": True, "bfloat16": True})
    assert {each["mode"] for by_dtype in found["arithmetic"].values() for each in by_dtype.values()} == {
        "exact"
    }
    assert not any(found["flushes_subnormals"].values()) and not found["failures"]
    assert found["ops"]["cdist"]["float16"]["kernels"] == "none"
    for dtype, spacing in (("float16", 2.0**-10), ("bfloat16", 2.0**-7)):
        linear = found["ops"]["linear"][dtype]
        assert (
            linear["autocast"] == "lowers" and spacing / 8 < linear["error"] < spacing and linear["speed"] > 0
        )
    assert get_profile(path).black >= get_profile("cpu").black
    code, out, err = run("demo", "--device", path)
    assert code == 0 and "emulated" not in out, err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["npu-910"], "a profile's name goes after --profile"),
        (["meta"], "holds no values"),
        (["cpu", "--profile", "gpu-amper"], "gpu-ampere"),
        (["cpu", "-o", "chip.json"], "ends in .toml"),
        (["cpu", "-o", "nowhere/chip.toml"], "folder does not exist"),
        (
            ["--profile", DATA / "format-3/profile.toml", "-o", DATA / "format-1/profile.toml"],
            "cannot replace it",
        ),
    ],
)
def test_bad_input_is_refused_before_anything_is_measured(run, arguments, cause):
    code, out, err = run("probe", *arguments)
    assert (code, out) == (2, "") and cause in err


def test_a_lack_of_memory_is_no_missing_kernel():
    class Full:
        def ask(self, *_):
            return OpResult("none", "CUDA out of memory. Tried to allocate 2.00 MiB")

    with pytest.raises(ValueError, match="ran out of memory in matmul"):
        probe._measure_op(Full(), "cuda:0", "float16", "matmul")


def measured(**facts):
    return Measurements(Identity("chip:0", "Chip", "Chip", "pytorch", "PyTorch", ()), **facts)


def ops_with(speeds, autocast):
    return {op: {"float16": OpResult("both", "", autocast, 1e-4, 1e-4, 1e-4, x)} for op, x in speeds.items()}


def test_a_backend_with_no_autocast_or_no_gain_keeps_its_lists():
    profile = get_profile("pytorch")
    assert not differences(measured(ops=ops_with({"matmul": 3, "exp": 1}, "follows")), profile)
    assert not differences(measured(ops=ops_with({"matmul": 0.9, "conv2d": 0.1}, "lowers")), profile)
    (slow,) = differences(
        measured(ops=ops_with({"matmul": 3, "conv2d": 0.1, "prelu": 0.1}, "lowers")), profile
    )
    assert (slow.subject, slow.measured) == ("conv2d", "neither")


def test_what_was_not_measured_or_cannot_be_said_is_not_marked_as_measured(tmp_path):
    arithmetic = {"conv": {"float32": Rounding(None)}, "matmul": {"float32": Rounding("tf32", True)}}
    found, base = measured(arithmetic=arithmetic, failures={"overflow float16": "no"}), get_profile("gpu")
    write_profile(path := tmp_path / "chip.toml", found, base, differences(found, base))
    profile = get_profile(path)
    assert set(profile.arithmetic.values()) == {"tf32"} and len(profile.arithmetic) == 2
    assert "unknown way" in profile.sources["arithmetic"] and "toward zero" in profile.sources["arithmetic"]
    assert (
        profile.sources["overflow"] == base.sources["overflow"]
        and "overflow" in profile.sources["not measured"]
    )


@pytest.mark.parametrize(("carry", "toward_zero"), [(4096, False), (4095, False), (0, True)])
def test_tf32_is_known_whichever_way_it_rounds_ties(carry, toward_zero, monkeypatch):
    from amp.probing import numerics

    def through_product(kind, values, device):
        return (values.view(torch.int32) + carry & -8192).view(torch.float32)

    monkeypatch.setattr(numerics, "_through_product", through_product)
    assert numerics.rounding_of(torch.device("cpu"), torch.float32, "conv") == Rounding("tf32", toward_zero)
