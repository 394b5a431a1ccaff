"""What a policy really does to a case: train or serve it over several seeds, and compare with fp32."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

import amp
from verdict_suite.case import Case, Serving, Task, Training, Truth

SEEDS = (0, 1, 2)
HARMED_RATIO, HEALTHY_RATIO = 1.5, 1.15
TEST_SEED, TEST_BATCHES = 1000, 8


def judge(scores: Sequence[float], reference: Sequence[float], slack: float) -> Truth:
    """The one rule, on each seed's metric under a policy and in fp32.

    Healthy: the median is within 1.15 times fp32's plus the slack, or no worse than fp32's worst seed.
    Harmed: it is worse than that seed and over 1.5 times fp32's plus the slack, or is not finite.
    Unclear: anything between, or fp32 itself is not finite.
    """
    if not all(map(math.isfinite, reference)):
        return "unclear"
    median, expected = statistics.median(scores), statistics.median(reference)
    if median <= max(HEALTHY_RATIO * expected + slack, *reference):
        return "healthy"
    return "harmed" if median > HARMED_RATIO * expected + slack else "unclear"


def measure(case: Case, policy: amp.Policy | None, loss_scale: float | None = None) -> list[float]:
    """Each seed's metric on unseen batches, with inf for NaN. No policy means fp32."""
    scores = []
    for seed in SEEDS:
        task = case.build(seed)
        if isinstance(task, Training):
            train(task, policy, loss_scale)
        torch.manual_seed(TEST_SEED + seed)
        task.model.eval()
        score = statistics.fmean(_score(task, policy) for _ in range(TEST_BATCHES))
        scores.append(score if math.isfinite(score) else math.inf)
    return scores


def prepare(task: Training, policy: amp.Policy | None) -> torch.optim.Optimizer:
    """Make the optimizer, and store the weights in 16 bits if the task does that."""
    optimizer = task.optimizer()
    if policy is not None and task.stores_16_bits:
        amp.decorate(task.model, optimizer, level="O2", dtype=policy.dtype, master_weight=False)
    return optimizer


def train(task: Training, policy: amp.Policy | None = None, loss_scale: float | None = None) -> None:
    """Adam with a linear decay, on a fresh batch each step. fp16, or a scale other than 1, gets a scaler."""
    optimizer = prepare(task, policy)
    is_fp16 = policy is not None and policy.dtype.name == "float16"
    scaler = amp.GradScaler(
        enable=is_fp16 or loss_scale not in (None, 1), init_loss_scaling=loss_scale or 65536.0
    )
    for step in range(task.steps):
        optimizer.param_groups[0]["lr"] = task.rate * (1 - step / task.steps)
        batch = task.batch()
        with _casting(task.model, policy):
            loss = task.loss(task.model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def _score(task: Task, policy: amp.Policy | None) -> float:
    """A trained model is used under the policy that it was trained under."""
    batch = task.batch()
    with torch.no_grad():
        with _casting(task.model, policy):
            if not isinstance(task, Serving):
                return float((task.metric or task.loss)(task.model, batch))
            outputs = task.serve(task.model, batch)
        return float(task.metric(outputs, batch))


def _casting(model: nn.Module, policy: amp.Policy | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if policy is None else amp.auto_cast(policy=policy, model=model)
