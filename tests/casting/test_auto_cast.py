"""The arguments of `auto_cast`, and how it finds its device."""

import numpy as np
import pytest
from helpers import BF16, FP16, FP64, product_dtype

import amp
from amp.policy import active

pytestmark = pytest.mark.filterwarnings("error")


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


def test_a_misspelt_or_bare_list_is_an_error():
    with pytest.raises(ValueError, match="did you mean 'gelu'"):
        amp.auto_cast(custom_black_list={"geluu"})
    with pytest.raises(TypeError, match=r"write \{'gelu'\}"):
        amp.auto_cast(custom_black_list="gelu")
