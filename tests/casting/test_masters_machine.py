"""Any order of steps, copies, checkpoints and interrupts at O2, against exact arithmetic."""

import copy
import linecache
import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import amp

ENDS = {"numpy": (amp.nn, amp.optim), "torch": (torch.nn, torch.optim)}
START = {"weight": 1 + 2.0**-14, "bias": -2 + 2.0**-15}  # neither is a 16-bit value
# A step of the first gradient is under half of the 16-bit spacing, and one of the second is over it.
LR, GRADIENTS = 2.0**-3, [2.0**-10, -(2.0**-1)]
TRACED = tuple(
    os.path.dirname(package.__file__) + suffix
    for package, suffix in [
        (amp, "/scaling/"),
        (amp, "/optim/"),
        (amp, "/frontends/torch/"),
        (torch.optim, "/sgd.py"),
    ]
)


def interrupted(function, line, error):
    """Raise `error` before that line of the step's own code, and return whether the step got so far."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.startswith(TRACED):
            return None
        # A signal is never delivered between the body of a `with` and a call to its end that is written in C.
        can_stop = event == "line" and "with " not in linecache.getline(
            frame.f_code.co_filename, frame.f_lineno
        )
        count += can_stop
        if can_stop and count == line:
            raise error
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except error:
        return True
    finally:
        sys.settrace(earlier)
        torch.set_grad_enabled(True)  # PyTorch's own blocks do not survive every interrupt
    return False


class Run:
    def __init__(self, end, dtype, master_grad=False, level="O2"):
        self.end, self.dtype = end, dtype
        self.model = ENDS[end][0].Linear(1, 1)
        convert = torch.from_numpy if end == "torch" else np.asarray
        shapes = {"weight": (1, 1), "bias": (1,)}
        self.model.load_state_dict({k: convert(np.full(shapes[k], v, np.float32)) for k, v in START.items()})
        amp.decorate(self.model, level=level, dtype=dtype, master_grad=master_grad)
        self.renew_optimizer()
        self.scaler = amp.GradScaler(init_scale=64.0, growth_interval=3, min_scale=16.0, max_scale=256.0)

    def renew_optimizer(self):
        self.optimizer = ENDS[self.end][1].SGD(self.model.parameters(), lr=LR)

    def parts(self):
        return {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}

    def backward(self, gradient):
        self.optimizer.zero_grad()
        self.scaler.scale(sum(each.float().sum() for each in self.model.parameters()) * gradient).backward()

    def finish(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def masters(self):
        with amp.master_weights(self.model):
            return [each.item() for each in self.model.parameters()]


def after_interrupt(run, before, gradient):
    """Check that each weight has taken the whole step or none of it."""
    found = run.masters()
    assert all(new in (old, old - LR * gradient) for old, new in zip(before, found, strict=True))
    return found


class Training(RuleBasedStateMachine):
    def __init__(self, folder):
        super().__init__()
        self.path = Path(folder) / "run.safetensors"

    @initialize(dtype=st.sampled_from(["float16", "bfloat16"]), master_grad=st.booleans())
    def build(self, dtype, master_grad):
        self.run, self.expected = Run("torch", dtype, master_grad), list(START.values())

    @rule(gradient=st.sampled_from(GRADIENTS))
    def step(self, gradient):
        self.run.backward(gradient)
        self.run.finish()
        self.expected = [each - LR * gradient for each in self.expected]

    @rule(gradient=st.sampled_from([np.inf, np.nan]))
    def overflow(self, gradient):
        self.run.backward(gradient)
        self.run.finish()
        assert self.run.scaler.skipped

    @rule(
        gradient=st.sampled_from(GRADIENTS),
        line=st.integers(1, 700),
        error=st.sampled_from([KeyboardInterrupt, MemoryError]),
    )
    def exception_in_a_step(self, gradient, line, error):
        self.run.backward(gradient)
        interrupted(self.run.finish, line, error)
        self.run.scaler.update()
        self.expected = after_interrupt(self.run, self.expected, gradient)

    @rule()
    def deep_copy(self):
        self.run = copy.deepcopy(self.run)

    @rule()
    def pickle_and_unpickle(self):
        self.run = pickle.loads(pickle.dumps(self.run))

    @rule()
    def new_optimizer(self):
        self.run.renew_optimizer()

    @rule()
    def decorate_again(self):
        amp.decorate(self.run.model, self.run.optimizer, level="O2", dtype=self.run.dtype)

    @rule(
        end=st.sampled_from(["torch", "torch", "numpy"]),
        level=st.sampled_from(["O1", "O2"]),
        whole=st.booleans(),
    )
    def save_and_load(self, end, level, whole):
        """Load a checkpoint into either front end, or into a model that is decorated afterwards."""
        saved = self.run.parts() if whole else {"model": self.run.model}
        amp.save(saved, self.path)
        self.run = Run(end, self.run.dtype, level=level)
        amp.load(self.path, into={name: self.run.parts()[name] for name in saved})
        self.decorate_again()

    @invariant()
    def no_master_is_lost_and_ops_read_its_rounding(self):
        assert self.run.masters() == self.expected == [each.item() for each in self.run.model.parameters()]
        rounded = torch.tensor(self.expected).to(getattr(torch, self.run.dtype)).tolist()
        with amp.auto_cast(level="O2", dtype=self.run.dtype):
            assert [(each * 1).item() for each in self.run.model.parameters()] == rounded


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_order_of_events_loses_a_master_or_stops_a_weight():
    with tempfile.TemporaryDirectory() as folder:
        run_state_machine_as_test(
            lambda: Training(folder), settings=settings(max_examples=30, stateful_step_count=30)
        )


@pytest.mark.parametrize("end", ENDS)
def test_ctrl_c_before_any_line_of_a_step(end):
    gradient, line = GRADIENTS[1], 0
    while True:
        run, line = Run(end, "float16"), line + 1
        run.backward(gradient)
        if not interrupted(run.finish, line, KeyboardInterrupt):
            break
        run.scaler.update()
        run.backward(gradient)  # with nothing in between that could mend the weights
        run.finish()
        after_interrupt(run, [each - LR * gradient for each in START.values()], gradient)
    assert line > 100
    with amp.auto_cast():
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float16
