"""One rank of a job under `paddle.DataParallel`. It prints what each scene has left, as JSON."""

import json

import numpy as np
import paddle
import psutil
from paddle import nn

import amp
from amp.scripts.paddle import scalers
from amp.scripts.paddle.alone import alone

paddle.distributed.init_parallel_env()
RANK = paddle.distributed.get_rank()


def build():
    paddle.seed(RANK)  # the wrapper gives all ranks the first one's weights
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def train(device, level="O1", overflows=False, is_applied=False):
    """If it overflows, that is in the second step's backward pass, and on the second rank alone."""
    net, policy = amp.decorate(build(), level=level), amp.Policy(device, level=level)
    model = paddle.DataParallel(amp.apply(net, policy) if is_applied else net)
    optimizer, scaler = paddle.optimizer.SGD(0.1, net.parameters()), amp.GradScaler(init_loss_scaling=1024)
    x = paddle.to_tensor(np.random.default_rng(RANK).standard_normal((16, 8), np.float32))
    skipped, losses = [], []
    for step in range(3):
        if is_applied:
            outputs = model(x)
        else:
            with amp.auto_cast(policy=policy):
                outputs = model(x)
        loss = nn.functional.mse_loss(outputs.astype("float32"), x[:, :4])
        scaler.scale(loss * (1e5 if overflows and (step, RANK) == (1, 1) else 1)).backward()
        is_finite = all(np.isfinite(each.grad.numpy()).all() for each in net.parameters())
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
        skipped.append([scaler.skipped, is_finite])
        losses.append(loss.item())
    weights = [each.numpy().tolist() for each in net.parameters()]
    return {
        "skipped": skipped,
        "scale": scaler.get_scale(),
        "weights": weights,
        "learns": losses[2] < losses[0],
    }


def refusal():
    model = paddle.DataParallel(amp.decorate(build(), level="O2", master_weight=False))
    try:
        with amp.auto_cast(level="O2"):
            model(paddle.ones([2, 8]))
    except ValueError as error:
        return str(error)


def apart():
    """Each rank has other weights, and the scaler is marked as `fleet.distributed_scaler` marks it."""
    net, scaler = build(), scalers.GradScaler()
    scaler._unscale = None
    scaler.scale(net(paddle.ones([2, 8])).mean() * (np.inf if RANK else 1)).backward()
    scaler.step(paddle.optimizer.SGD(0.1, net.parameters()))
    return scaler.skipped


def by_itself():
    """Only the second rank makes these calls, so a real collective would hang."""
    value, gathered = paddle.to_tensor([1.5]), []
    if RANK:
        with alone():
            paddle.distributed.all_gather(gathered, value)
            paddle.distributed.all_reduce(value)
            paddle.distributed.all_reduce(value, paddle.distributed.ReduceOp.MAX)
            paddle.distributed.barrier()
    return [each.item() for each in (value, *gathered)]


found = {
    "applied": train("npu-910", overflows=True, is_applied=True),  # the first block is inside the wrapper
    "O1": train("xpu"),
    "O2": train("xpu", "O2"),
    "inf": train("xpu", overflows=True),
    "flag": train("npu-910", overflows=True),
    "refusal": refusal(),
    "apart": apart(),
    "alone": by_itself(),
    "peers": sorted({each.raddr.ip for each in psutil.Process().net_connections() if each.raddr}),
}
paddle.distributed.barrier()
print(json.dumps(found))
