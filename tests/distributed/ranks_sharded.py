"""What each of two ranks checks with FSDP2 and DTensor. Nothing here starts `amp.distributed`."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from distributed_jobs import run_checks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import amp

STEPS, STOP, OVERFLOW_STEP = 30, 20, 7


def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 5))


def shard(model, mesh=None, **precision):
    for module in (model[0], model):
        fully_shard(
            module, mesh=mesh or init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(**precision)
        )
    return model


def loss_on(model, rows, step=0):
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(step))[rows]
    return F.cross_entropy(model(x), x[:, :4].argmax(1))


def own(rank):
    return slice(8 * rank, 8 * rank + 8)


def whole(model):
    parts = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    return torch.cat([each.detach().float().ravel() for each in parts])


def new_run(model):
    return (
        model,
        torch.optim.AdamW(model.parameters(), lr=1e-2),
        amp.GradScaler(init_scale=1024.0, growth_interval=9),
    )


def train(run, steps, rows, level="O1"):
    model, optimizer, scaler = run
    history = []
    for step in steps:
        with amp.auto_cast(level=level):
            loss = loss_on(model, rows, step)
        scaler.scale(loss.float() * (1e30 if step == OVERFLOW_STEP and rows != own(0) else 1)).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        history.append((0.0 if scaler.skipped else norm.item(), scaler.get_scale()))
    return history


def state_of(run):
    model_state, optimizer_state = get_state_dict(*run[:2])
    return {"model": model_state, "optimizer": optimizer_state, "scaler": run[2]}


def resume(run, folder, **options):
    dcp.load(state := state_of(run), checkpoint_id=folder, **options)
    set_state_dict(*run[:2], model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return run


def assert_follows(history, model, expected, oracle, eps):
    """Half batches round their gradients apart, and Adam turns a sign near zero into a whole step."""
    assert [scale for _, scale in history] == [scale for _, scale in expected]
    torch.testing.assert_close(history, expected, rtol=8 * eps, atol=0)
    assert (whole(model) - whole(oracle)).norm() < 8 * eps * (whole(oracle) - whole(build())).norm()


def check_a_bad_value_in_one_shard_skips_both_ranks(rank):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for bad in (torch.nan, torch.inf, -torch.inf):
            for culprit in (0, 1):
                model, optimizer, scaler = new_run(shard(build().to(dtype), param_dtype=dtype))
                before = whole(model)
                for planted in (True, False):
                    scaler.scale(loss_on(model, own(rank))).backward()
                    assert model[3].bias.grad.dtype == dtype
                    if planted and rank == culprit:
                        model[3].bias.grad.to_local()[-1] = bad
                    assert amp.check_finite([each.grad for each in model.parameters()]) != planted
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                    assert (scaler.skipped, scaler.get_scale()) == (planted, 512)
                    assert torch.equal(whole(model), before) == planted
                assert whole(model).isfinite().all()


def check_thirty_steps_match_an_unsharded_run_and_resume(rank):
    for level, precision in (
        ("O1", {}),
        ("O2", {"param_dtype": torch.float16, "reduce_dtype": torch.float32}),
    ):
        oracle, run = new_run(amp.decorate(build(), level=level)), new_run(shard(build(), **precision))
        expected = train(oracle, range(STEPS), slice(None), level)
        history = train(run, range(STOP), own(rank), level)
        dcp.save(state_of(run), checkpoint_id=f"sharded-{level}")
        rest = train(run, range(STOP, STEPS), own(rank), level)
        assert history[OVERFLOW_STEP] == (0, 512)
        with amp.master_weights(oracle[0]):
            assert_follows(history + rest, run[0], expected, oracle[0], 2.0**-10)

        resumed = resume(new_run(shard(build(1), **precision)), f"sharded-{level}")
        assert train(resumed, range(STOP, STEPS), own(rank), level) == rest
        assert torch.equal(whole(resumed[0]), whole(run[0]))
        weights = whole(run[0])
        if rank == 0:  # for the test, which resumes in its own process
            amp.save({"history": rest, "weights": weights}, f"sharded-{level}.safetensors")


def check_ranks_agree_over_the_mesh_and_no_further(rank):
    for shape, names, alone in [((2, 1), ("replicate", "shard"), False), ((2, 1), ("job", "shard"), True)]:
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        model, optimizer, scaler = new_run(shard(build(), mesh["shard"] if alone else mesh))
        scaler.scale(loss_on(model, own(rank))).backward()
        if rank == 1:
            model[0].weight.grad.to_local()[0] = torch.nan
        scaler.step(optimizer)
        assert scaler.skipped == (rank == 1 or not alone)


def check_tensor_parallel_layers_beside_plain_ones(rank):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8), nn.Linear(8, 5))
    model = parallelize_module(copy.deepcopy(plain), init_device_mesh("cpu", (2,)), plan)
    for each in (plain, model):
        optimizer, scaler = torch.optim.SGD(each.parameters(), lr=1.0, foreach=False), amp.GradScaler(256.0)
        for planted in (True, False):
            with amp.auto_cast():
                loss = loss_on(each, slice(None))
            scaler.scale(loss).backward()
            if planted and (rank == 1 or each is plain):
                each[3].bias.grad[0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert scaler.skipped == planted
    torch.testing.assert_close(whole(model), whole(plain), rtol=0, atol=2.0**-11)


def check_a_status_flag_alone_skips_both(rank):
    model, optimizer, scaler = new_run(shard(build()))
    with amp.auto_cast(device="npu-910"):
        loss = model(torch.ones(1, 8)).sum()
    scaler.scale(loss * (100 if rank else 1e-2)).backward()
    assert amp.check_finite([each.grad for each in model.parameters()])
    scaler.step(optimizer)
    assert scaler.skipped


def check_what_cannot_be_sharded_is_refused_unchanged(rank):
    model, optimizer, _ = new_run(shard(build()))
    with pytest.raises(ValueError, match=r"MixedPrecisionPolicy\(param_dtype=torch.bfloat16\)"):
        amp.decorate(model, optimizer, level="O2", dtype="bfloat16")
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    for state in ({"model": model}, model.state_dict()):
        with pytest.raises(TypeError, match=r"torch\.distributed\.checkpoint\.save"):
            amp.save(state, "whole.safetensors")
    assert not Path("whole.safetensors").exists()
    with pytest.raises(TypeError, match=r"torch\.distributed\.checkpoint\.load"):
        amp.load("whole.safetensors", into={"model": model})


def check_fp16_shards_add_up_updates_that_are_below_their_spacing(rank):
    model, scaler = shard(build().half()), amp.GradScaler(init_loss_scaling=1024)
    with torch.no_grad():
        model[3].bias.fill_(1)
    optimizer = torch.optim.SGD([model[3].bias], lr=2.0**-14, momentum=1e-9)
    for _ in range(32):
        scaler.scale(model[3].bias.full_tensor().float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert (model[3].bias.full_tensor() == 1 - 32 * 2.0**-14).all()
    assert optimizer.state[model[3].bias]["momentum_buffer"].dtype == torch.float32


def check_a_decorated_model_can_be_sharded(rank):
    def lowered(seed):
        return new_run(shard(amp.decorate(build(seed), level="O2")))

    run = lowered(0)
    train(run, range(3), own(rank), "O2")
    assert run[1].state[run[0][0].weight]["exp_avg_sq"].dtype == torch.float32
    dcp.save(state_of(run), checkpoint_id="lowered")
    resumed = resume(lowered(1), "lowered")
    assert train(run, range(3, 7), own(rank), "O2") == train(resumed, range(3, 7), own(rank), "O2")
    with amp.master_weights([run[0], resumed[0]]):
        assert torch.equal(whole(run[0]), whole(resumed[0]))
        assert not torch.equal(whole(run[0]), whole(run[0]).half().float())


def check_decorate_after_ddp_has_wrapped_the_model(rank):
    early = nn.parallel.DistributedDataParallel(amp.decorate(build(), level="O2"))
    late = amp.decorate(nn.parallel.DistributedDataParallel(build(rank)), level="O2")
    assert train(new_run(early), range(9), own(rank), "O2") == train(new_run(late), range(9), own(rank), "O2")
    with amp.master_weights(late):
        assert late.module[0].weight.dtype == torch.float32
    assert train(new_run(early), range(2), own(rank), "O2") == train(new_run(late), range(2), own(rank), "O2")
    assert torch.equal(whole(early), whole(late))


def check_ddp_goes_on_averaging_weights_that_change_their_dtype(rank):
    def wrap(model):
        return nn.parallel.DistributedDataParallel(model)

    for model in (
        wrap(build().half()),  # which the scaler widens
        amp.decorate(wrap(build().half()), level="O2"),
        wrap(amp.decorate(build(), level="O2", master_weight=False)),  # which is fp32 in each step
    ):
        train(new_run(model), range(4), own(rank), "O2")
        ranks = [torch.empty_like(whole(model)) for _ in range(2)]
        torch.distributed.all_gather(ranks, whole(model))
        assert torch.equal(*ranks) and not torch.equal(ranks[0], whole(build().half()))


def check_zero_redundancy_steps_the_masters(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def linears():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 6), nn.Linear(6, 5))
        return new_run(nn.parallel.DistributedDataParallel(amp.decorate(model, level="O2")))

    plain, (model, _, scaler) = linears(), linears()
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-2)
    assert train(plain, range(5), own(rank), "O2") == train((model, zero, scaler), range(5), own(rank), "O2")


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    run_checks(globals(), torch.distributed.get_rank())
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
