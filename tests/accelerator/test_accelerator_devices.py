"""Finite checks, recipes, replicas, checkpoints and the cost of a step, on an accelerator and its kinds."""

import contextlib
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from fake_cuda_steps import conv_net, llama, normed_mlp
from helpers import on_new_thread, run_python
from torch import nn

import amp
from amp.frontends.torch.intercept import installation
from amp.frontends.torch.run import weight_casts
from amp.policy.recipes import builtin_recipes

DTYPES = [torch.half, torch.bfloat16, torch.float]


@pytest.fixture
def metal():
    """Make the mock lack what Apple's GPUs do."""
    from mock_accelerator import Chip, imitating

    with imitating(Chip(extremes_drop_nan=True, lacks=["frexp"])):
        yield


@pytest.mark.mock
@pytest.mark.parametrize("scale", [0.5, 1.0, 8.0])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_nan_is_found_where_a_maximum_drops_it(accelerator, metal, dtype, scale):
    gradient = torch.ones(100, dtype=dtype, device=accelerator)
    assert amp.check_finite(gradient)
    gradient[77] = math.nan
    assert torch._foreach_norm([gradient], math.inf)[0] == 1
    assert not amp.check_finite(gradient) and not amp.check_finite_and_unscale(gradient, scale)


@pytest.mark.mock
def test_diagnose_finds_a_nan_where_a_maximum_drops_it(accelerator, metal):
    class Root(nn.Module):
        def forward(self, x):
            return (x * 0 + 1 - 1.0001 + 1e-4 * 1.5).sqrt()

    model = nn.Sequential(nn.Linear(64, 64), Root()).to(accelerator)
    x = torch.randn(8, 64, device=accelerator)
    report = amp.diagnose(model, lambda model, x: (model(x) - 3).log(), [x], inference=True)
    assert not report.ok and (report.findings[0].kind, report.findings[0].op) == ("fp32", "log")


@pytest.mark.mock
@pytest.mark.filterwarnings("ignore:.*is emulated on")
@pytest.mark.parametrize("recipe", builtin_recipes())
def test_every_recipe_is_emulated_without_frexp(accelerator, metal, recipe):
    layer, x = nn.Linear(128, 128), torch.randn(128, 128)

    def result(device):
        moved = copy.deepcopy(layer).to(device)
        with amp.auto_cast(dtype="bfloat16", recipe=recipe):
            out = moved(x.to(device))
        out.float().square().sum().backward()
        return out.float().cpu(), moved.weight.grad.cpu()

    (ours, our_gradient), (theirs, their_gradient) = result(accelerator), result("cpu")
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=1e-4)
    at_random = 0.3 if recipe == "nvfp4" else 0  # it rounds gradients with the device's own generator
    assert (our_gradient - their_gradient).norm() <= (2**-7 + at_random) * their_gradient.norm()


@pytest.mark.mock
def test_a_profile_keeps_the_scaler_off_a_fused_check_that_is_blind(accelerator, tmp_path):
    from mock_accelerator import Chip, imitating

    (path := tmp_path / "chip.toml").write_text('extends = "pytorch"\nblind_finite_check = ["float32"]')
    layer, x = nn.Linear(2, 1).to(accelerator), torch.full((1, 2), math.nan, device=accelerator)
    optimizer, scaler = torch.optim.AdamW(layer.parameters(), fused=True), amp.GradScaler()
    with imitating(Chip(blind=["float32"])):
        with amp.auto_cast(device=path):
            loss = layer(x).sum() / 4
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    assert scaler.skipped and layer.weight.isfinite().all()


@pytest.mark.mock
@pytest.mark.filterwarnings("ignore:the tensors are on", "ignore:an op overflowed")
def test_an_overflow_in_evaluation_or_in_plain_code_does_not_skip_the_next_step(accelerator):
    from mock_accelerator import Chip, imitating

    layer, x = nn.Linear(1, 1).to(accelerator), torch.ones(1, 1, device=accelerator)
    optimizer, scaler = torch.optim.SGD(layer.parameters()), amp.GradScaler(init_scale=8.0)
    with imitating(Chip(saturates=True)):
        with torch.no_grad(), amp.auto_cast(device="npu-910"):
            assert layer(x * 1e6).abs().item() <= 65504
        assert not amp.check_finite([])
        (x * 1000).exp()
        with amp.auto_cast(device="npu-910"):
            loss = layer(x).sum()
        assert amp.check_finite(loss)
        scaler.scale(loss).backward()
        assert scaler.unscale_(optimizer)


def kernels_of_step(device, build, caster, fused):
    from mock_accelerator import counting

    model, x = build()
    model, x, is_amp = model.to(device), x.to(device), caster == "amp"
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused, foreach=not fused)
    scaler = amp.GradScaler(init_scale=8.0) if is_amp else torch.amp.GradScaler(device.type, 8.0)
    for _ in range(2):
        with counting() as counts:
            with amp.auto_cast() if is_amp else torch.autocast(device.type, torch.half):
                out = model(x)
                out = getattr(out, "logits", out).flatten(0, -2)
                loss = F.cross_entropy(out, torch.zeros(len(out), dtype=torch.long, device=device))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return counts


@pytest.mark.mock
@pytest.mark.parametrize("fused", [True, False], ids=["fused", "foreach"])
@pytest.mark.parametrize("build", [llama, normed_mlp, conv_net])
def test_a_step_launches_at_most_a_tenth_more_kernels_than_under_autocast(accelerator, build, fused):
    from mock_accelerator import Chip, imitating

    ours = kernels_of_step(accelerator, build, "amp", fused)
    with imitating(Chip(dtypes=["float16", "float64"])):  # PyTorch's scaler needs it
        theirs = kernels_of_step(accelerator, build, "torch", fused)
    assert len(ours.kernels) <= 1.1 * len(theirs.kernels)
    assert ours.reads == (0 if fused else 1) and ours.copies_to_device <= theirs.copies_to_device


@pytest.mark.parametrize("blocks", ["one for each pass", "one in all", "one in all, with backward"])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_follow_finite_batches_only(accelerator, norm, blocks):
    ours = nn.Sequential(*(norm(2, affine=True, track_running_stats=True) for _ in range(3))).to(accelerator)
    theirs, x = copy.deepcopy(ours), torch.randn(4, 2, 3, device=accelerator)
    with contextlib.nullcontext() if "each" in blocks else amp.auto_cast():
        for step, spoiler in enumerate((math.nan, 0, math.inf, 1, 2, -math.inf, 3, math.nan)):
            parts = slice(1 if step == 4 else None)  # a pass that updates only some of them
            with amp.auto_cast():
                out = ours[parts](x + spoiler)
                assert all(each.isfinite().all() for each in ours.buffers())
            if blocks != "one in all":
                out.sum().backward()
            if math.isfinite(spoiler):
                with amp.auto_cast(False):
                    theirs[parts](x + spoiler)
    for name in ("running_mean", "running_var"):
        assert all(torch.equal(getattr(a, name), getattr(b, name)) for a, b in zip(ours, theirs, strict=True))


def test_a_pass_that_stops_early_is_checked_and_an_old_inf_freezes_nothing(accelerator):
    model = nn.Sequential(*(nn.BatchNorm1d(1, momentum=0.5) for _ in range(3))).to(accelerator)
    model[2].running_var.fill_(math.inf)
    x = torch.tensor([[7.0], [9.0]], device=accelerator)
    for part, batch in ((model, x), (model, x), (model[:2], x * math.nan), (model, x)):
        with amp.auto_cast():
            part(batch)
    assert model[0].running_mean.item() == 7 and model[1].running_var.isfinite()


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("options", [{"bidirectional": True}, {"bias": False}], ids=str)
def test_the_weights_of_a_recurrent_layer_stay_in_one_buffer(accelerator, options):
    layer, x = nn.LSTM(8, 8, 2, **options).to(accelerator), torch.randn(3, 2, 8, device=accelerator)
    weights = list(layer.parameters())
    if accelerator.type != "cuda":  # where cuDNN has done so
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).detach(), weights)
    copies = weight_casts.cast_together(weights, torch.half)
    assert len({each.untyped_storage().data_ptr() for each in copies}) == 1
    with amp.auto_cast():
        found = layer(x)[0]
    narrow = copy.deepcopy(layer).half()
    expected = narrow(x.half())[0]
    gradients = [each.float() for each in torch.autograd.grad(expected.sum(), list(narrow.parameters()))]
    assert torch.equal(found, expected)
    assert all(map(torch.equal, torch.autograd.grad(found.sum(), weights), gradients))


def two_layers(device):
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)


def test_a_replica_of_a_model_with_a_policy_runs_its_own_weights_under_that_policy(accelerator):
    model = amp.apply(two_layers(accelerator), amp.Policy(custom_black_list=["linear@1"]))
    replica = model._replicate_for_data_parallel()
    for name, layer in model.named_children():  # as `torch.nn.parallel.replicate` does on each GPU
        replica._modules[name] = part = layer._replicate_for_data_parallel()
        part.weight, part.bias = torch.eye(4, device=accelerator), None
    x = torch.full((1, 4), 1 + 2.0**-12, device=accelerator)
    assert replica(x).dtype is torch.float32 and replica(x).tolist() == [[1] * 4]
    assert replica[0](x).dtype is torch.half and not torch.equal(model(x), replica(x))


def test_a_block_gives_its_policy_and_paths_to_the_threads_of_data_parallel(accelerator, monkeypatch):
    """PyTorch's own two functions need several GPUs."""
    monkeypatch.setattr(
        installation, "_replicate", lambda model, ids, *_: [copy.deepcopy(model) for _ in ids]
    )
    monkeypatch.setattr(
        installation, "_parallel_apply", lambda runs, inputs, *_: list(map(on_new_thread, runs, inputs))
    )
    model, x = two_layers(accelerator), torch.randn(2, 4, device=accelerator)
    wrapper = nn.DataParallel(two_layers("cpu")[:0])
    with amp.auto_cast(dtype="bfloat16", custom_black_list=["linear@1"], model=model):
        results = wrapper.parallel_apply(wrapper.replicate(model, [0, 1]), [x, x], None)
        expected = model(x)
    assert expected.dtype is torch.float32 and all(torch.equal(each, expected) for each in results)


@pytest.mark.gpu
@pytest.mark.parametrize("is_applied", [True, False], ids=["apply", "auto_cast"])
def test_data_parallel_replicas_follow_the_policy(is_applied):
    model, x, dtypes = two_layers("cuda"), torch.randn(8, 4, device="cuda"), set()
    policy = amp.Policy(dtype="bfloat16", custom_black_list=["linear@1"])
    with amp.auto_cast(policy=policy):
        (expected := model(x)).sum().backward()
    gradient, model[1].weight.grad = model[1].weight.grad, None
    for layer in model:
        layer.register_forward_hook(lambda part, _, out: dtypes.add((part._is_replica, out.dtype)))
    wrapped = nn.DataParallel(amp.apply(model, policy if is_applied else None), device_ids=[0, 0])
    out = wrapped(x) if is_applied else amp.auto_cast(policy=policy)(wrapped)(x)
    out.sum().backward()
    assert dtypes == {(True, torch.bfloat16), (True, torch.float32)}
    torch.testing.assert_close((out, model[1].weight.grad), (expected, gradient))


@pytest.mark.gpu
def test_loading_the_front_end_leaves_cuda_to_a_forked_child():
    run_python("""
import os, torch, amp
model = amp.apply(torch.nn.Linear(2, 2), amp.Policy(level="O2"))
amp.decorate(model, level="O2")
if not (child := os.fork()):
    os._exit(int(model.cuda()(torch.ones(2, device="cuda")).dtype is not torch.half))
assert os.waitpid(child, 0)[1] == 0
""")


@pytest.mark.mock
def test_a_failed_load_is_undone_with_no_second_copy_of_the_optimizer_on_the_device(accelerator, tmp_path):
    from mock_accelerator import counting

    class Refusing:
        def state_dict(self):
            return {"is_saved": False}

        def load_state_dict(self, state):
            if state["is_saved"]:
                raise ValueError("no")

    model = two_layers(accelerator)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.ones(4, device=accelerator)).sum().backward()
    optimizer.step()
    amp.save({"optimizer": optimizer.state_dict(), "last": {"is_saved": True}}, tmp_path / "run")
    optimizer.step()
    before = copy.deepcopy(optimizer.state_dict())
    with counting() as counts, pytest.raises(ValueError, match="nothing was loaded"):
        amp.load(tmp_path / "run", into={"optimizer": optimizer, "last": Refusing()})
    assert "copy_" not in counts.kernels and counts.bytes_to_host > 2 * 4 * 40
    torch.testing.assert_close(optimizer.state_dict()["state"], before["state"], rtol=0, atol=0)
