"""What format 3 of a profile can say, and whose word each fact is."""

import numpy as np
import pytest
from helpers import BF16, DATA, FP16, FP32, run_python

import amp
from amp.policy.devices import get_profile
from amp.policy.profile_files import builtin_profiles

SAMPLE = DATA / "format-3" / "profile.toml"


def test_a_profile_of_format_3_opens_whole():
    profile = get_profile(SAMPLE)
    assert (profile.flushed_subnormals, profile.blind_finite_check) == ({FP16}, {FP32})
    assert profile.missing_backward_kernels == {FP16: {"sqrt"}}
    assert profile.arithmetic == {("matmul", FP32): "bfloat16", ("conv", FP32): "bfloat16"}


def test_an_op_with_no_backward_kernel_runs_in_fp32():
    decision = amp.Policy(SAMPLE).explain("sqrt", FP16)
    assert decision.dtype == FP32 and decision.reason.endswith("no float16 kernel for its backward pass")
    assert amp.Policy(SAMPLE, BF16).explain("sqrt", BF16).dtype == BF16


@pytest.mark.preview
@pytest.mark.parametrize(("device", "small"), [("gpu", 2.0**-16), (SAMPLE, 0.0)], ids=["kept", "flushed"])
def test_a_preview_flushes_subnormal_results_and_gradients(end, device, small):
    layer, x = end.linear_of(2.0**-8), end.floats([2.0**-8], [2.0**-6]).requires_grad_()
    with amp.auto_cast(device=device):
        out = layer(x)
        halved = end.floats(2.0**-14, dtype=FP16) * 0.25
        wide = end.floats(2.0**-14) * 0.25
    out.backward(end.floats([2.0**-8], [2.0**-6], dtype=FP16))
    assert end.numpy(out).tolist() == end.numpy(x.grad).tolist() == [[small], [2.0**-14]]
    assert (halved.item(), wide.item(), layer.weight.grad.item()) == (small, 2.0**-16, 2.0**-16 + 2.0**-12)


def test_a_pytorch_preview_rounds_fp32_operands_to_bf16(either_kernels):
    torch = pytest.importorskip("torch")
    x = torch.tensor([[1 + 2.0**-7 + 2.0**-9]])
    with amp.auto_cast(device=SAMPLE, custom_black_list={"matmul"}):
        assert [(each @ torch.ones(1, 1)).item() for each in (x, x.half())] == [1 + 2.0**-7] * 2


def test_plain_arrays_are_flushed_too():
    with amp.auto_cast(device=SAMPLE):
        assert (amp.asarray(np.full((1, 1), 2.0**-8, FP32)) @ np.full((1, 1), 2.0**-8, FP32)).item() == 0


@pytest.mark.parametrize(
    ("change", "topic"),
    [
        ('lists = { white = ["linear"], black = [] }', "lists"),
        ('lists.black.add = ["gelu"]', "lists"),
        ('dtypes = ["float16"]', "dtypes"),
        ('overflow = "saturate"', "overflow"),
        ('arithmetic.conv.float32 = "exact"', "arithmetic"),
        ("missing_kernels.float16 = []", "missing_kernels"),
        ('recipes = ["mxfp8"]', "recipes"),
    ],
)
def test_a_fact_that_a_profile_changes_loses_the_inherited_source(tmp_path, change, topic):
    (path := tmp_path / "chip.toml").write_text(f'extends = "gpu"\n{change}')
    sources = dict(get_profile(path).sources)
    assert sources.pop(topic) == "Changed by chip, which gives no source. The rest is as in gpu-ampere."
    assert sources == {key: text for key, text in get_profile("gpu").sources.items() if key != topic}
    path.write_text(f'extends = "gpu"\n{change}\nsources.{topic} = "Our lab."')
    assert get_profile(path).sources[topic] == "Our lab."


def test_each_built_in_profile_has_a_source_for_what_it_changes():
    texts = [(each.name, topic, text) for each in builtin_profiles() for topic, text in each.sources.items()]
    assert [each[:2] for each in texts if "no source" in each[2]] == []


def test_loading_the_front_end_asks_nothing_that_would_start_cuda():
    run_python("""
import torch

def refuse(*_, **__):
    raise AssertionError("this starts CUDA, after which a forked child cannot use it")

torch.cuda.is_available = torch.accelerator.is_available = torch.cuda.init = refuse
torch.accelerator.current_accelerator = lambda check_available=False: refuse() if check_available else None
import amp
model = amp.decorate(amp.apply(torch.nn.Linear(2, 2), amp.Policy(level="O2")), level="O2")
with amp.auto_cast():
    assert model(torch.ones(2)).dtype is torch.half
""")


@pytest.mark.parametrize(
    ("text", "describes_cpu"),
    [
        ('extends = "cpu"\nlists.black.add = ["gelu"]', True),
        ('extends = "cpu"\noverflow = "saturate"', False),
        ('extends = "cpu"\narithmetic.matmul.float32 = "tf32"', False),
        ('extends = "gpu-volta"\nname = "cpu"', False),
    ],
)
def test_a_profile_describes_the_cpu_while_it_keeps_the_numerics_of_cpu(tmp_path, text, describes_cpu):
    (path := tmp_path / "mine.toml").write_text(text)
    assert get_profile(path).describes_cpu is describes_cpu
