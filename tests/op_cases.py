"""A call of every op, written once for both libraries: `m` is amp or torch, and `F` its functional module."""

import numpy as np
from helpers import BF16, randn


def positive(*shape):
    return np.abs(randn(*shape)) + 0.3


def unit(*shape, seed=0):
    return 1 / (1 + np.exp(-randn(*shape, seed=seed)))


def labels(classes, *shape):
    return np.asarray(np.random.default_rng(1).integers(classes, size=shape))


X, Y, IMAGE = randn(5, 19), randn(5, 19, seed=1), randn(2, 6, 9, 7)
QKV = [randn(2, 3, 53, 10, seed=seed) for seed in range(3)]
CASES = []


def case(op, call, *inputs):
    CASES.append((op, call, inputs))


def attend(F, *args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


for name in [
    "neg",
    "abs",
    "square",
    "exp",
    "expm1",
    "sin",
    "cos",
    "sinh",
    "cosh",
    "tanh",
    "erf",
    "sigmoid",
    "relu",
]:
    case(name, lambda m, F, x, name=name: getattr(m, name)(x), X)
for name in ["sqrt", "rsqrt", "reciprocal", "log", "log1p", "log2", "log10"]:
    case(name, lambda m, F, x, name=name: getattr(m, name)(x), positive(5, 19))
for name in ["gelu", "silu", "softplus", "leaky_relu"]:
    case(name, lambda m, F, x, name=name: getattr(F, name)(x), 3 * X)
for name in ["add", "sub", "mul", "div", "maximum", "minimum"]:
    case(name, lambda m, F, a, b, name=name: getattr(m, name)(a, b), X, positive(5, 19))
    case(name, lambda m, F, a, b, name=name: getattr(m, name)(a, b), randn(3, 1, 19), positive(5, 1))
for name in ["sum", "mean", "var", "std", "prod", "logsumexp"]:
    case(name, lambda m, F, x, name=name: getattr(m, name)(x, 1, keepdim=True), randn(4, 7, 3))
for name in ["sum", "mean", "var", "std"]:
    case(name, lambda m, F, x, name=name: getattr(x, name)(), X)
    case(name, lambda m, F, x, name=name: getattr(x, name)((0, 2)), IMAGE)
for name in ("softmax", "log_softmax"):
    case(name, lambda m, F, x, name=name: getattr(F, name)(x, -1), X)
    case(name, lambda m, F, x, name=name: getattr(F, name)(x, 1), IMAGE)
for exponent in (2, 3, 0.5, -0.5, -1, 1.7, 0):
    case("pow", lambda m, F, x, exponent=exponent: x**exponent, positive(5, 19))
case("pow", lambda m, F, a, b: a**b, positive(5, 19), unit(19))
case("pow", lambda m, F, x: 2**x, X)
case("tan", lambda m, F, x: m.tan(x), unit(5, 19))
case("gelu", lambda m, F, x: F.gelu(x, approximate="tanh"), 3 * X)
case("softplus", lambda m, F, x: F.softplus(x, 2.0, 3.0), X)
case("sub", lambda m, F, x: 1.5 - x, X)
case("mul", lambda m, F, x, s: x * s, X, randn())
case("clip", lambda m, F, x: m.clip(x, -0.5, 0.75), X)
case("clip", lambda m, F, x, low: m.clip(x, min=low), X, randn(19, seed=4))
case("where", lambda m, F, c, a, b: m.where(c, a, b), X > 0, Y, randn(19))
case("where", lambda m, F, c, a: m.where(c, a, 2.0), X > 0, Y)
case("masked_fill", lambda m, F, x, c: x.masked_fill(c, -3.0), X, Y[0] > 0)
case("dropout", lambda m, F, x: F.dropout(x, 1.0), X)
case("compare", lambda m, F, a, b: (a > b) & ~(a == 0.5), X, Y)
case("compare", lambda m, F, x: x.argmax(1), X)
case("max", lambda m, F, x: x.amax(1), np.round(X))
case("min", lambda m, F, x: x.amin((0, 2), True), IMAGE)
case("prod", lambda m, F, x: x.prod(1), np.array([[2, 0, 3], [0, 0, 1], [1, 2, 3]], np.float32))
case("cumsum", lambda m, F, x: m.cumsum(x, 1), X)
for p in (1, 2, 3, np.inf):
    case("norm", lambda m, F, x, p=p: x.norm(p, 1), X)

for left, right in [
    ((5, 19), (19, 7)),
    ((19,), (19, 7)),
    ((5, 19), (19,)),
    ((19,), (19,)),
    ((2, 3, 5, 19), (19, 7)),
]:
    case("matmul", lambda m, F, a, b: a @ b, randn(*left), randn(*right, seed=1))
for left, right in [
    ((2, 1, 5, 4), (3, 4, 7)),
    ((4,), (2, 4, 3)),
    ((5, 4), (2, 4, 3)),
    ((2, 2, 2, 3, 4), (2, 1, 4, 3)),
]:
    case("matmul", lambda m, F, a, b: a @ b, randn(*left), randn(*right, seed=1))
case("linear", lambda m, F, *a: F.linear(*a), randn(2, 5, 19), randn(33, 19), randn(33))
case("linear", lambda m, F, *a: F.linear(*a), randn(19), randn(3, 19))
for equation, *shapes in [
    ("bij,bjk->bik", (2, 3, 4), (2, 4, 5)),
    ("...i,ji", (2, 3, 4), (5, 4)),
    ("ii->i", (4, 4)),
    ("ij->", (3, 4)),
    ("i,j->ji", (3,), (4,)),
    ("bi,oij,bj->bo", (2, 3), (5, 3, 4), (2, 4)),
    ("...ij,...jk->...k", (1, 3, 4), (2, 4, 5)),
]:
    case(
        "einsum",
        lambda m, F, *a, equation=equation: m.einsum(equation, *a),
        *(randn(*shape) for shape in shapes),
    )
case("attention", lambda m, F, *a: attend(F, *a), *QKV)
case("attention", lambda m, F, *a: attend(F, *a, is_causal=True), *QKV)
case(
    "attention",
    lambda m, F, *a: attend(F, *a, scale=0.2),
    *QKV,
    (randn(53, 53) > -1) & (np.arange(53) != 4)[:, None],
)
case("attention", lambda m, F, *a: attend(F, *a), *QKV, randn(3, 1, 53))
case(
    "attention",
    lambda m, F, *a: attend(F, *a, is_causal=True),
    randn(2, 7, 20),
    randn(1, 60, 20),
    randn(1, 60, 35),
)
case("attention", lambda m, F, *a: attend(F, *a, is_causal=True), randn(100, 4), randn(9, 4), randn(9, 3))

case("conv1d", lambda m, F, *a: F.conv1d(*a, 2, 3, 2, 2), randn(2, 4, 17), randn(6, 2, 3), randn(6))
case("conv2d", lambda m, F, *a: F.conv2d(*a, padding=1), IMAGE, randn(20, 6, 3, 3), randn(20))
case("conv2d", lambda m, F, *a: F.conv2d(*a, None, (2, 3), (2, 0), (2, 1), 3), IMAGE, randn(9, 2, 3, 2))
case("conv2d", lambda m, F, *a: F.conv2d(*a, stride=2), IMAGE, randn(5, 6, 1, 1))
case("conv2d", lambda m, F, *a: F.conv2d(*a, padding="same", groups=6), IMAGE[0], randn(6, 1, 3, 5))
case(
    "conv_transpose", lambda m, F, *a: F.conv_transpose2d(*a, 2, 1, 1, 2), IMAGE, randn(6, 4, 3, 3), randn(8)
)
case(
    "conv_transpose",
    lambda m, F, *a: F.conv_transpose1d(*a, 3, dilation=2),
    randn(2, 4, 5),
    randn(4, 3, 2),
    randn(3),
)
case("max_pool2d", lambda m, F, x: F.max_pool2d(x, 2), IMAGE)
case("max_pool2d", lambda m, F, x: F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True), IMAGE)
case("avg_pool2d", lambda m, F, x: F.avg_pool2d(x, 2, ceil_mode=True, count_include_pad=False), IMAGE)
case("avg_pool2d", lambda m, F, x: F.avg_pool2d(x, (4, 3), (3, 2), 1, ceil_mode=True), IMAGE)
case("adaptive_avg_pool2d", lambda m, F, x: F.adaptive_avg_pool2d(x, (4, None)), IMAGE)
case("adaptive_max_pool2d", lambda m, F, x: F.adaptive_max_pool2d(x, (2, 3)), IMAGE)
case("adaptive_max_pool2d", lambda m, F, x: F.adaptive_max_pool2d(x, 1), randn(1, 2, 19, 18))
case("interpolate", lambda m, F, x: F.interpolate(x, scale_factor=1.7), IMAGE)
# Factors that round down to a kept or a doubled length, along one axis or both.
case("interpolate", lambda m, F, x: F.interpolate(x, scale_factor=1.1, mode="linear"), IMAGE[0])
for factors in [(1.1, 1.1), (2.1, 2.1), (1.1, 2.1), (0.6, 1.1)]:
    for mode in ("nearest", "bilinear"):
        case("interpolate", lambda m, F, x, f=factors, mode=mode: F.interpolate(x, None, f, mode), IMAGE)
case("interpolate", lambda m, F, x: F.interpolate(x, (13, 4), mode="bilinear"), IMAGE)
case("interpolate", lambda m, F, x: F.interpolate(x, 11, mode="linear", align_corners=True), IMAGE[0])

case("layer_norm", lambda m, F, x, w, b: F.layer_norm(x, (19,), w, b), X, randn(19), randn(19, seed=1))
case("layer_norm", lambda m, F, x: F.layer_norm(x, (9, 7)), IMAGE + 3)
case("rms_norm", lambda m, F, x, w: F.rms_norm(x, (19,), w, 1e-6), X, randn(19))
case("group_norm", lambda m, F, x, w, b: F.group_norm(x, 2, w, b), IMAGE + 3, randn(6), randn(6, seed=1))
case("group_norm", lambda m, F, x: F.group_norm(x, 1), X)
case(
    "batch_norm",
    lambda m, F, x, *a: F.batch_norm(x, None, None, *a, True),
    IMAGE + 3,
    randn(6),
    randn(6, seed=1),
)
case("batch_norm", lambda m, F, x, a, b: F.batch_norm(x, a.detach(), b.detach()), X, randn(19), positive(19))

for reduction in ("mean", "sum", "none"):
    for name, op in (("mse_loss", "mse_loss"), ("l1_loss", "l1_loss"), ("smooth_l1_loss", "smooth_l1")):
        case(op, lambda m, F, a, b, name=name, r=reduction: getattr(F, name)(a, b, reduction=r), X, Y)
    for name in ("cross_entropy", "nll_loss"):
        case(
            name,
            lambda m, F, x, t, name=name, r=reduction: getattr(F, name)(x, t, reduction=r),
            X,
            labels(19, 5),
        )
for name in ("cross_entropy", "nll_loss"):
    inputs = IMAGE, labels(6, 2, 9, 7), positive(6)
    case(name, lambda m, F, x, t, w, name=name: getattr(F, name)(x, t, w.detach(), ignore_index=2), *inputs)
case(
    "cross_entropy",
    lambda m, F, x, t, w: F.cross_entropy(x, t, w.detach(), ignore_index=2, label_smoothing=0.1),
    *inputs,
)
case("cross_entropy", lambda m, F, x, t: F.cross_entropy(x, t, label_smoothing=0.1), X, unit(5, 19))
case("cross_entropy", lambda m, F, x, t: F.cross_entropy(x, t), X[0], labels(19))
case("kl_div", lambda m, F, x, t: F.kl_div(x, t, reduction="batchmean"), X, unit(5, 19))
case("kl_div", lambda m, F, x, t: F.kl_div(x, t, reduction="sum", log_target=True), X, Y)
case(
    "bce",
    lambda m, F, x, t, w: F.binary_cross_entropy(x, t, w.detach()),
    unit(5, 19),
    unit(5, 19, seed=1),
    positive(19),
)
case(
    "bce_with_logits",
    lambda m, F, x, t, p: F.binary_cross_entropy_with_logits(x, t, pos_weight=p.detach()),
    X,
    unit(5, 19),
    positive(19),
)
case("cosine_similarity", lambda m, F, a, b: F.cosine_similarity(a, b), X, randn(1, 19))

case("embedding", lambda m, F, i, w: F.embedding(i, w, padding_idx=1), labels(5, 3, 4), X)
case("gather", lambda m, F, x, i: m.gather(x, 1, i), X, labels(19, 4, 30))
case("scatter", lambda m, F, x, s, i: m.scatter(x, 1, i, s), X, randn(4, 3), np.argsort(Y)[:4, :3].copy())
case("concat", lambda m, F, a, b: m.concat([a, b, a], 1), X, randn(5, 2))
case("stack", lambda m, F, a, b: m.stack([a, b], -1), X, Y)
case("pad", lambda m, F, x: F.pad(x, (1, 2, -1, 3), value=0.5), IMAGE)
case("index", lambda m, F, x: x[1:, None, ::2, -1], IMAGE)
case("index", lambda m, F, x, i: x[:, i], X, labels(19, 3, 11))
case("index", lambda m, F, x, c: x[c], X, Y > 0)
case("index", lambda m, F, x: x.chunk(3, 1)[1], X)
case("reshape", lambda m, F, x: x.reshape(-1, 21), IMAGE)
case("reshape", lambda m, F, x: x.flatten(1, 2), IMAGE)
case("transpose", lambda m, F, x: x.permute(2, 0, 3, 1), IMAGE)
case("transpose", lambda m, F, x: x.transpose(0, -1), IMAGE)
case("expand", lambda m, F, x: x.expand(2, -1, 4), randn(3, 1))
case("copy", lambda m, F, x: x.clone(), X)
case("cast", lambda m, F, x: x.bfloat16().half(), X.astype(BF16).astype(np.float32))


def assign(m, F, x, values):
    x = x.clone()
    x[1:3, ::2] = values
    return x


case("index_put", assign, X, randn(10))
