"""`auto_cast` as a context and a decorator: arguments, nesting, devices and scoped entries."""

import asyncio
import pickle
import threading

import numpy as np
import pytest
from helpers import BF16, FP16, FP32, FP64, floats, linear_of, product_dtype

import amp
from amp.policy import active

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def casting_is_off_afterwards():
    yield
    assert not amp.is_autocast_enabled()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"custom_white_list": {"matmull"}}, ValueError, "unknown op 'matmull'; did you mean 'matmul'"),
        ({"custom_white_list": [3]}, TypeError, "named by a string"),
        ({"custom_black_list": {"*"}}, ValueError, "needs a module path"),
        ({"custom_black_list": {"linear@"}}, ValueError, "needs an op and a module path"),
        ({"custom_white_list": {"add"}, "custom_black_list": {"elementwise_add"}}, ValueError, "'add' is on"),
        ({"enable": False, "custom_white_list": ["exp"], "custom_black_list": ["exp"]}, ValueError, "both"),
        ({"level": "02"}, ValueError, "unknown level '02'; did you mean 'O2'"),
        ({"dtype": "bfloat"}, ValueError, "unknown dtype 'bfloat'; did you mean 'bfloat16'"),
        ({"dtype": "float32"}, ValueError, "'float32' is not a 16-bit float"),
        ({"device": "gpu-amper"}, ValueError, "unknown device 'gpu-amper'; did you mean 'gpu-ampere'"),
        ({"device": "xpu2", "dtype": "bf16"}, ValueError, "xpu2 has no bfloat16; use dtype='float16'"),
        ({"enable": "cuda"}, TypeError, "device="),
        ({"enable": print}, TypeError, "parentheses"),
        ({"policy": amp.Policy(), "level": "O2"}, ValueError, "already holds"),
        ({"policy": {"level": "O2"}}, TypeError, "path of a policy file"),
        ({"model": "encoder"}, TypeError, "must be a module"),
    ],
)
def test_bad_arguments_raise_at_construction(arguments, error, message):
    with pytest.raises(error, match=message):
        amp.auto_cast(**arguments)


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [(FP16, ["fp16", "HALF", " Float16", np.float16, FP16]), (BF16, ["BF16", "bfloat16", BF16.type])],
)
def test_any_spelling_of_a_dtype(dtype, spellings):
    for spelling in spellings:
        with amp.amp_guard(dtype=spelling):
            assert (product_dtype(), amp.get_autocast_dtype()) == (dtype, dtype.name)


@pytest.mark.parametrize("off", [{"enable": False}, {"level": "O0"}])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_float_is_allowed_while_nothing_is_cast(off, dtype):
    with amp.auto_cast(), amp.auto_cast(dtype=dtype, device="gpu-volta", **off):
        assert product_dtype() == FP32


def test_nesting_follows_each_spellings_peer():
    with amp.auto_cast(dtype="bfloat16", custom_black_list={"matmul"}):
        with amp.auto_cast():
            assert product_dtype() == FP16
        with amp.autocast("cuda"):
            assert product_dtype() == BF16
        assert product_dtype() == FP32
    with amp.autocast("cuda"):
        assert product_dtype() == FP16
    with amp.autocast("cpu"):
        assert product_dtype() == BF16


def test_an_exception_restores_the_outer_region():
    with amp.auto_cast(dtype="bfloat16"):
        with pytest.raises(KeyError), amp.auto_cast():
            raise KeyError
        assert product_dtype() == BF16


def test_a_refused_entry_changes_nothing():
    with amp.auto_cast(device="npu-910"):
        with pytest.raises(ValueError, match="npu-910 has no bfloat16"), amp.auto_cast(dtype="bf16"):
            pass
        assert product_dtype() == FP16


def test_a_new_thread_starts_with_casting_off():
    seen = []
    with pytest.warns(UserWarning, match="saw no op"), amp.auto_cast():
        thread = threading.Thread(target=lambda: seen.append(product_dtype()))
        thread.start()
        thread.join()
    assert seen == [FP32]


def paused():
    with amp.auto_cast(dtype="bfloat16"):
        yield


def test_a_paused_generator_may_exit_out_of_order():
    generator = paused()
    next(generator)
    with amp.auto_cast():
        generator.close()
        assert product_dtype() == FP16
    assert product_dtype() == FP32
    with amp.auto_cast():
        generator = paused()
        next(generator)
    generator.close()


def test_a_decorated_generator_casts_on_each_resumption_and_never_leaks():
    @amp.auto_cast()
    def echo():
        try:
            received = yield product_dtype()
            yield received, product_dtype()
        except KeyError:
            yield product_dtype()
        return "done"

    generator = echo()
    assert (next(generator), product_dtype()) == (FP16, FP32)
    with amp.auto_cast(dtype="bfloat16"):
        assert (generator.send(1), product_dtype()) == ((1, FP16), BF16)
    assert generator.throw(KeyError()) == FP16
    with pytest.raises(StopIteration, match="done"):
        next(generator)


def test_decorated_coroutines_and_async_generators():
    @amp.auto_cast()
    async def once():
        await asyncio.sleep(0)
        return product_dtype()

    @amp.auto_cast(dtype="bfloat16")
    async def stream():
        for _ in range(2):
            await asyncio.sleep(0)
            yield product_dtype()

    async def main():
        return await once(), [(inner, product_dtype()) async for inner in stream()]

    assert asyncio.run(main()) == (FP16, [(BF16, FP32)] * 2)


def test_a_decorated_function_may_recurse():
    @amp.auto_cast()
    def descend(depth):
        return [*(descend(depth - 1) if depth else []), product_dtype()]

    assert (descend(2), descend.__name__) == ([FP16] * 3, "descend")


@pytest.mark.parametrize("context", [amp.auto_cast(dtype="bf16", device="xpu"), amp.autocast("cpu")])
def test_the_object_can_be_reused_nested_and_pickled(context):
    for _ in range(2):
        with context, context, pickle.loads(pickle.dumps(context)):
            assert product_dtype() == BF16


def test_float64_warns_once_and_stays():
    with pytest.warns(UserWarning, match=r"astype\(np.float32\)") as caught, amp.auto_cast():
        assert [amp.matmul(np.eye(2), np.eye(2)).dtype for _ in range(2)] == [FP64] * 2
    assert [each.filename for each in caught] == [__file__]


def device_of(**arguments):
    with amp.auto_cast(**arguments):
        return active.current.get().caster().profile.name


def test_the_device_comes_from_the_argument_then_set_device_then_the_environment(monkeypatch):
    assert device_of() == amp.get_device() == "cpu"
    monkeypatch.setenv("AMP_DEVICE", " NPU:0")
    assert device_of() == amp.get_device() == "npu-a2"
    amp.set_device("xpu2")
    assert (device_of(), amp.is_bfloat16_supported(), amp.is_float16_supported()) == ("xpu2", False, True)
    with amp.auto_cast(False, device="npu-910"):
        assert device_of() == "npu-910"
        assert device_of(policy=amp.Policy("xpu")) == "xpu3"
        assert device_of(policy=amp.Policy("xpu"), device="cuda") == "gpu-ampere"
    with pytest.raises(ValueError, match="unknown device"):
        amp.set_device("tpu")
    assert device_of() == "xpu2"
    amp.set_device(None)
    assert device_of() == "npu-a2"


@pytest.mark.parametrize("name", ["tpu", "no/such.toml"])
def test_a_bad_environment_variable_is_named(monkeypatch, name):
    monkeypatch.setenv("AMP_DEVICE", name)
    with pytest.raises((ValueError, FileNotFoundError), match="AMP_DEVICE"):
        device_of()


def tree():
    encoder = amp.nn.Sequential({"wi": linear_of(1), "wo": linear_of(1)})
    return amp.nn.Sequential({"encoder": encoder, "head": linear_of(1)})


def layers_in_fp32(called, **arguments):
    events = []
    with amp.observe(events.append), amp.auto_cast(**arguments):
        called(floats([1]))
    return [event.module for event in events if event.outputs[0].dtype == FP32]


@pytest.mark.parametrize(
    ("white", "black", "expected"),
    [
        ([], ["linear@*.wo"], ["encoder.wo"]),
        ([], ["*@encoder"], ["encoder.wi", "encoder.wo"]),
        (["linear@encoder.wi"], ["linear"], ["encoder.wo", "head"]),
    ],
)
def test_scoped_entries_reach_their_modules(white, black, expected):
    assert layers_in_fp32(tree(), custom_white_list=white, custom_black_list=black) == expected


def test_paths_start_at_model_which_a_nested_context_inherits():
    model = tree()
    assert layers_in_fp32(model[0], custom_black_list=["*@wo"]) == ["wo"]
    with amp.auto_cast(model=model):
        assert layers_in_fp32(model[0], custom_black_list=["*@encoder.wo"]) == ["encoder.wo"]


def test_a_scoped_entry_that_never_matched_warns():
    with pytest.warns(UserWarning, match="'linear@decoder' matched no op") as caught:
        layers_in_fp32(tree(), custom_black_list=["linear@decoder", "linear@head"])
    assert len(caught) == 1


def test_apply_casts_every_kind_of_method_from_its_first_call_of_a_module():
    class Model(amp.nn.Linear):
        def before_and_after(self):
            return product_dtype(), self(floats([1, 1])).dtype, product_dtype()

        def items(self):
            yield self.before_and_after()

        async def answer(self):
            return self.before_and_after()

        async def stream(self):
            yield self.before_and_after()

    async def awaited():
        return [await model.answer(), *[each async for each in model.stream()]]

    model = amp.apply(Model(2, 2), amp.Policy(dtype="bfloat16"))
    assert [model.before_and_after(), *model.items(), *asyncio.run(awaited())] == [(FP32, BF16, BF16)] * 4
    with amp.auto_cast(False):
        assert [model.before_and_after(), *model.items()] == [(FP32,) * 3] * 2
