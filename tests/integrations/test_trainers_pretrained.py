"""Pretrained models through the trainers: google/flan-t5-small, whose loss is NaN in fp16, and distilgpt2."""

import functools
import math
import pydoc_data.topics
import runpy

import peft
import pytest
import transformers
from helpers import ROOT

import amp
from amp.integrations.transformers import Seq2SeqTrainer, Trainer

pytestmark = pytest.mark.download
EXAMPLE = runpy.run_path(str(ROOT / "examples" / "flan_t5.py"))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "policy.toml"
    model, loss_fn, batches = EXAMPLE["build"]()
    amp.tune(model, loss_fn, batches[:2], policy=amp.Policy("gpu")).policy.save(path)
    return path


def fine_tune(policy, folder, steps, lora=False):
    model, tokenizer = EXAMPLE["build"]()[0], transformers.AutoTokenizer.from_pretrained(EXAMPLE["NAME"])
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", r=8, lora_alpha=32))
    data = [tokenizer(source, text_target=target) for source, target in EXAMPLE["PAIRS"]]
    settings = {"use_cpu": True, "save_strategy": "no", "logging_steps": 1, "logging_nan_inf_filter": False}
    trainer = Seq2SeqTrainer(
        model,
        transformers.Seq2SeqTrainingArguments(
            folder,
            max_steps=steps,
            learning_rate=2e-3 if lora else 3e-4,
            predict_with_generate=True,
            **settings,
        ),
        transformers.DataCollatorForSeq2Seq(tokenizer),
        data,
        data,
        policy=policy,
    )
    before = trainer.evaluate(max_length=4)["eval_loss"]
    trainer.train()
    result = trainer.predict(data, max_length=6)
    print(
        before,
        result.metrics["test_loss"],
        [each for each in trainer.state.log_history if "loss" in each][-1],
    )
    return (
        before,
        result.metrics["test_loss"],
        tokenizer.decode(result.predictions[0], skip_special_tokens=True),
    )


def test_the_default_policy_gives_nan(tmp_path):
    before, after, _ = fine_tune(amp.Policy("gpu"), tmp_path, steps=1)
    assert math.isnan(before) and math.isnan(after)


@pytest.mark.parametrize("lora", [False, True])
def test_the_tuned_policy_trains(tuned, lora, tmp_path):
    before, after, text = fine_tune(tuned, tmp_path, steps=12, lora=lora)
    assert after < 0.75 * before
    assert text.startswith("Das Haus ist")


def test_distilgpt2_fine_tunes_at_o2_under_schedule_free_adamw_as_in_fp32(tmp_path):
    name = "distilbert/distilgpt2"
    text = "".join(pydoc_data.topics.topics.values())[:40_000]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    rows = [{"input_ids": each, "labels": each} for each in tokens[: 80 * 48].view(80, 48)]
    held_out, training = rows[::5], [row for index, row in enumerate(rows) if index % 5]
    settings = {"use_cpu": True, "save_strategy": "no", "per_device_train_batch_size": 4, "max_steps": 16}
    settings |= {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "learning_rate": 2e-4}
    losses = []
    for kind in (
        transformers.Trainer,
        functools.partial(Trainer, policy=amp.Policy(level="O2", dtype="bfloat16")),
    ):
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
        trainer = kind(model, transformers.TrainingArguments(tmp_path, **settings), None, training, held_out)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        losses.append(trainer.evaluate()["eval_loss"])
        print(before, losses[-1])
        assert losses[-1] < 0.9 * before
    assert losses[1] == pytest.approx(losses[0], rel=0.01)
