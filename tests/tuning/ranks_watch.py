"""One of two ranks. Only the second meets the overflow."""

import sys
import warnings
from pathlib import Path

import growing
import numpy as np

import amp
from amp.tuning.watcher import watch


def main(frontend):
    if frontend == "torch":
        import torch

        torch.distributed.init_process_group("gloo")  # with no word to amp
        rank, wrap = torch.distributed.get_rank(), torch.nn.parallel.DistributedDataParallel
    else:
        rank, wrap = amp.distributed.init_parallel_env().rank, amp.DataParallel
    model, loss_fn, batch_at = growing.build(frontend)
    wrapped = wrap(model)
    watcher = watch(wrapped, loss_fn, policy=amp.Policy("gpu"), cure=True)
    batches = [batch_at(200 if (step, rank) == (2, 1) else step, rank) for step in range(5)]
    with warnings.catch_warnings(record=True, action="always") as said:
        losses, skipped = growing.train(frontend, wrapped, watcher, batches)
    assert np.isfinite(losses).all() and not skipped and len(watcher.reports) == rank
    assert watcher.policy.custom_black_list == {"linear@wide"}
    assert any("step 2" in str(each.message) and "linear@wide" in str(each.message) for each in said)
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    Path(f"weights.{rank}").write_bytes(weights)
    if frontend == "torch":
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
