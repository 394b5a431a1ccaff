"""A training run whose activations grow until they leave fp16's range, near step 100."""

import numpy as np
from helpers import randn
from planted import WIDTH, kit, linear, module

import amp


def seed(frontend, value):
    (amp if frontend == "numpy" else kit(frontend).ops).manual_seed(value)


def build(frontend, grow=True):
    """The gain is part of the batch. Which step overflows first depends on the dropout mask."""
    k = kit(frontend)

    def forward(m, batch):
        x, gain = batch
        hidden = m.drop(m.statistics(m.first(x)))
        return m.head(k.ops.tanh(m.norm(m.wide(hidden * gain))))

    model = module(
        k,
        forward,
        first=linear(k, 0),
        statistics=k.nn.BatchNorm1d(WIDTH),
        drop=k.nn.Dropout(0.2),
        wide=linear(k, 1, 100.0),
        norm=k.nn.LayerNorm(WIDTH),
        head=linear(k, 2),
    )
    teacher = randn(WIDTH, WIDTH, seed=3) / np.float32(WIDTH**0.5)

    def batch_at(step, rank=0):
        x = randn(32, WIDTH, seed=1000 * rank + step + 10)
        return k.tensor(x), min(1.05**step, 2000.0) if grow else 1.0, k.tensor(x @ teacher)

    return model, lambda model, batch: k.F.mse_loss(model(batch[:2]), batch[2]), batch_at


def optimizer_for(frontend, model):
    optim = amp.optim if frontend == "numpy" else kit(frontend).ops.optim
    return optim.SGD(model.parameters(), lr=0.2)


def train(frontend, model, forward, batches):
    """The losses, and the steps that the scaler skipped."""
    optimizer, scaler = optimizer_for(frontend, model), amp.GradScaler(init_loss_scaling=1024)
    losses, skipped = [], []
    for step, batch in enumerate(batches):
        loss = forward(batch)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
        skipped += [step] * scaler.skipped
    return losses, skipped
