import copy

import amp_models
import numpy as np
import pytest
import torch
import torch_models
from helpers import FP16, assert_same_bits, randn
from workloads import batch

import amp
import amp.nn.functional as F
from amp import nn

LAYERS = [
    ("Linear", (6, 3), (2, 6)),
    ("Conv1d", (4, 6, 3, 2, 1, 1, 2), (2, 4, 9)),
    ("Conv2d", (4, 6, (3, 2), 1, "valid", 2), (2, 4, 9, 8)),
    ("ConvTranspose1d", (4, 6, 3, 2, 1, 1), (2, 4, 5)),
    ("ConvTranspose2d", (4, 6, 3, 2, 1, 1, 2), (2, 4, 5, 3)),
    ("LayerNorm", ([3, 4],), (2, 3, 4)),
    ("RMSNorm", (4,), (2, 3, 4)),
    ("GroupNorm", (2, 4), (2, 4, 5)),
    ("BatchNorm1d", (4, 1e-3, None), (5, 4)),
    ("BatchNorm2d", (4,), (2, 4, 3, 3)),
    ("MaxPool2d", (3, 2, 1), (1, 2, 7, 7)),
    ("AvgPool2d", (2, None, 0, True), (1, 2, 7, 7)),
    ("AdaptiveAvgPool2d", (2,), (1, 2, 7, 7)),
    ("AdaptiveMaxPool2d", (2,), (1, 2, 7, 7)),
    ("Upsample", (None, 2.0, "bilinear"), (1, 2, 3, 3)),
    ("Softmax", (1,), (2, 3, 4)),
    ("LogSoftmax", (1,), (2, 3, 4)),
    *(
        (name, (), (2, 3, 4))
        for name in (
            "ReLU",
            "LeakyReLU",
            "GELU",
            "SiLU",
            "Sigmoid",
            "Tanh",
            "Softplus",
            "Flatten",
            "Identity",
        )
    ),
]


@pytest.mark.parametrize(("name", "arguments", "shape"), LAYERS, ids=[layer[0] for layer in LAYERS])
def test_layers_match_pytorch_and_weights_move_both_ways(name, arguments, shape):
    ours, theirs = getattr(nn, name)(*arguments), getattr(torch.nn, name)(*arguments)
    theirs.load_state_dict({key: torch.from_numpy(value) for key, value in ours.state_dict().items()})
    for seed, training in enumerate([True, True, False]):
        x = randn(*shape, seed=seed)
        expected = theirs.train(training)(torch.from_numpy(x)).detach().numpy()
        np.testing.assert_allclose(
            ours.train(training)(amp.tensor(x)).numpy(), expected, atol=2e-6, rtol=1e-5
        )
    fresh = getattr(nn, name)(*arguments)
    fresh.load_state_dict(theirs.state_dict())
    assert list(fresh.state_dict()) == list(theirs.state_dict())
    for key, value in fresh.state_dict().items():
        np.testing.assert_allclose(value, ours.state_dict()[key], atol=1e-6, strict=True)


@pytest.mark.parametrize("name", amp_models.MODELS)
def test_the_workloads_have_the_loss_and_gradients_of_pytorch(name):
    ours, theirs, (x, y) = amp_models.MODELS[name](), torch_models.MODELS[name](), batch(name, 0.05)
    torch.manual_seed(0)
    theirs.load_state_dict({key: torch.from_numpy(value) for key, value in ours.state_dict().items()})
    loss, expected = (
        F.cross_entropy(ours(x), y),
        torch.nn.functional.cross_entropy(theirs(torch.from_numpy(x)), torch.from_numpy(y)),
    )
    loss.backward()
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert np.linalg.norm(a.grad.numpy() - b.grad.numpy()) <= 1e-4 * b.grad.norm().item()


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("device", ["cpu", "npu-910"])
def test_a_non_finite_batch_leaves_running_statistics_alone(bad, device, recwarn):
    layer = nn.BatchNorm1d(2)
    layer(randn(4, 2))
    before = layer.state_dict()
    with amp.auto_cast(device=device):
        layer(np.array([[bad, 1], [300, 2]], FP16))
    for key, value in layer.state_dict().items():
        assert_same_bits(value, before[key])


def test_shared_weights_count_once_but_are_saved_under_each_name():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
    second.weight = first.weight
    model = copy.deepcopy(nn.Sequential(first, second))
    model.register_buffer("cache", np.zeros(2), persistent=False)
    assert [name for name, _ in model.named_parameters()] == ["0.weight", "0.bias"]
    assert list(model.state_dict()) == ["0.weight", "0.bias", "1.weight"]
    assert model[0].weight is model[1:][0].weight is not first.weight


def test_a_bad_state_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3))
    before = model.state_dict()
    zeros = {key: np.zeros_like(value) for key, value in before.items()}
    with pytest.raises(ValueError, match=r"1\.bias has shape \(4,\)"):
        model.load_state_dict({**zeros, "1.bias": np.zeros(4)})
    with pytest.raises(ValueError, match="strict=False"):
        model.load_state_dict({**zeros, "extra": np.zeros(4)})
    for key, value in model.state_dict().items():
        assert_same_bits(value, before[key])


def test_the_seed_fixes_weights_and_masks_and_dropout_backward_reuses_its_mask():
    def run(seed):
        amp.manual_seed(seed)
        x = amp.tensor(np.ones((8, 8), np.float32), requires_grad=True)
        out = nn.Dropout(0.5)(x)
        out.sum().backward()
        assert_same_bits(x.grad.numpy(), out.numpy())
        return out.numpy().tobytes(), nn.Embedding(3, 3).weight.numpy().tobytes()

    assert run(1) == run(1)
    assert all(a != b for a, b in zip(run(1), run(2), strict=True))


def test_attention_with_dropout_has_the_gradient_of_its_own_mask():
    def attend(*operands):
        amp.manual_seed(3)
        return F.scaled_dot_product_attention(*operands, dropout_p=0.4, is_causal=True).square().sum()

    operands = [amp.tensor(randn(2, 5, 3, seed=seed).astype(float), requires_grad=True) for seed in range(3)]
    attend(*operands).backward()
    direction = randn(2, 5, 3, seed=9).astype(float)
    ahead, behind = (
        attend(*(x.numpy()[None] + step * direction for x in operands))
        for step in (amp.tensor(1e-6, dtype=float), amp.tensor(-1e-6, dtype=float))
    )
    assert sum((x.grad.numpy() * direction).sum() for x in operands) == pytest.approx(
        (ahead - behind).item() / 2e-6, rel=1e-6
    )


@pytest.mark.parametrize("order", [1, 2, np.inf])
@pytest.mark.parametrize("size", [1.0, 1e25])
def test_clipping_matches_numpy_even_where_squares_overflow(order, size):
    layer = nn.Linear(4, 3)
    layer.weight.grad, layer.bias.grad = randn(3, 4) * np.float32(size), randn(3) * np.float32(size)

    def norm():
        return np.linalg.norm(
            np.concatenate([p.grad.numpy().ravel() for p in layer.parameters()]).astype(float), order
        )

    before = norm()
    assert nn.utils.clip_grad_norm_(layer.parameters(), 0.5, order).item() == pytest.approx(before, rel=1e-6)
    assert norm() == pytest.approx(0.5, rel=1e-5)


def test_parameters_cannot_go_missing_unnoticed(recwarn):
    model = nn.Module()
    model.first = nn.Linear(2, 2)
    model.order = [model.first]
    assert (len(list(model.parameters())), len(recwarn)) == (2, 0)
    model.order.append(nn.Linear(2, 2))
    with pytest.warns(UserWarning, match=r"Module\.order is a plain list.*ModuleList"):
        model.parameters()
    with pytest.raises(TypeError, match=r"weight\.data"):
        model.first.weight = model.first.weight * 2


def test_a_buffer_can_be_set_to_an_array():
    layer = nn.BatchNorm1d(2)
    layer.running_mean = np.ones(2, np.float32)
    assert layer.state_dict()["running_mean"].tolist() == [1, 1]


def test_appending_to_a_slice_replaces_nothing():
    layers = [nn.ReLU(), nn.Tanh(), nn.GELU()]
    assert list(nn.Sequential(*layers[:2])[1:].append(layers[2])) == layers[1:]


def test_the_optimizer_refuses_memory_that_it_must_not_write():
    good, frozen = nn.Parameter(randn(4)), amp.Tensor(np.frombuffer(bytes(16), np.float32), True)
    good.grad = frozen.grad = randn(4)
    optimizer = amp.optim.Adam([good, frozen])
    with pytest.raises(ValueError, match="read-only"):
        optimizer.step()
    assert not optimizer.state
    frozen.grad, optimizer.state[good] = None, {"exp_avg": np.zeros(2, np.float32)}
    with pytest.raises(ValueError, match=r"exp_avg .* shape \(4,\)"):
        optimizer.step()
    assert_same_bits(good.numpy(), randn(4))
