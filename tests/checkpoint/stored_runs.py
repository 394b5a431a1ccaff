"""Short runs at O2 that stop half-way, in each way that a user stores one.

`tests/data/hidden-masters/` holds what they wrote while a decorated weight was 16-bit and its optimizer held
the master. Each run takes a folder, and gives the weights at the stop and at the end."""

import lightning
import torch
import transformers
from torch import nn

import amp
from amp.integrations.accelerate import Accelerator
from amp.integrations.lightning import Precision
from amp.integrations.transformers import Trainer

POLICY = amp.Policy(level="O2", dtype="bfloat16")
STOP, END = 2, 4
ROW = {"x": torch.linspace(-1, 1, 3)}
BATCH = {"x": ROW["x"][None]}


class Network(nn.Module):
    def __init__(self, seed, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.Linear(4, 2)).to(dtype)

    def forward(self, x):
        return {"loss": (self.layers(x).float() - 1).square().mean()}


def weights(model):
    with amp.master_weights(model):
        return [value for each in model.parameters() for value in each.detach().flatten().tolist()]


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=1e-3)


def by_hand(save, load):
    def run(folder, resume):
        model = Network(resume)
        amp.decorate(model, optimizer := adam(model), level="O2", dtype="bfloat16")
        if resume:
            load(model, optimizer, folder)
        for step in range(STOP * resume, END):
            if step == STOP:
                stopped = weights(model)
                if not resume:
                    save(model, optimizer, folder)
            with amp.auto_cast(policy=POLICY):
                model(**BATCH)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
        return stopped, weights(model)

    return run


def _state_dicts(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def _load_state_dicts(model, optimizer, folder):
    state = torch.load(folder / "run.pt")
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


def _amp_load(model, optimizer, folder):
    amp.load(folder / "run.safetensors", into={"model": model, "optimizer": optimizer})


def with_accelerate(folder, resume):
    """The model comes in 16 bits, so only the optimizer's file has its masters."""
    accelerator, model = Accelerator(cpu=True, policy=POLICY), Network(resume, torch.bfloat16)
    model, optimizer = accelerator.prepare(model, adam(model))
    if resume:
        accelerator.load_state(folder)
    for step in range(STOP * resume, END):
        if step == STOP:
            stopped = weights(model)
            if not resume:
                accelerator.save_state(folder)
        accelerator.backward(model(**BATCH)["loss"])
        optimizer.step()
        optimizer.zero_grad()
    return stopped, weights(model)


def with_trainer(folder, resume):
    model, seen = Network(resume, torch.bfloat16), {}

    class Recorder(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            seen[state.global_step] = weights(model)

        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == STOP

    settings = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(str(folder), max_steps=END, learning_rate=1e-3, **settings)
    trainer = Trainer(model, arguments, train_dataset=[ROW] * 32, callbacks=[Recorder], policy=POLICY)
    trainer.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{STOP}"))
    return seen[STOP], weights(model)


def with_lightning(folder, resume):
    seen = {}

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network(resume, torch.bfloat16)

        def on_train_batch_start(self, *_):
            seen[self.global_step] = weights(self)

        def on_train_epoch_end(self):
            if self.global_step == STOP:
                self.trainer.save_checkpoint(folder / "run.ckpt")

        def training_step(self, batch):
            return self.network(**batch)["loss"]

        def configure_optimizers(self):
            return adam(self)

    quiet = dict.fromkeys(
        ("enable_progress_bar", "enable_model_summary", "enable_checkpointing", "logger"), False
    )
    trainer = lightning.Trainer(accelerator="cpu", plugins=Precision(POLICY), max_steps=END, **quiet)
    batches = torch.utils.data.DataLoader([ROW] * STOP)
    trainer.fit(task := Task(), batches, ckpt_path=folder / "run.ckpt" if resume else None)
    return seen[STOP], weights(task)


RUNS = {
    "torch-save": by_hand(
        lambda *run: torch.save(_state_dicts(*run[:2]), run[2] / "run.pt"), _load_state_dicts
    ),
    "amp-save": by_hand(
        lambda model, optimizer, folder: amp.save(
            {"model": model, "optimizer": optimizer}, folder / "run.safetensors"
        ),
        _amp_load,
    ),
    "amp-save-of-state-dicts": by_hand(
        lambda *run: amp.save(_state_dicts(*run[:2]), run[2] / "run.safetensors"), _amp_load
    ),
    "accelerate": with_accelerate,
    "trainer": with_trainer,
    "lightning": with_lightning,
}
