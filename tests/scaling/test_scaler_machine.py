"""Any order of scaler calls, against a shadow that tracks true gradients in exact arithmetic."""

import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from helpers import PROFILES, floats, linear_of
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import amp

FLOOR, START, CEILING, INTERVAL, LR = 4.0, 16.0, 64.0, 2, 0.125
WHICH = st.sampled_from([0, 1])


class Shadow:
    """What the documentation promises, with no scaled value anywhere."""

    def __init__(self, saturates):
        self.saturates = saturates
        self.weights, self.scale, self.streak, self.skips = [0.0, 0.0], START, 0, 0
        self.begin()

    def begin(self):
        self.gradients = [None, None]  # NaN stands for an overflow
        self.flagged = False
        self.verdicts, self.stepped, self.mixed = {}, set(), set()

    def backward(self, which, gradient):
        self.gradients[which] = (self.gradients[which] or 0.0) + gradient
        self.flagged |= self.saturates and np.isnan(gradient)
        if which in self.verdicts:
            self.mixed.add(which)

    def unscale(self, which):
        """Record whether the optimizer's gradient is finite, or None if it has none."""
        gradient = self.gradients[which]
        self.verdicts[which] = None if gradient is None else not (self.flagged or np.isnan(gradient))

    def starts_over(self, which):
        """Return whether all its gradient came after the last check, as when update() was missed."""
        return which in self.mixed and self.verdicts[which] is None

    def forget(self, which):
        del self.verdicts[which]
        self.stepped.discard(which)
        self.mixed.discard(which)

    def step(self, which):
        if which not in self.verdicts:
            self.unscale(which)
        if self.verdicts[which]:
            self.weights[which] -= LR * self.gradients[which]
        self.stepped.add(which)

    @property
    def checked(self):
        return [verdict for verdict in self.verdicts.values() if verdict is not None]

    def update(self):
        if not all(self.checked):
            self.scale, self.streak, self.skips = max(self.scale / 2, FLOOR), 0, self.skips + 1
        elif self.streak + 1 == INTERVAL:
            self.scale, self.streak = min(self.scale * 2, CEILING), 0
        else:
            self.streak += 1
        self.begin()


class Training(RuleBasedStateMachine):
    def __init__(self, device, folder):
        super().__init__()
        self.device, self.path, self.saved = device, Path(folder) / "run.safetensors", None
        self.shadow = Shadow(saturates=device == "npu-910")

    @initialize(level=st.sampled_from(["O1", "O2"]), master_grad=st.booleans())
    def build(self, level, master_grad):
        self.level = level
        self.layers = [linear_of(0.0), linear_of(0.0)]
        self.optimizers = [amp.optim.SGD(layer.parameters(), lr=LR) for layer in self.layers]
        amp.decorate(self.layers, self.optimizers, level, master_grad=master_grad)
        self.scaler = amp.GradScaler(
            init_scale=START, growth_interval=INTERVAL, min_scale=FLOOR, max_scale=CEILING
        )
        self.objects = {"layers": self.layers, "optimizers": self.optimizers, "scaler": self.scaler}
        self.save()

    def _backward(self, which, x, factor):
        with amp.auto_cast(device=self.device, level=self.level):
            loss = self.layers[which](floats([x])).float().sum() * factor
        self.scaler.scale(loss).backward()

    @rule(which=WHICH, x=st.sampled_from([-2.0, 1.0, 3.0]))
    def backward(self, which, x):
        self._backward(which, x, 1.0)
        self.shadow.backward(which, x)

    @rule(which=WHICH, factor=st.sampled_from([1e5, -1e5, np.inf, np.nan]))
    def overflow(self, which, factor):
        self._backward(which, 1.0, factor)
        self.shadow.backward(which, np.nan)

    def _starting_over(self, which):
        self.shadow.forget(which)
        return pytest.warns(UserWarning, match="ended without update")

    @rule(which=WHICH)
    def unscale(self, which):
        warned = self._starting_over(which) if self.shadow.starts_over(which) else nullcontext()
        if which in self.shadow.verdicts:
            with pytest.raises(RuntimeError, match="already unscaled"):
                self.scaler.unscale_(self.optimizers[which])
            return
        self.shadow.unscale(which)
        with warned:
            assert self.scaler.unscale_(self.optimizers[which]) == (self.shadow.verdicts[which] is not False)
        if self.shadow.verdicts[which]:
            assert self.layers[which].weight.grad.item() == self.shadow.gradients[which]

    @rule(which=WHICH)
    def step(self, which):
        starts_over = which in self.shadow.stepped and self.shadow.starts_over(which)
        warned = self._starting_over(which) if starts_over else nullcontext()
        if which in self.shadow.stepped | self.shadow.mixed:
            with pytest.raises(RuntimeError, match=r"already unscaled|partly scaled"):
                self.scaler.step(self.optimizers[which])
            return
        with warned:
            self.scaler.step(self.optimizers[which])
        self.shadow.step(which)
        assert self.scaler.skipped == (not all(self.shadow.checked))

    @rule()
    def update(self):
        self.scaler.update()
        if self.shadow.checked:
            self.shadow.update()
            for optimizer in self.optimizers:
                optimizer.zero_grad()
        else:  # between micro-batches
            self.shadow.verdicts, self.shadow.stepped, self.shadow.mixed = {}, set(), set()

    @rule(which=WHICH, x=st.sampled_from([-1.0, 2.0]))
    def whole_iteration(self, which, x):
        self.backward(which, x)
        self.step(which)
        self.update()

    @rule()
    def save(self):
        amp.save(self.objects, self.path)
        self.saved = list(self.shadow.weights), self.shadow.scale, self.shadow.streak, self.shadow.skips

    @rule(scale=st.sampled_from([FLOOR, CEILING]))
    def set_scale(self, scale):
        self.scaler.set_init_loss_scaling(scale)
        self.shadow.scale = scale

    @rule()
    def load(self):
        """Load the saved state, also in mid-iteration, when the gradients have another scale."""
        amp.load(self.path, into=self.objects)
        weights, self.shadow.scale, self.shadow.streak, self.shadow.skips = self.saved
        self.shadow.weights = list(weights)

    @invariant()
    def only_true_gradients_reach_the_weights(self):
        assert [layer.weight.item() for layer in self.layers] == self.shadow.weights
        assert self.scaler.get_scale() == self.shadow.scale
        assert self.scaler.skipped_steps == self.shadow.skips + (not all(self.shadow.checked))


@pytest.mark.parametrize("device", PROFILES)
def test_no_order_of_calls_writes_a_non_finite_weight_or_applies_a_scaled_gradient(device):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        run_state_machine_as_test(
            lambda: Training(device, folder), settings=settings(max_examples=20, stateful_step_count=40)
        )
