"""Trains a small model, and interrupts its step at one point after another: FRONTEND LEVEL DEVICE COUNT."""

import os
import random
import sys
import time

import numpy as np

import amp
from amp.frontends import events, paths
from amp.kernels import settings
from amp.kernels.memory import POOL

FRONTEND, LEVEL, DEVICE, COUNT = *sys.argv[1:4], int(sys.argv[4])
if FRONTEND == "torch":
    import torch as library

    library.manual_seed(0)
    as_tensor, FOREIGN = library.from_numpy, os.path.dirname(library.__file__)
else:
    library, as_tensor, FOREIGN = amp, amp.tensor, __file__
    amp.manual_seed(0)
    amp.set_num_threads(2)
nn, generator = library.nn, np.random.default_rng(0)
# Large enough for the buffer pool and the workers.
x = as_tensor(generator.standard_normal((256, 128), np.float32))
y = as_tensor(generator.integers(4, size=256))
model = nn.Sequential(
    *(nn.Linear(128, 256), nn.LayerNorm(256), nn.GELU(), nn.Dropout(0.1)),
    *(nn.Linear(256, 32), nn.GELU(), nn.Linear(32, 4)),
)
optimizer = library.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=1.0)
amp.decorate(model, optimizer, level=LEVEL)
scaler = amp.GradScaler(init_scale=128.0, growth_interval=10**9)


def step():
    optimizer.zero_grad()
    with amp.auto_cast(level=LEVEL, device=DEVICE, custom_black_list={"linear@6"}):
        logits = model(x)
        loss = nn.functional.cross_entropy(logits, y)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return logits


def run(stop_at):
    """Python checks for signals as a function starts and as a call returns. PyTorch's do not count."""
    passed = 0

    def profile(frame, event, _):
        nonlocal passed
        if event in ("call", "c_return") and not frame.f_code.co_filename.startswith((FOREIGN, __file__)):
            passed += 1
            if passed == stop_at:
                raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        step()
    except KeyboardInterrupt as interrupt:
        sys.last_value = interrupt  # which keeps its frames alive, as a notebook does
        return True, passed
    finally:
        sys.setprofile(None)
    return False, passed


def weights():
    return [
        amp.frontends.protocol.frontend_of(each).to_numpy(each).astype(np.float32)
        for each in model.parameters()
    ]


def check():
    assert not amp.is_autocast_enabled() and str((x @ x.T).dtype).endswith("float32")
    leftovers = paths.running.get(), events.observers.get(), settings.runtime.get(), settings.saturation.get()
    assert not any(leftovers), leftovers
    if FRONTEND == "torch":
        assert not library.is_autocast_enabled("cpu") and library.is_autocast_cache_enabled()
        assert not nn.modules.module._has_any_global_hook()
        library.set_grad_enabled(True)  # PyTorch's own `no_grad` can be left open
    before = weights()
    assert str(step().dtype).endswith("float32") and not scaler.skipped
    after = weights()
    assert all(np.isfinite(new).all() for new in after)
    assert all((old != new).any() for old, new in zip(before, after, strict=True) if old.ndim == 2)
    with amp.auto_cast(device=DEVICE):
        assert str((x @ x.T).dtype).endswith("float16")
    # PyTorch can put a function mode back late, which then does nothing until a block takes it away.
    assert FRONTEND != "torch" or not library.overrides.has_torch_function((x,))
    assert POOL.reset_peak() == sum(len(block) for _, block in POOL._loans.values())


sys.unraisablehook = lambda _: None  # Python drops an interrupt that lands in a finaliser
step()
step()
points = run(None)[1]
assert points > COUNT // 2, points  # so that none is tried more than twice
interrupts = 0
for point in random.Random(0).sample(range(1, points + 1), points) * 2:
    if point % 20 == 0:
        time.sleep(0.005)  # so that the workers fall asleep, and have to be woken
    interrupts += run(point)[0]
    try:
        check()
    except Exception as error:
        raise error from sys.last_value
    if interrupts == COUNT:
        break
print(interrupts, "interrupts", flush=True)
