"""Unmodified Hugging Face models, against their own fp32 runs."""

import copy
import math
import runpy
import subprocess
import sys

import pytest
import torch
from helpers import ROOT

import amp
from amp.frontends.events import observe

transformers = pytest.importorskip("transformers")

FIX = {"linear@encoder.block.*.wo"}
DEVICES = ["gpu", "xpu", "npu"]


@pytest.fixture(scope="module")
def t5():
    name = "google/flan-t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    source, target = "translate English to German: The house is wonderful.", "Das Haus ist wunderbar."
    batch = tokenizer(source, text_target=target, return_tensors="pt")
    return transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval(), batch


@pytest.mark.download
@torch.no_grad()
def test_one_scoped_entry_makes_t5_work_in_fp16(t5):
    model, batch = t5
    exact = model(**batch).loss.item()
    with amp.auto_cast(device="gpu"):
        assert not math.isfinite(model(**batch).loss.item())
    with amp.auto_cast(device="gpu", custom_black_list=FIX):
        assert model(**batch).loss.item() == pytest.approx(exact, rel=0.005)


@pytest.mark.download
def test_scoped_entries_hold_under_generate(t5):
    model, batch = t5
    exact = model.generate(batch["input_ids"], max_new_tokens=8)
    with amp.auto_cast(device="gpu", custom_black_list=FIX, model=model):
        assert torch.equal(model.generate(batch["input_ids"], max_new_tokens=8), exact)


@pytest.mark.download
@pytest.mark.filterwarnings("ignore:.*overflowed in the forward")
def test_t5_pairs_up_op_by_op_and_shows_its_saturation(t5):
    model, batch = t5

    def run(**settings):
        events = []
        with observe(lambda e: events.append((e.op, e.module, e.saturated))), amp.auto_cast(**settings):
            model(**batch)
        return events

    exact, low, saturating = run(enable=False), run(device="gpu"), run(device="npu-910")
    assert low == exact and [each[:2] for each in saturating] == [each[:2] for each in exact]
    first = next(module for op, module, saturated in saturating if saturated and op == "linear")
    assert first == "encoder.block.6.layer.1.DenseReluDense.wo"


def losses(pretrained, batch, learning_rate, **settings):
    torch.manual_seed(0)
    model, history = copy.deepcopy(pretrained), []
    optimizer, scaler = torch.optim.SGD(model.parameters(), learning_rate), amp.GradScaler(init_scale=256.0)
    for _ in range(4):
        with amp.auto_cast(**settings):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        history.append(loss.item())
    assert scaler.skipped_steps == 0
    return history


def assert_tracks_fp32(model, batch, learning_rate):
    exact = losses(model, batch, learning_rate, enable=False)
    assert exact[-1] < 0.9 * exact[0]
    for device in DEVICES:
        low = losses(model, batch, learning_rate, device=device)
        assert low == pytest.approx(exact, rel=0.02), device


@pytest.mark.download
def test_distilgpt2_tracks_fp32():
    name = "distilbert/distilgpt2"
    text = "The city council met on Tuesday and voted to build a new library near the river."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
    assert_tracks_fp32(model, {"input_ids": tokens, "labels": tokens}, 2e-3)


@pytest.mark.download
def test_resnet_tracks_fp32():
    """BatchNorm is frozen, as is usual on small batches. With the statistics of four synthetic images,
    fp32 does not even track itself once the input is rounded to fp16."""
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    torch.manual_seed(0)
    octaves = [torch.randn(4, 3, side, side) for side in (2, 4, 8, 16, 32, 64, 96)]
    images = sum(torch.nn.functional.interpolate(each, size=96, mode="bilinear") for each in octaves) / 2
    assert_tracks_fp32(model, {"pixel_values": images, "labels": torch.arange(4)}, 2e-5)


@pytest.mark.download
def test_the_example_lowers_the_loss():
    script = ROOT / "examples/finetune_hf.py"
    output = subprocess.run(
        [sys.executable, script, "--steps", "4"], capture_output=True, text=True, check=True
    )
    before, after = (float(line.split()[-1]) for line in output.stdout.splitlines() if "mean loss" in line)
    assert after < before


def tiny_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, attention_dropout=0.1, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config).train(), torch.randint(32, (2, 6))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_the_same_bits(reentrant):
    (model, tokens), runs = tiny_llama(), []
    for _ in range(2):
        torch.manual_seed(1)
        model.zero_grad()
        with amp.auto_cast(device="gpu", dtype="bfloat16", custom_black_list={"linear@*.1.mlp"}):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        runs.append([each.grad for each in model.parameters()])
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert all(map(torch.equal, *runs))


def test_a_guard_that_transformers_enters_only_under_autocast_is_honoured():
    sizes = {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(reorder_and_upcast_attn=True, attn_implementation="eager", **sizes)
    model, events = transformers.GPT2Model(config), []
    with observe(events.append), amp.auto_cast():
        model(torch.randint(32, (2, 6)))
    scores, weighted = (e for e in events if (e.op, e.module) == ("matmul", "h.0.attn"))
    assert (scores.outputs[0].dtype, weighted.outputs[0].dtype) == (torch.float32, torch.float16)


@pytest.mark.download
def test_distilgpt2_learns_real_text_as_in_fp32():
    example = runpy.run_path(str(ROOT / "examples" / "finetune_gpt2.py"))
    held_out, training = example["batches_of"]("\n".join(example["topics"].values()), 5).split([2, 3])
    losses = []
    for context in (amp.auto_cast(False), amp.auto_cast(dtype="bfloat16")):
        model = example["AutoModelForCausalLM"].from_pretrained(example["MODEL"])
        before = example["held_out_loss"](model, held_out)
        example["fine_tune"](model, training, context, amp.GradScaler(False), float("inf"))
        losses.append(example["held_out_loss"](model, held_out))
    assert losses[0] < before
    assert losses[1] - before == pytest.approx(losses[0] - before, rel=0.05)
