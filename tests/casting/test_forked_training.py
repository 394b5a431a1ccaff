"""Training in a forked child."""

import os

import pytest
from helpers import run_python


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_trains_to_the_same_bits():
    code = """
import os, signal, amp
from helpers import small_model, train_step

def train():
    amp.manual_seed(0)
    model = small_model(dropout=0.1)
    optimizer, scaler = amp.optim.AdamW(model.parameters(), lr=1e-2), amp.GradScaler()
    return [train_step(model, optimizer, scaler, step, rows=8192) for step in range(4)]

amp.set_num_threads(2)
losses = train()  # the pool's threads now exist, and the child will have none of them
if not (child := os.fork()):
    signal.alarm(120)
    os._exit(0 if train() == losses else 1)
print(os.waitpid(child, 0)[1], train() == losses, losses[-1] < losses[0])
"""
    assert run_python(code).stdout.split() == ["0", "True", "True"]
