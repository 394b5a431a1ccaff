"""A call of each primitive that both front ends spell alike, with the shapes of its float operands."""

import numpy as np

LABELS = np.array([3, 0, -100, 40, 7, 7])
ATTENDS = np.random.default_rng(0).random((2, 1, 50, 70)) < 0.8
HEADS = [(2, 3, 50, 16), (2, 3, 70, 16), (2, 3, 70, 16)]
NORMED = [(3, 6, 5, 7), (6,), (6,)]
STATISTICS = np.linspace(-1, 1, 6, dtype=np.float32), np.linspace(1, 2, 6, dtype=np.float32)

# Each takes the front end's `functional`, its maker of constant tensors, and the operands.
CASES = {
    "linear": (lambda F, _, *xs: F.linear(*xs), [(2, 19, 70), (37, 70), (37,)]),
    "linear of a vector": (lambda F, _, *xs: F.linear(*xs), [(70,), (37, 70)]),
    "matmul": (lambda F, _, a, b: a @ b, [(2, 1, 19, 70), (3, 70, 37)]),
    "matmul by a vector": (lambda F, _, a, b: a @ b, [(2, 19, 70), (70,)]),
    "conv1d": (lambda F, _, *xs: F.conv1d(*xs, 2, 3, 2), [(2, 5, 300), (7, 5, 3), (7,)]),
    "conv2d": (lambda F, _, *xs: F.conv2d(*xs, 1, 1), [(2, 40, 9, 7), (18, 40, 3, 3), (18,)]),
    "strided conv2d": (lambda F, _, *xs: F.conv2d(*xs, None, 2, 0, 1, 2), [(2, 6, 9, 8), (4, 3, 1, 1)]),
    "same conv2d": (lambda F, _, *xs: F.conv2d(*xs, None, 1, "same"), [(1, 3, 9, 8), (4, 3, 3, 5)]),
    "depthwise": (lambda F, _, *xs: F.conv2d(*xs, 2, 1, 1, 35), [(2, 35, 9, 8), (35, 1, 3, 3), (35,)]),
    "conv_transpose": (
        lambda F, _, *xs: F.conv_transpose2d(*xs, 2, 1, 1),
        [(2, 5, 4, 6), (5, 7, 3, 3), (7,)],
    ),
    "causal attention": (lambda F, _, *xs: F.scaled_dot_product_attention(*xs, is_causal=True), HEADS),
    "masked attention": (lambda F, make, *xs: F.scaled_dot_product_attention(*xs, make(ATTENDS)), HEADS),
    "biased attention": (lambda F, _, *xs: F.scaled_dot_product_attention(*xs), [*HEADS, (1, 3, 50, 70)]),
    "layer_norm": (lambda F, _, x, w, b: F.layer_norm(x, (37,), w, b), [(2, 19, 37), (37,), (37,)]),
    "rms_norm": (lambda F, _, x, w: F.rms_norm(x, (37,), w), [(2, 19, 37), (37,)]),
    "batch_norm": (lambda F, _, x, w, b: F.batch_norm(x, None, None, w, b, True), NORMED),
    "frozen batch_norm": (lambda F, make, x, w, b: F.batch_norm(x, *map(make, STATISTICS), w, b), NORMED),
    "group_norm": (lambda F, _, x, w, b: F.group_norm(x, 2, w, b), NORMED),
    "max_pool2d": (lambda F, _, x: F.max_pool2d(x, 3, 2, 1), [(2, 19, 33, 30)]),
    "gelu": (lambda F, _, x: F.gelu(x), [(19, 37)]),
    "silu": (lambda F, _, x: F.silu(x), [(19, 37)]),
    "cross_entropy": (lambda F, make, x: F.cross_entropy(x, make(LABELS)), [(6, 41)]),
}
