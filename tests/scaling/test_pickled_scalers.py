"""A pickled `GradScaler` opens and trains on, whichever release wrote it."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest

import amp

STORED = Path(__file__).parents[1] / "data" / "format-2" / "scaler.pickle"


def train(scaler, gradients):
    """Return the scale after each step of SGD at rate 1, and the weight, which starts at 0."""
    weight = amp.nn.Parameter(np.zeros(1, np.float32))
    optimizer, scales = amp.optim.SGD([weight], lr=1.0), []
    for gradient in gradients:
        optimizer.zero_grad()
        scaler.scale((weight * gradient).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales, weight.item()


def fresh_pickle():
    """Return the pickle of a scaler with the same past as the stored one."""
    scaler = amp.GradScaler(init_loss_scaling=512, incr_every_n_steps=7)
    train(scaler, [1.0, np.inf, 1.0])
    return pickle.dumps(scaler)


@pytest.mark.parametrize("read", [STORED.read_bytes, fresh_pickle], ids=["stored", "fresh"])
def test_a_pickled_scaler_trains_on_from_its_scale_and_streak(read):
    scaler = pickle.loads(read())
    assert (scaler.get_scale(), scaler.get_init_loss_scaling(), scaler.skipped_steps) == (256, 512, 1)
    assert train(scaler, [1.0] * 6 + [np.inf]) == ([256] * 5 + [512, 256], -6)
    assert pickle.loads(pickle.dumps(scaler)).skipped_steps == 2


def test_a_pickle_names_no_class_but_the_scaler():
    named = []

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.append(name)
            return super().find_class(module, name)

    Recorder(io.BytesIO(fresh_pickle())).load()
    assert named == ["GradScaler"]
