"""What each of two ranks checks on the NumPy front end, on either backend."""

import copy
import gc
import sys
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
from distributed_jobs import run_checks
from helpers import BF16, EPS, FP16, FP32, FP64, assert_same_bits, randn, small_model

import amp
import amp.distributed as dist
import amp.nn.functional as F
from amp import nn


def assert_ranks_agree(arrays):
    for array in arrays:
        assert_same_bits(*dist.all_gather(array))


def gradients(model):
    return [each.grad.numpy().copy() for each in model.parameters()]


def loss_on(model, rows, step=0):
    x = randn(16, 8, seed=step)[rows]
    return F.cross_entropy(model(x), x[:, :4].argmax(1))


def half(rank):
    return slice(8 * rank, 8 * rank + 8)


def replicas(rank, level="O0", master_grad=False, **options):
    """A wrapped model whose ranks started out different, and a private copy of it."""
    amp.manual_seed(rank)
    model = amp.decorate(small_model(), level=level, master_grad=master_grad)
    wrapped = amp.DataParallel(model, comm_buffer_size=4e-4, last_comm_buffer_size=2e-4, **options)
    return wrapped, copy.deepcopy(model)


def check_sums_round_once_in_every_float(rank):
    for dtype in (FP16, BF16, FP32, FP64):
        parts = [randn(100_003, seed=each, dtype=dtype) for each in (0, 1)]
        parts[1][:2] = np.inf, np.nan
        exact, own = parts[0].astype(FP64) + parts[1].astype(FP64), parts[rank]
        assert dist.all_reduce(own) is own
        np.testing.assert_array_equal(own.astype(FP64), exact.astype(dtype).astype(FP64))


def check_other_reductions(rank):
    assert dist.all_reduce(np.float16(60000), "avg") == 60000
    assert dist.all_reduce(rank + 2, dist.ReduceOp.PROD) == 6
    assert dist.all_reduce(np.array([rank + 1], np.uint32)) == 3
    for holder in (0, 1):
        values = np.array([np.nan if rank == holder else 1.0, rank])
        np.testing.assert_array_equal(dist.all_reduce(values.copy(), "max"), [np.nan, 1])
        np.testing.assert_array_equal(dist.all_reduce(values, "min"), [np.nan, 0])


def check_views_tensors_and_empty_arrays(rank):
    array = np.arange(6.0)
    dist.all_reduce(array[::2])
    assert array.tolist() == [0, 1, 4, 3, 8, 5]
    tensor = amp.tensor([float(rank)], requires_grad=True)
    assert dist.broadcast(tensor, src=1).item() == 1
    assert dist.all_reduce(np.zeros((0, 3))).shape == (0, 3)
    assert [each.shape for each in dist.all_gather(np.zeros((0, 3)))] == [(0, 3)] * 2
    filled = []
    dist.all_gather(filled, amp.tensor([rank]))
    assert [each.item() for each in filled] == dist.all_gather(rank) == [0, 1]
    with pytest.raises(ValueError, match="read-only"):
        dist.all_reduce(np.broadcast_to(1.0, (2,)))


def check_unlike_calls_are_refused(rank):
    with pytest.raises(ValueError, match=r"rank 0 calls .*\(1,\), but rank 1 calls .*\(2,\)"):
        dist.all_reduce(np.ones(rank + 1))
    with pytest.raises(ValueError, match="rank 1 calls barrier"):
        dist.barrier() if rank else dist.broadcast(1)
    with pytest.raises(ValueError, match="same groups"):
        dist.new_group([rank])


def check_a_group_leaves_others_out(rank):
    group = dist.new_group([1])
    assert (dist.get_group(group.id), dist.get_rank(group)) == (group, rank - 1)
    with nullcontext() if rank else pytest.raises(ValueError, match="not in the group"):
        assert dist.all_reduce(5, group=group) == 5


def check_different_models_are_refused(rank):
    with pytest.raises(ValueError, match=r"rank 0 has weight .*\(2, 2\).* rank 1 has weight .*\(3, 2\)"):
        amp.DataParallel(nn.Linear(2, 2 + rank))
    with pytest.raises(ValueError, match="different models"):
        amp.DataParallel(nn.Linear(2, 2).requires_grad_(bool(rank)))


def check_the_first_rank_is_copied(rank):
    amp.manual_seed(0)
    expected = nn.Linear(3, 3).weight.numpy()
    amp.manual_seed(rank)
    model = amp.decorate(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), level="O2")
    model[1].running_mean.fill_(rank + 1.0)
    assert amp.DataParallel(model).state_dict().keys() == model.state_dict().keys()
    assert_same_bits(model[0].weight.numpy(), expected)
    assert model[1].running_mean.tolist() == [1, 1, 1]


def check_half_batches_match_the_whole_batch(rank):
    for level, options, dtype in [
        ("O0", {}, FP32),
        ("O0", {"comm_dtype": "float16"}, FP16),
        ("O0", {"comm_dtype": "bfloat16"}, BF16),
        ("O1", {}, FP16),
        ("O2", {}, FP16),
        ("O2", {"master_grad": True}, FP16),
    ]:
        wrapped, alone = replicas(rank, level, **options)
        with amp.auto_cast(level=level):
            losses = loss_on(wrapped, half(rank)), loss_on(alone, slice(None))
        for loss in losses:
            loss.backward()
        assert_ranks_agree(gradients(wrapped))
        for ours, whole in zip(gradients(wrapped), gradients(alone), strict=True):
            assert ours.dtype == whole.dtype
            assert np.abs(ours.astype(FP64) - whole).max() <= 4 * EPS[dtype] * np.abs(whole).max()


def check_division_comes_before_the_sum(rank):
    model = amp.DataParallel(nn.Linear(1, 1, bias=False).to(FP16))
    model(np.array([[60000]], FP16)).backward()
    assert model.module.weight.grad.item() == 60000


def check_buckets_leave_while_backward_runs(rank):
    wrapped, _ = replicas(rank)
    engine, order = dist.get_group().engine, []
    start_sum = engine.start_sum
    engine.start_sum = lambda array: order.append("sent") or start_sum(array)
    with amp.observe(lambda event: order.append(event.phase)):
        loss_on(wrapped, half(rank)).backward()
    del engine.start_sum
    assert "backward" in order[order.index("sent") :]


def check_no_sync_accumulates(rank):
    wrapped, alone = replicas(rank)
    with wrapped.no_sync():
        loss_on(wrapped, half(rank), step=1).backward()
    assert not np.array_equal(*dist.all_gather(gradients(wrapped)[0]))
    loss_on(wrapped, half(rank), step=2).backward()
    (loss_on(alone, slice(None), step=1) + loss_on(alone, slice(None), step=2)).backward()
    for ours, whole in zip(gradients(wrapped), gradients(alone), strict=True):
        np.testing.assert_allclose(ours, whole, atol=1e-6)


def check_one_rank_diagnoses_and_tunes_alone(rank):
    wrapped, alone = replicas(rank)
    if rank == 0:
        for tool in (amp.diagnose, amp.tune):
            ours, plain = (tool(each, loss_on, [half(0)]) for each in (wrapped, alone))
            assert ours.gradient_error == plain.gradient_error
    loss_on(wrapped, half(rank)).backward()
    assert_ranks_agree(gradients(wrapped))


class Branches(nn.Module):
    def __init__(self):
        self.weights = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))

    def forward(self, x, branch):
        return x if branch is None else self.weights[branch](x)


def check_unused_parameters(rank):
    model, x = amp.DataParallel(Branches(), find_unused_parameters=True), np.full((1, 1), 4, FP32)

    def gradients_after(*branches):
        model.zero_grad()
        for branch in branches[:-1]:
            with model.no_sync():
                model(x, branch).backward()
        model(x, branches[-1]).backward()
        return [None if each.grad is None else each.grad.item() for each in model.parameters()]

    assert gradients_after(rank) == [2, 2, None]
    assert gradients_after(2) == [None, None, 4]
    assert gradients_after(1 if rank else None) == [None, 2, None]
    assert gradients_after(rank, 2) == [2, 2, 4]


def check_changes_after_wrapping(rank):
    wrapped, _ = replicas(rank)
    amp.decorate(wrapped, level="O2", master_weight=False)
    wrapped.module[0].requires_grad_(False)
    with amp.auto_cast(level="O2"):
        loss_on(wrapped, half(rank)).backward()
    assert wrapped.module[0].weight.grad is None
    assert wrapped.module[4].weight.grad.dtype == FP16
    assert_ranks_agree(gradients(wrapped.module[1:]))


def check_a_dropped_wrapper_stops_averaging(rank):
    model = amp.DataParallel(nn.Linear(1, 1)).module
    gc.collect()
    model(np.full((1, 1), rank, FP32)).backward()
    assert model.weight.grad.item() == rank


def check_an_inf_on_one_rank_skips_both(rank):
    """The gradients are not averaged here, so only the scaler's flag can tell rank 1."""
    for rank_1_has_a_gradient in (True, False):
        weight, scaler = amp.tensor([1.0], requires_grad=True), amp.GradScaler(init_loss_scaling=1024)
        if rank == 0 or rank_1_has_a_gradient:
            scaler.scale(weight * (1.0 if rank else np.inf)).backward()
        scaler.step(amp.optim.SGD([weight], lr=1))
        scaler.update()
        assert (weight.item(), scaler.skipped, scaler.get_scale()) == (1, True, 512)


def train(rank, model, steps, planted, parts=1, **casting):
    """Rank 1's last backward pass overflows fp16 in the planted steps."""
    optimizer = amp.optim.AdamW(model.parameters(), lr=1e-2)
    scaler = amp.GradScaler(init_loss_scaling=1024, incr_every_n_steps=20)
    history, skipped = [], []
    for step in range(steps):
        for part in range(1, parts + 1):
            with model.no_sync() if part < parts else nullcontext():
                with amp.auto_cast(**casting):
                    loss = loss_on(model, half(rank), step * parts + part)
                scaler.scale(loss * (1e9 if rank and step in planted and part == parts else 1)).backward()
            history += [loss.numpy(), *gradients(model)]
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        skipped += [step] * scaler.skipped
        weights = np.concatenate([each.numpy().astype(FP32).ravel() for each in model.parameters()])
        assert_ranks_agree([weights, np.array(scaler.get_scale())])
    assert skipped == planted
    assert np.isfinite(weights).all()
    return history, scaler.get_scale()


def check_fifty_steps_with_overflows_on_one_rank(rank):
    for level, device in (("O1", "cpu"), ("O2", "cpu"), ("O1", "npu-910")):
        model, alone = replicas(rank, level)
        assert train(rank, model, 50, [3, 4, 30], level=level, device=device)[1] == 1024 / 8 * 2
        assert (
            loss_on(model.to(FP32), slice(None), 99).item() < loss_on(alone.to(FP32), slice(None), 99).item()
        )


def check_a_status_flag_alone_skips_both(rank):
    model, scaler = amp.DataParallel(nn.Linear(1, 1)), amp.GradScaler(init_loss_scaling=1024)
    with amp.auto_cast(device="npu-910"):
        loss = model(np.ones((1, 1), FP32)).sum()
    scaler.scale(loss * (100 if rank else 1)).backward()
    assert all(np.isfinite(each).all() for each in gradients(model))
    scaler.step(amp.optim.SGD(model.parameters()))
    scaler.update()
    assert (scaler.skipped, scaler.get_scale()) == (True, 512)


class Deep(nn.Module):
    def __init__(self, recomputed):
        self.recomputed = recomputed
        self.first, self.head = nn.Linear(8, 64), nn.Linear(64, 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.2)) for _ in range(4)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = x + (amp.recompute(block, x) if self.recomputed else block(x))
        return self.head(x)


def check_recomputation_changes_no_bit(rank):
    for level in ("O1", "O2"):
        runs = []
        for way in ("off", "recompute", "memory_optimize"):
            amp.manual_seed(rank)
            model = amp.DataParallel(
                amp.decorate(Deep(way == "recompute"), level=level), comm_buffer_size=0.01
            )
            if way == "memory_optimize":
                with amp.auto_cast(level=level), model.no_sync(), warnings.catch_warnings(action="ignore"):
                    x = randn(2048, 8)
                    amp.memory_optimize(
                        model, lambda net, x: F.cross_entropy(net(x), x[:, :4].argmax(1)), x, 1
                    )
                assert any(each.call_through for each in (model, *model.modules()))
            history = train(rank, model, 5, [2], parts=2, level=level)[0]
            runs.append([*history, *model.state_dict().values()])
        for run in runs[1:]:
            for ours, plain in zip(run, runs[0], strict=True):
                assert_same_bits(ours, plain)


if __name__ == "__main__":
    assert dist.init_parallel_env().backend == sys.argv[1]
    run_checks(globals(), dist.get_rank())
    assert ("torch" in sys.modules) == (sys.argv[1] == "gloo")
