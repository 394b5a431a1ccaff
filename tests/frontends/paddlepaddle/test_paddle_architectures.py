"""Paddle's own models train a step on each device, with gradients as near to fp32's as can be asked.

The loss, each weight's gradient and the whole gradient are judged one by one, by the norm of their error
against Paddle's fp32 outside any block. That may be twice the sum of one rounding and a measure: the error of
the same model on PyTorch, or the model's sensitivity. This is how far the value moves in fp32 when the
weights, and what each layer takes and gives in both passes, are rounded by NumPy.

Noise hardly points along the gradient itself, as a wrong factor does. So that part of a weight's error is
judged too, with a quarter of the measure.

A rounding can flip a ReLU in one run and not in the other, while a fault shows on every batch. So a value
fails if it is beyond its limit on each of eight batches.
"""

import contextlib
import functools
import math

import numpy as np
import pytest
from helpers import BF16

import amp
from amp.primitives.images import ConvolutionPrimitive
from amp.primitives.products import MatMul

paddle = pytest.importorskip("paddle")
nn, F, vision = paddle.nn, paddle.nn.functional, paddle.vision.models
pytestmark = pytest.mark.filterwarnings(
    "ignore:When training, we now always",
    "ignore:cast in decoder.* overflowed",  # Paddle casts the causal mask of -inf, which npu-910 saturates
)

MULTIPLE, MOST_BATCHES, CLASSES, WIDTH, RATE = 2, 8, 10, 32, 0.125
DEVICES = ("gpu", "xpu", "npu-910")
LOW = {"float16": (np.float16, 2.0**-10), "bfloat16": (BF16, 2.0**-7)}
WHOLE = "whole gradient"


class Ernie(nn.Layer):
    """Four embeddings and an encoder that ignores padding, with a tied word head and a pooled one."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, WIDTH, padding_idx=0)
        self.positions, self.segments, self.tasks = (nn.Embedding(size, WIDTH) for size in (12, 2, 3))
        self.norm, self.dropout = nn.LayerNorm(WIDTH, epsilon=1e-12), nn.Dropout(0.1)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 4, 64, activation="gelu"), 2)
        self.transform = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH))
        self.pooled = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, CLASSES))

    def forward(self, ids):
        places = paddle.cumsum(paddle.ones_like(ids), 1) - 1
        x = self.words(ids) + self.positions(places) + self.segments(places // 6) + self.tasks(ids * 0)
        mask = (ids == 0).astype(self.words.weight.dtype).unsqueeze([1, 2]) * -1e4
        x = self.encoder(self.dropout(self.norm(x)), mask)
        masked = self.transform(paddle.gather(x.reshape([-1, WIDTH]), paddle.arange(1, 48, 5)))
        return paddle.matmul(masked, self.words.weight, transpose_y=True), self.pooled(x[:, 0])


class Translator(nn.Transformer):
    def __init__(self):
        super().__init__(WIDTH, 4, 1, 2, 64, normalize_before=True)

    def forward(self, x):
        return super().forward(x, x[:, :5], tgt_mask=self.generate_square_subsequent_mask(5))


def normal(*shape):
    return lambda random: random.standard_normal(shape, np.float32)


def padded_ids(random):
    return random.integers(1, 50, (4, 12)) * (np.arange(12) < np.array([[12], [9], [7], [11]]))


def classifier(build, side, images=2, **options):
    return functools.partial(build, num_classes=CLASSES, **options), normal(images, 3, side, side)


def encoder(layers):
    options = {} if layers is nn else {"batch_first": True}
    return layers.TransformerEncoder(layers.TransformerEncoderLayer(WIDTH, 4, 64, 0.0, "gelu", **options), 2)


SEQUENCES = normal(4, 12, WIDTH)
MODELS = {
    "encoder": (lambda: encoder(nn), SEQUENCES),
    "LSTM": (lambda: nn.LSTM(WIDTH, WIDTH, 2, "bidirect"), SEQUENCES),
    "GRU": (lambda: nn.GRU(WIDTH, WIDTH, 2, "bidirect"), SEQUENCES),
    "transformer": (Translator, SEQUENCES),
    "ERNIE": (Ernie, padded_ids),
    "LeNet": (vision.LeNet, normal(4, 1, 28, 28)),
    "AlexNet": classifier(vision.alexnet, 224, images=1),
    "VGG": (lambda: vision.vgg11(num_classes=0, with_pool=False), normal(2, 3, 64, 64)),  # its head is 500 MB
    "SqueezeNet": classifier(vision.squeezenet1_1, 48),
    "GoogLeNet": classifier(vision.googlenet, 224, images=1),
    "InceptionV3": classifier(vision.inception_v3, 139),
    "ResNet": classifier(vision.resnet18, 64),
    "ResNeXt": classifier(vision.resnext50_32x4d, 64),
    "DenseNet": classifier(vision.densenet121, 64),
    "MobileNetV1": classifier(vision.mobilenet_v1, 64, 4, scale=0.25),
    "MobileNetV2": classifier(vision.mobilenet_v2, 64, 4, scale=0.25),
    "MobileNetV3Small": classifier(vision.mobilenet_v3_small, 64, 4, scale=0.5),
    "MobileNetV3Large": classifier(vision.mobilenet_v3_large, 64, 4, scale=0.35),
    "ShuffleNetV2": classifier(vision.shufflenet_v2_x0_25, 64, 4),
}
QUICK = ("encoder", "LSTM", "GRU", "transformer", "ERNIE", "LeNet")


def flat(outputs):
    return (
        [each for part in outputs for each in flat(part)] if isinstance(outputs, list | tuple) else [outputs]
    )


def loss_of(outputs, seed, tensor, cross_entropy):
    """Take the last axis of each output as logits."""
    random, rows = np.random.default_rng(seed), [each.reshape([-1, each.shape[-1]]) for each in flat(outputs)]
    return sum(cross_entropy(x, tensor(random.integers(x.shape[1], size=x.shape[0]))) for x in rows)


def size_of(array):
    return math.sqrt(np.vdot(array, array))


def with_whole(sizes):
    return sizes | {WHOLE: math.hypot(*(size for name, size in sizes.items() if name != "loss"))}


class Subject:
    """A model, and its passes on seeded batches. A pass gives the loss and each gradient, by name."""

    def __init__(self, name, *, is_steadied=True):
        paddle.seed(0)
        build, self.new_input = MODELS[name]
        self.name, self.model = name, build()
        for layer in self.model.sublayers():
            # From biases of zero, a deep net is so chaotic that its limits would let any gradient pass.
            if is_steadied and isinstance(layer, nn.BatchNorm | nn.BatchNorm2D):
                layer.bias.set_value(paddle.full_like(layer.bias, 2.0))
        self.weights = {name: each for name, each in self.model.named_parameters() if not each.stop_gradient}
        self.start = {name: each.numpy() for name, each in self.weights.items()}
        self.exact, self.sensitivity = functools.cache(self._exact), functools.cache(self._sensitivity)

    def loss(self, seed):
        paddle.seed(seed)
        outputs = self.model(paddle.to_tensor(self.new_input(np.random.default_rng(seed))))
        return loss_of(outputs, seed, paddle.to_tensor, F.cross_entropy)

    def _values(self, loss, scale=1.0):
        gradients = {name: x.grad.numpy() / scale for name, x in self.weights.items() if x.grad is not None}
        self.model.clear_gradients(False)
        return gradients | {"loss": np.array(loss.item())}

    def _set_weights(self, change=lambda each: each):
        for name, each in self.weights.items():
            each.set_value(change(self.start[name]))

    def _exact(self, seed):
        """Return fp32's values, their sizes, and a loss scale that suits them."""
        (loss := self.loss(seed)).backward()
        values = self._values(loss)
        sizes = with_whole({name: size_of(each) for name, each in values.items()})
        return values, sizes, 2.0 ** min(math.floor(math.log2(4096 / sizes[WHOLE])), 14)

    def errors(self, seed, values):
        exact = self.exact(seed)[0]
        assert values.keys() == exact.keys()
        return with_whole({name: size_of(values[name] - each) for name, each in exact.items()})

    def _sensitivity(self, seed, dtype):
        def rounded(array):
            return array.astype(LOW[dtype][0]).astype(np.float32)

        def disturb(x):
            if not (isinstance(x, paddle.Tensor) and x.dtype == paddle.float32):
                return type(x)(map(disturb, x)) if isinstance(x, list | tuple) else x
            x = x + paddle.to_tensor(np.nan_to_num(rounded(x.numpy())) - np.nan_to_num(x.numpy()))
            if not x.stop_gradient:
                x.register_hook(lambda gradient: paddle.to_tensor(rounded(gradient.numpy())))
            return x

        scale = self.exact(seed)[2]
        with contextlib.ExitStack() as stack:
            for layer in self.model.sublayers(include_self=True):
                if layer.parameters(include_sublayers=False):
                    stack.callback(
                        layer.register_forward_pre_hook(lambda _, x: (disturb(x[0]), *x[1:])).remove
                    )
                    stack.callback(layer.register_forward_post_hook(lambda _, __, y: disturb(y)).remove)
            self._set_weights(rounded)
            stack.callback(self._set_weights)
            ((loss := self.loss(seed)) * scale).backward()
        return self.errors(seed, self._values(loss, scale))

    def step(self, seed, **settings):
        """Train a step and undo it. Returns its values."""
        optimizer = paddle.optimizer.SGD(RATE, self.model.parameters())
        scaler = amp.GradScaler(init_scale=self.exact(seed)[2])
        with amp.auto_cast(**settings):
            loss = self.loss(seed)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        assert not scaler.skipped
        scaler.update()
        values = self._values(loss)
        for name in values.keys() - {"loss"}:
            assert np.array_equal(self.weights[name].numpy(), self.start[name] - RATE * values[name]), name
        self._set_weights()
        return values

    def too_far_from_fp32(self, measure=None, dtype="float16", **settings):
        """Return the values that fail, with the least of their shares of the limit."""
        least, rounding = {}, LOW[dtype][1]
        for seed in range(MOST_BATCHES):
            (exact, sizes, _), usual = self.exact(seed), (measure or self.sensitivity)(seed, dtype)
            limits = {name: MULTIPLE * (usual[name] + rounding * size) for name, size in sizes.items()}
            errors = self.errors(seed, values := self.step(seed, dtype=dtype, **settings))
            assert errors[WHOLE] > 0.1 * rounding * sizes[WHOLE], "it ran in fp32"
            typical = np.median([limits[name] / size for name, size in sizes.items() if size])
            assert max(typical, limits[WHOLE] / sizes[WHOLE]) < 0.25, "the measure is too loose to judge by"
            for name in filter(sizes.get, exact.keys() - {"loss"}):
                errors[name, "along"] = abs(np.vdot(values[name] - exact[name], exact[name])) / sizes[name]
                limits[name, "along"] = MULTIPLE * (usual[name] / 4 + rounding * sizes[name])
            for name, error in errors.items():
                least[name] = min(least.get(name, math.inf), error and error / limits[name])
            if not (failing := {name: share for name, share in least.items() if share > 1}):
                break
        return failing


def cases(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


def test_every_family_of_paddles_is_here():
    families = {name for name in vision.__all__ if isinstance(getattr(vision, name), type)}
    assert families <= MODELS.keys()


@pytest.mark.parametrize("name", cases(MODELS))
def test_a_step_is_as_near_to_fp32_as_the_models_sensitivity_allows(name):
    subject = Subject(name)
    for device in DEVICES:
        assert not subject.too_far_from_fp32(device=device), device
    if name in QUICK:
        assert not subject.too_far_from_fp32(device="gpu", dtype="bfloat16")


@pytest.mark.parametrize("name", cases([*QUICK, "ResNet", "MobileNetV1", "ShuffleNetV2"]))
def test_so_is_a_step_of_a_decorated_model(name):
    subject = Subject(name)
    amp.decorate(subject.model, level="O2")
    for device in DEVICES:
        assert not subject.too_far_from_fp32(device=device, level="O2"), device


def errors_as_initialised(name, batches=3):
    """Return the whole gradient's median error on each device, and the median of its sensitivity."""
    subject, seeds = Subject(name, is_steadied=False), range(batches)

    def median(errors_of):
        return np.median([errors_of(seed)[WHOLE] / subject.exact(seed)[1][WHOLE] for seed in seeds])

    found = [median(lambda seed, x=x: subject.errors(seed, subject.step(seed, device=x))) for x in DEVICES]
    return found, median(lambda seed: subject.sensitivity(seed, "float16"))


@pytest.mark.parametrize("name", cases(["ResNet", "ShuffleNetV2"]))
def test_so_is_the_whole_gradient_from_paddles_own_initial_weights(name):
    found, sensitivity = errors_as_initialised(name)
    assert max(found) < MULTIPLE * sensitivity < 1


def on_pytorch(subject, device):
    """Return a measure: the errors of the same model with the same weights, under amp on PyTorch."""
    torch = pytest.importorskip("torch")
    is_encoder = subject.name == "encoder"
    options = {"batch_first": True, "bidirectional": True}
    twin = encoder(torch.nn) if is_encoder else getattr(torch.nn, subject.name)(WIDTH, WIDTH, 2, **options)

    def in_paddles_layout(read):
        views = {}
        for name, each in twin.named_parameters():
            spellings = (
                [name.replace("in_proj_", f"{x}_proj.") for x in "qkv"] if "in_proj" in name else [name]
            )
            parts = zip(spellings, np.split(read(each).numpy(), len(spellings)), strict=True)
            views |= {spelling: part.T if is_encoder else part for spelling, part in parts}
        return views

    for name, view in in_paddles_layout(torch.Tensor.detach).items():
        view[...] = subject.start[name]

    def measure(seed, dtype):
        scale, x = subject.exact(seed)[2], torch.tensor(subject.new_input(np.random.default_rng(seed)))
        twin.zero_grad()
        with amp.auto_cast(dtype is not None, dtype=dtype or "float16", device=device):
            loss = loss_of(twin(x), seed, torch.tensor, torch.nn.functional.cross_entropy)
        (loss * scale).backward()
        gradients = in_paddles_layout(lambda each: each.grad / scale)
        return subject.errors(seed, gradients | {"loss": np.array(loss.item())})

    assert measure(0, None)[WHOLE] < 1e-5 * subject.exact(0)[1][WHOLE], "they are not the same model"
    return measure


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["encoder", "LSTM", "GRU"])
def test_a_step_is_as_near_to_fp32_as_on_pytorch(name, device):
    subject = Subject(name)
    assert not subject.too_far_from_fp32(on_pytorch(subject, device), device=device)


@pytest.mark.parametrize(
    ("name", "primitive", "spoilt"),
    [
        ("ERNIE", MatMul, "encoder.layers.0.linear1.weight"),
        pytest.param("MobileNetV1", ConvolutionPrimitive, "conv1.0.weight", marks=pytest.mark.slow),
    ],
)
def test_a_weights_gradient_that_is_a_tenth_too_large_is_caught(name, primitive, spoilt, monkeypatch):
    subject, backward = Subject(name), primitive.backward

    def faulty(*arguments):
        first, second, *others = backward(*arguments)
        is_chosen = second is not None and second.shape == subject.start[spoilt].shape
        return first, (second * 1.1).astype(second.dtype) if is_chosen else second, *others

    monkeypatch.setattr(primitive, "backward", faulty)
    caught = subject.too_far_from_fp32(device="gpu")
    assert (spoilt, "along") in caught and "loss" not in caught
