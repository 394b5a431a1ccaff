"""The kernels in NumPy, and the workloads in fp32 with hand-written gradients.

Each layer returns its result and pushes a function from the result's gradient to the input's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
import workloads
from numpy.lib.stride_tricks import sliding_window_view


class _Net:
    def __init__(self, weights: dict[str, Any]) -> None:
        self.weights, self.gradients, self.tape = weights, {}, []

    def push(self, result: Any, backward: Callable[[Any], Any]) -> Any:
        self.tape.append(backward)
        return result

    def back(self, g: Any, layers: list[Any]) -> Any:
        while layers:  # each refers to the net, so a tape that stayed would wait for the cycle collector
            g = layers.pop()(g)
        return g

    def linear(self, name: str, x: Any, first: bool = False) -> Any:
        weight = self.weights[f"{name}.weight"]

        def backward(g: Any) -> Any:
            self.gradients.update({f"{name}.weight": g.T @ x, f"{name}.bias": g.sum(0)})
            return None if first else g @ weight

        return self.push(x @ weight.T + self.weights[f"{name}.bias"], backward)

    def relu(self, x: Any) -> Any:
        return self.push(np.maximum(x, 0), lambda g: g * (x > 0))

    def gelu(self, x: Any) -> Any:
        """The tanh form, since NumPy has no erf."""
        c = math.sqrt(2 / math.pi)
        t = np.tanh(c * x * (1 + 0.044715 * x * x))
        return self.push(
            0.5 * x * (1 + t), lambda g: 0.5 * g * (1 + t + c * x * (1 - t * t) * (1 + 0.134145 * x * x))
        )

    def norm(self, name: str, x: Any, axes: Any) -> Any:
        weight, leading = self.weights[f"{name}.weight"], tuple(range(x.ndim - 1))
        inverse = 1 / np.sqrt(x.var(axes, keepdims=True) + 1e-5)
        normal = (x - x.mean(axes, keepdims=True)) * inverse

        def backward(g: Any) -> Any:
            self.gradients.update(
                {f"{name}.weight": (g * normal).sum(leading), f"{name}.bias": g.sum(leading)}
            )
            g = g * weight
            return (
                g - g.mean(axes, keepdims=True) - normal * (g * normal).mean(axes, keepdims=True)
            ) * inverse

        return self.push(normal * weight + self.weights[f"{name}.bias"], backward)

    def conv(self, name: str, x: Any) -> Any:
        def patches(image: Any) -> Any:
            windows = sliding_window_view(np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
            return windows.transpose(0, 1, 2, 4, 5, 3).reshape(-1, 9 * image.shape[3])

        filters, columns = self.weights[f"{name}.weight"].transpose(2, 3, 1, 0), patches(x)

        def backward(g: Any) -> Any:
            by_filter = (columns.T @ g.reshape(len(columns), -1)).reshape(filters.shape)
            self.gradients[f"{name}.weight"] = by_filter.transpose(3, 2, 0, 1)
            if name == "0":
                return None
            return (patches(g) @ filters[::-1, ::-1].swapaxes(2, 3).reshape(-1, x.shape[3])).reshape(x.shape)

        return self.push(
            (columns @ filters.reshape(columns.shape[1], -1)).reshape(*x.shape[:3], -1), backward
        )

    def pool(self, x: Any) -> Any:
        windows = x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1)
        best = windows.max((2, 4), keepdims=True)
        return self.push(
            best[:, :, 0, :, 0], lambda g: ((windows == best) * g[:, :, None, :, None]).reshape(x.shape)
        )

    def attention(self, x: Any) -> Any:
        split = x.reshape(-1, workloads.CONTEXT, 3, workloads.HEADS, workloads.WIDTH // workloads.HEADS)
        (q, k, v), scale = split.transpose(2, 0, 3, 1, 4), split.shape[-1] ** -0.5
        p = _softmax(np.where(np.tri(workloads.CONTEXT, dtype=bool), q @ k.mT * scale, -np.inf))

        def backward(g: Any) -> Any:
            g = g.reshape(split[:, :, 0].shape).swapaxes(1, 2)
            slopes = p * (g @ v.mT)
            slopes = (slopes - p * slopes.sum(-1, keepdims=True)) * scale
            return np.stack([slopes @ k, slopes.mT @ q, p.mT @ g]).transpose(1, 3, 0, 2, 4).reshape(x.shape)

        return self.push((p @ v).swapaxes(1, 2).reshape(len(x), -1), backward)

    def residual(self, x: Any, start: int, branch: Any) -> Any:
        layers, self.tape = self.tape[start:], self.tape[:start]
        return self.push(x + branch, lambda g: g + self.back(g, layers))

    def mlp(self, x: Any) -> Any:
        return self.linear("4", self.relu(self.linear("2", self.relu(self.linear("0", x, first=True)))))

    def cnn(self, x: Any) -> Any:
        x = x.transpose(0, 2, 3, 1)
        for layer in (0, 3, 7, 10):
            x = self.relu(self.norm(str(layer + 1), self.conv(str(layer), x), (0, 1, 2)))
            x = self.pool(x) if layer in (3, 10) else x
        flat = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        return self.linear("15", self.push(flat, lambda g: g.reshape(-1, 64, 7, 7).transpose(0, 2, 3, 1)))

    def gpt(self, tokens: Any) -> Any:
        def backward(g: Any) -> None:
            self.gradients["tokens.weight"] = (
                np.eye(workloads.VOCABULARY, dtype=g.dtype)[tokens.ravel()].T @ g
            )
            self.gradients["positions.weight"] = g.reshape(*tokens.shape, -1).sum(0)

        x = self.push(
            (self.weights["tokens.weight"][tokens] + self.weights["positions.weight"]).reshape(
                tokens.size, -1
            ),
            backward,
        )
        for b in (f"blocks.{i}." for i in range(4)):
            x = self.residual(
                x,
                len(self.tape),
                self.linear(
                    b + "proj", self.attention(self.linear(b + "qkv", self.norm(b + "norm1", x, -1)))
                ),
            )
            x = self.residual(
                x,
                len(self.tape),
                self.linear(b + "down", self.gelu(self.linear(b + "up", self.norm(b + "norm2", x, -1)))),
            )
        return self.linear("head", self.norm("norm", x, -1))


def _softmax(x: Any) -> Any:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def _step(name: str) -> Callable[[], float]:
    weights, (x, y), moments, count = workloads.weights(name), workloads.batch(name), {}, 0

    def step() -> float:
        nonlocal count
        net, rows, count = _Net(weights), np.arange(len(y)), count + 1
        p = _softmax(getattr(net, name)(x))
        loss = -np.log(p[rows, y]).mean()
        p[rows, y] -= 1
        net.back(p / len(y), net.tape)
        for key, gradient in net.gradients.items():
            weights[key], *moments[key] = workloads.adamw(
                weights[key], gradient, *moments.get(key, (0, 0)), count
            )
        return float(loss)

    return step


def _mixed_step(name: str, dtype: str) -> Callable[[], float]:
    """`_step` with the marked lines added, and nothing else changed."""
    import amp  # casting

    weights, (x, y), moments, count = workloads.weights(name), workloads.batch(name), {}, 0
    weights = amp.asarray(weights)  # casting
    scaler = amp.GradScaler(init_scale=workloads.LOSS_SCALE)  # scaling

    @amp.auto_cast(dtype=dtype)  # casting
    def step() -> float:
        nonlocal count
        net, rows, count = _Net(weights), np.arange(len(y)), count + 1
        p = _softmax(getattr(net, name)(x))
        loss = -np.log(p[rows, y]).mean()
        p[rows, y] -= 1
        p = scaler.scale(p)  # scaling
        net.back(p / len(y), net.tape)
        if scaler.unscale_(net.gradients):  # scaling
            for key, gradient in net.gradients.items():
                weights[key], *moments[key] = workloads.adamw(
                    weights[key], gradient, *moments.get(key, (0, 0)), count
                )
        scaler.update()  # scaling
        return float(loss)

    return step


def _small_ops(dtype: str, wrapped: bool, cast: bool) -> Callable[[], None]:
    import amp

    a, b = (np.ones(8, dtype) for _ in range(2))
    a, b = amp.asarray((a, b)) if wrapped else (a, b)

    def run() -> None:
        for _ in range(workloads.SMALL_OPS):
            a + b

    return amp.auto_cast()(run) if cast else run


def prepare(
    case: str, dtype: str = "float32", shape: tuple[int, ...] = (), wrapped: bool = False, cast: bool = False
) -> Callable[[], Any]:
    """`cast` adds amp's lines to a step. A small op may also be `wrapped` without running in a block."""
    if case in workloads.NAMES:
        return _mixed_step(case, dtype) if cast else _step(case)
    if case == "small op":
        return _small_ops(dtype, wrapped, cast)
    wide = workloads.operands(case, shape)
    low = [x.astype(dtype) for x in wide]
    return {
        "narrow": lambda: wide[0].astype(dtype),
        "widen": lambda: low[0].astype(np.float32),
        "unscale": lambda: np.isfinite(np.multiply(wide[0], 1 / workloads.BARELY_A_SCALE, out=wide[0])).all(),
    }[case]
