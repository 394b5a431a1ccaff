"""What each of two ranks checks under the trainers."""

from pathlib import Path

import torch
from distributed_jobs import run_checks

import amp


def follow(name):
    from trainer_runs import cures_and_resumes, follows_the_loop_and_resumes

    for level in ("O1", "O2"):
        policy = amp.Policy(level=level, custom_black_list={"linear@model.layers.1.mlp"})
        follows_the_loop_and_resumes(name, policy, Path(f"{name}-{level}").resolve(), recompute=level == "O2")
    cures_and_resumes(name, Path(f"{name}-cure").resolve())


def check_accelerate(rank):
    follow("Accelerate")


def check_trainer(rank):
    follow("Trainer")


def check_a_status_flag_on_one_rank_skips_both(rank):
    from amp.integrations.accelerate import Accelerator

    accelerator, layer = Accelerator(cpu=True, policy=amp.Policy("npu-910")), torch.nn.Linear(1, 1)
    layer, optimizer = accelerator.prepare(layer, torch.optim.SGD(layer.parameters()))
    accelerator.backward(layer(torch.ones(1, 1)).sum() * (100 if rank else 1e-2))
    assert all(each.grad.isfinite().all() for each in layer.parameters())
    optimizer.step()
    assert accelerator.optimizer_step_was_skipped


def check_lightning(rank):
    follow("Lightning")


def check_lightning_with_fsdp2(rank):
    import trainer_runs as runs
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    class Sharded(runs.Task):
        def configure_model(self):
            precision = MixedPrecisionPolicy(torch.float16, torch.float32)
            for module in [*self.model.model.layers, self.model]:
                fully_shard(module, mesh=self.device_mesh["data_parallel"], mp_policy=precision)

    policy = amp.Policy(level="O2")
    expected, task = runs.by_hand(policy, runs.llama()), Sharded(runs.llama(), runs.own_batches(policy))
    runs.lightning_trainer(
        ".",
        plugins=amp.integrations.lightning.Precision(policy, scaler=runs.SCALER),
        strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1),
        devices=2,
        enable_checkpointing=False,
        **runs.LIGHTNING_RECIPE,
    ).fit(task)
    del expected[runs.OVERFLOW_STEP], task.steps[runs.OVERFLOW_STEP]
    torch.testing.assert_close(task.steps, expected, rtol=8 * 2.0**-10, atol=0)  # FSDP lowers the norms too


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    run_checks(globals(), torch.distributed.get_rank())
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
