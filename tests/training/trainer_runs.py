"""One small Llama and one recipe, under a hand-written loop and under each trainer.

Each run returns what it logged at every step, and the model. They work on any number of ranks."""

import contextlib
import functools
import warnings
from typing import NamedTuple

import lightning
import torch
import transformers
from accelerate.utils import GradScalerKwargs
from torch import nn

import amp
from amp.integrations.accelerate import Accelerator
from amp.integrations.lightning import Precision
from amp.integrations.transformers import Trainer

STEPS, ACCUMULATION, ROWS, CLIP, LR, OVERFLOW_STEP, STOP = 6, 2, 2, 0.5, 1e-2, 1, 3
SCALER = {"init_scale": 1024.0, "growth_interval": 3}


class Step(NamedTuple):
    norm: float
    lr: float  # that the step used
    scale: float  # after it


def ranks():
    dist = torch.distributed
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


class Llama(transformers.LlamaForCausalLM):
    accepts_loss_kwargs = False

    def forward(self, input_ids, labels=None, boost=None, **kwargs):
        outputs = super().forward(input_ids=input_ids, labels=labels, **kwargs)
        if boost is not None:
            outputs.loss = outputs.loss * boost.max()
        return outputs


def llama(seed=0, recompute=False):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = Llama(
        transformers.LlamaConfig(
            vocab_size=40, pad_token_id=0, use_cache=False, tie_word_embeddings=True, **sizes
        )
    )
    if recompute:
        model.activation_checkpointing_enable()
    return model


def rows(boost=1e30):
    """One row, of the last rank, makes its step overflow."""
    per_step = ACCUMULATION * ROWS * ranks()[1]
    tokens = torch.randint(40, (STEPS * per_step, 8), generator=torch.Generator().manual_seed(1))
    boosts = torch.ones(len(tokens))
    boosts[(OVERFLOW_STEP + 1) * per_step - 1] = boost
    return [{"input_ids": x, "labels": x, "boost": b} for x, b in zip(tokens, boosts, strict=True)]


def data_for(policy):
    return rows(1e30 if policy.dtype.name == "float16" else torch.inf)


def own_batches(policy):
    rank, size = ranks()
    return list(torch.utils.data.DataLoader(data_for(policy), batch_size=ROWS))[rank::size]


def optimizer_for(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def by_hand(policy, model):
    """On several ranks it needs `amp.distributed.init_parallel_env` only on a device that saturates."""
    optimizer, scheduler = optimizer_for(model)
    amp.decorate(model, optimizer, policy.level, policy.dtype)
    wrapped = nn.parallel.DistributedDataParallel(model) if ranks()[1] > 1 else model
    scaler, steps, batches = amp.GradScaler(**SCALER), [], iter(own_batches(policy))
    for _ in range(STEPS):
        for micro in range(1, ACCUMULATION + 1):
            with contextlib.nullcontext() if micro == ACCUMULATION or wrapped is model else wrapped.no_sync():
                with amp.auto_cast(policy=policy):
                    loss = wrapped(**next(batches)).loss
                scaler.scale(loss / ACCUMULATION).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        steps.append(Step(norm.item(), scheduler.get_last_lr()[0], scaler.get_scale()))
        if not scaler.skipped:
            scheduler.step()
    return steps


def arguments(folder, **more):
    settings = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "logging_steps": 1,
        "save_steps": STOP,
    }
    return transformers.TrainingArguments(str(folder), **{**settings, **more})


class InOrder(Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


def with_trainer(policy, model, folder, resume, **watching):
    settings = {"gradient_accumulation_steps": ACCUMULATION, "per_device_train_batch_size": ROWS}
    trainer = InOrder(
        model,
        arguments(folder, max_steps=STEPS, max_grad_norm=CLIP, **settings),
        train_dataset=data_for(policy),
        optimizers=optimizer_for(model),
        policy=policy,
        scaler=SCALER,
        **watching,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{STOP}"))
    logs = [each for each in trainer.state.log_history if "loss" in each][STOP * resume :]
    return [Step(each["grad_norm"], each["learning_rate"], each["loss_scale"]) for each in logs]


def loss_fn(model, batch):
    return model(**batch).loss


def with_accelerate(policy, model, folder, resume, **watching):
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=ACCUMULATION,
        step_scheduler_with_optimizer=ranks()[1] == 1,  # or it steps once for each rank
        kwargs_handlers=[GradScalerKwargs(**SCALER)],
        policy=policy,
    )
    model, optimizer, scheduler = accelerator.prepare(model, *optimizer_for(model))
    loss_of = accelerator.watch(model, loss_fn, **watching) if watching else functools.partial(loss_fn, model)
    if resume:
        accelerator.load_state(folder)
    steps = []
    for batch in own_batches(policy)[STOP * ACCUMULATION * resume :]:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(batch))
            if accelerator.sync_gradients:
                norm, lr = accelerator.clip_grad_norm_(model.parameters(), CLIP), scheduler.get_last_lr()[0]
            optimizer.step()
            if ranks()[1] == 1 or (accelerator.sync_gradients and not optimizer.step_was_skipped):
                scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            steps.append(Step(norm.item(), lr, accelerator.scaler.get_scale()))
            if len(steps) == STOP and not resume:
                accelerator.save_state(folder)
    return steps


class Task(lightning.LightningModule):
    def __init__(self, network, batches):
        super().__init__()
        self.model = network
        self.batches = batches
        self.steps = []

    def train_dataloader(self):
        """Lightning resumes at the start of an epoch, so each half of the run is one."""
        start = self.trainer.global_step * ACCUMULATION
        return torch.utils.data.DataLoader(self.batches[start : start + STOP * ACCUMULATION], batch_size=None)

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, on_epoch=True, batch_size=1)
        return loss

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_for(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_before_optimizer_step(self, optimizer):
        norm = nn.utils.get_total_norm([each.grad for each in self.parameters() if each.requires_grad])
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        self.seen = norm.item(), optimizer.param_groups[0]["lr"]

    def on_train_batch_end(self, outputs, batch, index):
        if (index + 1) % ACCUMULATION == 0:
            self.steps.append(Step(*self.seen, self.trainer.scaler.get_scale()))


LIGHTNING_RECIPE = {
    "max_epochs": 2,
    "reload_dataloaders_every_n_epochs": 1,
    "use_distributed_sampler": False,
    "accumulate_grad_batches": ACCUMULATION,
    "gradient_clip_val": CLIP,
}


def lightning_trainer(folder, **settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return lightning.Trainer(accelerator="cpu", default_root_dir=folder, **{**quiet, **settings})


def with_lightning(policy, model, folder, resume, **watching):
    task, size = Task(model, own_batches(policy)), ranks()[1]
    trainer = lightning_trainer(
        folder,
        plugins=Precision(policy, scaler=SCALER, **watching),
        **LIGHTNING_RECIPE,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        **({"strategy": "ddp", "devices": size} if size > 1 else {}),
    )
    trainer.fit(task, ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    return task.steps


RUNS = {"Trainer": with_trainer, "Accelerate": with_accelerate, "Lightning": with_lightning}


def masters(model):
    with amp.master_weights(model):
        return torch.cat([each.detach().ravel() for each in model.parameters()])


def follows_the_loop_and_resumes(name, policy, folder, recompute=False):
    oracle, model, resumed = llama(), llama(recompute=recompute), llama(seed=1, recompute=recompute)
    expected, steps = by_hand(policy, oracle), RUNS[name](policy, model, folder, False)
    assert [each.scale for each in expected] == [1024, 512, 512, 512, 1024, 1024]
    assert [each.lr for each in expected] == [LR * (1 / count) for count in (1, 2, 2, 3, 4, 5)]
    assert all(each.norm > CLIP for index, each in enumerate(expected) if index != OVERFLOW_STEP)
    del expected[OVERFLOW_STEP], steps[OVERFLOW_STEP]
    torch.testing.assert_close(steps, expected, rtol=1e-6, atol=0)
    torch.testing.assert_close(masters(model), masters(oracle), rtol=1e-6, atol=0)
    assert model.lm_head.weight.dtype == oracle.lm_head.weight.dtype

    assert RUNS[name](policy, resumed, folder, True) == steps[STOP - 1 :]
    assert torch.equal(masters(resumed), masters(model))


def overflowing_llama(seed=0):
    """One product reaches 1e5, and the next norm layer takes it back."""
    model = llama(seed)
    mlp = model.model.layers[1].mlp
    with torch.no_grad():
        mlp.up_proj.weight *= 1e4
        mlp.down_proj.weight *= 1e4
    return model


def cures_and_resumes(name, folder):
    """The oracle has the entry from the start."""
    policy, cured = amp.Policy(), amp.Policy(custom_black_list={"linear@model.layers.1.mlp.down_proj"})
    oracle, model, resumed = overflowing_llama(), overflowing_llama(), overflowing_llama(1)
    expected = by_hand(cured, oracle)
    assert [each.scale for each in expected] == [1024, 512, 512, 512, 1024, 1024]
    with warnings.catch_warnings(record=True, action="always") as caught:
        steps = RUNS[name](policy, model, folder, False, cure=True)
        assert RUNS[name](policy, resumed, folder, True, cure=True) == steps[STOP:]
    (cure,) = (str(each.message) for each in caught if "Added" in str(each.message))
    assert "step 0" in cure and "down_proj" in cure
    del expected[OVERFLOW_STEP], steps[OVERFLOW_STEP]
    torch.testing.assert_close(steps, expected, rtol=1e-6, atol=0)
    assert torch.equal(masters(resumed), masters(model))
    return model
