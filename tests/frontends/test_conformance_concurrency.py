"""Threads and asyncio tasks, each under a policy of its own, on every front end."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import randn

import amp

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


def models(end):
    end.manual_seed(0)
    return [end.small_model() for _ in POLICIES]


def training(end, index, model):
    """Pauses inside and outside the block. One of the two runs on npu-910 overflows, and the other never."""
    policy, optimizer = POLICIES[index], end.optim.AdamW(model.parameters(), lr=1e-2)
    scaler = amp.GradScaler(init_scale=2.0**21 if index == 5 else 64.0)
    amp.decorate(model, optimizer, policy.get("level", "O1"))
    for step in range(8):
        x = randn(512, 8, seed=step)
        with amp.auto_cast(**policy):
            yield
            loss = end.loss_of(model, x)
            yield
        scaler.scale(loss).backward()
        yield
        scaler.minimize(optimizer)
        optimizer.zero_grad()
    yield b"".join(end.numpy(array).tobytes() for array in model.state_dict().values()), scaler.skipped_steps


@pytest.fixture
def alone(end):
    results = [list(training(end, *job))[-1] for job in enumerate(models(end))]
    assert [0 < skipped < 8 for _, skipped in results] == [index == 5 for index in range(8)]
    return results


def test_eight_threads_get_the_same_bits_as_alone(end, alone):
    barrier = threading.Barrier(len(POLICIES), timeout=120)

    def work(index, model):
        return [(result, barrier.wait()) for result in training(end, index, model)][-1][0]

    with ThreadPoolExecutor(len(POLICIES)) as pool:
        assert list(pool.map(work, range(8), models(end))) == alone


def test_interleaved_tasks_get_the_same_bits_as_alone(end, alone):
    async def work(index, model):
        return [await asyncio.sleep(0, result) for result in training(end, index, model)][-1]

    async def main():
        results = await asyncio.gather(*map(work, range(8), models(end)))
        return results, amp.is_autocast_enabled()

    assert asyncio.run(main()) == (alone, False)
