"""The two NumPy examples, against the plain programs that are left when their marked lines are removed."""

import functools
import re
import types

import numpy as np
import pytest
from helpers import FP16, FP32, FP64, ROOT

import amp

TEXT = " ".join((ROOT / "LICENSE").read_text("utf-8").split())
MARKED = re.compile(r"^( *)(.*)  # (casting|scaling)$", re.MULTILINE)


def source(name):
    return (ROOT / "examples" / f"{name}.py").read_text("utf-8")


def plain_source(name):
    return MARKED.sub(lambda line: f"{line[1]}if True:" if line[2].endswith(":") else "", source(name))


def load(name, plain=False):
    module = types.ModuleType(name)
    module.__file__ = str(ROOT / "examples" / f"{name}.py")
    exec(compile(plain_source(name) if plain else source(name), module.__file__, "exec"), vars(module))
    return module


def share_in_16_bits(run):
    flops = {FP16: 0, FP32: 0, FP64: 0}

    def count(event):
        if event.flops:
            flops[event.decision.dtype] += event.flops

    with amp.observe(count):
        run()
    return flops[FP16] / sum(flops.values()), sum(flops.values())


@pytest.mark.parametrize(("name", "scaling"), [("numpy_char_rnn", 4), ("numpy_gpt2", 0)])
def test_the_marked_lines_are_few_and_are_all_that_amp_adds(name, scaling):
    kinds = [line[3] for line in MARKED.finditer(source(name))]
    assert (kinds.count("casting"), kinds.count("scaling")) == (3, scaling)
    assert not re.search(r"\b(amp|scaler)\b", plain_source(name))


def test_every_product_of_the_rnn_is_seen_and_runs_in_16_bits():
    rnn = load("numpy_char_rnn")
    letters = len(set(TEXT))
    by_hand = 2 * rnn.LENGTH * rnn.BATCH * rnn.HIDDEN * (5 * letters + 3 * rnn.HIDDEN)
    assert share_in_16_bits(lambda: rnn.train(TEXT, 1)) == (1, by_hand)


@functools.cache
def float64_losses(steps):
    params, losses = load("numpy_char_rnn", plain=True).train(TEXT, steps)
    assert {(type(each), each.dtype) for each in params.values()} == {(np.ndarray, FP64)}
    return losses


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", ["cpu", "gpu", "xpu", "npu-910"])
@pytest.mark.parametrize("steps", [25, pytest.param(300, marks=pytest.mark.slow)])
def test_the_rnn_ends_where_its_float64_run_does(device, steps):
    amp.set_device(device)
    rnn = load("numpy_char_rnn")
    params, losses = rnn.train(TEXT, steps)
    expected = float64_losses(steps)
    assert expected[-1] < 0.75 * expected[0]
    assert losses[-1] == pytest.approx(expected[-1], rel=0.02)
    assert {(type(each), each.dtype) for each in params.values()} == {(amp.Array, FP32)}
    assert len(rnn.sample(params, sorted(set(TEXT)), 50)) == 51


@pytest.mark.download
def test_gpt2_picks_the_tokens_that_fp32_does():
    gpt2, plain = load("numpy_gpt2"), load("numpy_gpt2", plain=True)
    params, ids = gpt2.load_weights(), gpt2.load_tokenizer().encode(TEXT).ids[:256]
    expected = plain.forward(plain.load_weights(), ids)
    logits = gpt2.forward(params, ids)
    assert (expected.dtype, logits.dtype) == (FP32, FP16)
    assert np.mean(logits.argmax(-1) == expected.argmax(-1)) >= 0.95
    by_hand = 2 * 32 * 768 * (6 * (12 * 768 + 2 * 32) + 50257)
    assert share_in_16_bits(lambda: gpt2.forward(params, ids[:32])) == (1, by_hand)


@pytest.mark.download
def test_the_plain_gpt2_is_that_of_transformers():
    import torch
    import transformers

    plain = load("numpy_gpt2", plain=True)
    ids = plain.load_tokenizer().encode(TEXT).ids[:16]
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(plain.MODEL)(torch.tensor([ids])).logits[
            0
        ]
    np.testing.assert_allclose(plain.forward(plain.load_weights(), ids), expected.numpy(), atol=2e-3)
