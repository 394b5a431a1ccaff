"""The scale against recordings of PyTorch's and Paddle's scalers, and its saved state."""

import json

import numpy as np
import pytest
from helpers import DATA, TRACES, iterate, weight_and_optimizer

import amp

pytestmark = pytest.mark.filterwarnings("ignore:10 steps in a row")


@pytest.mark.parametrize("case", TRACES["cases"], ids=lambda case: case["name"])
def test_recorded_trace_is_reproduced_until_the_peers_defect(case):
    scaler = amp.GradScaler(**case["settings"])
    weight, optimizer = weight_and_optimizer()
    scales = []
    for found_inf in case["found_inf"]:
        iterate(scaler, weight, optimizer, np.inf if found_inf else 0.5)
        assert scaler.skipped == bool(found_inf)
        scales.append(scaler.get_scale())
    defects = [
        case[key] for key in ("first_index_below_1", "first_index_zero_or_inf") if case[key] is not None
    ]
    end = min(defects, default=None)
    np.testing.assert_allclose(scales[:end], [float(each) for each in case["scale_after"][:end]], rtol=1e-5)
    assert all(1 <= scale < np.inf for scale in scales)
    assert weight.item() == pytest.approx(-0.5 * case["found_inf"].count(0), rel=1e-5)
    assert scaler.skipped_steps == sum(case["found_inf"])
    if not defects:
        assert case["final_counters"].items() <= scaler.state_dict().items()


@pytest.mark.parametrize("peer", ["torch", "paddle"])
def test_a_peers_state_loads_and_continues(peer):
    state = dict(TRACES["state_dicts"][peer])
    if peer == "paddle":
        state["scale"] = np.array(state["scale"], np.float32)
    scaler = amp.GradScaler()
    scaler.load_state_dict(state)
    assert state.keys() <= scaler.state_dict().keys()
    weight, optimizer = weight_and_optimizer()
    scales = []
    for _ in range(4):  # one of five clean steps was already counted
        iterate(scaler, weight, optimizer, 1.0)
        scales.append(scaler.get_scale())
    assert scales == [2.0**21] * 3 + [2.0**22]


def test_pytorch_reads_our_state():
    torch = pytest.importorskip("torch")
    theirs = torch.amp.GradScaler("cpu")
    theirs.load_state_dict(amp.GradScaler(init_scale=8.0, growth_interval=7).state_dict())
    assert (theirs.get_scale(), theirs.get_growth_interval()) == (8.0, 7)


def test_a_state_of_format_1_opens_whole():
    state = json.loads((DATA / "format-1" / "scaler.json").read_text())
    scaler = amp.GradScaler()
    assert all(scaler.state_dict()[key] != state[key] for key in state.keys() - {"format_version"})
    scaler.load_state_dict(state)
    assert json.loads(json.dumps(scaler.state_dict())) == state


@pytest.mark.parametrize(
    ("state", "error", "cause"),
    [
        ({"scale": 4.0}, ValueError, "lacks incr_ratio or growth_factor"),
        ({**TRACES["state_dicts"]["torch"], "scale": np.nan}, ValueError, "positive and finite"),
        ({**TRACES["state_dicts"]["torch"], "growth_interval": 0}, ValueError, "growth interval"),
        ({**TRACES["state_dicts"]["torch"], "_growth_tracker": -1}, ValueError, "clean steps"),
        ({**TRACES["state_dicts"]["torch"], "incr_ratio": 3.0}, ValueError, "make them equal"),
        ({**TRACES["state_dicts"]["torch"], "format_version": 2}, ValueError, "newer amp"),
        ({}, RuntimeError, "disabled scaler"),
        ("scaler.json", TypeError, "state_dict"),
    ],
)
def test_a_bad_state_changes_nothing(state, error, cause):
    scaler = amp.GradScaler()
    before = scaler.state_dict()
    with pytest.raises(error, match=cause):
        scaler.load_state_dict(state)
    assert scaler.state_dict() == before
