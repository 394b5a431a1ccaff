"""What each of two ranks checks with PyTorch's DistributedDataParallel."""

import copy

import pytest
import torch
import torch.nn.functional as F
from distributed_jobs import run_checks
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import amp
import amp.distributed as dist


def build(rank):
    torch.manual_seed(rank)
    return nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))


def loss_on(model, rows, step=0):
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(step))[rows]
    return F.cross_entropy(model(x), x[:, :4].argmax(1))


def check_collectives_take_tensors(rank):
    tensor = torch.full((2, 3), rank + 1, dtype=torch.bfloat16)
    with amp.auto_cast():
        dist.all_reduce(tensor[:, 0])
    assert tensor.tolist() == [[3, rank + 1, rank + 1]] * 2
    assert dist.all_gather(torch.tensor(rank)) == [torch.tensor(0), torch.tensor(1)]
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        amp.DataParallel(build(rank))


def check_half_batches_match_the_whole_batch(rank):
    for level, eps in (("O0", 2.0**-23), ("O1", 2.0**-10)):
        wrapped = DistributedDataParallel(build(rank))
        alone = copy.deepcopy(wrapped.module)
        with amp.auto_cast(level=level):
            losses = loss_on(wrapped, slice(8 * rank, 8 * rank + 8)), loss_on(alone, slice(None))
        for loss in losses:
            loss.backward()
        for ours, whole in zip(wrapped.parameters(), alone.parameters(), strict=True):
            assert (ours.grad - whole.grad).abs().max() <= 4 * eps * whole.grad.abs().max()


def check_an_inf_on_one_rank_skips_both(rank):
    for rank_1_has_a_gradient in (True, False):
        weight, scaler = torch.ones(1, requires_grad=True), amp.GradScaler(init_scale=1024)
        if rank == 0 or rank_1_has_a_gradient:
            scaler.scale(weight * (1.0 if rank else torch.inf)).backward()
        scaler.step(torch.optim.SGD([weight], lr=1))
        scaler.update()
        assert (weight.item(), scaler.skipped, scaler.get_scale()) == (1, True, 512)


def check_fifty_steps_with_overflows_on_one_rank(rank):
    for level, device in (("O1", "cpu"), ("O2", "cpu"), ("O1", "npu-910")):
        model = build(rank)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        wrapped = DistributedDataParallel(amp.decorate(model, optimizer, level)[0])
        scaler, skipped = amp.GradScaler(init_scale=1024, growth_interval=20), []
        for step in range(50):
            with amp.auto_cast(level=level, device=device):
                loss = loss_on(wrapped, slice(8 * rank, 8 * rank + 8), step)
            scaler.scale(loss.float() * (1e9 if rank and step in (3, 4, 30) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            skipped += [step] * scaler.skipped
            weights = torch.cat([each.detach().float().ravel() for each in model.parameters()])
            assert torch.equal(*dist.all_gather(weights))
        assert (skipped, scaler.get_scale()) == ([3, 4, 30], 1024 / 8 * 2)


def check_a_status_flag_alone_skips_both(rank):
    model, scaler = DistributedDataParallel(nn.Linear(1, 1)), amp.GradScaler(init_scale=1024)
    with amp.auto_cast(device="npu-910"):
        loss = model(torch.ones(1, 1)).sum()
    scaler.scale(loss * (100 if rank else 1)).backward()
    assert all(each.grad.isfinite().all() for each in model.parameters())
    scaler.step(torch.optim.SGD(model.parameters()))
    scaler.update()
    assert (scaler.skipped, scaler.get_scale()) == (True, 512)


def check_one_rank_diagnoses_and_tunes_alone(rank):
    for decorated, level in ((False, "O1"), (False, "O2"), (True, "O2")):
        model = nn.Sequential(build(rank), nn.BatchNorm1d(4))
        wrapped = DistributedDataParallel(amp.decorate(model, level="O2") if decorated else model)
        arguments, policy = (loss_on, [slice(None)]), amp.Policy(level=level)
        if rank == 0:  # a plain model is the oracle, with the same master weights
            plain = nn.Sequential(build(0), nn.BatchNorm1d(4))
            amp.decorate(plain, level="O2" if decorated else "O1")
            errors = [
                amp.diagnose(each, *arguments, policy=policy, loss_scale=64).gradient_error
                for each in (wrapped, plain)
            ]
            assert 0 < errors[0] == errors[1] < 1
        for _ in range(2):  # DDP agrees on new buckets in its second forward pass
            wrapped.zero_grad()
            with amp.auto_cast(level="O2" if decorated else "O1"):
                loss_on(wrapped, slice(8 * rank, 8 * rank + 8)).backward()
            assert all(torch.equal(*dist.all_gather(each.grad)) for each in model.parameters())
            if rank == 0:
                assert amp.tune(wrapped, *arguments, policy=policy, tolerance=0.1).ok


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")  # as in an existing script; amp adopts the group
    run_checks(globals(), dist.init_parallel_env().rank)
    torch.distributed.destroy_process_group()
