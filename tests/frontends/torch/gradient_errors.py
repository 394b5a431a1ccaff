"""Holds a model's loss and gradients under amp to fp32's, with `torch.autocast`'s error as the measure.

The loss, each weight's gradient and the whole gradient are judged one by one, by the norm of their error.
That may be twice the sum of autocast's error and one rounding of the value.

A rounding can also flip a ReLU or the choice of an expert, in one run and not in the other. The error on that
batch is then up to a hundred times the usual one. A fault shows on every batch, so a value passes once it has
been within its limit on two batches, and fails if six batches do not bring that about.
"""

import contextlib
import math

import numpy as np
import torch

import amp

MULTIPLE, BATCHES_TO_PASS, MOST_BATCHES = 2, 2, 6


def seed_everything(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)  # the speech models draw their masks from NumPy


class Passes:
    """Forward and backward passes of one model, on seeded batches from `new_batch()`."""

    def __init__(self, model, loss_of, new_batch):
        self.model, self.loss_of, self.new_batch = model, loss_of, new_batch

    def run(self, seed, context, scale=1.0):
        """Return the loss, each weight's gradient and the whole gradient, by name."""
        seed_everything(seed)
        batch = self.new_batch()
        with context:
            loss = self.loss_of(batch)
        weights = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        scaled = torch.autograd.grad(loss * scale, list(weights.values()), materialize_grads=True)
        gradients = {name: each.double() / scale for name, each in zip(weights, scaled, strict=True)}
        whole = torch.cat([each.flatten() for each in gradients.values()])
        return gradients | {"whole gradient": whole, "loss": loss.detach().double()}

    def shares_of_the_limits(self, seed, settings):
        """Return amp's error in each value on one batch, as a share of the most that is allowed."""
        low, exact = getattr(torch, settings["dtype"]), self.run(seed, contextlib.nullcontext())
        size = exact["whole gradient"].norm().item()
        scale = 2.0 ** min(math.floor(math.log2(4096 / size)), 14) if low is torch.float16 else 1.0
        theirs = self.run(seed, torch.autocast("cpu", low), scale)
        ours = self.run(seed, amp.auto_cast(**settings), scale)
        limits = {
            name: MULTIPLE * ((theirs[name] - value).norm() + torch.finfo(low).eps * value.norm())
            for name, value in exact.items()
        }
        assert theirs["whole gradient"].isfinite().all(), "autocast overflowed, so there is no measure"
        assert ours["whole gradient"].isfinite().all()
        refuses_zeros = [limits[name] < value.norm() for name, value in exact.items() if value.any()]
        assert sum(refuses_zeros) > len(refuses_zeros) / 2, "autocast is too far from fp32 to be a measure"
        errors = {name: (ours[name] - value).norm() for name, value in exact.items()}
        return {name: (error / limits[name]).item() if error else 0.0 for name, error in errors.items()}

    def too_far_from_fp32(self, **settings):
        """Return the values that fail under `auto_cast(**settings)`, with their shares of the limit."""
        batches = []
        for seed in range(MOST_BATCHES):
            batches.append(self.shares_of_the_limits(seed, settings))
            shares = {name: [batch[name] for batch in batches] for name in batches[0]}
            failing = {
                name: each for name, each in shares.items() if sum(one <= 1 for one in each) < BATCHES_TO_PASS
            }
            if not failing:
                break
        return failing
