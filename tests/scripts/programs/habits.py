"""Steps as real trainers write them, each with an overflow: `habits.py NAME [fp32]`. It prints its losses."""

import json
import os
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

HABIT, IS_CAST = sys.argv[1], "fp32" not in sys.argv
RANK = int(os.environ.get("RANK", "0"))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.norm, self.adapter = nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 16)
        self.head, self.gain, self.adapts = nn.Linear(16, 16), nn.Parameter(torch.ones(16)), True

    def forward(self, x):
        with torch.autocast("cpu", torch.float16, enabled=IS_CAST):
            if HABIT == "collective":
                torch.distributed.barrier()
                torch.distributed.all_reduce(x.sum())
            result = checkpoint(self.adapted, self.norm(self.wide(x)), use_reentrant=False)
            if HABIT == "slope":  # as a model of forces does
                result = result + torch.autograd.grad(result.sum(), self.head.bias, retain_graph=True)[0] / 99
            if HABIT == "pickled":
                print((result * self.gain).dtype, file=sys.stderr)
        return result.float()

    def adapted(self, x):
        return self.head(x + self.adapter(x) if self.adapts else x)


class HoldingLoss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return (self.model(x) - x).square().mean()


def reference_pass(x):
    """As DPO does with an adapter."""
    ours = net(x)
    net.adapts = False
    net.requires_grad_(False)
    with torch.no_grad():
        theirs = net(x)
    net.adapts = True
    net.requires_grad_(True)
    return (ours - theirs - x).square().mean()


def twice(x):
    """As a GAN's critic is called: on a detached sample, in two terms."""
    sample = net(x).detach()
    return net(x).square().mean() + (net(sample) - x).square().mean()


def hook(x):
    """As a loss that caches embeddings, and runs the model again in backward."""
    with torch.no_grad():
        cached = net(x)
    (loss := (cached.requires_grad_() - x).square().mean()).register_hook(lambda scale: again(x, scale))
    return loss


@torch.enable_grad()
def again(x, scale):
    ((net(x) - x).square().mean() * scale).backward()


torch.manual_seed(0)
net = Net()
if HABIT == "collective":
    torch.distributed.init_process_group("gloo")
net.wide.weight.data *= 1 if HABIT == "collective" and not RANK else 2e5
holder, optimizer, losses = HoldingLoss(net), torch.optim.SGD(net.parameters(), 0.01), []
step = {"reference_pass": reference_pass, "twice": twice, "hook": hook}.get(HABIT, holder)
for x in torch.randn(8, 32, 16):
    optimizer.zero_grad()
    (loss := step(x)).backward()
    optimizer.step()
    losses.append(loss.item())
if HABIT == "pickled":
    torch.save(net, "whole.pt")
print(json.dumps(losses))
