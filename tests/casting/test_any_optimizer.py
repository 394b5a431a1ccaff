"""Other people's optimizers and averages give a decorated model the bits that they give a plain one."""

import copy
import functools
import inspect
import warnings

import diffusers.training_utils
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import nn

import amp


def classes_of(package):
    found = {name: getattr(package, name) for name in dir(package)}
    is_optimizer = [
        name for name, each in found.items() if inspect.isclass(each) and hasattr(each, "add_param_group")
    ]
    return {f"{package.__name__}.{name}": found[name] for name in is_optimizer if name != "Optimizer"}


OPTIMIZERS = classes_of(torch.optim) | classes_of(schedulefree)
OPTIMIZERS |= {
    f"{name} {option}": functools.partial(kind, **{option: True})
    for name, kind in classes_of(torch.optim).items()
    for option in ("fused", "foreach")
    if option in inspect.signature(kind).parameters
}
OPTIMIZERS |= {
    f"pytorch_optimizer.{name}": pytorch_optimizer.load_optimizer(name)
    for name in pytorch_optimizer.get_supported_optimizers()
}


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.Linear(6, 4, bias=False))


def optimizer_for(model, name):
    signature = inspect.signature(kind := OPTIMIZERS[name]).parameters
    if "base" in signature:
        return kind(torch.optim.SGD(model.parameters()))
    given = list(model.parameters())
    if name.startswith("pytorch_optimizer.") and name.endswith(("muon", "muonclip", "adago")):
        given = [{"params": given, "use_muon": True}]
    counts = dict.fromkeys(signature.keys() & {"num_data", "num_iterations"}, 100)
    return kind(model if "model" in signature else given, **counts)


def train(model, name):
    """The gradients are those of a fixed quadratic, and never pass through the model."""
    torch.manual_seed(1)
    optimizer = optimizer_for(model, name)
    getattr(optimizer, "train", lambda: None)()

    def loss():
        return sum((each - 0.1).square().sum() for each in model.parameters()) * 2.0**-7

    @torch.enable_grad()
    def closure():
        needs_hessian = name.endswith(("adahessian", "sophiah"))
        for each in model.parameters():
            gradient = ((each if needs_hessian else each.detach()) - 0.1) * 2.0**-6
            each.grad = gradient.to_sparse() if name.endswith("SparseAdam") else gradient
        return loss().detach()

    for _ in range(4):
        if hasattr(optimizer, "fused_backward"):  # it updates each weight as its gradient arrives
            optimizer.fused_backward(loss(), 1e-2)
        else:
            closure()
            optimizer.step(closure)
    getattr(optimizer, "eval", lambda: None)()
    return torch.cat([each.detach().flatten() for each in model.parameters()])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_gives_the_same_bits(name, request):
    if name.endswith((".demo", ".distributedmuon")):
        request.getfixturevalue("process_group")
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = train(network(), name)
        except Exception as error:  # one that a later release of its package has added
            assert not name.startswith("torch.")
            pytest.skip(f"it does not run this way in fp32 either: {error!r:.100}")
        found = train(amp.decorate(network(), level="O2", dtype="bfloat16"), name)
    assert torch.equal(found.view(torch.int32), expected.view(torch.int32))


def test_an_optimizer_sees_the_parameters_own_attributes():
    class Scaled(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for each in filter(lambda each: each.requires_grad, self.param_groups[0]["params"]):
                each -= each.lr_scale * each.grad

    layer = amp.decorate(nn.Linear(1, 1, bias=False), level="O2")
    nn.init.ones_(layer.weight).lr_scale, layer.weight.grad = 0.25, torch.ones(1, 1)
    Scaled(layer.parameters(), {}).step()
    assert layer.weight.item() == 0.75


def test_a_fused_step_follows_a_change_of_layout():
    plain = nn.Conv2d(4, 4, 3)
    decorated = amp.decorate(copy.deepcopy(plain), level="O2")
    gradient = torch.randn_like(plain.weight).contiguous(memory_format=torch.channels_last)
    for layer in (plain, decorated):
        layer.to(memory_format=torch.channels_last).weight.grad = gradient
        torch.optim.AdamW([layer.weight], fused=True).step()
    assert torch.equal(plain.weight, decorated.weight)


def averaged_by_pytorch(model):
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.999)
    )
    return lambda: average.update_parameters(model), lambda: list(average.parameters())


def averaged_by_diffusers(model):
    average = diffusers.training_utils.EMAModel(model.parameters(), decay=0.999)

    def swap_in_and_out():
        average.store(model.parameters())
        average.copy_to(model.parameters())
        shown = [each.clone() for each in model.parameters()]
        average.restore(model.parameters())
        return [*shown, *model.parameters()]

    return lambda: average.step(model.parameters()), swap_in_and_out


@pytest.mark.parametrize("averaged", [averaged_by_pytorch, averaged_by_diffusers])
def test_a_moving_average_gives_the_same_bits(averaged):
    results = []
    for model in (network(), amp.decorate(network(), level="O2", dtype="bfloat16")):
        update, read = averaged(model)
        for _ in range(50):
            for each in model.parameters():
                each.detach().add_(1e-4)
            update()
        results.append(read())
    assert all(map(torch.equal, *results))
