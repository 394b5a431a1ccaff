"""Seeded models with one planted fault each, built the same way on both front ends."""

import types

import numpy as np
import pytest
from helpers import randn

import amp
import amp.nn.functional

WIDTH = 16


def kit(name):
    if name == "numpy":
        return types.SimpleNamespace(nn=amp.nn, F=amp.nn.functional, ops=amp, tensor=amp.tensor)
    torch = pytest.importorskip("torch")
    return types.SimpleNamespace(nn=torch.nn, F=torch.nn.functional, ops=torch, tensor=torch.tensor)


def linear(k, seed, gain=1.0, bias=0.0):
    layer = k.nn.Linear(WIDTH, WIDTH)
    weight = randn(WIDTH, WIDTH, seed=seed) * np.float32(gain / WIDTH**0.5)
    layer.load_state_dict({"weight": k.tensor(weight), "bias": k.tensor(np.full(WIDTH, bias, np.float32))})
    return layer


def module(k, function, **children):
    class Part(k.nn.Module):
        def __init__(self):
            super().__init__()
            for name, child in children.items():
                self.add_module(name, child)

        def forward(self, x):
            return function(self, x)

    return Part()


def healthy(k, seed):
    return module(k, lambda m, x: x + 0.2 * k.ops.tanh(m.fc(x)), fc=linear(k, seed))


def forward_overflow(k, seed):
    return module(k, lambda m, x: m.norm(m.fc(x)), fc=linear(k, seed, 1e5), norm=k.nn.LayerNorm(WIDTH))


def backward_overflow(k, seed):
    """Behind the product the gradient is so large that fp16 holds it at no scale of 1 or more."""
    return module(k, lambda m, x: x + k.ops.tanh(m.fc(x) * 0.0 * 3e7), fc=linear(k, seed))


def steep(k, seed):
    """Its gradient overflows at a scale of 65536, and fits at a smaller one."""
    return module(k, lambda m, x: m.fc(x) * 1000.0, fc=linear(k, seed, 1e-3))


def faint(k, seed):
    """Behind the division the gradient is too small for fp16 at any scale that the later blocks can bear."""
    return module(k, lambda m, x: x + m.fc(x) / 1e12, fc=linear(k, seed))


def cancellation(k, seed):
    return module(k, lambda m, x: (m.fc(x) + 2000.0) - 2000.0, fc=linear(k, seed))


def offset(k, seed):
    return module(
        k, lambda m, x: m.norm(m.fc(x)), fc=linear(k, seed, bias=1000.0), norm=k.nn.LayerNorm(WIDTH)
    )


def absorbed(k, seed):
    return module(k, lambda m, x: x + k.ops.tanh(k.ops.abs(m.fc(x)) * 1e6 + 20.0), fc=linear(k, seed))


def build(frontend, faults, depth=6, loss_factor=1.0):
    """`faults` maps positions to the blocks that stand there."""
    k = kit(frontend)
    blocks = k.nn.Sequential(*(faults.get(index, healthy)(k, index) for index in range(depth)))
    model = module(k, lambda m, x: m.head(m.blocks(x)), blocks=blocks, head=linear(k, 999))
    batches = [
        (k.tensor(randn(32, WIDTH, seed=seed)), k.tensor(randn(32, WIDTH, seed=seed + 9))) for seed in (1, 2)
    ]
    return model, lambda model, batch: k.F.mse_loss(model(batch[0]), batch[1]) * loss_factor, batches


def gradients(model, loss_fn, batch, policy=None, scale=1.0):
    """By a plain training step, with none of the code under test."""
    model.zero_grad()
    with amp.auto_cast(policy is not None, policy=policy):
        loss = loss_fn(model, batch)
    (loss * scale).backward()
    found = [
        each.grad.numpy().astype(np.float64).ravel() for each in model.parameters() if each.grad is not None
    ]
    model.zero_grad()
    return np.concatenate(found) / scale


def replayed_error(model, loss_fn, batch, policy, scale):
    exact = gradients(model, loss_fn, batch)
    return np.linalg.norm(gradients(model, loss_fn, batch, policy, scale) - exact) / np.linalg.norm(exact)
