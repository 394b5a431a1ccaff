"""The scaler on an accelerator: its scale and flag stay there, and it does what the host's scaler does."""

import contextlib
import copy
import math
import pickle
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import amp

FUSED = {
    "Adam": lambda weights, **options: torch.optim.Adam(weights, lr=0.125, fused=True, **options),
    "SGD": lambda weights, **_: torch.optim.SGD(weights, lr=0.125, momentum=0.5, fused=True),
}


@contextlib.contextmanager
def no_host_read(device):
    if device.type == "mock":
        from mock_accelerator import counting

        with counting() as counts:
            yield
        assert counts.reads == counts.copies_to_device == 0
        return
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def captured(device):
    backend = torch.get_device_module(device)
    graph = backend.CUDAGraph() if device.type == "cuda" else backend.Graph()
    with backend.graph(graph):
        yield graph


class Run:
    """A weight whose gradient is given, with a fused optimizer and a scaler."""

    def __init__(self, device, kind="Adam", capturable=False, **scaling):
        self.weight = nn.Parameter(torch.zeros(2, device=device))
        self.gradient = torch.ones(2, device=device)
        self.optimizer = FUSED[kind]([self.weight], **({"capturable": True} if capturable else {}))
        self.scaler = amp.GradScaler(**scaling)

    def backward(self):
        self.scaler.scale((self.weight * self.gradient).sum()).backward()

    def iterate(self, gradient=None):
        if gradient is not None:
            self.gradient.fill_(gradient)
        self.optimizer.zero_grad()
        self.backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def assert_same_as(self, other):
        assert self.scaler.state_dict() == other.scaler.state_dict()
        assert self.scaler.skipped == other.scaler.skipped
        torch.testing.assert_close(self.weight.cpu(), other.weight.cpu())


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("clips", [False, True])
def test_a_step_with_a_fused_optimizer_never_waits_for_the_device(accelerator, clips, level):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 1)).to(accelerator)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), amp.GradScaler(init_scale=2.0**24)
    amp.decorate(model, optimizer, level=level)
    x, losses = torch.randn(16, 8, device=accelerator), []
    with no_host_read(accelerator):
        for _ in range(40):
            optimizer.zero_grad()
            with amp.auto_cast(level=level):
                losses.append((model(x) - 1).float().square().mean())
            scaler.scale(losses[-1]).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    assert scaler.skipped_steps > 4 and scaler.get_scale() == 2.0 ** (24 - scaler.skipped_steps)
    assert losses[4] == losses[0] > losses[-1]


RULES = st.fixed_dictionaries(
    {
        "init_scale": st.sampled_from([2.0, 8.0]),
        "growth_interval": st.integers(1, 3),
        "decr_every_n_nan_or_inf": st.integers(1, 3),
        "use_dynamic_loss_scaling": st.sampled_from([True, True, False]),
    },
    optional={"min_scale": st.sampled_from([0.25, 2.0]), "max_scale": st.just(16.0)},
)
ACTIONS = st.sampled_from(
    [1.0, 1.0, -2.0, math.inf, math.nan, "read", "set 64", "set 0.5", "load", "copy", "hurry"]
)


@pytest.mark.filterwarnings("ignore:10 steps in a row")
@pytest.mark.parametrize("kind", FUSED)
@settings(max_examples=40)
@given(rule=RULES, actions=st.lists(ACTIONS, min_size=1, max_size=14))
def test_the_scale_moves_on_the_device_as_it_does_on_the_host(accelerator, kind, rule, actions):
    ours, theirs = Run(accelerator, kind, **rule), Run("cpu", kind, **rule)
    first = theirs.scaler.state_dict()
    for action in actions:
        for run in (ours, theirs):
            if action == "read":
                run.scaler.get_scale()
            elif action == "hurry":
                run.scaler.set_growth_interval(1)
            elif action == "load":
                run.scaler.load_state_dict(first)
            elif action == "copy":
                run.scaler = pickle.loads(pickle.dumps(run.scaler))
            elif isinstance(action, str):
                run.scaler.update(float(action.split()[1]))
            else:
                run.iterate(action)
    ours.assert_same_as(theirs)


def test_a_shorter_growth_interval_takes_effect_at_once(accelerator):
    run = Run(accelerator, init_scale=4.0)
    for step in range(5):
        if step == 3:
            run.scaler.set_growth_interval(2)
        run.iterate()
    assert run.scaler.get_scale() == 8


def test_it_moves_as_that_of_pytorch(accelerator):
    ours, theirs = Run(accelerator, init_scale=64.0, growth_interval=2), Run(accelerator)
    theirs.scaler = torch.amp.GradScaler(accelerator.type, 64.0, growth_interval=2)
    for gradient in (1, 1, math.inf, 1, math.nan, math.inf, 1, 1, 1):
        ours.iterate(gradient), theirs.iterate(gradient)
    assert ours.scaler.get_scale() == theirs.scaler.get_scale() == 32
    assert torch.equal(ours.weight, theirs.weight)


def test_fused_sgd_whose_first_step_is_skipped_starts_from_no_momentum(accelerator):
    run = Run(accelerator, "SGD")
    for gradient in (math.inf, 1, 1):
        run.iterate(gradient)
    assert run.weight.tolist() == [-0.125 - 0.1875] * 2


@pytest.mark.parametrize(("gradient", "is_finite"), [(1.0, True), (math.inf, False)])
def test_what_unscale_returns_can_be_looked_at(accelerator, gradient, is_finite):
    run = Run(accelerator)
    run.gradient.fill_(gradient)
    run.backward()
    answer = run.scaler.unscale_(run.optimizer)
    assert bool(answer) is is_finite and answer == is_finite and run.scaler.skipped is not is_finite
    assert (run.weight.grad[0].item(), run.scaler.skipped_steps) == (gradient, int(not is_finite))


@pytest.mark.parametrize("is_known", [False, True], ids=["before its first step", "later"])
def test_gradients_that_wait_for_another_optimizer_follow_the_scale(accelerator, is_known):
    run, late = Run(accelerator, init_scale=8.0, growth_interval=1), Run(accelerator)
    late.optimizer, late.scaler = torch.optim.SGD([late.weight], lr=1.0, fused=True), run.scaler
    if is_known:
        late.iterate(0.0)
    for _ in range(3):
        run.optimizer.zero_grad()
        run.scaler.scale((run.weight + late.weight).sum()).backward()
        run.scaler.step(run.optimizer)
        run.scaler.update()
    run.scaler.scale(late.weight.sum()).backward()
    run.scaler.step(late.optimizer)
    assert late.weight.tolist() == [-4, -4]


def test_a_scale_that_is_set_in_mid_step_leaves_that_step_right(accelerator):
    run = Run(accelerator, init_scale=8.0, growth_interval=1)
    run.optimizer = torch.optim.SGD([run.weight], lr=1.0, fused=True)
    run.iterate()
    run.optimizer.zero_grad()
    run.backward()
    run.scaler.set_init_loss_scaling(1024.0)
    run.backward()
    run.scaler.minimize(run.optimizer)
    run.iterate()
    assert (run.weight.tolist(), run.scaler.get_scale()) == ([-4, -4], 4096)


def test_one_scaler_serves_a_fused_optimizer_and_a_plain_one_on_the_cpu(accelerator):
    run, other = Run(accelerator, init_scale=8.0), Run("cpu")
    other.optimizer, other.scaler = torch.optim.SGD([other.weight], lr=1.0), run.scaler
    for gradient in (math.inf, math.inf, 1.0):
        run.iterate(gradient)
        other.iterate()
    assert (other.weight.tolist(), run.scaler.get_scale(), run.scaler.skipped_steps) == ([-3, -3], 2, 2)


class Forwarding:
    """Like Lightning's wrapper."""

    def __init__(self, optimizer):
        self._optimizer = optimizer

    def __getattr__(self, name):
        return getattr(self._optimizer, name)


def like_apex(optimizer):
    """Return an optimizer that says it can skip, but expects to be handed the scaler."""
    other = torch.optim.SGD(optimizer.param_groups[0]["params"], lr=1.0)
    other._step_supports_amp_scaling = True
    other.step = lambda: other.param_groups[0]["params"][0].data.sub_(other.param_groups[0]["params"][0].grad)
    return other


@pytest.mark.parametrize("change", [Forwarding, like_apex])
def test_an_optimizer_that_would_not_read_the_flag_is_skipped_from_the_host(accelerator, change):
    run = Run(accelerator)
    run.optimizer = change(run.optimizer)
    run.iterate(math.inf)
    assert run.weight.tolist() == [0, 0] and run.scaler.skipped


def test_a_trainers_ranks_are_still_asked(accelerator, monkeypatch):
    from amp.integrations.common import TrainerScaler
    from amp.scaling import ranks
    from amp.support.peers import Peers

    run = Run(accelerator)
    run.scaler = TrainerScaler(amp.Policy())
    monkeypatch.setattr(ranks, "running_job", lambda _: Peers(0, 2, lambda flags: flags.fill(1)))
    run.iterate()
    assert run.weight.tolist() == [0, 0] and run.scaler.skipped


def test_a_run_that_is_stuck_is_told_so_without_a_wait(accelerator):
    run = Run(accelerator, init_scale=4.0)
    run.gradient.fill_(math.nan)
    with pytest.warns(RuntimeWarning, match="10 steps in a row were skipped at loss scale 1") as caught:
        for _ in range(80):
            with no_host_read(accelerator):
                run.iterate()
            torch.get_device_module(accelerator).synchronize()
    assert len(caught) == 1


GRADIENTS = (1, 1, 1, math.inf, -2, math.nan, 1, 1, 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fused", [False, True])
def test_a_captured_backward_pass_trains_with_only_step_and_update_repeated(accelerator, fused):
    ours, theirs = (Run(place, init_scale=8.0, growth_interval=2) for place in (accelerator, "cpu"))
    for run in (ours, theirs):
        run.optimizer = torch.optim.SGD([run.weight], lr=0.125, fused=fused)
        run.iterate()
    ours.optimizer.zero_grad()
    with captured(accelerator) as graph:
        ours.backward()
    for gradient in GRADIENTS:
        ours.gradient.fill_(gradient)
        graph.replay()
        ours.scaler.step(ours.optimizer)
        ours.scaler.update()
        theirs.iterate(gradient)
    ours.assert_same_as(theirs)


def test_a_whole_step_can_be_captured(accelerator):
    ours = Run(accelerator, capturable=accelerator.type == "cuda", init_scale=8.0, growth_interval=2)
    theirs = Run("cpu", init_scale=8.0, growth_interval=2)
    ours.iterate(), theirs.iterate()
    saved = copy.deepcopy(ours.scaler.state_dict())
    with captured(accelerator) as graph:
        ours.iterate()
    for step, gradient in enumerate(GRADIENTS):
        ours.gradient.fill_(gradient)
        graph.replay()
        theirs.iterate(gradient)
        ours.assert_same_as(theirs)
        if step == 4:
            ours.scaler.load_state_dict(saved), theirs.scaler.load_state_dict(saved)


def test_what_a_graph_cannot_hold_is_refused_with_the_way_out(accelerator):
    run = Run(accelerator)
    with captured(accelerator), pytest.raises(RuntimeError, match="run one step with this scaler before"):
        run.backward()
    run.optimizer = torch.optim.SGD([run.weight], lr=1.0)
    run.iterate()
    with captured(accelerator), pytest.raises(RuntimeError, match="fused=True"):
        run.iterate()
