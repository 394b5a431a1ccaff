"""What Paddle scripts do with their own mixed precision. Each named scene prints one line of JSON."""

import json
import sys

import paddle
from paddle import nn
from paddle.amp import AmpScaler, GradScaler, amp_guard, auto_cast
from paddle.nn import functional as F
from paddle_train import train

paddle.seed(0)
x, layer = paddle.randn([4, 8]), nn.Linear(8, 8, bias_attr=False)


def name(tensor):
    return tensor.dtype.name.lower()


def spellings():
    module, found = sys.modules["paddle.amp.auto_cast"], []
    for region in (auto_cast(), amp_guard(), module.amp_guard(), paddle.autocast("cuda", paddle.bfloat16)):
        with region:
            found.append([name(layer(x)), paddle.is_autocast_enabled(), paddle.get_autocast_dtype()])
    with auto_cast(False), auto_cast(level="O0"):
        found.append([name(layer(x)), paddle.is_autocast_enabled(), paddle.amp.is_float16_supported()])
    return [*found, name(auto_cast()(layer.forward)(x))]


def lists():
    with auto_cast(True, ["softmax", "hard_swish", "no_such_op"], ["matmul_v2", "relu6", "add"]):
        half = x.astype("float16")
        return [name(each) for each in (F.softmax(x), F.hardswish(x), layer(x), F.relu6(half), half + half)]


def levels():
    found = []
    for settings in ({}, {"level": "O2"}, {"level": "O2", "use_promote": False}, {"level": "OD"}):
        with auto_cast(**settings):
            found.append([name(F.softmax(layer(x))), name(x.tanh()), name(layer(x).tanh())])
    return found


def nested():
    found = []
    with auto_cast():
        for settings in ({"enable": False}, {"dtype": "bfloat16"}, {"custom_black_list": ["matmul_v2"]}, {}):
            with auto_cast(**settings):
                found.append(name(layer(x)))
        with auto_cast(False), auto_cast():
            return [*found, name(layer(x))]


def scalers():
    found = []
    for kind in (GradScaler, AmpScaler, paddle.amp.grad_scaler.GradScaler):
        scaler, optimizer = kind(), paddle.optimizer.AdamW(parameters=layer.parameters())
        scaler.scale(layer(x).sum() * float("inf")).backward()
        scaler.minimize(optimizer)
        optimizer.clear_grad(False)
        found.append([scaler._scale.item(), bool(scaler._cache_founf_inf), isinstance(scaler, AmpScaler)])
    return found


def training():
    ways = ([], ["--level", "O2"], ["--recompute", "reentrant"], ["--recompute", "plain"], ["--static"])
    return [train("--scaler", *each) for each in ways]


def high_level():
    paddle.seed(0)
    model, seen = paddle.Model(net := nn.Linear(8, 8)), []
    net.register_forward_post_hook(lambda *call: seen.append(name(call[2])))
    model.prepare(paddle.optimizer.SGD(0.1, net.parameters()), nn.MSELoss(), amp_configs="O2")
    return [seen, [float(model.train_batch([x], [x])[0]) for _ in range(3)]]


def exported():
    paddle.jit.save(layer, "exported", [paddle.static.InputSpec([4, 8])])
    return bool(paddle.allclose(paddle.jit.load("exported")(x), layer(x)))


def unscaled():
    """Under --dtype float16: small gradients need amp's scale, and large ones must be skipped."""
    ways = (["--factor", "1e-4"], ["--factor", "1e6", "--steps", "2"], ["--level", "O2"])
    return [train("--dtype", "bfloat16", *each) for each in ways]


class Double(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, values):
        return 2 * values

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def adversarial():
    """It has no region. The overflow is between the models, and only the generator's pass reaches it."""
    maker, critic = nn.Sequential(nn.Linear(8, 8)), nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizers = [paddle.optimizer.Adam(parameters=each.parameters()) for each in (critic, maker)]
    for step in range(99):
        fake = Double.apply(maker(x))
        fake[0] = x[1]
        if step % 6 < 5:
            (point := fake.detach()).stop_gradient = False
            (slope,) = paddle.grad(critic(point).sum(), point, create_graph=True)
            loss = critic(x).mean() + slope.square().mean()
        else:
            loss = (300 * fake).matmul(300 * fake.T).mean() * 1e-6 - critic(fake).mean()  # the product
        loss.backward()
        optimizers[step % 6 == 5].step()
        critic.clear_gradients(), maker.clear_gradients()


if __name__ == "__main__":
    for scene in sys.argv[1:]:
        print(json.dumps({scene: globals()[scene]()}))
