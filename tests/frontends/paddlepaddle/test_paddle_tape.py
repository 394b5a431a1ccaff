"""amp's nodes on Paddle's tape: repeated passes, second derivatives, hooks and recomputation."""

import gc
import weakref

import numpy as np
import pytest
from adapters import ADAPTERS
from helpers import FP16, assert_same_bits, randn

import amp

paddle = pytest.importorskip("paddle")
nn = paddle.nn
end = ADAPTERS["paddle"]()


class Rows(nn.Layer):
    """Paddle's `Flatten` has no second derivative."""

    def forward(self, x):
        return x.reshape([len(x), -1])


def network(dropout=0.25):
    paddle.seed(0)
    body = nn.Sequential(nn.Conv2D(2, 4, 3), nn.Tanh(), Rows(), nn.Linear(16, 16), nn.Dropout(dropout))
    return nn.Sequential(body, nn.Tanh(), nn.Linear(16, 1))


def gradients(model):
    return np.concatenate([each.grad.numpy().ravel() for each in model.parameters() if each.grad is not None])


def test_a_graph_that_is_retained_can_be_used_again_and_a_freed_one_raises():
    layer = end.linear_of(2)
    with amp.auto_cast():
        loss = layer(end.floats([3])).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert layer.weight.grad.item() == 6
    with pytest.raises((RuntimeError, SystemError), match="retain_graph"):
        loss.backward()
    assert paddle.is_grad_enabled()


def test_backward_frees_what_a_product_saved_though_the_loss_lives_on():
    layer, x = end.linear_of(2), end.floats([3], dtype=FP16)
    with amp.auto_cast():
        loss = layer(x).sum()
    reference = weakref.ref(x)
    del x
    assert reference() is not None
    loss.backward()
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("settings", [{}, {"level": "O2", "device": "npu-910"}], ids=str)
def test_training_leaves_no_tensor_and_no_node_behind(settings):
    from amp.frontends.paddle.rounding import Rounding

    model = amp.decorate(network(), level=settings.get("level", "O1"))
    optimizer, scaler = paddle.optimizer.SGD(parameters=model.parameters()), amp.GradScaler(init_scale=8.0)

    def alive_after(steps):
        for _ in range(steps):
            for _ in range(2):  # with a second loss the scaler walks the tape of the first
                with amp.auto_cast(**settings):
                    scaler.scale(model(paddle.ones([3, 2, 4, 4])).sum()).backward()
            scaler.minimize(optimizer)
            optimizer.clear_grad()
        gc.collect()
        return sum(issubclass(type(each), Rounding | paddle.Tensor) for each in gc.get_objects())

    assert alive_after(2) >= alive_after(3)


def test_a_factor_that_was_changed_in_place_is_refused():
    layer, x = end.linear_of(2), end.floats([3])
    with amp.auto_cast():
        loss = layer(x).sum()
    x.scale_(2.0)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss.backward()


def test_a_leaf_cannot_be_changed_in_place_while_it_is_recorded():
    with pytest.raises(ValueError, match="inplace"), amp.auto_cast():
        end.floats(1, dtype=FP16).requires_grad_().scale_(2.0)


@pytest.mark.parametrize("device", ["cpu", "xpu", "npu-910"])
def test_a_gradient_penalty_has_fp32s_gradients(device):
    def run(block):
        model, x = network(dropout=0), end.tensor(randn(3, 2, 4, 4)).requires_grad_()
        with block:
            score = model(x).sum()
        (slope,) = paddle.grad(score, x, create_graph=True)
        (slope**2).sum().backward()
        return np.concatenate(
            [x.grad.numpy().ravel(), *(each.weight.grad.numpy().ravel() for each in layers(model))]
        )

    def layers(model):
        return model[0][0], model[0][3], model[2]

    found, exact = run(amp.auto_cast(device=device)), run(amp.auto_cast(False))
    assert 0 < np.linalg.norm(found - exact) < 0.005 * np.linalg.norm(exact)


def test_a_users_hook_and_pylayer_get_16_bit_gradients():
    class Doubling(paddle.autograd.PyLayer):
        forward = staticmethod(lambda context, x: x + x)
        backward = staticmethod(lambda context, gradient: gradient + gradient)

    layer, seen = end.linear_of(2), []
    with amp.auto_cast():
        product = layer(end.floats([3]))
        product.register_hook(lambda gradient: seen.append((gradient.dtype, gradient.item())) or gradient * 5)
        Doubling.apply(product).sum().backward()
    assert (seen, layer.weight.grad.item()) == ([(paddle.float16, 2)], 30)


@pytest.mark.parametrize("use_reentrant", [True, False])
@pytest.mark.parametrize(
    "policy",
    [{"custom_black_list": ["linear@0.3"]}, {"level": "O2"}, {"device": "npu-910"}, {"recipe": "hif8"}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:hif8 is emulated")
def test_recompute_gives_the_same_bits(policy, use_reentrant):
    class Model(nn.Sequential):
        def forward(self, x, recomputes):
            recompute = paddle.distributed.fleet.utils.recompute
            return self[2](recompute(self[0], x, use_reentrant=use_reentrant) if recomputes else self[0](x))

    def run(recomputes):
        model = amp.decorate(Model(*network()), level=policy.get("level", "O1"))
        with amp.auto_cast(**policy):
            loss = model(end.tensor(randn(3, 2, 4, 4)).requires_grad_(), recomputes).sum()
        loss.backward()
        return gradients(model)

    assert_same_bits(run(True), run(False))


def test_hooks_on_saved_tensors_get_what_a_product_saves():
    layer, packed = nn.Linear(5, 7), []
    hooks = paddle.autograd.saved_tensors_hooks(
        lambda x: packed.append(x) or len(packed) - 1, packed.__getitem__
    )
    with amp.auto_cast(), hooks:
        result = layer(paddle.ones([3, 5]))
    assert [3, 5] in [list(each.shape) for each in packed]
    result.backward(paddle.ones_like(result))
    assert layer.weight.grad.tolist() == [[3] * 7] * 5
