"""A Paddle script that knows nothing of amp. Its options choose among the ways that such scripts differ."""

import argparse
import contextlib
import json
import os
import sys

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute


class Block(nn.Layer):
    def __init__(self):
        super().__init__()
        self.wide, self.norm = nn.Linear(16, 32, bias_attr=False), nn.BatchNorm1D(32)

    def forward(self, x):
        return self.norm(self.wide(x))  # the overflow


class Net(nn.Layer):
    def __init__(self, recomputes=None):
        super().__init__()
        self.stem, self.block = nn.Linear(8, 16), Block()
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(32, 4)
        self.recomputes = recomputes

    def forward(self, x):
        x = self.stem(x)
        x = (
            self.block(x)
            if self.recomputes is None
            else recompute(self.block, x, use_reentrant=self.recomputes)
        )
        return self.head(self.drop(x.tanh()))


def build():
    """Return what `FILE.py:FUNCTION` takes, with the overflow planted."""
    paddle.seed(0)
    net, x = Net(), paddle.randn([32, 8])
    net.block.wide.weight.set_value(net.block.wide.weight * 2e5)
    return net, lambda model, batch: nn.functional.mse_loss(model(batch), batch[:, :4].sin()), [x]


def parse(arguments):
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", default="float16", help="or fp32, for no region")
    parser.add_argument("--level", default="O1")
    parser.add_argument("--white", nargs="*")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--plant", type=int, help="the step at which a weight grows")
    parser.add_argument("--plant-rank", type=int, help="on which alone that step's batch grows instead")
    parser.add_argument("--factor", type=float, default=1.0, help="of the loss")
    parser.add_argument("--recompute", choices=["reentrant", "plain"])
    parser.add_argument("--save", help="a file that each epoch of 2 steps overwrites")
    for flag in ("scaler", "static", "squares"):
        parser.add_argument(f"--{flag}", action="store_true")
    return parser.parse_args(arguments)


def train(*arguments):
    options, rank = parse(arguments), paddle.distributed.get_rank()
    paddle.seed(0)
    net = model = Net({"reentrant": True, "plain": False}.get(options.recompute))
    x = np.random.default_rng(rank).standard_normal((32 * options.steps, 8), np.float32)
    batches = paddle.io.DataLoader(list(zip(x, np.sin(x[:, :4]), strict=True)), batch_size=32)
    optimizer = paddle.optimizer.Momentum(0.1 / options.factor, 0.5, net.parameters(), use_multi_tensor=True)
    is_on = options.dtype != "fp32"
    if is_on:
        model, optimizer = paddle.amp.decorate(net, optimizer, options.level, options.dtype)
    if options.static:
        model = paddle.jit.to_static(model, full_graph=True)
    if "PADDLE_TRAINERS_NUM" in os.environ:
        paddle.distributed.init_parallel_env()
        model = paddle.DataParallel(model)
    scaler = paddle.amp.GradScaler(options.scaler, init_loss_scaling=1024)
    losses, dtypes = [], set()
    net.block.wide.register_forward_post_hook(lambda *call: dtypes.add(call[2].dtype.name.lower()))
    for step, (inputs, targets) in enumerate(batches):
        if step == options.plant and options.plant_rank is None:
            net.block.wide.weight.set_value(net.block.wide.weight * 2e5)
        if step == options.plant and options.plant_rank == rank:
            inputs = inputs * 1e5
        settings = {"custom_white_list": options.white, "level": options.level, "dtype": options.dtype}
        with paddle.amp.auto_cast(**settings) if is_on else contextlib.nullcontext():
            outputs = model(inputs)
            if options.squares:
                outputs = outputs + (300 * outputs).square().mean() * 1e-6  # the squares
            loss = nn.functional.mse_loss(outputs.astype("float32"), targets)
        losses.append(loss.item())
        scaler.scale(loss * options.factor).backward()
        scaler.minimize(optimizer, loss)
        optimizer.clear_grad()
        if options.save and step % 2:
            paddle.save(net.state_dict(), options.save)
    state = {
        "losses": losses,
        "dtypes": sorted(dtypes),
        "rank": rank,
        "scale": scaler.state_dict().get("scale"),
    }
    weights = [each.numpy().sum().item() for each in net.parameters() if not each.stop_gradient]
    return state | {"outside": net.stem(paddle.to_tensor(x)).dtype.name.lower(), "weights": weights}


if __name__ == "__main__":
    sys.stdout.write(json.dumps(train(*sys.argv[1:])) + "\n")
