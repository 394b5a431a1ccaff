import json
from pathlib import Path

import numpy as np

import amp

DATA = Path(__file__).parents[1] / "data"
HEIRS = ["gpu-ada", "gpu-hopper", "gpu-blackwell", "npu-950", "pytorch"]  # beside the profiles they extend
TRACES = json.loads((DATA / "scaler-traces.json").read_text())


def floats(*values, dtype=np.float32):
    return np.array(values, dtype)


def weight_and_optimizer(*values, dtype=np.float32, lr=1.0):
    weight = amp.nn.Parameter(floats(*(values or [0.0]), dtype=dtype))
    return weight, amp.optim.SGD([weight], lr=lr)


def backward(scaler, weight, *gradient):
    """A scaled backward pass whose true gradient is `gradient`."""
    scaler.scale((weight * floats(*gradient, dtype=weight.dtype)).sum()).backward()


def iterate(scaler, weight, optimizer, *gradient):
    optimizer.zero_grad()
    backward(scaler, weight, *gradient)
    scaler.step(optimizer)
    scaler.update()


def linear_of(value):
    layer = amp.nn.Linear(1, 1, bias=False)
    layer.load_state_dict({"weight": floats([value])})
    return layer


def product_dtype():
    """What a matrix product of fp32 values runs in, here and now."""
    return amp.matmul(floats([1]), floats([1])).dtype
