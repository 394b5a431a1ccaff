"""The model, optimizer and scaler that a config describes, and one rank's steps with them."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import Any

import numpy as np
from config import Config
from data import Batch, Images

import amp
import amp.distributed as dist
import amp.nn.functional as F


def learning_rate(settings: Config, step: int, steps_per_epoch: int, epochs: int) -> float:
    """Return the rate: a linear warm-up, if any, and then half a cosine that moves with every batch."""
    peak: float = settings["params"]["lr"]
    warmup: int = round(settings["params"]["warmup_epoch"] * steps_per_epoch)
    if step < warmup:
        return peak * (step + 1) / warmup
    if settings["function"] == "Constant":
        return peak
    return peak * (1 + math.cos(math.pi * (step - warmup) / (steps_per_epoch * epochs - warmup))) / 2


def device_of(config: Config) -> str:
    """Return the profile. `use_xpu` and its like name a family, within which the launcher may choose."""
    family = next((kind for kind in ("gpu", "xpu", "npu") if config[f"use_{kind}"]), "")
    return str(
        config["AMP"]["device"] or (amp.get_device() if amp.get_device().startswith(family) else family)
    )


def loss_of(model: Any, batch: Batch) -> Any:
    return F.cross_entropy(model(batch[0]), batch[1])


def _optimizer(model: amp.nn.Module, config: Config) -> amp.optim.Optimizer:
    settings = config["OPTIMIZER"]
    shared = {
        "lr": config["LEARNING_RATE"]["params"]["lr"],
        "weight_decay": settings["regularizer"]["factor"],
    }
    if settings["function"] == "AdamW":
        return amp.optim.AdamW(model.parameters(), **shared)
    return amp.optim.SGD(model.parameters(), momentum=settings["params"]["momentum"], **shared)


class Trainer:
    def __init__(self, model: amp.nn.Module, config: Config) -> None:
        settings = config["AMP"]
        level = settings["level"] if settings["use_amp"] else "O0"
        lists = settings["custom_white_list"], settings["custom_black_list"]
        self.policy = amp.Policy(device_of(config), settings["dtype"], level, *lists, settings["use_promote"])
        self.casting = amp.auto_cast(policy=self.policy)
        self.optimizer = _optimizer(model, config)
        amp.decorate(model, self.optimizer, level, settings["dtype"], save_dtype="float32")
        self.scaler = amp.GradScaler(
            enable=level != "O0",
            init_loss_scaling=settings["scale_loss"],
            use_dynamic_loss_scaling=settings["use_dynamic_loss_scaling"],
        )
        self.model = amp.DataParallel(model)
        self._parts: int = config["accumulate_steps"]
        self._casts_in_validation = settings["use_fp16_test"] or level == "O2"

    @property
    def state(self) -> dict[str, Any]:
        scaler = {"scaler": self.scaler} if self.scaler.is_enabled() else {}
        return {"model": self.model, "optimizer": self.optimizer, **scaler}

    def _split(self, batch: Batch) -> list[Batch]:
        return list(zip(np.split(batch[0], self._parts), np.split(batch[1], self._parts), strict=True))

    def fit_memory(self, batch: Batch, budget: int) -> object:
        part = self._split(batch)[0]
        with self.casting, self.model.no_sync():  # its trial steps are each rank's own
            return amp.memory_optimize(self.model, loss_of, part, budget, optimizer=self.optimizer)

    def step(self, batch: Batch, rate: float) -> float:
        """Take one step from this rank's share of a batch, and return that share's loss."""
        total = 0.0
        for position, part in enumerate(self._split(batch), 1):
            with self.model.no_sync() if position < self._parts else nullcontext():
                with self.casting:
                    loss = loss_of(self.model, part) / self._parts
                self.scaler.scale(loss).backward()
            total += loss.item()
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return total

    def average_statistics(self) -> None:
        """Average BatchNorm's statistics over the ranks, since validation and checkpoints need one set."""
        for buffer in self.model.buffers():
            dist.all_reduce(buffer, "avg" if buffer.dtype.kind == "f" else "max")

    def validate(self, images: Images, topk: int) -> list[float]:
        """Return the loss, and the top-1 and top-k accuracies, over the images of all ranks."""
        totals = np.zeros(3)
        self.model.eval()
        with amp.no_grad(), self.casting if self._casts_in_validation else nullcontext():
            for x, labels in images.in_order(dist.get_rank(), dist.get_world_size()):
                logits = self.model(x).float()
                hits = np.argsort(-logits.numpy(), axis=1, kind="stable")[:, :topk] == labels[:, None]
                totals += F.cross_entropy(logits, labels).item() * len(labels), hits[:, 0].sum(), hits.sum()
        self.model.train()
        return [float(total) / len(images) for total in dist.all_reduce(totals)]
