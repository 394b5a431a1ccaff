"""A training script that knows nothing of amp. Its options choose among the ways that such scripts differ."""

import argparse
import contextlib
import json
import math
import os
import sys

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.norm = nn.Linear(16, 32, bias=False), nn.BatchNorm1d(32)

    def forward(self, x):
        return self.norm(self.wide(x))  # the overflow


class Net(nn.Module):
    def __init__(self, recomputes=None):
        super().__init__()
        self.stem, self.block, self.drop, self.head = (
            nn.Linear(8, 16),
            Block(),
            nn.Dropout(0.1),
            nn.Linear(32, 4),
        )
        self.recomputes = recomputes

    def forward(self, x):
        x = self.stem(x.mul_(0.5) if "--in-place" in sys.argv else x)
        x = (
            self.block(x)
            if self.recomputes is None
            else checkpoint(self.block, x, use_reentrant=self.recomputes)
        )
        return self.head(self.drop(x.tanh()))


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", default="float16", help="or fp32, for no region")
    parser.add_argument("--device", default="cpu", help="that the region and the scaler name")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--plant", type=int, help="the step at which a weight grows")
    parser.add_argument("--plant-rank", type=int, help="on which alone that step's batch grows instead")
    parser.add_argument("--factor", type=float, default=1.0, help="of the loss")
    parser.add_argument("--on-nan", choices=["exit", "skip"])
    parser.add_argument("--fail", type=int, help="the step at which it raises")
    parser.add_argument("--recompute", choices=["reentrant", "plain"])
    parser.add_argument("--workers", help="their start method")
    parser.add_argument("--save", help="a file that each epoch of 2 steps overwrites")
    parser.add_argument("--save-by", choices=["torch", "open", "safetensors"], default="torch")
    for flag in ("scaler", "by-hand", "compile", "wrap-forward", "squares", "evaluate-first", "in-place"):
        parser.add_argument(f"--{flag}", action="store_true")
    return parser.parse_args()


def save(model, options):
    if options.save_by == "safetensors":
        from safetensors.torch import save_file

        save_file(model.state_dict(), options.save)
    else:
        with open(options.save, "wb") if options.save_by == "open" else contextlib.nullcontext() as file:
            torch.save(model.state_dict(), file or options.save)


def main():
    options, rank = parse(), int(os.environ.get("RANK", "0"))
    torch.manual_seed(0)
    net = model = Net({"reentrant": True, "plain": False}.get(options.recompute))
    x = torch.randn(32 * options.steps, 8, generator=torch.Generator().manual_seed(rank))
    workers = {"num_workers": 1, "multiprocessing_context": options.workers} if options.workers else {}
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x[:, :4].sin()), 32, **workers)

    def region():
        is_on = options.dtype != "fp32"
        return (
            torch.autocast(options.device, getattr(torch, options.dtype))
            if is_on
            else contextlib.nullcontext()
        )

    if options.wrap_forward:  # as Accelerate does
        net.forward, region = region()(net.forward), contextlib.nullcontext
    if "WORLD_SIZE" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(net)
    if options.compile:
        model = torch.compile(model, backend="aot_eager")
    rate = 0.1 / options.factor
    optimizer = None if options.by_hand else torch.optim.SGD(net.parameters(), rate, momentum=0.5)
    scaler = torch.amp.GradScaler(options.device, init_scale=1024, enabled=options.scaler)
    losses, dtypes = [], set()
    net.block.wide.register_forward_hook(lambda *call: dtypes.add(str(call[2].dtype)))
    for step, (inputs, targets) in enumerate(batches):
        if step == options.fail:
            raise RuntimeError("the disk is full")
        if step == options.plant and options.plant_rank is None:
            net.block.wide.weight.data.mul_(2e5)
        if step == options.plant and options.plant_rank == rank:
            inputs = inputs * 1e5
        for _ in range(2 * options.evaluate_first):
            with torch.no_grad(), region():
                net.eval()(inputs), net.train()
        with region():
            outputs = model(inputs)
            if options.squares:
                outputs = outputs + ((300 * outputs) * (300 * outputs)).mean() * 1e-6  # the squares
            loss = nn.functional.mse_loss(outputs.float(), targets)
        losses.append(loss.item())
        if options.on_nan and not math.isfinite(losses[-1]):
            if options.on_nan == "exit":
                sys.exit(7)
            continue
        net.zero_grad()
        scaler.scale(loss * options.factor).backward()
        if optimizer is None:
            for weight in net.parameters():
                weight.data.add_(weight.grad, alpha=-rate)
        else:
            scaler.step(optimizer)
            scaler.update()
        if options.save and step % 2:
            save(net, options)
    state = {"losses": losses, "dtypes": sorted(dtypes), "scale": scaler.get_scale(), "rank": rank}
    state |= {"outside": str(net.stem(x).dtype), "batches": int(net.block.norm.num_batches_tracked)}
    sys.stdout.write(json.dumps(state | {"weights": net.head.weight.sum().item()}) + "\n")


if __name__ == "__main__":
    main()
