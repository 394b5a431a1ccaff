"""Threads, asyncio tasks and forked children, each under a policy of its own."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import randn, run_python, small_model

import amp
import amp.nn.functional as F

POLICIES = [
    {"device": "cpu"},
    {"device": "gpu", "dtype": "bfloat16"},
    {"device": "gpu", "custom_black_list": {"linear@4"}},
    {"device": "xpu2"},
    {"device": "xpu3", "level": "OD"},
    {"device": "npu-910"},
    {"device": "npu-910", "level": "O2"},
    {"enable": False},
]


def models():
    amp.manual_seed(0)
    return [small_model() for _ in POLICIES]


def training(index, model):
    """Pauses inside and outside the block. One of the two runs on npu-910 overflows, and the other never."""
    policy, optimizer = POLICIES[index], amp.optim.AdamW(model.parameters(), lr=1e-2)
    scaler = amp.GradScaler(init_scale=2.0**21 if index == 5 else 64.0)
    amp.decorate(model, optimizer, policy.get("level", "O1"))
    for step in range(8):
        x = randn(512, 8, seed=step)
        with amp.auto_cast(**policy):
            yield
            loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
            yield
        scaler.scale(loss).backward()
        yield
        scaler.minimize(optimizer)
        optimizer.zero_grad()
    yield b"".join(array.tobytes() for array in model.state_dict().values()), scaler.skipped_steps


@pytest.fixture(scope="module")
def alone():
    results = [list(training(*job))[-1] for job in enumerate(models())]
    assert [0 < skipped < 8 for _, skipped in results] == [index == 5 for index in range(8)]
    return results


def test_eight_threads_get_the_same_bits_as_alone(alone):
    barrier = threading.Barrier(len(POLICIES), timeout=120)

    def work(index, model):
        return [(result, barrier.wait()) for result in training(index, model)][-1][0]

    with ThreadPoolExecutor(len(POLICIES)) as pool:
        assert list(pool.map(work, range(8), models())) == alone


def test_interleaved_tasks_get_the_same_bits_as_alone(alone):
    async def work(index, model):
        return [await asyncio.sleep(0, result) for result in training(index, model)][-1]

    async def main():
        results = await asyncio.gather(*map(work, range(8), models()))
        return results, amp.is_autocast_enabled()

    assert asyncio.run(main()) == (alone, False)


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
