"""Paddle's optimizers, clipping and checkpoints under amp, and the tools that judge a step."""

import copy

import numpy as np
import pytest
from adapters import ADAPTERS
from helpers import DATA, FP16, assert_same_bits, randn

import amp

paddle = pytest.importorskip("paddle")
nn, optimizer = paddle.nn, paddle.optimizer
end = ADAPTERS["paddle"]()
pytestmark = pytest.mark.filterwarnings("ignore:When training, we now always")


def scheduled():
    return optimizer.lr.ExponentialDecay(0.05, 0.9)


OPTIMIZERS = {
    "SGD": lambda weights: optimizer.SGD(0.1, weights, grad_clip=nn.ClipGradByGlobalNorm(0.5)),
    "Momentum": lambda weights: optimizer.Momentum(
        scheduled(), parameters=weights, weight_decay=1e-3, use_multi_tensor=True, multi_precision=True
    ),
    "AdamW": lambda weights: optimizer.AdamW(
        0.01, parameters=[{"params": weights[:2]}, {"params": weights[2:], "learning_rate": 0.5}],
        grad_clip=nn.ClipGradByNorm(0.5),
    ),
    "Adam": lambda weights: optimizer.Adam(0.01, parameters=weights, use_multi_tensor=True),
    "RMSProp": lambda weights: optimizer.RMSProp(0.003, parameters=weights),
    "Lamb": lambda weights: optimizer.Lamb(0.01, parameters=weights),
}  # fmt: skip


def new_run(name, level, **decoration):
    paddle.seed(0)
    model = end.small_model()
    run = amp.decorate(model, OPTIMIZERS[name](model.parameters()), level, **decoration)
    return {"model": model, "optimizer": run[1], "scaler": amp.GradScaler(init_loss_scaling=1024.0)}


def train(run, steps, level):
    """Paddle's usual loop, in which the gradients are zeroed and not freed."""
    losses = []
    for step in steps:
        with amp.auto_cast(level=level, device="xpu"):
            loss = end.loss_of(run["model"], randn(16, 8, seed=step % 2))
        scaled = run["scaler"].scale(loss)
        scaled.backward()
        run["scaler"].minimize(run["optimizer"], scaled)
        run["optimizer"].clear_grad()
        if isinstance(rate := run["optimizer"]._learning_rate, optimizer.lr.LRScheduler):
            rate.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("level", "decoration"), [("O1", {}), ("O2", {}), ("O2", {"master_weight": False})], ids=str
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_follows_fp32_and_resumes_to_the_bit(name, level, decoration, tmp_path):
    exact, run = train(new_run(name, "O0"), range(8), "O0"), new_run(name, level, **decoration)
    losses = train(run, range(4), level)
    amp.save(run, tmp_path / "run")
    losses += train(run, range(4, 8), level)
    assert exact[-2] < 0.95 * exact[0]
    np.testing.assert_allclose(losses, exact, rtol=0.005)
    for resumed in (new_run(name, level, **decoration), run):
        amp.load(tmp_path / "run", into=resumed)
        assert train(resumed, range(4, 8), level) == losses[4:]


def test_a_stored_checkpoint_opens_whole():
    """One step of Adam at a rate of 0.125, from a weight of 1.001 with a gradient of 0.5."""
    layer = end.linear_of(0)
    run = {"model": layer, "optimizer": optimizer.Adam(1.0, parameters=layer.parameters())}
    amp.load(DATA / "paddle" / "checkpoint.safetensors", into=run)
    assert (layer.weight.item(), run["optimizer"].get_lr()) == (pytest.approx(0.876), 0.125)
    layer.weight.grad = end.floats([-0.5])
    run["optimizer"].step()
    assert layer.weight.item() == pytest.approx(0.876 + 0.125 / 19)


@pytest.mark.parametrize("model_first", [True, False])
def test_a_checkpoint_of_paddles_own_o2_gives_its_masters(model_first):
    layer = amp.decorate(end.linear_of(0), level="O2")
    momentum, name = optimizer.Momentum(1.0, parameters=layer.parameters()), layer.weight.name
    state = {
        f"{name}_fp32_master_0_velocity_0": end.floats([0.5]),
        "master_weights": {name: end.floats([1.0002])},
    }
    loads = [
        lambda: layer.set_state_dict({"weight": np.ones((1, 1), FP16)}),
        lambda: momentum.set_state_dict(state),
    ]
    for load in loads if model_first else reversed(loads):
        load()
    layer.weight.grad = end.floats([0])
    momentum.step()
    assert layer.weight.item() == pytest.approx(1.0002 - 0.45, abs=1e-6)


def test_paddles_own_files_hold_a_decorated_model_whole(tmp_path):
    paddle.save(amp.decorate(end.linear_of(1.0002), level="O2").state_dict(), str(tmp_path / "model"))
    (layer := end.linear_of(0)).set_state_dict(paddle.load(str(tmp_path / "model")))
    assert layer.weight.item() == np.float32(1.0002)


def test_a_sparse_gradient_is_unscaled_and_checked():
    table = amp.decorate(nn.Embedding(4, 1, sparse=True), level="O2")
    before, scaler = table.weight.numpy(), amp.GradScaler(init_scale=8.0)
    sgd = optimizer.SGD(1.0, table.parameters())
    for factor in (np.inf, 1.0):
        with amp.auto_cast(level="O2"):
            loss = table(paddle.to_tensor([1, 1, 3])).sum() * factor
        scaler.scale(loss).backward()
        scaler.minimize(sgd)
        sgd.clear_grad()
    np.testing.assert_allclose((before - table.weight.numpy()).ravel(), [0, 2, 0, 1], atol=1e-6)


def test_a_closure_is_scaled():
    layer, scaler = end.linear_of(3), amp.GradScaler(init_scale=8.0)
    lbfgs = optimizer.LBFGS(parameters=layer.parameters())

    def closure():
        lbfgs.clear_grad()
        with amp.auto_cast():
            loss = ((layer(end.floats([1])) - 1) ** 2).sum()
        scaler.scale(loss).backward()
        return loss

    scaler.step(lbfgs, closure)
    assert layer.weight.item() == pytest.approx(1, abs=1e-3)


def test_stochastic_updates_and_amps_own_layers_are_refused(tmp_path):
    with pytest.raises(ValueError, match="cannot round at random"):
        amp.decorate(end.linear_of(1), level="O2", dtype="bfloat16", updates="stochastic")
    for call in (amp.exp, amp.tensor, amp.asarray, amp.nn.Linear(1, 1), lambda x: amp.optim.SGD([x])):
        with pytest.raises(TypeError, match="Paddle"):
            call(end.floats([1]))
    with pytest.raises(TypeError, match=r"fleet\.utils\.recompute"):
        amp.recompute(end.linear_of(1), end.floats([1]))
    with pytest.raises(TypeError, match=r"amp\.nn or PyTorch"):
        amp.export.to_onnx(end.linear_of(1), end.floats([1]), tmp_path / "model.onnx")


class Overflowing(nn.Layer):
    """Its head multiplies 300 by 300."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 256), nn.BatchNorm1D(256), nn.Dropout(0.1), nn.Linear(256, 16))
        self.head, self.norm = nn.Linear(16, 4), nn.LayerNorm(4)
        self.head.weight.set_value(end.tensor(300 * randn(16, 4)))

    def forward(self, x):
        return self.norm(self.head(self.body(x).tanh().float() * 300))


def state_of(model):
    return np.concatenate([each.numpy().ravel() for each in model.state_dict().values()])


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("device", ["gpu", "xpu", "npu-910"])
def test_tune_names_and_cures_an_overflow_and_leaves_no_trace(device, level):
    paddle.seed(0)
    model, batches = Overflowing(), [randn(16, 8)]
    end.loss_of(model, batches[0]).backward()
    before, gradient, random = state_of(model), model.head.weight.grad.numpy(), paddle.get_rng_state()
    policy = amp.Policy(device, level=level)
    first = amp.diagnose(model, end.loss_of, batches, policy=policy).findings[0]
    assert (first.op, first.module) == ("linear", "head")
    result = amp.tune(model, end.loss_of, batches, policy=policy)
    assert result.policy.custom_black_list == {"linear@head"}
    assert result.ok and amp.diagnose(model, end.loss_of, batches, policy=result.policy).ok
    assert_same_bits(state_of(model), before)
    assert_same_bits(model.head.weight.grad.numpy(), gradient)
    assert paddle.get_rng_state()[0].__getstate__() == random[0].__getstate__()


@pytest.mark.parametrize("name", [None, "Momentum", "AdamW"])
def test_training_a_copy_leaves_the_optimizer_as_it_was(name):
    run, twin = (new_run(name or "SGD", "O1") for _ in range(2))
    assert train(run, range(2), "O1") == train(twin, range(2), "O1")
    given = run["optimizer"] if name else None
    assert amp.diagnose(run["model"], end.loss_of, [randn(16, 8)], optimizer=given, steps=3).ok
    assert train(run, range(2), "O1") == train(twin, range(2), "O1")


def test_training_a_copy_does_not_stay_in_a_warm_up():
    layer, weights = end.linear_of(1), []
    schedule = optimizer.lr.LinearWarmup(0.25, 1000, 0.0, 0.25)

    def loss_fn(layer, x):
        weights.append(layer.weight.item())
        return layer(x).sum()

    sgd = optimizer.SGD(schedule, layer.parameters())
    amp.diagnose(layer, loss_fn, [end.floats([1])], optimizer=sgd, steps=2)
    assert 0.5 in weights and (layer.weight.item(), sgd.get_lr()) == (1, 0)


def test_a_copy_of_a_master_is_whole_and_a_lookup_is_rounded():
    weight = amp.decorate(end.linear_of(1.0002), level="O2").weight
    with amp.observe(lambda _: None), amp.auto_cast(level="O2"):
        read = weight.clone(), weight.detach(), weight.data, weight.T, weight[paddle.to_tensor([0])]
        assert [(each * 1).item() for each in read] == [np.float32(1.0002)] * 3 + [1] * 2


def test_a_watcher_cures_a_pass_and_counts_it_once():
    paddle.seed(0)
    model = Overflowing()
    twin, x = copy.deepcopy(model), randn(16, 8)
    watcher = amp.watch(model, end.loss_of, policy=amp.Policy("xpu"), cure=True)
    with pytest.warns(RuntimeWarning, match="linear in the module head"):
        assert np.isfinite(watcher(x).item())
    end.loss_of(twin, x)
    np.testing.assert_allclose(model.body[1]._mean.numpy(), twin.body[1]._mean.numpy(), atol=1e-3)
