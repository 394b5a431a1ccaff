"""The exported arguments under Paddle itself.

On a CPU Paddle casts only in a static graph. It builds one with bf16 products, but few CPUs can run that."""

import numpy as np
import pytest
from helpers import BF16, randn

import amp

paddle = pytest.importorskip("paddle")
F = paddle.nn.functional

CALLS = {
    **{op: getattr(paddle, op) for op in ("exp", "log", "sqrt", "square", "tanh", "abs", "sum", "mean")},
    **{op: getattr(F, op) for op in ("gelu", "relu", "silu", "sigmoid", "softmax", "log_softmax")},
    "add": lambda x: x + x,
    "sub": lambda x: x - x,
    "mul": lambda x: x * x,
    "div": lambda x: x / x,
    "maximum": lambda x: paddle.maximum(x, x),
    "concat": lambda x: paddle.concat([x, x]),
    "stack": lambda x: paddle.stack([x, x]),
    "norm": lambda x: paddle.linalg.vector_norm(x, axis=1),
    "layer_norm": lambda x: F.layer_norm(x, [100]),
    "matmul": lambda x: paddle.matmul(x, x, transpose_y=True),
}


@pytest.fixture(autouse=True)
def program():
    paddle.enable_static()
    with paddle.static.program_guard(main := paddle.static.Program(), paddle.static.Program()):
        yield main
    paddle.disable_static()


def casting(**policy):
    return paddle.amp.auto_cast(
        **amp.export.to_paddle(amp.Policy("gpu", BF16, **policy), widen=True).settings
    )


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("op", CALLS)
def test_paddle_runs_a_black_op_in_fp32(op, level):
    x = paddle.static.data("x", [7, 100], "bfloat16")
    with casting(level=level, custom_black_list={op}):
        assert CALLS[op](x).dtype == paddle.float32


@pytest.mark.parametrize("op", ["matmul", "add", "mul", "exp", "sum", "concat"])
def test_paddle_runs_a_white_op_in_16_bits(op):
    x = paddle.static.data("x", [7, 100], "float32")
    with casting(custom_white_list={op, "cosine_similarity"}):  # which shares a name with sum
        assert CALLS[op](x).dtype == paddle.bfloat16


def test_a_black_layer_with_a_bias_and_awkward_widths_is_exact(program):
    values = {"x": randn(7, 100), "weight": randn(100, 577, seed=1), "bias": 10 * randn(577, seed=2)}
    with casting(level="O2", custom_black_list={"linear", "matmul"}):
        output = F.linear(*(paddle.static.data(name, each.shape) for name, each in values.items()))
    (actual,) = paddle.static.Executor().run(program, values, [output])
    expected = values["x"].astype(np.float64) @ values["weight"] + values["bias"]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
