"""One step of DistributedDataParallel with a scaler, on the rank's device. It writes what it saw."""

import json
import os
from pathlib import Path

import torch

import amp
import amp.distributed as dist

if __name__ == "__main__":
    # Without the launcher's choice, the rank chooses by its GPU, as under torchrun or srun.
    launched_on = os.environ.pop("PADDLE_DISTRI_BACKEND")
    dist.init_parallel_env()
    device = torch.device("cuda", dist.ParallelEnv().device_id)
    layer = torch.nn.Linear(8, 8, bias=False, device=device)
    torch.nn.init.ones_(layer.weight)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.125), amp.GradScaler(init_loss_scaling=256)
    with amp.auto_cast():
        output = model(torch.full((4, 8), 0.5, device=device))
    scaler.scale(output.float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    facts = {
        "backends": [launched_on, dist.get_backend()],
        "profile": os.environ.get("AMP_DEVICE"),
        "gpus": torch.cuda.device_count(),
        "dtype": str(output.dtype),
        "weights": dist.all_gather(layer.weight.detach())[0].unique().tolist(),
    }
    Path("report.0").write_text(json.dumps(facts))
