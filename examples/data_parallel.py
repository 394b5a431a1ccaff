"""Data-parallel training in fp16, in which one rank's overflow makes all ranks skip the step.

amp launch --nproc_per_node 2 examples/data_parallel.py
python examples/data_parallel.py    # one rank
"""

import numpy as np

import amp
import amp.distributed as dist
import amp.nn.functional as F
from amp import nn

STEPS = 40
BAD_STEP = 10


def main() -> None:
    dist.init_parallel_env()
    rank = dist.get_rank()
    last_rank = dist.get_world_size() - 1
    amp.manual_seed(0)
    model = amp.DataParallel(nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4)))
    optimizer = amp.optim.AdamW(model.parameters(), lr=1e-2)
    scaler = amp.GradScaler(init_loss_scaling=1024)
    data = np.random.default_rng(rank)  # each rank draws its own part of every batch

    for step in range(1, STEPS + 1):
        x = data.standard_normal((64, 16), np.float32)
        y = x[:, :4].argmax(1)
        if step == BAD_STEP and rank == last_rank:
            x *= 1e6  # past fp16's range, on this rank alone
        with amp.auto_cast():
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if scaler.skipped:
            print(f"step {step}: rank {rank} skipped it; the loss scale is now {scaler.get_scale():g}")
        elif step == 1 or step % 10 == 0:
            print(f"step {step}: mean loss over the ranks {dist.all_reduce(loss.item(), 'avg'):.3f}")

    weights = np.concatenate([each.ravel() for each in model.state_dict().values()])
    same = all(np.array_equal(weights, theirs) for theirs in dist.all_gather(weights))
    print(f"the ranks' weights are {'identical' if same else 'different'}")


if __name__ == "__main__":
    main()
