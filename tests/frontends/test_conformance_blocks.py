"""`auto_cast` as a context and a decorator, on every front end: nesting, threads, generators and tasks."""

import asyncio
import pickle
import threading

import numpy as np
import pytest
from helpers import BF16, FP16, FP32

import amp

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def casting_is_off_afterwards():
    yield
    assert not amp.is_autocast_enabled()


@pytest.mark.parametrize("off", [{"enable": False}, {"level": "O0"}])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_float_is_allowed_while_nothing_is_cast(end, off, dtype):
    with amp.auto_cast(), amp.auto_cast(dtype=dtype, device="gpu-volta", **off):
        assert end.product_dtype() == FP32


def test_nesting_follows_each_spellings_peer(end):
    with amp.auto_cast(dtype="bfloat16", custom_black_list={"matmul"}):
        with amp.auto_cast():
            assert end.product_dtype() == FP16
        with amp.autocast("cuda"):
            assert end.product_dtype() == BF16
        assert end.product_dtype() == FP32
    with amp.autocast("cuda"):
        assert end.product_dtype() == FP16
    with amp.autocast("cpu"):
        assert end.product_dtype() == BF16


def test_an_exception_restores_the_outer_region(end):
    with amp.auto_cast(dtype="bfloat16"):
        with pytest.raises(KeyError), amp.auto_cast():
            raise KeyError
        assert end.product_dtype() == BF16


def test_a_refused_entry_changes_nothing(end):
    with amp.auto_cast(device="npu-910"):
        with pytest.raises(ValueError, match="npu-910 has no bfloat16"), amp.auto_cast(dtype="bf16"):
            pass
        assert end.product_dtype() == FP16


def test_a_new_thread_starts_with_casting_off(end):
    seen = []
    with pytest.warns(UserWarning, match="saw no op"), amp.auto_cast():
        thread = threading.Thread(target=lambda: seen.append(end.product_dtype()))
        thread.start()
        thread.join()
    assert seen == [FP32]


def paused():
    with amp.auto_cast(dtype="bfloat16"):
        yield


def test_a_paused_generator_may_exit_out_of_order(end):
    generator = paused()
    next(generator)
    with amp.auto_cast():
        generator.close()
        assert end.product_dtype() == FP16
    assert end.product_dtype() == FP32
    with amp.auto_cast():
        generator = paused()
        next(generator)
    generator.close()


def test_a_decorated_generator_casts_on_each_resumption_and_never_leaks(end):
    @amp.auto_cast()
    def echo():
        try:
            received = yield end.product_dtype()
            yield received, end.product_dtype()
        except KeyError:
            yield end.product_dtype()
        return "done"

    generator = echo()
    assert (next(generator), end.product_dtype()) == (FP16, FP32)
    with amp.auto_cast(dtype="bfloat16"):
        assert (generator.send(1), end.product_dtype()) == ((1, FP16), BF16)
    assert generator.throw(KeyError()) == FP16
    with pytest.raises(StopIteration, match="done"):
        next(generator)


def test_decorated_coroutines_and_async_generators(end):
    @amp.auto_cast()
    async def once():
        await asyncio.sleep(0)
        return end.product_dtype()

    @amp.auto_cast(dtype="bfloat16")
    async def stream():
        for _ in range(2):
            await asyncio.sleep(0)
            yield end.product_dtype()

    async def main():
        return await once(), [(inner, end.product_dtype()) async for inner in stream()]

    assert asyncio.run(main()) == (FP16, [(BF16, FP32)] * 2)


def test_a_decorated_function_may_recurse(end):
    @amp.auto_cast()
    def descend(depth):
        return [*(descend(depth - 1) if depth else []), end.product_dtype()]

    assert (descend(2), descend.__name__) == ([FP16] * 3, "descend")


@pytest.mark.parametrize("context", [amp.auto_cast(dtype="bf16", device="xpu"), amp.autocast("cpu")])
def test_the_object_can_be_reused_nested_and_pickled(end, context):
    for _ in range(2):
        with context, context, pickle.loads(pickle.dumps(context)):
            assert end.product_dtype() == BF16


@pytest.mark.parametrize("written_for", ["cpu", "cuda", "xpu", "npu-910"])
def test_a_disabled_region_holds_for_any_device(end, written_for):
    with amp.auto_cast(device="gpu"):
        assert end.linear_of(300)(end.floats([300])).item() == np.inf
        with amp.autocast(written_for, enabled=False):
            assert end.linear_of(300)(end.floats([300])).item() == 90000
